//! A request for inference, and the parts of its answers.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

#[derive(Serialize, Deserialize)]
pub(crate) enum Job {
    Chat(Conversation, Options),
    Complete(Vec<Input>, Options),
    /// The flag is whether a text gets the special tokens that the model asks for.
    Embed(Vec<Input>, bool),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Conversation {
    pub(crate) messages: Vec<Value>,
    pub(crate) tools: Vec<Value>,
    pub(crate) variables: Map<String, Value>,
    pub(crate) add_generation_prompt: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Input {
    Text(String),
    Tokens(Vec<u32>),
}

/// What an answer must look like.
#[derive(Serialize, Deserialize)]
pub(crate) enum Shape {
    JsonObject,
    JsonSchema(Value),
    AnyTool,
    Tool(String),
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Options {
    /// Answers to each prompt.
    pub(crate) n: usize,
    pub(crate) max_tokens: Option<usize>,
    pub(crate) stop: Vec<String>,
    pub(crate) stream: bool,
    /// With log probabilities, the number of alternatives for each token.
    pub(crate) logprobs: Option<usize>,
    /// Whether an answer begins with its prompt.
    pub(crate) echo: bool,
    /// An answer has one of these, if there are any.
    pub(crate) shapes: Vec<Shape>,
    pub(crate) one_call: bool,
    pub(crate) ignore_eos: bool,
    pub(crate) cache_prompt: bool,
    pub(crate) add_special_tokens: Option<bool>,
    pub(crate) seed: Option<u64>,
    pub(crate) temperature: Option<f32>,
    pub(crate) top_k: Option<usize>,
    pub(crate) top_p: Option<f32>,
    pub(crate) min_p: Option<f32>,
    pub(crate) repeat_penalty: Option<f32>,
    pub(crate) presence_penalty: Option<f32>,
    pub(crate) frequency_penalty: Option<f32>,
    pub(crate) penalty_window: Option<usize>,
    pub(crate) logit_bias: Vec<(u32, f32)>,
    pub(crate) diffusion_steps: Option<u32>,
    pub(crate) diffusion_block_length: Option<u32>,
}

impl Options {
    /// The first field that filters tokens or changes their logits.
    pub(crate) fn first_adjustment(&self) -> Option<&'static str> {
        let is_not = |value: Option<f32>, off: f32| value.is_some_and(|value| value != off);
        let fields = [
            ("top_k", self.top_k.is_some_and(|count| count > 0)),
            ("top_p", is_not(self.top_p, 1.0)),
            ("min_p", is_not(self.min_p, 0.0)),
            ("repeat_penalty", is_not(self.repeat_penalty, 1.0)),
            ("presence_penalty", is_not(self.presence_penalty, 0.0)),
            ("frequency_penalty", is_not(self.frequency_penalty, 0.0)),
            ("logit_bias", !self.logit_bias.is_empty()),
        ];
        fields.into_iter().find(|(_, is_on)| *is_on).map(|(name, _)| name)
    }
}

/// A part of an answer. The parts add up field by field.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Delta {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) content: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) reasoning: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) calls: Vec<Call>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) scores: Vec<Scored>,
}

impl Delta {
    pub(crate) fn append(&mut self, more: Self) {
        self.content += &more.content;
        self.reasoning += &more.reasoning;
        self.calls.extend(more.calls);
        self.scores.extend(more.scores);
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Call {
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) arguments: String,
}

/// A token's bytes with its log probability, and the same for the likeliest in its place.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Scored {
    pub(crate) bytes: Vec<u8>,
    /// A prompt's first token has none.
    pub(crate) logprob: Option<f32>,
    pub(crate) top: Vec<(Vec<u8>, f32)>,
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FinishReason {
    Stop,
    Length,
    ToolCalls,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Ending {
    pub(crate) reason: FinishReason,
    pub(crate) tokens: usize,
    /// The prompt's tokens that were in the cache.
    pub(crate) cached: usize,
    /// The tokens that were proposed, and those of them that were kept.
    pub(crate) draft: (u64, u64),
    pub(crate) queue_seconds: f64,
    /// From leaving the queue to the first token.
    pub(crate) prompt_seconds: f64,
    /// From the first token to the last.
    pub(crate) generate_seconds: f64,
}

//! The hyperparameters that the shared blocks read. An architecture's `tune` changes those that differ for it.

use plimsoll_backend_api::graph::{Activation, MAX_DIMENSION, MAX_EXPERTS};
use plimsoll_gguf::{Gguf, Tensor, Value};
use plimsoll_placement::Table;

use crate::blocks::EMBEDDING;
use crate::keys::Keys;
use crate::rope::Rope;
use crate::{Diffusion, Error, Result};

/// With this many heads of this size at most, their product cannot overflow.
pub(crate) const MOST_HEADS: u32 = 1 << 12;

/// Layers that look back over a window, among others that see everything.
pub(crate) struct Window {
    pub(crate) positions: u32,
    /// For each block, whether it is one of them.
    pub(crate) layers: Vec<bool>,
    /// Their own head size, if it is not the others'.
    pub(crate) head_size: Option<u32>,
    pub(crate) rope: Rope,
}

pub(crate) struct Params<'a> {
    pub(crate) keys: Keys<'a>,
    /// Without the blocks that predict further tokens, which come last and are not staged.
    pub(crate) blocks: u32,
    pub(crate) trained_context: u32,
    pub(crate) vocabulary: u32,
    pub(crate) width: u32,
    pub(crate) key_size: u32,
    pub(crate) value_size: u32,
    pub(crate) epsilon: f32,
    /// `None` in a model that has no positions.
    pub(crate) rope: Option<Rope>,
    /// Whether rope pairs the halves of a head, and not neighbours.
    pub(crate) rope_halves: bool,
    pub(crate) window: Option<Window>,
    /// Whether each query head is followed by a gate on its result.
    pub(crate) gated_attention: bool,
    /// Whether values are normed, and are the unnormed keys in a layer that has no matrix for them.
    pub(crate) normed_values: bool,
    /// The blocks from this one on keep no KV, and read that of the last earlier block of their kind.
    pub(crate) first_borrower: u32,
    /// The width of each block's own embedding of a token; 0 if there is none.
    pub(crate) layer_input: u32,
    /// How the queries grow with their position: a rate and a period.
    pub(crate) temperature: Option<(f32, u32)>,
    pub(crate) activation: Activation,
    /// 0 in a dense model.
    pub(crate) experts: u32,
    pub(crate) experts_used: u32,
    pub(crate) sigmoid_routing: bool,
    pub(crate) normalized_routing: bool,
    /// The names of the norms before the feed-forward network and before the logits.
    pub(crate) ffn_norm: &'static str,
    pub(crate) output_norm: &'static str,
    /// The table of the tokens' embeddings.
    pub(crate) embedding: Option<Tensor>,
    pub(crate) diffusion: Option<Diffusion>,
    pub(crate) embedding_scale: f32,
    pub(crate) attention_scale: f32,
    pub(crate) residual_scale: f32,
    pub(crate) logit_scale: f32,
}

impl<'a> Params<'a> {
    pub(crate) fn read(file: &'a Gguf, architecture: &'a str) -> Result<Self> {
        let keys = Keys { header: file.header(), architecture };
        let all_blocks = keys.get("block_count", None, 1..=Table::MOST_BLOCKS as u32)?;
        let width = keys.get("embedding_length", None, 1..=MAX_DIMENSION)?;
        let usual_size = width / keys.of_layer("attention.head_count", 0, None, 1..=MOST_HEADS)?;
        let key_size = keys.get("attention.key_length", Some(usual_size), 2..=MOST_HEADS)?;
        let experts = keys.get("expert_count", Some(0), 0..=MAX_EXPERTS)?;
        let embedding = file.tensor(EMBEDDING).ok_or_else(|| Error::MissingTensor(EMBEDDING.into()))?;
        Ok(Self {
            keys,
            blocks: all_blocks - keys.get("nextn_predict_layers", Some(0), 0..=all_blocks - 1)?,
            trained_context: keys.get("context_length", None, 1..=u32::MAX)?.min(1 << 26),
            // A count past the limit becomes a mismatch of shapes.
            vocabulary: embedding
                .shape()
                .get(1)
                .map_or(1, |&rows| rows.clamp(1, MAX_DIMENSION.into()) as u32),
            width,
            key_size,
            value_size: keys.get("attention.value_length", Some(usual_size), 1..=MOST_HEADS)?,
            epsilon: keys.get("attention.layer_norm_rms_epsilon", None, 0.0..=1.0)?,
            rope: Some(Rope::read(keys, key_size)?),
            experts,
            experts_used: keys.get("expert_used_count", Some(0), experts.min(1)..=experts)?,
            embedding: Some(embedding.clone()),
            embedding_scale: keys.factor("embedding_scale")?.unwrap_or(1.0),
            attention_scale: keys.factor("attention.scale")?.unwrap_or(1.0 / (key_size as f32).sqrt()),
            residual_scale: keys.factor("residual_scale")?.unwrap_or(1.0),
            logit_scale: 1.0 / keys.factor("logit_scale")?.unwrap_or(1.0),
            ..Self::plain(keys, width)
        })
    }

    /// What holds unless the metadata or the architecture says otherwise.
    pub(crate) fn plain(keys: Keys<'a>, width: u32) -> Self {
        Self {
            keys,
            blocks: 1,
            trained_context: 1,
            vocabulary: 1,
            width,
            key_size: width,
            value_size: width,
            epsilon: 0.0,
            rope: None,
            rope_halves: true,
            window: None,
            gated_attention: false,
            normed_values: false,
            first_borrower: u32::MAX,
            layer_input: 0,
            temperature: None,
            activation: Activation::Silu,
            experts: 0,
            experts_used: 0,
            sigmoid_routing: false,
            normalized_routing: true,
            ffn_norm: "ffn_norm",
            output_norm: "output_norm",
            embedding: None,
            diffusion: None,
            embedding_scale: 1.0,
            attention_scale: 1.0,
            residual_scale: 1.0,
            logit_scale: 1.0,
        }
    }

    /// Reads the window, if the metadata states one. Its pattern is a flag for each block, or a period of which the
    /// last block sees everything.
    pub(crate) fn read_window(
        &mut self,
        usual_period: u32,
        head_size: Option<u32>,
        rope: Rope,
    ) -> Result<()> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let positions = self.keys.get("attention.sliding_window", Some(0), 0..=u32::MAX)?;
        let windowed = |block: u32| match self.keys.find(PATTERN)? {
            Some(Value::Array(flags)) => match flags.iter().nth(block as usize).and_then(Value::to) {
                Some(flag) => Ok(flag),
                None => Ok(self.keys.of_layer(PATTERN, block, None, 0..=1)? == 1),
            },
            _ => Ok(!(block + 1).is_multiple_of(self.keys.get(PATTERN, Some(usual_period), 1..=u32::MAX)?)),
        };
        let layers = (0..self.blocks).map(windowed).collect::<Result<_>>()?;
        self.window = (positions > 0).then_some(Window { positions, layers, head_size, rope });
        Ok(())
    }

    /// Reads how experts are weighted, for the architectures that state it.
    pub(crate) fn read_routing(&mut self, usually_sigmoid: bool) -> Result<()> {
        // 1 is a softmax, 2 a sigmoid, and 0 is not stated.
        let function = self.keys.get("expert_gating_func", Some(0), 0..=2u32)?;
        self.sigmoid_routing = function == 2 || (function == 0 && usually_sigmoid);
        self.normalized_routing = self.keys.find("expert_weights_norm")?.unwrap_or(false);
        Ok(())
    }
}

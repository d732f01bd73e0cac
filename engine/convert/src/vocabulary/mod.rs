//! The `tokenizer.*` metadata: tokens, how text is split into them, special ids and the chat template.

mod pre_tokenizer;
mod sentencepiece;
mod settings;
mod tokenizer_json;

use std::collections::BTreeMap;
use std::path::Path;

use plimsoll_gguf::Metadata;
use serde::Deserialize;

use self::settings::Settings;
use self::tokenizer_json::TokenizerJson;
use crate::Error;
use crate::folder::{self, ADDED_TOKENS, SENTENCEPIECE, TOKENIZER};
use crate::json::Json;

/// Eight times the largest real vocabulary. It bounds the padding that a few bytes of JSON can ask for.
const MAX_TOKENS: u32 = 1 << 21;

/// The marks around Gemma 4's thoughts and tool calls. They are printed, so that a reader of the output finds them.
const GEMMA_4_MARKS: [&str; 7] = [
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    "<|\"|>",
];

/// A token's type. SentencePiece and GGUF number them alike.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

struct Token {
    text: String,
    kind: Kind,
    /// SentencePiece makes the merge with the highest score first.
    score: f32,
}

enum Algorithm {
    ByteLevel {
        pre_tokenizer: &'static str,
        merges: Vec<String>,
    },
    /// Only tokenizer.json lists the merges.
    SentencePiece {
        space_prefix: bool,
        merges: Vec<String>,
    },
}

struct Vocabulary {
    algorithm: Algorithm,
    tokens: BTreeMap<u32, Token>,
}

/// A token that is matched in the text as it stands, before any splitting.
#[derive(Deserialize)]
struct Added {
    #[serde(default)]
    id: u32,
    content: String,
    #[serde(default)]
    special: bool,
    /// It swallows the white space after it.
    #[serde(default)]
    rstrip: bool,
}

/// Adds the tokenizer in `folder` to `metadata`. `architecture` is GGUF's name for it, or empty.
pub(crate) fn describe(
    folder: &Path,
    config: &Json,
    architecture: &str,
    metadata: &mut Metadata,
) -> Result<(), Error> {
    let settings = Settings::read(folder, config)?;
    let mut json = TokenizerJson::read(&folder.join(TOKENIZER))?;
    let framing = json.as_ref().and_then(TokenizerJson::framing);

    // Where two files list the same id, the later one here knows more about it.
    let oldest: BTreeMap<String, u32> = folder::read_json(&folder.join(ADDED_TOKENS))?.unwrap_or_default();
    let mut added: Vec<_> = oldest
        .into_iter()
        .map(|(content, id)| Added { id, content, special: false, rstrip: false })
        .collect();
    added.extend(settings.added_tokens()?);
    added.extend(json.iter_mut().flat_map(|json| std::mem::take(&mut json.added_tokens)));

    let is_gemma4 = architecture == "gemma4";
    let mut vocabulary = Vocabulary::read(folder, json, is_gemma4)?;
    let strips = added.iter().any(|token| token.rstrip);
    let last_learned = vocabulary.tokens.last_key_value().map_or(0, |(&id, _)| id);
    added.into_iter().for_each(|token| vocabulary.add(token));
    let listed = vocabulary.tokens.last_key_value().map(|(id, _)| id.saturating_add(1));
    let size = config.count("vocab_size", listed)?;
    check_count(folder, size as usize)?;
    if last_learned >= size {
        return Err(
            config.invalid(format!("vocab_size is {size}, but the tokenizer has ids up to {last_learned}"))
        );
    }

    // The embedding table may have spare rows. It may also have none for a token that was added later.
    let spare = |id| Token { text: format!("[PAD{id}]"), kind: Kind::Unused, score: -1000.0 };
    let mut tokens: Vec<_> =
        (0..size).map(|id| vocabulary.tokens.remove(&id).unwrap_or_else(|| spare(id))).collect();
    let by_default = match vocabulary.algorithm {
        Algorithm::ByteLevel { pre_tokenizer, merges } => {
            metadata.set("tokenizer.ggml.model", "gpt2").set("tokenizer.ggml.pre", pre_tokenizer);
            metadata.set("tokenizer.ggml.merges", merges);
            Framing { bos: false, eos: false }
        }
        Algorithm::SentencePiece { space_prefix: false, merges } if is_gemma4 && !merges.is_empty() => {
            let marks = tokens.iter_mut().filter(|token| GEMMA_4_MARKS.contains(&token.text.as_str()));
            marks.for_each(|token| token.kind = Kind::UserDefined);
            metadata.set("tokenizer.ggml.model", "gemma4").set("tokenizer.ggml.add_space_prefix", false);
            metadata.set("tokenizer.ggml.merges", merges);
            Framing { bos: true, eos: false }
        }
        Algorithm::SentencePiece { space_prefix, .. } => {
            // GGUF has no key for stripping. Its readers do it for a model of this name, which must have these tokens.
            let has = |text: &&str| tokens.iter().any(|token| token.text == *text);
            if architecture == "phi3" && strips && ["<unk>", "<s>", "</s>", "<|endoftext|>"].iter().all(has) {
                metadata.set("general.name", "Phi-3");
            }
            metadata.set("tokenizer.ggml.model", "llama").set("tokenizer.ggml.pre", "default");
            metadata.set("tokenizer.ggml.add_space_prefix", settings.space_prefix()?.unwrap_or(space_prefix));
            metadata.set("tokenizer.ggml.scores", tokens.iter().map(|token| token.score).collect::<Vec<_>>());
            Framing { bos: true, eos: false }
        }
    };
    metadata.set("tokenizer.ggml.tokens", tokens.iter().map(|token| &token.text).collect::<Vec<_>>());
    metadata
        .set("tokenizer.ggml.token_type", tokens.iter().map(|token| token.kind as i32).collect::<Vec<_>>());
    settings.describe(&tokens, framing.unwrap_or(by_default), metadata)
}

fn check_count(path: &Path, tokens: usize) -> Result<(), Error> {
    if tokens > MAX_TOKENS as usize {
        let problem = format!("the vocabulary has {tokens} tokens, and the limit is {MAX_TOKENS}");
        return Err(Error::invalid(path, problem));
    }
    Ok(())
}

/// Whether the tokenizer puts a special token before a text, and one after it.
#[derive(Clone, Copy)]
struct Framing {
    bos: bool,
    eos: bool,
}

impl Vocabulary {
    /// tokenizer.model has SentencePiece's true scores, so it wins over a tokenizer.json made from it.
    /// Beside a byte-level tokenizer.json, it is a file of another format. It also lacks the list of merges.
    fn read(folder: &Path, json: Option<TokenizerJson>, wants_merges: bool) -> Result<Self, Error> {
        if !json.as_ref().is_some_and(|json| wants_merges || json.is_byte_level())
            && let Some(vocabulary) = sentencepiece::read(&folder.join(SENTENCEPIECE))?
        {
            return Ok(vocabulary);
        }
        let absent = || folder::lacks(folder, format!("there is no {TOKENIZER} and no {SENTENCEPIECE}"));
        json.ok_or_else(absent)?.into_vocabulary(&folder.join(TOKENIZER))
    }

    fn add(&mut self, Added { id, content, special, .. }: Added) {
        let earlier = self.tokens.get(&id);
        if earlier
            .is_some_and(|token| token.text == content && matches!(token.kind, Kind::Unknown | Kind::Byte))
        {
            return;
        }
        let (text, kind) = match self.algorithm {
            _ if special || looks_special(&content) => (content, Kind::Control),
            // A user-defined token is matched and printed literally, so it needs real spaces.
            Algorithm::SentencePiece { .. } => (content.replace('▁', " "), Kind::UserDefined),
            Algorithm::ByteLevel { .. } => (content, Kind::UserDefined),
        };
        self.tokens.insert(id, Token { text, kind, score: earlier.map_or(0.0, |token| token.score) });
    }
}

/// Many tokenizers leave the tokens that frame a turn unmarked, and a user's text could then hold them.
fn looks_special(text: &str) -> bool {
    let frames = [("<|", "|>"), ("<｜", "｜>"), ("<unused", ">")];
    frames.iter().any(|(start, end)| text.starts_with(start) && text.ends_with(end))
        || ["<pad>", "<mask>", "<start_of_turn>", "<end_of_turn>"].contains(&text)
}

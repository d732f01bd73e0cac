//! Says what a file is when it is not a model, and what to do about it.

use crate::{Header, Value};

/// Any of these in an architecture's name makes it a draft head, as in `gemma4-assistant` or `dflash-draft`.
const DRAFT_WORDS: [&str; 8] = ["assistant", "dflash", "draft", "dspark", "eagle", "eagle3", "medusa", "mtp"];

/// A sound GGUF file that only accompanies a model. Each message ends with the next step.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NotAModel {
    /// Changes to a model's weights.
    #[error("this is a LoRA adapter, not a model; name its base model, and give this to --lora")]
    Adapter,
    /// What lets a model take images or sound.
    #[error("this is a multimodal projector, not a model; name its model, and give this file to --mmproj")]
    Projector,
    /// Statistics that guide a quantizer.
    #[error("this is an importance matrix, not a model; name the model that it was measured on")]
    ImportanceMatrix,
    /// Directions that steer a model's activations.
    #[error("this is a control vector, not a model; name the model that it was made for")]
    ControlVector,
    /// A head such as EAGLE's, which proposes tokens from another model's hidden states.
    #[error(
        "this is a draft head for speculative decoding, not a model; name the model that it drafts for, and give this file to --model-draft"
    )]
    DraftHead,
    /// A model's multi-token prediction block, without the model.
    #[error(
        "this is only the MTP block of a model; name the model, and for --mtp a file of it that includes the block"
    )]
    MtpBlock,
    /// `general.type` is this, which is quoted and cut short.
    #[error("this file is of the type {0}, not a model; name the model that it belongs to")]
    Other(String),
}

impl Header {
    /// Fails if this is one of the other things that GGUF is used for. Older files do not state their type, so
    /// their architecture and their tensors count too.
    pub fn check_is_model(&self) -> Result<(), NotAModel> {
        let text = |key: &str| self.get::<&str>(key).ok().flatten();
        let has = |end: &str| self.tensors().iter().any(|tensor| tensor.name().ends_with(end));
        Err(match (text("general.type"), text("general.architecture")) {
            (_, Some("controlvector")) => NotAModel::ControlVector,
            (kind, _) if kind == Some("adapter") || has(".lora_a") => NotAModel::Adapter,
            (Some("mmproj" | "projector"), _) | (_, Some("clip")) => NotAModel::Projector,
            (kind, _) if kind == Some("imatrix") || has(".in_sum2") => NotAModel::ImportanceMatrix,
            (_, Some(architecture)) if self.is_draft_head(architecture) => NotAModel::DraftHead,
            (_, Some(architecture)) if self.is_mtp_block(architecture) => NotAModel::MtpBlock,
            (None | Some("model"), _) => return Ok(()),
            (Some(other), _) => NotAModel::Other(Value::String(other.as_bytes()).to_string()),
        })
    }

    /// New heads appear often, so one is also known by what it says of its target, or by its map to the target's tokens.
    fn is_draft_head(&self, architecture: &str) -> bool {
        let is_of_target =
            |key: &str| key.strip_prefix(architecture).is_some_and(|rest| rest.starts_with(".target_"));
        architecture.split(['-', '_']).any(|word| DRAFT_WORDS.contains(&word))
            || self.metadata().any(|(key, _)| is_of_target(key))
            || self.tensors().iter().any(|tensor| tensor.name() == "d2t")
    }

    /// Such a file has the metadata of the whole model, and none of its ordinary blocks.
    fn is_mtp_block(&self, architecture: &str) -> bool {
        let count = |key: &str| self.get::<u32>(key).ok().flatten().unwrap_or(0);
        let has = |part: &str| self.tensors().iter().any(|tensor| tensor.name().contains(part));
        // In a split model, the first block may be in another shard.
        let lacks_blocks = count("split.count") <= 1 && !has("blk.0.");
        let blocks = count(&format!("{architecture}.block_count"));
        let has_no_others = (1..=count(&format!("{architecture}.nextn_predict_layers"))).contains(&blocks);
        has("nextn.") && (lacks_blocks || has_no_others)
    }
}

/// The most of a file's first bytes that [`foreign`] needs.
pub(crate) const TELLING_BYTES: u64 = 512;

/// What a file that is not GGUF appears to be, from its first bytes.
pub(crate) fn foreign(start: &[u8]) -> &'static str {
    let text = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(start).trim_ascii_start();
    let is_plain = |byte: &u8| !byte.is_ascii_control() || byte.is_ascii_whitespace();
    match start {
        [] => "it is empty; download it again",
        [b'l', b'm', b'g', b'g', ..] | [b'f', b'm', b'g', b'g', ..] | [b't', b'j', b'g', b'g', ..] => {
            "it is in the old GGML format; use a GGUF version of the model"
        }
        [b'a', b'l', b'g', b'g', ..] => {
            "it is a LoRA adapter in the old GGML format; use a GGUF of the model with it merged in"
        }
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => "it looks like safetensors; name the folder that holds it",
        [b'P', b'K', 3, 4, ..] => {
            "it is a zip archive or a PyTorch checkpoint; use a GGUF or the safetensors of the model"
        }
        _ if start.iter().all(|&byte| byte == 0) => {
            "it starts with zeros, as an unfinished download does; finish the download, or start it again"
        }
        _ if text.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer; `git lfs pull` fetches the model itself"
        }
        _ if text.starts_with(b"<") => "it looks like a saved web page; download the model itself",
        _ if start.iter().all(is_plain) => {
            "it is text, such as a server's error message; look at what it says, and download the model itself"
        }
        _ => "it does not start with the bytes \"GGUF\"",
    }
}

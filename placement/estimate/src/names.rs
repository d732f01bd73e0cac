//! What a tensor's name says about it.

use plimsoll_gguf::{Tensor, is_bundled_tensor};

/// Tables of which a token reads one row.
const LOOKUPS: [&str; 4] = ["token_embd", "per_layer_token_embd", "position_embd", "token_types"];
/// The beginnings of the other tensors that are applied before the first block.
const BEFORE_BLOCKS: [&str; 4] = ["token_embd_norm", "per_layer_", "altup_proj", "conv1d"];
const RECURRENT: [&str; 3] = ["ssm_", "shortconv.", "time_mix_"];

/// Where in a model a tensor is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Site {
    /// A table that the input looks tokens up in.
    Lookup,
    /// The rest of the input.
    Input,
    /// RoPE factors, which every block reads.
    Rope,
    /// The block with this index.
    Block(usize),
    /// The output, which also takes whatever is not recognised.
    Output,
    /// A projector or an audio encoder in the same file.
    Bundled,
}

/// The block's index, if there is one, and what follows it: `blk.3.attn_q.weight` gives 3 and `attn_q.weight`.
fn split(name: &str) -> (Option<usize>, &str) {
    let name = name.strip_prefix("enc.").or(name.strip_prefix("dec.")).unwrap_or(name);
    let indexed = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
    indexed.and_then(|(index, rest)| Some((Some(index.parse().ok()?), rest))).unwrap_or((None, name))
}

/// The name without its block and its `.weight` or `.bias`.
pub(crate) fn stem(name: &str) -> &str {
    let rest = split(name).1;
    rest.strip_suffix(".weight").or(rest.strip_suffix(".bias")).unwrap_or(rest)
}

fn starts_with_any(name: &str, beginnings: &[&str]) -> bool {
    beginnings.iter().any(|beginning| name.starts_with(beginning))
}

pub(crate) fn site(name: &str) -> Site {
    match split(name).0 {
        Some(index) => Site::Block(index),
        None if is_bundled_tensor(name) => Site::Bundled,
        None if LOOKUPS.contains(&stem(name)) => Site::Lookup,
        None if starts_with_any(name, &BEFORE_BLOCKS) => Site::Input,
        None if name.starts_with("rope_") => Site::Rope,
        None => Site::Output,
    }
}

pub(crate) fn is_recurrent(name: &str) -> bool {
    starts_with_any(stem(name), &RECURRENT)
}

/// The number of experts in `tensor`, if it is a stack of routed experts' matrices.
pub(crate) fn experts_in(tensor: &Tensor) -> Option<u64> {
    let &[_, _, experts] = tensor.shape() else { return None };
    (tensor.name().ends_with("exps.weight") && tensor.bytes() > 0).then_some(experts)
}

/// What a tensor is for: `embedding`, `attention`, `feed-forward`, `experts`, `recurrent`, `norm`, `output`,
/// `nextn` (the projections and heads of multi-token prediction), `projector` or `other`.
///
/// Routers and shared experts are `feed-forward`, since every token reads them.
pub fn role(tensor_name: &str) -> &'static str {
    let stem = stem(tensor_name);
    let starts = |beginnings: &[&str]| starts_with_any(stem, beginnings);
    match stem {
        _ if starts(&["nextn.", "mtp."]) => "nextn",
        _ if is_bundled_tensor(stem) => "projector",
        _ if stem.contains("norm") || stem.ends_with("_ln") => "norm",
        _ if LOOKUPS.contains(&stem) => "embedding",
        _ if stem.contains("exps") => "experts",
        _ if starts(&RECURRENT) => "recurrent",
        _ if starts(&["attn_", "cross_attn_", "indexer", "rope_"]) => "attention",
        _ if starts(&["ffn", "channel_mix_", "exp_probs_"]) => "feed-forward",
        _ if starts(&["output", "cls", "dense_"]) => "output",
        _ => "other",
    }
}

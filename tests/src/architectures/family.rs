//! The table of families. Each has a file with its tensors, its seeded models and the shapes of its real ones.

use plimsoll_gguf::{Encoding, Metadata, TensorSpec, Value};

use super::{Header, deepseek4, gemma, glm5, inkling2, lfm2, llama, mamba, qwen, qwen4};
use crate::{Shape, Spec};

pub(crate) const FAMILIES: &[Family] = &[
    deepseek4::FAMILY,
    gemma::FAMILY,
    glm5::FAMILY,
    inkling2::FAMILY,
    lfm2::FAMILY,
    llama::FAMILY,
    mamba::GRANITE,
    mamba::NEMOTRON,
    qwen::FAMILY,
    qwen4::FAMILY,
];

/// The encoding that marks a shape's matrices, until they are given their own.
pub(crate) const SHAPE_MATRICES: Encoding = Encoding::F16;

/// `ends` and `block` take their sizes from the keys, by [`Header::size`], so that they serve shapes too.
pub(crate) struct Family {
    /// The values of `general.architecture` that the functions are for.
    pub(super) architectures: &'static [&'static str],
    /// Its part of [`Spec::gallery`].
    pub(crate) models: fn() -> Vec<(String, Spec)>,
    /// Sets a seeded model's keys, after the common ones.
    pub(super) keys: fn(&mut Header<'_>),
    /// Adds the tensors outside the blocks.
    pub(super) ends: fn(&mut Header<'_>),
    /// Adds the tensors of [`Header::block`].
    pub(super) block: fn(&mut Header<'_>),
    pub(crate) shapes: &'static [Shape],
}

/// What an architecture has unless a family names it.
pub(super) const USUAL: Family = Family {
    architectures: &[],
    models: Vec::new,
    keys: |h| h.own_keys(),
    ends: |h| h.ends(),
    block: |h| if h.is("gemma4") { h.gemma4_block(h.block) } else { h.block(h.block) },
    shapes: &[],
};

impl Family {
    pub(super) fn of(architecture: &str) -> &'static Self {
        FAMILIES.iter().find(|family| family.architectures.contains(&architecture)).unwrap_or(&USUAL)
    }
}

/// `base` in this architecture, as it is and with its extras and a tied LM head.
pub(super) fn variants(architecture: &'static str, base: Spec) -> Vec<(String, Spec)> {
    let of = |extras| Spec { architecture, extras, tied: extras, ..base.clone() };
    vec![(architecture.into(), of(false)), (format!("{architecture}-extras"), of(true))]
}

/// Sets keys that are written as `key=value`, with the type that each value looks like. `-` removes one. In a list of
/// integers, `0*3` is three zeros.
///
/// # Panics
/// If one has no `=`, or a list has anything else.
pub fn set_keys(metadata: &mut Metadata, prefix: &str, keys: &str) {
    let run = |item: &str| {
        let (value, count) = item.split_once('*').unwrap_or((item, "1"));
        vec![value.parse::<i32>().unwrap(); count.parse().unwrap()]
    };
    for (key, value) in keys.split_whitespace().map(|entry| entry.split_once('=').unwrap()) {
        let key = format!("{prefix}{key}");
        match (value.parse::<u32>(), value.parse::<f32>(), value.parse::<bool>()) {
            (Ok(count), ..) => metadata.set(key, count),
            (_, Ok(number), _) => metadata.set(key, number),
            (.., Ok(flag)) => metadata.set(key, flag),
            _ if value == "-" => metadata.remove(&key),
            _ => match value.strip_prefix('[').and_then(|list| list.strip_suffix(']')) {
                Some(list) => metadata.set(key, Vec::from_iter(list.split_terminator(',').flat_map(run))),
                None => metadata.set(key, value),
            },
        };
    }
}

/// The header of `shape`, with the keys of `cut` in place of its own.
pub(crate) fn shape_header(shape: &Shape, cut: &str, vocabulary: u32) -> (Metadata, Vec<TensorSpec>) {
    let &Shape { architecture, tied, .. } = shape;
    let blank = Spec { architecture, tied, encoding: SHAPE_MATRICES, ..Spec::llama() };
    let mut stated = Header::new(&blank);
    stated.keys(shape.keys).keys(cut);
    let spec = Spec {
        blocks: stated.size("block_count"),
        width: stated.size("embedding_length"),
        heads: stated.most("attention.head_count"),
        kv_heads: stated.most("attention.head_count_kv"),
        hidden: stated.most("feed_forward_length"),
        experts: stated.size("expert_count"),
        context: stated.size("context_length"),
        ..blank.clone()
    };
    let mut header = Header { vocabulary, metadata: stated.metadata, ..Header::new(&spec) };
    if let stated @ 1.. = header.size("attention.key_length") {
        header.head = stated;
    }
    header.finish()
}

impl Header<'_> {
    /// As [`set_keys`], under the architecture's name.
    pub(super) fn keys(&mut self, keys: &str) -> &mut Self {
        set_keys(&mut self.metadata, &format!("{}.", self.spec.architecture), keys);
        self
    }

    /// A key's number, or its number for each block. True is 1.
    fn sizes(&self, key: &str) -> Vec<u32> {
        let number = |value: Value<'_>| match value {
            Value::Bool(flag) => flag.into(),
            _ => value.to().expect("a count"),
        };
        match self.metadata.get(&format!("{}.{key}", self.spec.architecture)) {
            Some(Value::Array(each)) => each.iter().map(number).collect(),
            other => vec![other.map_or(0, number)],
        }
    }

    /// This block's value of a key, or 0 if there is no such key.
    pub(super) fn size(&self, key: &str) -> u32 {
        let sizes = self.sizes(key);
        sizes[if sizes.len() == 1 { 0 } else { self.block as usize }]
    }

    fn most(&self, key: &str) -> u32 {
        self.sizes(key).into_iter().max().unwrap_or(0)
    }

    /// Gains as wide as the model.
    pub(super) fn norms(&mut self, stems: &[&str]) {
        stems.iter().for_each(|stem| self.weight(stem, &[self.spec.width], false));
    }

    /// A router, with a bias for choosing if `biased`, and SwiGLU experts of `hidden` values.
    pub(super) fn moe(&mut self, hidden: u32, biased: bool) {
        let Spec { width, experts, .. } = *self.spec;
        self.weight("ffn_gate_inp", &[width, experts], false);
        self.ffn("_exps", &[width, hidden, experts], None, false);
        if biased {
            self.tensor("exp_probs_b.bias", &[experts]);
        }
    }

    /// Whether this block is an MTP block. If so, adds what leads into it.
    pub(super) fn mtp_inputs(&mut self) -> bool {
        let is_mtp = self.block + self.size("nextn_predict_layers") >= self.spec.blocks;
        if is_mtp {
            self.weight("nextn.eh_proj", &[2 * self.spec.width, self.spec.width], false);
            self.norms(&["nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"]);
        }
        is_mtp
    }
}

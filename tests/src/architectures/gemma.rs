//! Gemma 2, and Muse Glimmer, which has its four norms in a layer; and the shape of Gemma 3.

use super::Header;
use super::family::{Family, USUAL, variants};
use crate::{Shape, Spec};

pub(super) const FAMILY: Family =
    Family { architectures: &["gemma2", "muse-glimmer"], models, keys, block, shapes: SHAPES, ..USUAL };

/// llama.cpp ties every Gemma 2, and no Muse Glimmer.
fn models() -> Vec<(String, Spec)> {
    let mut all = [variants("gemma2", Spec::llama()), variants("muse-glimmer", Spec::llama())].concat();
    all.iter_mut().for_each(|(_, spec)| spec.tied = spec.architecture == "gemma2");
    all
}

/// The plain Gemma 2 is like the first files, which state no caps and no window.
fn keys(h: &mut Header<'_>) {
    if h.has_extras("gemma2") {
        h.keys("attention.sliding_window=12 attn_logit_softcapping=1.5 final_logit_softcapping=3.0");
    }
    if h.is("muse-glimmer") {
        h.keys("attention.sliding_window=12 logit_scale=0.7 final_logit_softcapping=3.0");
    }
    if h.has_extras("muse-glimmer") {
        let pattern = Vec::from_iter((0..h.spec.blocks).map(|block| block % 3 != 1));
        h.key("attention.sliding_window_pattern", pattern).key("rope.freq_base_swa", 100f32);
    }
}

fn block(h: &mut Header<'_>) {
    let Spec { width, heads, hidden, .. } = *h.spec;
    h.attention();
    if h.is("muse-glimmer") {
        h.weight("attn_gate", &[width, heads * h.head], false);
    }
    h.norms(&["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"]);
    h.ffn("", &[width, hidden], None, false);
}

const SHAPES: &[Shape] = &[
    // Gemma 3 12B, with an LM head of its own.
    Shape {
        name: "12b",
        architecture: "gemma3",
        vocabulary: 262_208,
        tied: false,
        keys: "block_count=48 context_length=131072 embedding_length=3840 feed_forward_length=15360 \
            attention.head_count=16 attention.head_count_kv=8 attention.key_length=256 attention.value_length=256 \
            attention.layer_norm_rms_epsilon=1e-6 attention.sliding_window=1024 rope.freq_base=1e6",
        cut: "block_count=4",
    },
    Shape {
        name: "gemma2-9b",
        architecture: "gemma2",
        vocabulary: 256_000,
        tied: true,
        keys: "block_count=42 context_length=8192 embedding_length=3584 feed_forward_length=14336 \
            attention.head_count=16 attention.head_count_kv=8 attention.key_length=256 attention.value_length=256 \
            attention.layer_norm_rms_epsilon=1e-6 attention.sliding_window=4096 attn_logit_softcapping=50.0 \
            final_logit_softcapping=30.0",
        cut: "block_count=4",
    },
    Shape {
        name: "muse-glimmer-30b",
        architecture: "muse-glimmer",
        vocabulary: 202_048,
        tied: false,
        keys: "block_count=52 context_length=131072 embedding_length=6656 feed_forward_length=19968 \
            attention.head_count=32 attention.head_count_kv=2 attention.key_length=128 attention.value_length=128 \
            attention.layer_norm_rms_epsilon=1e-5 attention.sliding_window=2048 attention.sliding_window_pattern=4 \
            rope.freq_base=5e5 logit_scale=0.196116 final_logit_softcapping=20.0",
        cut: "block_count=2 attention.sliding_window_pattern=2",
    },
];

//! LFM2 with experts.

use super::Header;
use super::family::{Family, USUAL, variants};
use crate::{Shape, Spec};

pub(super) const FAMILY: Family = Family {
    architectures: &["lfm2moe"],
    models: || variants("lfm2moe", Spec::mixtral()),
    keys,
    block,
    shapes: SHAPES,
    ..USUAL
};

fn keys(h: &mut Header<'_>) {
    h.own_keys();
    h.key("expert_gating_func", 2u32).key("expert_feed_forward_length", 64u32);
    h.key("leading_dense_block_count", 1 + u32::from(h.spec.extras));
}

fn block(h: &mut Header<'_>) {
    if h.size("attention.head_count_kv") == 0 {
        h.short_conv()
    } else {
        h.attention()
    }
    h.norms(&["attn_norm", "ffn_norm"]);
    if h.block < h.size("leading_dense_block_count") {
        h.ffn("", &[h.spec.width, h.spec.hidden], None, false);
    } else {
        h.moe(h.size("expert_feed_forward_length"), true);
    }
}

const SHAPES: &[Shape] = &[Shape {
    name: "lfm2-8b-a1b",
    architecture: "lfm2moe",
    vocabulary: 65_536,
    tied: true,
    keys: "block_count=24 context_length=128000 embedding_length=2048 feed_forward_length=7168 \
        attention.head_count=32 attention.head_count_kv=[0*2,8,0*3,8,0*3,8,0*3,8,0*3,8,0*2,8,0*2] \
        attention.layer_norm_rms_epsilon=1e-5 rope.freq_base=1e6 expert_count=32 expert_used_count=4 \
        expert_feed_forward_length=1792 expert_gating_func=2 leading_dense_block_count=2 shortconv.l_cache=3",
    cut: "block_count=4 attention.head_count_kv=[0,0,8,0] leading_dense_block_count=1",
}];

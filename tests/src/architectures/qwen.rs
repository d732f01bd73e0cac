//! Qwen3-Next, and the shapes of Qwen 3 and Qwen 3.5.

use super::Header;
use super::family::{Family, USUAL, variants};
use crate::{Shape, Spec};

pub(super) const FAMILY: Family = Family {
    architectures: &["qwen3next"],
    models: || variants("qwen3next", Spec::mixtral()),
    keys,
    block,
    shapes: SHAPES,
    ..USUAL
};

/// With extras, three value heads share a key head, and the DeltaNet's projections are one, as in the first files.
fn keys(h: &mut Header<'_>) {
    let hidden = h.spec.hidden;
    let rotary = h.head / 4;
    h.key("expert_feed_forward_length", hidden).key("rope.dimension_count", rotary);
    h.keys("expert_shared_feed_forward_length=64 ssm.conv_kernel=4 ssm.state_size=32 ssm.group_count=2");
    h.keys(match h.spec.extras {
        true => "ssm.time_step_rank=6 ssm.inner_size=192 full_attention_interval=2",
        false => "ssm.time_step_rank=4 ssm.inner_size=128",
    });
}

fn block(h: &mut Header<'_>) {
    let Spec { width, extras, .. } = *h.spec;
    if h.mtp_inputs() || (h.block + 1).is_multiple_of(if extras { 2 } else { 4 }) {
        h.attention();
    } else {
        let [channels, inner, heads] = h.delta_rule_sizes();
        if extras {
            h.weight("ssm_in", &[width, channels + inner], false);
        } else {
            h.weight("attn_qkv", &[width, channels], false);
            h.weight("attn_gate", &[width, inner], false);
        }
        h.weight("ssm_ba", &[width, 2 * heads], false);
        h.delta_rule_core();
    }
    h.norms(&["attn_norm", "post_attention_norm"]);
    h.moe(h.size("expert_feed_forward_length"), false);
    h.ffn("_shexp", &[width, h.size("expert_shared_feed_forward_length")], None, false);
    h.weight("ffn_gate_inp_shexp", &[width], false);
}

const SHAPES: &[Shape] = &[
    // Qwen3 4B, with an LM head of its own.
    Shape {
        name: "4b",
        architecture: "qwen3",
        vocabulary: 151_936,
        tied: false,
        keys: "block_count=36 context_length=40960 embedding_length=2560 feed_forward_length=9728 \
            attention.head_count=32 attention.head_count_kv=8 attention.key_length=128 attention.value_length=128 \
            attention.layer_norm_rms_epsilon=1e-6 rope.freq_base=1e6",
        cut: "block_count=4",
    },
    Shape {
        name: "30b-a3b",
        architecture: "qwen3moe",
        vocabulary: 151_936,
        tied: false,
        keys: "block_count=48 context_length=40960 embedding_length=2048 feed_forward_length=768 \
            attention.head_count=32 attention.head_count_kv=4 attention.key_length=128 attention.value_length=128 \
            attention.layer_norm_rms_epsilon=1e-6 rope.freq_base=1e6 \
            expert_count=128 expert_used_count=8 expert_feed_forward_length=768",
        cut: "block_count=4",
    },
    Shape {
        name: "27b",
        architecture: "qwen35",
        vocabulary: 248_320,
        tied: false,
        keys: "block_count=64 context_length=262144 embedding_length=5120 feed_forward_length=17408 \
            attention.head_count=24 attention.head_count_kv=4 attention.key_length=256 attention.value_length=256 \
            attention.layer_norm_rms_epsilon=1e-6 rope.freq_base=1e7 rope.dimension_count=64 \
            rope.dimension_sections=[11,11,10,0] full_attention_interval=4 \
            ssm.conv_kernel=4 ssm.state_size=128 ssm.group_count=16 ssm.time_step_rank=48 ssm.inner_size=6144",
        cut: "block_count=4",
    },
    Shape {
        name: "35b-a3b",
        architecture: "qwen35moe",
        vocabulary: 248_320,
        tied: false,
        keys: "block_count=40 context_length=262144 embedding_length=2048 feed_forward_length=512 \
            attention.head_count=16 attention.head_count_kv=2 attention.key_length=256 attention.value_length=256 \
            attention.layer_norm_rms_epsilon=1e-6 rope.freq_base=1e7 rope.dimension_count=64 \
            rope.dimension_sections=[11,11,10,0] full_attention_interval=4 \
            expert_count=256 expert_used_count=8 expert_feed_forward_length=512 expert_shared_feed_forward_length=512 \
            ssm.conv_kernel=4 ssm.state_size=128 ssm.group_count=16 ssm.time_step_rank=32 ssm.inner_size=4096",
        cut: "block_count=4",
    },
    Shape {
        name: "qwen3-next-80b-a3b",
        architecture: "qwen3next",
        vocabulary: 151_936,
        tied: false,
        keys: "block_count=48 context_length=262144 embedding_length=2048 feed_forward_length=5120 \
            attention.head_count=16 attention.head_count_kv=2 attention.key_length=256 attention.value_length=256 \
            attention.layer_norm_rms_epsilon=1e-6 rope.freq_base=1e7 rope.dimension_count=64 \
            full_attention_interval=4 \
            expert_count=512 expert_used_count=10 expert_feed_forward_length=512 expert_shared_feed_forward_length=512 \
            ssm.conv_kernel=4 ssm.state_size=128 ssm.group_count=16 ssm.time_step_rank=32 ssm.inner_size=4096",
        cut: "block_count=4 expert_count=96",
    },
];

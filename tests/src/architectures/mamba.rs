//! The hybrids of Mamba-2 and attention: Granite 4.0 H and Nemotron-H.

use super::Header;
use super::family::{Family, USUAL, variants};
use crate::{Shape, Spec};

pub(super) const GRANITE: Family = Family {
    architectures: &["granitehybrid"],
    models: granite_models,
    keys: granite_keys,
    block: granite_block,
    shapes: GRANITE_SHAPES,
    ..USUAL
};

pub(super) const NEMOTRON: Family = Family {
    architectures: &["nemotron_h", "nemotron_h_moe"],
    models: nemotron_models,
    keys: nemotron_keys,
    block: nemotron_block,
    shapes: NEMOTRON_SHAPES,
    ..USUAL
};

/// A dense one, and one with experts, a shared expert, RoPE and two groups of Mamba heads.
fn granite_models() -> Vec<(String, Spec)> {
    let mut all = variants("granitehybrid", Spec::mixtral());
    all[0].1.experts = 0;
    all
}

/// With extras, the dense one has biases, and the other has latent experts, whose size and top-k differ by layer.
fn nemotron_models() -> Vec<(String, Spec)> {
    let dense = variants("nemotron_h", Spec { blocks: 5, ..Spec::llama() });
    [dense, variants("nemotron_h_moe", Spec { blocks: 6, ..Spec::mixtral() })].concat()
}

fn granite_keys(h: &mut Header<'_>) {
    let Spec { blocks, width, kv_heads, extras, .. } = *h.spec;
    let kv_heads = Vec::from_iter((0..blocks).map(|block| if block % 3 == 1 { kv_heads } else { 0 }));
    h.key("attention.head_count_kv", kv_heads).key("rope.scaling.finetuned", extras);
    h.keys("embedding_scale=3.0 attention.scale=0.1 residual_scale=0.6 logit_scale=2.0");
    h.keys("ssm.conv_kernel=4 ssm.state_size=32 ssm.time_step_rank=8");
    h.key("ssm.inner_size", 2 * width).key("ssm.group_count", 1 + u32::from(extras));
    h.key("expert_shared_feed_forward_length", if extras { 64u32 } else { 0 });
}

fn granite_block(h: &mut Header<'_>) {
    let Spec { width, hidden, experts, .. } = *h.spec;
    if h.size("attention.head_count_kv") == 0 {
        mamba(h)
    } else {
        h.attention()
    }
    h.norms(&["attn_norm", "ffn_norm"]);
    if experts == 0 {
        return h.ffn("", &[width, hidden], None, false);
    }
    h.moe(hidden, false);
    if let shared @ 1.. = h.size("expert_shared_feed_forward_length") {
        h.ffn("_shexp", &[width, shared], None, false);
    }
}

/// Its blocks are Mamba-2, an FFN and attention in turn.
fn nemotron_keys(h: &mut Header<'_>) {
    let Spec { blocks, kv_heads, hidden, experts, extras, .. } = *h.spec;
    let first_mtp = blocks - h.size("nextn_predict_layers");
    let in_turn = |turn: u32, size: u32| {
        Vec::from_iter(
            (0..blocks).map(|block| if block % 3 == turn || block >= first_mtp { size } else { 0 }),
        )
    };
    h.key("feed_forward_length", in_turn(1, hidden)).key("attention.head_count_kv", in_turn(2, kv_heads));
    h.keys("attention.layer_norm_epsilon=1e-5 rope.scaling.finetuned=false");
    h.keys("ssm.conv_kernel=4 ssm.state_size=16 ssm.time_step_rank=8");
    h.keys(if extras {
        "ssm.inner_size=128 ssm.group_count=4"
    } else {
        "ssm.inner_size=192 ssm.group_count=2"
    });
    if experts > 0 {
        h.key("expert_feed_forward_length", hidden).key("expert_weights_norm", !extras);
        h.keys("expert_shared_feed_forward_length=64 expert_shared_count=1 expert_weights_scale=1.5");
        h.keys("expert_group_count=1 expert_group_used_count=1");
    }
    if h.has_extras("nemotron_h_moe") && blocks > 1 {
        h.key("moe_latent_size", 64u32);
    }
    // llama.cpp's MTP block takes the top-k of the first block, which here would be 0.
    if h.has_extras("nemotron_h_moe") && blocks > 1 && first_mtp == blocks {
        let mut sizes = in_turn(1, hidden);
        let mut used = in_turn(1, 2);
        sizes[1] = 32;
        used[1] = 3;
        h.key("expert_feed_forward_length", sizes).key("expert_used_count", used);
    }
}

fn nemotron_block(h: &mut Header<'_>) {
    h.norms(&["attn_norm"]);
    let attends = h.size("attention.head_count_kv") > 0;
    let hidden = h.size("feed_forward_length");
    if h.mtp_inputs() {
        h.attention();
        h.norms(&["post_attention_norm"]);
        nemotron_moe(h);
    } else if attends {
        h.attention();
    } else if hidden == 0 {
        mamba(h);
    } else if h.spec.experts == 0 {
        ungated_ffn(h, "", &[h.spec.width, hidden], h.spec.extras);
    } else {
        nemotron_moe(h);
    }
}

fn nemotron_moe(h: &mut Header<'_>) {
    let Spec { width, experts, .. } = *h.spec;
    let latent = h.size("moe_latent_size");
    h.weight("ffn_gate_inp", &[width, experts], false);
    h.tensor("exp_probs_b.bias", &[experts]);
    if latent > 0 {
        h.weight("ffn_latent_down", &[width, latent], false);
        h.weight("ffn_latent_up", &[latent, width], false);
    }
    let outer = if latent > 0 { latent } else { width };
    ungated_ffn(h, "_exps", &[outer, h.size("expert_feed_forward_length"), experts], false);
    ungated_ffn(h, "_shexp", &[width, h.size("expert_shared_feed_forward_length")], false);
}

fn ungated_ffn(h: &mut Header<'_>, suffix: &str, shape: &[u32], biased: bool) {
    h.weight(&format!("ffn_up{suffix}"), shape, biased);
    h.weight(&format!("ffn_down{suffix}"), &[&[shape[1], shape[0]], &shape[2..]].concat(), biased);
}

fn mamba(h: &mut Header<'_>) {
    let width = h.spec.width;
    let inner = h.size("ssm.inner_size");
    let heads = h.size("ssm.time_step_rank");
    let groups = h.size("ssm.group_count");
    let channels = inner + 2 * groups * h.size("ssm.state_size");
    h.weight("ssm_in", &[width, inner + channels + heads], false);
    h.weight("ssm_conv1d", &[h.size("ssm.conv_kernel"), channels], true);
    h.tensor("ssm_dt.bias", &[heads]);
    ["ssm_a", "ssm_d"].into_iter().for_each(|name| h.tensor(name, &[1, heads]));
    h.tensor("ssm_norm.weight", &[inner / groups, groups]);
    h.weight("ssm_out", &[inner, width], false);
}

const GRANITE_SHAPES: &[Shape] = &[Shape {
    name: "granite-4-h-tiny",
    architecture: "granitehybrid",
    vocabulary: 100_352,
    tied: true,
    keys: "block_count=40 context_length=1048576 embedding_length=1536 feed_forward_length=512 \
        attention.head_count=12 attention.head_count_kv=[0*5,4,0*9,4,0*9,4,0*9,4,0*4] \
        attention.layer_norm_rms_epsilon=1e-5 rope.freq_base=1e4 rope.dimension_count=128 rope.scaling.finetuned=false \
        attention.scale=0.0078125 embedding_scale=12.0 residual_scale=0.22 logit_scale=6.0 \
        expert_count=64 expert_used_count=6 expert_shared_feed_forward_length=1024 \
        ssm.conv_kernel=4 ssm.state_size=128 ssm.group_count=1 ssm.time_step_rank=48 ssm.inner_size=3072",
    cut: "block_count=6 attention.head_count_kv=[0*4,4,0]",
}];

const NEMOTRON_SHAPES: &[Shape] = &[
    Shape {
        name: "nemotron-nano-9b",
        architecture: "nemotron_h",
        vocabulary: 131_072,
        tied: false,
        keys: "block_count=56 context_length=1048576 embedding_length=4480 attention.head_count=40 \
            attention.head_count_kv=[0*14,8,0*6,8,0*8,8,0*8,8,0*16] \
            feed_forward_length=[0,15680,0,15680,0,15680,0*2,15680,0,15680,0,15680,0*2,15680,0,15680,0,15680,0*2,\
            15680,0,15680,0,15680,0,15680,0*2,15680,0,15680,0,15680,0,15680,0*2,15680,0,15680,0*2,15680,0,15680,\
            0,15680,0,15680,0,15680,0,15680] \
            attention.key_length=128 attention.value_length=128 attention.layer_norm_rms_epsilon=1e-5 \
            attention.layer_norm_epsilon=1e-5 rope.dimension_count=128 rope.scaling.finetuned=false \
            ssm.conv_kernel=4 ssm.state_size=128 ssm.group_count=8 ssm.time_step_rank=128 ssm.inner_size=10240",
        cut: "block_count=6 attention.head_count_kv=[0*3,8,0*2] feed_forward_length=[0,15680,0*2,15680,0]",
    },
    Shape {
        name: "nemotron-3-nano",
        architecture: "nemotron_h_moe",
        vocabulary: 131_072,
        tied: false,
        keys: "block_count=52 context_length=1048576 embedding_length=2688 attention.head_count=32 \
            attention.head_count_kv=[0*5,2,0*6,2,0*6,2,0*6,2,0*6,2,0*8,2,0*9] \
            feed_forward_length=[0,1856,0,1856,0*2,1856,0,1856,0,1856,0*2,1856,0,1856,0,1856,0*2,1856,0,1856,0,\
            1856,0*2,1856,0,1856,0,1856,0*2,1856,0,1856,0,1856,0,1856,0*2,1856,0,1856,0,1856,0,1856,0,1856] \
            attention.key_length=128 attention.value_length=128 attention.layer_norm_rms_epsilon=1e-5 \
            attention.layer_norm_epsilon=1e-5 rope.freq_base=1e4 rope.dimension_count=84 rope.scaling.finetuned=false \
            expert_count=128 expert_used_count=6 expert_group_count=1 expert_group_used_count=1 \
            expert_feed_forward_length=1856 expert_shared_feed_forward_length=3712 expert_shared_count=1 \
            expert_weights_norm=true expert_weights_scale=2.5 \
            ssm.conv_kernel=4 ssm.state_size=128 ssm.group_count=8 ssm.time_step_rank=64 ssm.inner_size=4096",
        cut: "block_count=6 attention.head_count_kv=[0*3,2,0*2] feed_forward_length=[0,1856,0*2,1856,0] \
            expert_count=48",
    },
    // With its MTP block.
    Shape {
        name: "nemotron-3-super",
        architecture: "nemotron_h_moe",
        vocabulary: 131_072,
        tied: false,
        keys: "block_count=89 nextn_predict_layers=1 context_length=1048576 embedding_length=4096 \
            attention.head_count_kv=[0*7,2,0*8,2,0*8,2,0*10,2,0*10,2,0*10,2,0*10,2,0*8,2,0*9,2] \
            feed_forward_length=[0,2688,0,2688,0,2688,0*2,2688,0,2688,0,2688,0,2688,0*2,2688,0,2688,0,2688,0,\
            2688,0*2,2688,0,2688,0,2688,0,2688,0,2688,0*2,2688,0,2688,0,2688,0,2688,0,2688,0*2,2688,0,2688,0,\
            2688,0,2688,0,2688,0*2,2688,0,2688,0,2688,0,2688,0,2688,0*2,2688,0,2688,0,2688,0,2688,0*2,2688,0,\
            2688,0,2688,0,2688,0,2688,2688] \
            attention.head_count=32 attention.key_length=128 attention.value_length=128 \
            attention.layer_norm_rms_epsilon=1e-5 attention.layer_norm_epsilon=1e-5 \
            rope.freq_base=1e4 rope.dimension_count=128 rope.scaling.finetuned=false \
            expert_count=512 expert_used_count=22 expert_group_count=1 expert_group_used_count=1 \
            expert_feed_forward_length=2688 expert_shared_feed_forward_length=5376 expert_shared_count=1 \
            expert_weights_norm=true expert_weights_scale=5.0 moe_latent_size=1024 \
            ssm.conv_kernel=4 ssm.state_size=128 ssm.group_count=8 ssm.time_step_rank=128 ssm.inner_size=8192",
        cut: "block_count=6 nextn_predict_layers=- attention.head_count_kv=[0*3,2,0*2] \
            feed_forward_length=[0,2688,0*2,2688,0] expert_count=64",
    },
];

//! Qwen 3.8 Flash Next.

use plimsoll_gguf::Encoding;

use super::Header;
use super::family::{Family, variants};
use super::streams::INDEXER;
use crate::{Shape, Spec};

pub(super) const FAMILY: Family = Family {
    architectures: &["qwen4exp"],
    models: || variants("qwen4exp", Spec::mixtral()),
    keys,
    ends,
    block,
    shapes: SHAPES,
};

/// Odd blocks have sparse attention. The tests' tokens include the one that parts documents.
fn keys(h: &mut Header<'_>) {
    let Spec { width, hidden, blocks, .. } = *h.spec;
    let rotary = h.head / 2;
    h.key("rope.dimension_count", rotary).keys("rope.dimension_sections=[3,3,2,0] full_attention_interval=2");
    h.keys("ssm.conv_kernel=4 ssm.state_size=32 ssm.inner_size=128 ssm.group_count=2 ssm.time_step_rank=4");
    h.keys("hyper_connection.count=4 hyper_connection.low_rank=32 attention.indexer.top_k=24").keys(INDEXER);
    h.key("attention.compress_ratios", Vec::from_iter((0..blocks).map(|block| 4 * (block % 2))));
    h.key("expert_feed_forward_length", hidden).key("expert_shared_feed_forward_length", hidden);
    h.keys("ple.ngram_size=3 ple.heads_per_ngram=2 ple.head_vocab_sizes=52 ple.conv_kernel=4");
    h.keys("ple.eos_token_id=112 ple.image_token_id=3").key("embedding_length_per_layer_input", width / 4);
    h.key("ple.layers", vec![2 * u32::from(blocks > 2)]);
}

fn ends(h: &mut Header<'_>) {
    let table = [h.spec.width, h.vocabulary];
    let [all, rank] = [h.streams_width(), h.size("hyper_connection.low_rank")];
    h.weight("token_embd", &table, false);
    if !h.spec.tied {
        h.weight("output", &table, false);
    }
    h.weights(&[
        ("output_hc_norm", &[all]),
        ("output_hc_down", &[all, rank]),
        ("output_hc_up", &[rank, all]),
    ]);
    h.ngram_table();
}

/// With extras, matrices that read one input are merged, and the n-gram convolution is in F16.
fn block(h: &mut Header<'_>) {
    let Spec { width, extras, .. } = *h.spec;
    let [all, rank] = [h.streams_width(), h.size("hyper_connection.low_rank")];
    for stem in ["hc_attn", "hc_ffn"] {
        let [norm, up, down, inject, both] =
            ["norm", "up", "down", "inject", "down_inject"].map(|part| format!("{stem}_{part}"));
        h.weights(&[(&norm, &[all]), (&up, &[rank, all])]);
        merged(h, &both, [(&down, rank), (&inject, all / width)], all);
    }
    if h.list("ple.layers").contains(&h.block) {
        h.weights(&[("ple_key", &[width, all]), ("ple_value", &[width, width])]);
        h.weights(&[("ple_norm_key", &[all]), ("ple_norm_query", &[all]), ("ple_norm_conv", &[all])]);
        h.fixed("ple_conv1d.weight", &[4, all], if extras { Encoding::F16 } else { Encoding::F32 });
    }
    if h.size("attention.compress_ratios") == 0 {
        delta_net(h)
    } else {
        sparse_attention(h)
    }
    h.moe_with_shared(false);
    h.weight("ffn_gate_inp_shexp", &[width], false);
}

fn merged(h: &mut Header<'_>, merged: &str, parts: [(&str, u32); 2], columns: u32) {
    match h.spec.extras {
        true => h.weight(merged, &[columns, parts[0].1 + parts[1].1], false),
        false => parts.into_iter().for_each(|(stem, rows)| h.weight(stem, &[columns, rows], false)),
    }
}

fn delta_net(h: &mut Header<'_>) {
    let [size, key_heads, heads] =
        ["ssm.state_size", "ssm.group_count", "ssm.time_step_rank"].map(|key| h.size(key));
    let width = h.spec.width;
    let channels = (2 * key_heads + heads) * size;
    merged(h, "attn_qkv_gate", [("attn_qkv", channels), ("attn_gate", heads * size)], width);
    merged(h, "ssm_beta_alpha", [("ssm_beta", heads), ("ssm_alpha", heads)], width);
    h.weights(&[("ssm_conv1d", &[4, channels]), ("ssm_norm", &[size]), ("ssm_out", &[heads * size, width])]);
    ["ssm_a", "ssm_dt.bias"].into_iter().for_each(|name| h.tensor(name, &[heads]));
}

fn sparse_attention(h: &mut Header<'_>) {
    let [heads, size] = h.indexer();
    let width = h.spec.width;
    let head = h.head;
    let [q, kv] = [h.spec.heads, h.spec.kv_heads].map(|heads| heads * head);
    h.weights(&[("attn_q", &[width, 2 * q]), ("attn_k", &[width, kv]), ("attn_v", &[width, kv])]);
    h.weights(&[("attn_output", &[q, width]), ("attn_q_norm", &[head]), ("attn_k_norm", &[head])]);
    h.weights(&[("indexer.q_proj", &[width, heads * size]), ("indexer.k_proj", &[width, size])]);
    h.weights(&[("indexer.q_norm", &[size]), ("indexer.k_norm", &[size])]);
}

const SHAPES: &[Shape] = &[Shape {
    name: "qwen3.8-flash-next",
    architecture: "qwen4exp",
    vocabulary: 248_320,
    tied: false,
    keys: "block_count=48 context_length=262144 embedding_length=2560 attention.head_count=24 attention.head_count_kv=2 \
        attention.key_length=256 attention.value_length=256 attention.layer_norm_rms_epsilon=1e-6 \
        rope.freq_base=1e7 rope.dimension_count=64 rope.dimension_sections=[11,11,10,0] full_attention_interval=4 \
        expert_count=512 expert_used_count=10 expert_feed_forward_length=640 expert_shared_feed_forward_length=640 \
        ssm.conv_kernel=4 ssm.state_size=128 ssm.inner_size=6144 ssm.group_count=16 ssm.time_step_rank=48 \
        hyper_connection.count=4 hyper_connection.low_rank=320 \
        attention.indexer.head_count=4 attention.indexer.key_length=128 attention.indexer.top_k=2048 \
        attention.compress_ratios=[0*3,4,0*3,4,0*3,4,0*3,4,0*3,4,0*3,4,0*3,4,0*3,4,0*3,4,0*3,4,0*3,4,0*3,4] \
        ple.layers=[1] ple.ngram_size=3 ple.heads_per_ngram=8 ple.head_vocab_sizes=20000000 ple.conv_kernel=4 \
        ple.eos_token_id=2 embedding_length_per_layer_input=160",
    cut: "block_count=4 attention.compress_ratios=[0*3,4] expert_count=48 ple.head_vocab_sizes=50000",
}];

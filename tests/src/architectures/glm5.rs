//! GLM 5 and GLM 5.3 Flash.

use plimsoll_gguf::Encoding;

use super::Header;
use super::family::{Family, USUAL, variants};
use super::streams::{INDEXER, MHC};
use crate::{Shape, Spec};

pub(super) const FAMILY: Family = Family {
    architectures: &["glm-dsa", "glm5-next", "glm5next"],
    models,
    keys,
    block,
    shapes: SHAPES,
    ..USUAL
};

/// llama.cpp does not tie GLM 5.3 Flash.
fn models() -> Vec<(String, Spec)> {
    let mut next = variants("glm5-next", Spec::mixtral());
    next[1].1.tied = false;
    [variants("glm-dsa", Spec { blocks: 3, ..Spec::mixtral() }), next].concat()
}

/// With extras, the last block has no indexer, and decays have no floor.
fn keys(h: &mut Header<'_>) {
    let Spec { hidden, blocks, extras, .. } = *h.spec;
    let is_next = !h.is("glm-dsa");
    let rotary = if is_next { 0 } else { 32 };
    let head = h.head;
    h.key(
        "attention.head_count_kv",
        Vec::from_iter((0..blocks).map(|block| u32::from(!is_next || block % 2 == 1))),
    );
    h.key("attention.key_length", 64 + rotary).key("rope.dimension_count", rotary);
    h.key("attention.key_length_mla", head + rotary).key("attention.value_length_mla", head);
    h.keys("attention.value_length=64 attention.kv_lora_rank=64 attention.q_lora_rank=96");
    h.keys("leading_dense_block_count=1 expert_shared_count=1 expert_gating_func=2 expert_weights_norm=true");
    h.keys("expert_weights_scale=1.5 attention.indexer.top_k=24")
        .keys(INDEXER)
        .key("expert_feed_forward_length", hidden);
    if extras {
        h.key(
            "attention.indexer.types",
            Vec::from_iter((0..blocks).map(|block| block < 2 || block + 1 < blocks)),
        );
    }
    if is_next {
        h.keys("ssm.conv_kernel=4 attention.indexer.kpool=4 attention.indexer.kpool_select_tail=true")
            .keys(MHC);
        h.keys("attention.layer_norm_epsilon=1e-6 swiglu_clamp_exp=1.5").key("kda.head_dim", head.max(32));
        h.key("swiglu_clamp_shexp", vec![1f32; blocks as usize]);
    }
    if is_next && !extras {
        h.key("kda.gate_lower_bound", -0.5f32);
    }
}

fn block(h: &mut Header<'_>) {
    let is_mtp = h.mtp_inputs();
    h.norms(&["attn_norm", "ffn_norm"]);
    if h.size("hyper_connection.count") > 0 && !is_mtp {
        ["hc_attn", "hc_ffn"].into_iter().for_each(|stem| h.mhc(stem, true));
    }
    if h.size("attention.head_count_kv") == 0 {
        kimi_delta_attention(h)
    } else {
        sparse_mla(h, is_mtp)
    }
    match h.block < h.size("leading_dense_block_count") {
        true => h.ffn("", &[h.spec.width, h.spec.hidden], None, false),
        false => h.moe_with_shared(true),
    }
}

fn sparse_mla(h: &mut Header<'_>, is_mtp: bool) {
    let Spec { width, heads, .. } = *h.spec;
    let [rank, latent, key, value] = ["q_lora_rank", "kv_lora_rank", "key_length_mla", "value_length_mla"]
        .map(|key| h.size(&format!("attention.{key}")));
    let rotary = h.size("rope.dimension_count");
    h.weights(&[
        ("attn_q_a", &[width, rank]),
        ("attn_q_a_norm", &[rank]),
        ("attn_q_b", &[rank, heads * key]),
    ]);
    h.weights(&[("attn_kv_a_mqa", &[width, latent + rotary]), ("attn_kv_a_norm", &[latent])]);
    h.weights(&[("attn_k_b", &[key - rotary, latent, heads]), ("attn_v_b", &[latent, value, heads])]);
    h.weight("attn_output", &[heads * value, width], false);
    let is_stated = h.metadata.get(&format!("{}.attention.indexer.types", h.spec.architecture)).is_some();
    if is_stated && !is_mtp && h.size("attention.indexer.types") == 0 {
        return;
    }
    let [heads, size] = h.indexer();
    h.weights(&[("indexer.attn_q_b", &[rank, heads * size]), ("indexer.proj", &[width, heads])]);
    h.weights(&[("indexer.attn_k", &[width, size]), ("indexer.k_norm", &[size])]);
    h.tensor("indexer.k_norm.bias", &[size]);
    if let stride @ 1.. = h.size("attention.indexer.kpool") {
        h.weight("indexer_compressor_gate", &[width, size], false);
        h.fixed("indexer_compressor_ape.weight", &[size, stride], Encoding::F32);
    }
}

fn kimi_delta_attention(h: &mut Header<'_>) {
    let Spec { width, heads, .. } = *h.spec;
    let size = h.size("kda.head_dim");
    let inner = heads * size;
    for part in ["q", "k", "v"] {
        h.weights(&[
            (&format!("attn_{part}"), &[width, inner]),
            (&format!("ssm_conv1d_{part}"), &[4, 1, inner]),
        ]);
    }
    h.weights(&[("ssm_f_a", &[width, size]), ("ssm_f_b", &[size, inner]), ("ssm_beta", &[width, heads])]);
    h.weights(&[("ssm_g_a", &[width, size]), ("ssm_g_b", &[size, inner]), ("ssm_norm", &[size])]);
    h.weight("attn_output", &[inner, width], false);
    h.tensor("ssm_a", &[heads]);
    h.tensor("ssm_dt.bias", &[inner]);
}

const SHAPES: &[Shape] = &[
    Shape {
        name: "glm-5",
        architecture: "glm-dsa",
        vocabulary: 154_880,
        tied: false,
        keys: "block_count=79 nextn_predict_layers=1 context_length=202752 embedding_length=6144 feed_forward_length=12288 \
            attention.head_count=64 attention.head_count_kv=1 attention.key_length=576 attention.value_length=512 \
            attention.key_length_mla=256 attention.value_length_mla=256 attention.q_lora_rank=2048 \
            attention.kv_lora_rank=512 attention.layer_norm_rms_epsilon=1e-5 rope.freq_base=1e6 rope.dimension_count=64 \
            leading_dense_block_count=3 expert_count=256 expert_used_count=8 expert_feed_forward_length=2048 \
            expert_shared_count=1 expert_gating_func=2 expert_weights_norm=true expert_weights_scale=2.5 \
            attention.indexer.head_count=32 attention.indexer.key_length=128 attention.indexer.top_k=2048",
        cut: "block_count=2 nextn_predict_layers=0 leading_dense_block_count=0 expert_count=12",
    },
    Shape {
        name: "glm-5.3-flash",
        architecture: "glm5-next",
        vocabulary: 154_880,
        tied: false,
        keys: "block_count=46 nextn_predict_layers=1 context_length=1048576 embedding_length=4096 feed_forward_length=12288 \
            attention.head_count=64 \
            attention.head_count_kv=[0*3,1,0*3,1,0*3,1,0*3,1,0*3,1,0*3,1,0*3,1,0*3,1,0*3,1,0*3,1,0*3,1,0,1] \
            attention.key_length=512 attention.value_length=512 attention.key_length_mla=256 \
            attention.value_length_mla=256 attention.q_lora_rank=1536 attention.kv_lora_rank=512 \
            attention.layer_norm_rms_epsilon=1e-5 attention.layer_norm_epsilon=1e-6 rope.dimension_count=0 \
            leading_dense_block_count=3 expert_count=288 expert_used_count=8 expert_feed_forward_length=2048 \
            expert_shared_count=1 expert_gating_func=2 expert_weights_norm=true expert_weights_scale=2.5 \
            swiglu_clamp_exp=10.0 ssm.conv_kernel=4 kda.head_dim=128 kda.gate_lower_bound=-5.0 \
            attention.indexer.head_count=32 attention.indexer.key_length=128 attention.indexer.top_k=2048 \
            attention.indexer.kpool=4 attention.indexer.kpool_select_tail=true attention.indexer.index_share_mtp=true \
            hyper_connection.count=4 hyper_connection.sinkhorn_iterations=20 hyper_connection.epsilon=1e-6",
        cut: "block_count=3 nextn_predict_layers=0 attention.head_count_kv=[0*2,1] leading_dense_block_count=0 \
            expert_count=12",
    },
];

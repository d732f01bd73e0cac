//! Inkling 2.

use plimsoll_gguf::Encoding;

use super::Header;
use super::family::{Family, variants};
use crate::{Shape, Spec};

pub(super) const FAMILY: Family =
    Family { architectures: &["inkling2"], models, keys, ends, block, shapes: SHAPES };

/// llama.cpp does not tie it.
fn models() -> Vec<(String, Spec)> {
    let all = variants("inkling2", Spec::mixtral());
    all.into_iter().map(|(name, spec)| (name, Spec { tied: false, ..spec })).collect()
}

/// Even blocks have SWA. With extras they have twice the KV heads, and a router has a bias.
fn keys(h: &mut Header<'_>) {
    let Spec { kv_heads, hidden, blocks, extras, .. } = *h.spec;
    let is_swa = Vec::from_iter((0..blocks).map(|block| block % 2 == 0));
    h.key(
        "attention.head_count_kv",
        Vec::from_iter(is_swa.iter().map(|&swa| kv_heads << u32::from(extras && swa))),
    );
    h.key("attention.sliding_window_pattern", is_swa).key("expert_feed_forward_length", hidden);
    h.keys("attention.sliding_window=12 attention.relative_extent=40 attention.relative_length=16");
    h.keys("attention.relative_clip=4.0 attention.qk_clip=5.0 attention.log_scale_floor=16 attention.log_scale_alpha=0.3");
    h.keys("attn_res.block_size=3 shortconv.l_cache=4 final_logit_softcapping=3.0 expert_weights_scale=1.5");
    h.keys("activation.situ_beta=2.0 activation.situ_linear_beta=3.0");
}

fn ends(h: &mut Header<'_>) {
    let vocabulary = h.vocabulary;
    let table = [h.spec.width, vocabulary + 5];
    h.key("vocab_size", table[1]).key("vocab_size_unpadded", vocabulary);
    h.weights(&[("token_embd", &table), ("output", &table)]);
    h.norms(&["token_embd_norm", "output_norm", "output_res_query"]);
}

fn block(h: &mut Header<'_>) {
    let Spec { width, heads, experts, extras, .. } = *h.spec;
    let [kv_heads, features, window, extent, is_swa] =
        ["head_count_kv", "relative_length", "sliding_window", "relative_extent", "sliding_window_pattern"]
            .map(|key| h.size(&format!("attention.{key}")));
    let is_swa = is_swa == 1;
    let [q, kv] = [heads, kv_heads].map(|heads| heads * h.head);
    h.weights(&[("attn_q", &[width, q]), ("attn_k", &[width, kv]), ("attn_v", &[width, kv])]);
    h.weights(&[("attn_gate", &[width, q]), ("attn_output", &[q, width])]);
    h.weights(&[("attn_rel", &[width, heads * features]), ("attn_sink_proj", &[width, heads])]);
    h.norms(&["ffn_res_query", "ffn_norm"]);
    let mut small = vec![("attn_q_clip", [h.head, heads]), ("attn_rel_clip", [features, heads])];
    small.extend([("attn_k_conv", [4, kv]), ("attn_v_conv", [4, kv]), ("attn_post_conv", [4, width])]);
    small.extend([
        ("ffn_post_conv", [4, width]),
        ("attn_rel_bias", [features, if is_swa { window } else { extent }]),
    ]);
    small.extend((h.block > 0).then_some(("attn_res_query", [width, if is_swa { 1 } else { 3 }])));
    small.iter().for_each(|(stem, shape)| h.fixed(&format!("{stem}.weight"), shape, Encoding::F32));
    if is_swa {
        h.norms(&["attn_norm"]);
    } else {
        h.norms(&["attn_q_inp_norm", "attn_k_inp_norm", "attn_v_inp_norm"]);
        h.weights(&[
            ("attn_k_conv_proj", &[width, 4 * kv_heads]),
            ("attn_v_conv_proj", &[width, 4 * kv_heads]),
        ]);
    }
    h.weight("ffn_gate_inp", &[width, experts], false);
    h.ffn("_exps", &[width, h.size("expert_feed_forward_length"), experts], Some("ffn_gate_up_exps"), false);
    if extras {
        h.tensor("exp_probs_b.bias", &[experts]);
    }
}

const SHAPES: &[Shape] = &[Shape {
    name: "inkling-2",
    architecture: "inkling2",
    vocabulary: 200_058,
    tied: false,
    keys: "block_count=48 context_length=1048576 embedding_length=4608 attention.head_count=48 attention.head_count_kv=8 \
        attention.key_length=128 attention.value_length=128 attention.layer_norm_rms_epsilon=1e-6 \
        attention.sliding_window=1024 attention.sliding_window_pattern=[1*5,0,1*5,0,1*5,0,1*5,0,1*5,0,1*5,0,1*5,0,1*5,0] \
        attention.relative_length=16 attention.relative_extent=1024 attention.relative_clip=8.0 attention.qk_clip=22.627417 \
        attention.log_scale_floor=128000 attention.log_scale_alpha=0.1 attn_res.block_size=6 shortconv.l_cache=4 \
        expert_count=384 expert_used_count=8 expert_feed_forward_length=2304 expert_weights_scale=8.0 \
        activation.situ_beta=4.0 activation.situ_linear_beta=25.0 final_logit_softcapping=30.0",
    cut: "block_count=3 attention.sliding_window_pattern=[1*2,0] expert_count=12",
}];

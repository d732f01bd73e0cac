//! Muse Glimmer: three SWA layers with RoPE to each full one without, a sigmoid gate on the heads' results, and an
//! RMSNorm after the embedding and after each sublayer.

use plimsoll_backend_api::graph::{Activation, Op, ValueId};

use super::{Architecture, DECODER};
use crate::Result;
use crate::blocks::{Gqa, attention_sublayer, dense_ffn, residual, rms_norm, token_embeddings};
use crate::builder::Builder;
use crate::params::Params;
use crate::rope::Rope;

pub(super) const MUSE_GLIMMER: Architecture = Architecture { configure, input, block, ..DECODER };

/// The epsilon of the norms after the sublayers, which no key states.
const POST_NORM_EPSILON: f32 = 1e-8;

fn configure(params: &mut Params<'_>) -> Result<()> {
    let keys = params.keys;
    // Granite divides by this key, and Muse Glimmer multiplies.
    params.logit_scale = keys.factor("logit_scale")?.unwrap_or(1.0);
    params.rope_neox = false;
    keys.get("attention.sliding_window", None, 1..=u32::MAX)?;
    params.read_swa(4, None, Some(Rope::read(keys, params.key_size, keys.factor("rope.freq_base_swa")?)?))
}

fn input(b: &mut Builder<'_>) -> Result<ValueId> {
    let x = token_embeddings(b)?;
    b.op(Op::RmsNorm { x, group: b.params.width, gains: None, epsilon: b.params.epsilon })
}

fn block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let x = attention_sublayer(b, x, attention)?;
    let normed = rms_norm(b, x, "ffn_norm")?;
    let change = dense_ffn(b, normed).and_then(|parts| b.sum(parts))?;
    let change = post_norm(b, change, "post_ffw_norm")?;
    residual(b, x, change)
}

fn attention(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let gqa = Gqa::read(b)?;
    let is_swa = gqa.window.is_some();
    let gqa = gqa.with_rope_pattern(b, is_swa)?;
    let weights = gqa.qkv_weights(b, gqa.key_size)?;
    let to_gate = b.matrix("attn_gate", b.params.width, gqa.heads * gqa.value_size, 0)?;
    let change = gqa.each_shard(b, |b, shard| {
        let gate = shard.project(b, x, &to_gate)?;
        let up = Some(shard.usual_heads(b, x, &weights)?);
        b.op(Op::Gate { gate, up, activation: Activation::Sigmoid })
    })?;
    post_norm(b, change, "post_attention_norm")
}

fn post_norm(b: &mut Builder<'_>, x: ValueId, stem: &str) -> Result<ValueId> {
    let group = b.params.width;
    let gains = Some(b.table(&b.name(stem, "weight"), &[group], false)?);
    b.op(Op::RmsNorm { x, group, gains, epsilon: POST_NORM_EPSILON })
}

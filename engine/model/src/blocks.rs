//! The pieces that architectures are made of.

use plimsoll_backend_api::graph::{Op, ValueId};

use crate::builder::Builder;
use crate::params::Params;
use crate::{Error, Result};

pub(crate) const EMBEDDING: &str = "token_embd.weight";
const OUTPUT: &str = "output.weight";
const ROPE_FACTORS: &str = "rope_freqs.weight";

pub(crate) fn embed(b: &mut Builder<'_>) -> Result<ValueId> {
    let table = b.table(EMBEDDING, &[b.params.width, b.params.vocabulary], !b.has(OUTPUT))?;
    b.op(Op::Embed { table, scale: b.params.embedding_scale })
}

pub(crate) fn logits(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let x = norm(b, x, "output_norm")?;
    let matrix = b.matrix(
        if b.has(OUTPUT) { "output" } else { "token_embd" },
        b.params.width,
        b.params.vocabulary,
        0,
    )?;
    b.multiply(x, matrix, b.params.logit_scale)
}

pub(crate) fn norm(b: &mut Builder<'_>, x: ValueId, stem: &str) -> Result<ValueId> {
    let gains = b.table(&b.name(stem, "weight"), &[b.params.width], false)?;
    b.op(Op::RmsNorm { x, gains, epsilon: b.params.epsilon })
}

pub(crate) fn residual(b: &mut Builder<'_>, x: ValueId, change: ValueId) -> Result<ValueId> {
    b.op(Op::Add { a: x, b: change, scale: b.params.residual_scale })
}

/// After the last block's attention no token needs another, so only the rows whose logits are wanted go on.
pub(crate) fn narrow_if_last(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    if b.layer == Some(b.params.blocks - 1) { b.op(Op::Pick { x }) } else { Ok(x) }
}

fn rope(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let Params { key_size: head_size, rotated, rope_base: base, position_scale, .. } = *b.params;
    let factors = b.has(ROPE_FACTORS).then(|| b.table(ROPE_FACTORS, &[rotated / 2], false)).transpose()?;
    b.op(Op::Rope { x, head_size, rotated, base, position_scale, halves: false, factors })
}

/// Grouped-query attention with rope. Tensor parallelism divides its KV heads.
pub(crate) fn attention(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let Params { width, heads, kv_heads, key_size, value_size, attention_scale: scale, .. } = *b.params;
    if !heads.is_multiple_of(kv_heads) {
        return Err(Error::Feature(format!("sharing {kv_heads} KV heads among {heads} heads")));
    }
    let group = heads / kv_heads;
    let to_q = b.matrix("attn_q", width, heads * key_size, 0)?;
    let to_k = b.matrix("attn_k", width, kv_heads * key_size, 0)?;
    let to_v = b.matrix("attn_v", width, kv_heads * value_size, 0)?;
    let output = b.matrix("attn_output", heads * value_size, width, 0)?;
    b.divided(kv_heads, output.column_step(group * value_size), |b, own| {
        let q = b.project(x, to_q.rows(own, group * key_size), None)?;
        let k = b.project(x, to_k.rows(own, key_size), None)?;
        let v = Some(b.project(x, to_v.rows(own, value_size), None)?);
        let (q, k) = (rope(b, q)?, rope(b, k)?);
        let keys = b.paged_cache(b.options.keys, own.len() as u32, key_size)?;
        let values = Some(b.paged_cache(b.options.values, own.len() as u32, value_size)?);
        let mixed = b.op(Op::Attention { q, k, v, keys, values, value_size, scale, window: None })?;
        b.project(mixed, output.columns(own, group * value_size), None)
    })
}

/// A gated feed-forward network over the tensors `ffn_gate`, `ffn_up` and `ffn_down`, each with `suffix`.
pub(crate) fn feed_forward(b: &mut Builder<'_>, x: ValueId, suffix: &str, hidden: u32) -> Result<ValueId> {
    gated(b, x, suffix, hidden, None)
}

/// A softmax router, and the weighted sum of the experts that it chooses.
pub(crate) fn experts(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let logits = b.project(x, b.matrix("ffn_gate_inp", b.params.width, b.params.experts, 0)?, None)?;
    let choices = b.op(Op::Route { logits, count: b.params.experts_used, normalize: true })?;
    gated(b, x, "_exps", b.params.hidden, Some(choices))
}

/// Tensor parallelism divides the hidden columns.
fn gated(
    b: &mut Builder<'_>,
    x: ValueId,
    suffix: &str,
    hidden: u32,
    choices: Option<ValueId>,
) -> Result<ValueId> {
    let (width, experts) = (b.params.width, choices.map_or(0, |_| b.params.experts));
    let gate = b.matrix(&format!("ffn_gate{suffix}"), width, hidden, experts)?;
    let up = b.matrix(&format!("ffn_up{suffix}"), width, hidden, experts)?;
    let down = b.matrix(&format!("ffn_down{suffix}"), hidden, width, experts)?;
    b.divided(hidden, down.column_step(1), |b, own| {
        let (gate, up) = (b.project(x, gate.rows(own, 1), choices)?, b.project(x, up.rows(own, 1), choices)?);
        let hidden = b.op(Op::SwiGlu { gate, up })?;
        let x = b.project(hidden, down.columns(own, 1), choices)?;
        choices.map_or(Ok(x), |choices| b.op(Op::Mix { x, choices }))
    })
}

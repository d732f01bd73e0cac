//! Qwen3-Next: the layers that Qwen 3.5 kept, with the Gated DeltaNet's weights in another order.
//!
//! A key head serves consecutive value heads, and fused projections have the rows of each key head together. Tensor
//! parallelism splits the key heads.

use std::ops::Range;

use plimsoll_backend_api::graph::{Activation, Op, ValueId};

use super::Architecture;
use super::qwen35::{QWEN35, attention_block, is_recurrent};
use crate::Result;
use crate::blocks::{DeltaRule, attention_sublayer, ffn_sublayer};
use crate::builder::Builder;

pub(super) const QWEN3_NEXT: Architecture = Architecture { block, ..QWEN35 };

fn block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    if !is_recurrent(b)? {
        return attention_block(b, x);
    }
    let x = attention_sublayer(b, x, delta_net)?;
    ffn_sublayer(b, x)
}

fn delta_net(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let rule = DeltaRule::read(b, Activation::Silu)?;
    let DeltaRule { size, key_heads, heads, .. } = rule;
    if !heads.is_multiple_of(key_heads) {
        return Err(b.params.keys.wrong("ssm.time_step_rank", heads, format!("a multiple of {key_heads}")));
    }
    let ratio = heads / key_heads;
    let parts = b.sharded(key_heads, rule.output.column_step(ratio * size), |b, own| {
        let values = own.start * ratio..own.end * ratio;
        let [qkv, gate] = convolved_and_gate(b, x, &rule, own)?;
        let [strength, decay] = strength_and_decay(b, x, &rule, own)?;
        // The op's value head `h` uses key head `h mod key_heads`, so each is given a copy of its own.
        let groups = 2 * own.len() as u32;
        let qk = b.columns(qkv, 0..groups * size)?;
        let v = b.columns(qkv, groups * size..b.shape(qkv).width)?;
        let qk = (1..ratio).try_fold(qk, |a, _| b.op(Op::Join { a, b: qk, groups }))?;
        let qkv = b.op(Op::Join { a: qk, b: v, groups: 1 })?;
        rule.apply(b, [qkv, gate, decay, strength], &values, values.len() as u32)
    })?;
    b.sum(parts)
}

/// The convolved queries, keys and values of the key heads `own`, and the gate of their output.
fn convolved_and_gate(
    b: &mut Builder<'_>,
    x: ValueId,
    rule: &DeltaRule,
    own: &Range<u32>,
) -> Result<[ValueId; 2]> {
    let DeltaRule { size, key_heads, heads, .. } = *rule;
    let width = b.params.width;
    let is_whole = own.len() as u32 == key_heads;
    let values = heads / key_heads * size;
    // Where the queries, the keys and the values start among the channels, and how many each key head has.
    let runs = [(0, size), (key_heads * size, size), (2 * key_heads * size, values)];
    let channels = runs.map(|(first, unit)| first + own.start * unit..first + own.end * unit);
    let mut raw = Vec::new();
    let gate = if b.has(&b.name("ssm_in", "weight")) {
        // The first files have one matrix, with a key head's query, key, values and gates together.
        let group = 2 * (size + values);
        let all = b.project(x, b.matrix("ssm_in", width, key_heads * group, 0)?.rows(own, group), None)?;
        for (start, len) in [(0, size), (size, size), (2 * size, values)] {
            raw.push(b.op(Op::Slice { x: all, group, start, len })?);
        }
        if is_whole {
            raw = vec![join(b, &raw)?];
        }
        b.op(Op::Slice { x: all, group, start: group - values, len: values })?
    } else {
        let to_qkv = b.matrix("attn_qkv", width, (2 * key_heads + heads) * size, 0)?;
        let shards =
            if is_whole { vec![to_qkv] } else { channels.iter().map(|own| to_qkv.rows(own, 1)).collect() };
        for weights in shards {
            raw.push(b.project(x, weights, None)?);
        }
        b.project(x, b.matrix("attn_gate", width, heads * size, 0)?.rows(own, values), None)?
    };
    let convolved =
        raw.into_iter().zip(channels).map(|(raw, own)| rule.convolution.activated(b, raw, own.start));
    let convolved = convolved.collect::<Result<Vec<_>>>()?;
    Ok([join(b, &convolved)?, gate])
}

/// One matrix has each key head's strengths and then its decays.
fn strength_and_decay(
    b: &mut Builder<'_>,
    x: ValueId,
    rule: &DeltaRule,
    own: &Range<u32>,
) -> Result<[ValueId; 2]> {
    let len = rule.heads / rule.key_heads;
    let group = 2 * len;
    let weights = b.matrix("ssm_ba", b.params.width, 2 * rule.heads, 0)?;
    let both = b.project(x, weights.rows(own, group), None)?;
    let strength = b.op(Op::Slice { x: both, group, start: 0, len })?;
    let decay = b.op(Op::Slice { x: both, group, start: len, len })?;
    // No op adds a vector alone, so the decays' bias is that of a small matmul whose product is scaled to nothing.
    let bias = b.tensor(&b.name("ssm_dt", "bias"), &[rule.heads])?;
    let bias = b.project_scaled(x, weights.with_bias(bias).rows(own, len), 0.0)?;
    Ok([strength, b.op(Op::Add { a: decay, b: bias, scale: 1.0 })?])
}

fn join(b: &mut Builder<'_>, parts: &[ValueId]) -> Result<ValueId> {
    parts[1..].iter().try_fold(parts[0], |a, &next| b.op(Op::Join { a, b: next, groups: 1 }))
}

//! Grouped-query attention. Tensor parallelism divides its KV heads.

use plimsoll_backend_api::graph::{Activation, Op, ValueId};

use super::norm_groups;
use crate::builder::Builder;
use crate::params::{MOST_HEADS, Params};
use crate::rope::{Rope, original_context};
use crate::{Error, Result};

pub(crate) fn attention(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let Params { width, attention_scale: scale, gated_attention, normed_values, epsilon, .. } = *b.params;
    let windowed = b.params.window.as_ref().filter(|window| window.layers[b.layer.unwrap_or(0) as usize]);
    let own_size = windowed.and_then(|window| window.head_size);
    let (key_size, value_size) =
        (own_size.unwrap_or(b.params.key_size), own_size.unwrap_or(b.params.value_size));
    let heads = b.count("attention.head_count", None, 1..=MOST_HEADS)?;
    let kv_heads = b.count("attention.head_count_kv", Some(heads), 1..=heads)?;
    if !heads.is_multiple_of(kv_heads) {
        return Err(Error::Feature(format!("sharing {kv_heads} KV heads among {heads} heads")));
    }
    let (group, query_size) = (heads / kv_heads, key_size + if gated_attention { value_size } else { 0 });
    let [q, k, v] =
        [("attn_q", heads * query_size), ("attn_k", kv_heads * key_size), ("attn_v", kv_heads * value_size)];
    let ([to_q, to_k], to_v) = if normed_values && !b.has(&b.name("attn_v", "weight")) {
        (b.matrices("attn_qkv", [q, k], width, 0)?, None)
    } else {
        b.matrices("attn_qkv", [q, k, v], width, 0).map(|[q, k, v]| ([q, k], Some(v)))?
    };
    let output = b.matrix("attn_output", heads * value_size, width, 0)?;
    let window = windowed.map(|window| window.positions);
    let rope = windowed.map(|window| &window.rope).or(b.params.rope.as_ref());
    // Long rope has a second set of factors, for a context past the original one.
    let long = b.options.context.unwrap_or(b.params.trained_context) > original_context(b.params.keys)?;
    let names =
        ["rope_freqs.weight", if long { "rope_factors_long.weight" } else { "rope_factors_short.weight" }];
    let factors = names.into_iter().find(|name| window.is_none() && b.has(name));
    let prepare = |b: &mut Builder<'_>, x: ValueId, norm: &str| {
        let x = if b.has(&b.name(norm, "weight")) { norm_groups(b, x, norm, key_size)? } else { x };
        rotate(b, x, key_size, rope, factors)
    };

    b.divided(kv_heads, output.column_step(group * value_size), |b, own| {
        let queries = b.project(x, to_q.rows(own, group * query_size), None)?;
        let k = b.project(x, to_k.rows(own, key_size), None)?;
        let v = to_v.as_ref().map_or(Ok(k), |to_v| b.project(x, to_v.rows(own, value_size), None))?;
        let v = Some(if normed_values {
            b.op(Op::RmsNorm { x: v, group: value_size, gains: None, epsilon })?
        } else {
            v
        });
        let slice = |start: u32, len: u32| Op::Slice { x: queries, group: query_size, start, len };
        let q = if gated_attention { b.op(slice(0, key_size))? } else { queries };
        let (mut q, k) = (prepare(b, q, "attn_q_norm")?, prepare(b, k, "attn_k_norm")?);
        if let Some((growth, period)) = b.params.temperature {
            q = b.op(Op::Temperature { x: q, growth, period })?;
        }

        let (pool, count) = (window.is_some().into(), own.len() as u32);
        let keys = b.paged_cache(pool, b.options.keys, count, key_size)?;
        let values = Some(b.paged_cache(pool, b.options.values, count, value_size)?);
        let sinks =
            b.optional_vector(&b.name("attn_sinks", "weight"), heads, own.start * group..own.end * group)?;
        let mut mixed = b.op(Op::Attention { q, k, v, keys, values, value_size, scale, window, sinks })?;
        if gated_attention {
            let gate = b.op(slice(key_size, value_size))?;
            mixed = b.op(Op::Gate { gate, up: Some(mixed), activation: Activation::Sigmoid })?;
        }
        b.project(mixed, output.columns(own, group * value_size), None)
    })
}

/// Turns each head by its token's position, unless there is no `rope`. `factors` names the tensor of divisors.
pub(crate) fn rotate(
    b: &mut Builder<'_>,
    x: ValueId,
    head_size: u32,
    rope: Option<&Rope>,
    factors: Option<&str>,
) -> Result<ValueId> {
    let Some(Rope { frequencies, magnitude }) = rope.cloned() else { return Ok(x) };
    let factors = factors.map(|name| b.table(name, &[frequencies.len() as u32], false)).transpose()?;
    b.op(Op::Rope { x, head_size, frequencies, halves: b.params.rope_halves, factors, magnitude })
}

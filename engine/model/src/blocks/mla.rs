//! Multi-head latent attention (MLA), whose cache holds one latent vector for each token.
//!
//! Each head's key and value up-projections are absorbed into its query and its output, so they are never applied to
//! the cache. Tensor parallelism does not split MLA.
//!
//! Older files have the two up-projections as one matrix, which cannot be absorbed. They cache every head in full.

use plimsoll_backend_api::graph::{Cache, MAX_DIMENSION, Op, ValueId};

use super::{Selection, apply_rope, rms_norm_groups};
use crate::Result;
use crate::builder::Builder;
use crate::params::{MOST_HEADS, Params};

/// `select` is given what the queries are projected from. It makes the attention sparse, if it gives a selection.
pub(crate) fn mla(
    b: &mut Builder<'_>,
    x: ValueId,
    select: impl FnOnce(&mut Builder<'_>, ValueId) -> Result<Option<Selection>>,
) -> Result<ValueId> {
    let Params { keys, width, key_size, value_size, attention_scale: scale, .. } = *b.params;
    let heads = b.count("attention.head_count", None, 1..=MOST_HEADS)?;
    let latent = keys.get("attention.kv_lora_rank", None, 1..=MOST_HEADS)?;
    let rotary = keys.get("rope.dimension_count", None, 0..=key_size - 1)?;
    // The dimensions of a head that RoPE leaves alone.
    let nope = key_size - rotary;
    let rope = b.params.rope.as_ref();
    let absorbed = keys.find::<u32>("attention.key_length_mla")?.is_some();
    let each = absorbed.then(|| b.op(Op::Heads { count: heads })).transpose()?;

    let is_direct = b.has(&b.name("attn_q", "weight"));
    let for_queries = if is_direct { x } else { low_rank_queries(b, x)? };
    let queries = b.linear(for_queries, if is_direct { "attn_q" } else { "attn_q_b" }, heads * key_size)?;
    let mut q = queries;
    if rotary > 0 {
        q = b.op(Op::Slice { x: queries, group: key_size, start: 0, len: nope })?;
    }
    if absorbed {
        q = b.project(q, b.matrix("attn_k_b", nope, latent, heads)?.for_heads(), each)?;
    }
    if rotary > 0 {
        let q_rope = b.op(Op::Slice { x: queries, group: key_size, start: nope, len: rotary })?;
        let q_rope = apply_rope(b, q_rope, rotary, rope, None)?;
        q = b.op(Op::Join { a: q, b: q_rope, groups: heads })?;
    }
    if let Some(growth) = keys.factor("attention.temperature_scale")? {
        let period = keys.get("attention.temperature_length", None, 1..=u32::MAX)?;
        q = b.op(Op::Temperature { x: q, growth, period })?;
    }

    let to_kv = b.matrix("attn_kv_a_mqa", width, latent + rotary, 0)?;
    let low = b.project(x, to_kv.rows(&(0..latent), 1), None)?;
    let low = rms_norm_groups(b, low, "attn_kv_a_norm", latent)?;
    // Puts the rotary key, which all heads share, after each of `count` heads.
    let with_rope = |b: &mut Builder<'_>, k: ValueId, count: u32| {
        if rotary == 0 {
            return Ok(k);
        }
        let k_rope = b.project(x, to_kv.rows(&(latent..latent + rotary), 1), None)?;
        let k_rope = apply_rope(b, k_rope, rotary, rope, None)?;
        let k_rope = repeat(b, k_rope, count)?;
        b.op(Op::Join { a: k, b: k_rope, groups: count })
    };
    let (k, v, keys, values) = if absorbed {
        (with_rope(b, low, 1)?, None, Cache::paged(0, b.options.keys, 1, latent + rotary), None)
    } else {
        let group = nope + value_size;
        let both = b.linear(low, "attn_kv_b", heads * group)?;
        let k = b.op(Op::Slice { x: both, group, start: 0, len: nope })?;
        let v = b.op(Op::Slice { x: both, group, start: nope, len: value_size })?;
        let values = Cache::paged(0, b.options.values, heads, value_size);
        (with_rope(b, k, heads)?, Some(v), Cache::paged(0, b.options.keys, heads, key_size), Some(values))
    };
    let selection = select(b, for_queries)?;
    let keys = b.paged_cache(keys, None)?;
    let values = values.map(|cache| b.paged_cache(cache, None)).transpose()?;
    let size = if absorbed { latent } else { value_size };
    let dense = Op::Attention {
        q,
        k,
        v,
        keys,
        values,
        value_size: size,
        scale,
        window: None,
        sinks: None,
        ahead: None,
    };
    let mut attended = b.op(selection.map_or(Ok(dense.clone()), |selection| selection.restrict(dense))?)?;
    if absorbed {
        attended = b.project(attended, b.matrix("attn_v_b", latent, value_size, heads)?.for_heads(), each)?;
    }
    b.project(attended, b.matrix("attn_output", heads * value_size, width, 0)?, None)
}

/// The first of the queries' two projections, and the RMSNorm between them.
pub(crate) fn low_rank_queries(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let rank = b.params.keys.get("attention.q_lora_rank", None, 1..=MAX_DIMENSION)?;
    let low = b.linear(x, "attn_q_a", rank)?;
    rms_norm_groups(b, low, "attn_q_a_norm", rank)
}

/// Each row `count` times over.
fn repeat(b: &mut Builder<'_>, x: ValueId, count: u32) -> Result<ValueId> {
    if count == 1 {
        return Ok(x);
    }
    let half = repeat(b, x, count / 2)?;
    let even = b.op(Op::Join { a: half, b: half, groups: 1 })?;
    if count.is_multiple_of(2) { Ok(even) } else { b.op(Op::Join { a: even, b: x, groups: 1 }) }
}

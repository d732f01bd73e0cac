//! DeepSeek V2 and V3: attention over one latent vector for each token, which is all that the cache holds.
//!
//! Each head's matrices for keys and values are applied to its query and to its result, so they are never applied
//! to the past. Tensor parallelism does not divide this attention.
//!
//! Older files have those matrices as one, which cannot be applied that way round. They cache every head in full.

use plimsoll_backend_api::graph::{Cache, MAX_DIMENSION, Op, ValueId};

use crate::Result;
use crate::blocks::{feed_forward, mix_tokens, norm_groups, rotate};
use crate::builder::Builder;
use crate::params::{MOST_HEADS, Params};
use crate::rope::scale;

/// GLM-4.7-Flash routes by sigmoid, and its first files did not say so.
const GLM_VOCABULARY: u32 = 154_880;

pub(super) fn tune(params: &mut Params<'_>) -> Result<()> {
    let keys = params.keys;
    params.key_size = keys.get("attention.key_length_mla", Some(params.key_size), 2..=MOST_HEADS)?;
    params.value_size = keys.get("attention.value_length_mla", Some(params.value_size), 1..=MOST_HEADS)?;
    params.rope_halves = false;
    if let Some(growth) = keys.factor("attention.temperature_scale")? {
        params.temperature = Some((growth, keys.get("attention.temperature_length", None, 1..=u32::MAX)?));
    }
    // YaRN's gain goes on all of each score here, and not on the turned part alone.
    if let Some(rope) = &mut params.rope {
        let stated = keys.factor("rope.scaling.yarn_log_multiplier")?;
        if stated.is_some() {
            rope.magnitude = keys.factor("rope.scaling.attn_factor")?.unwrap_or(1.0);
        }
        let gain = 1.0 + stated.unwrap_or(0.0) * scale(keys)?.ln();
        params.attention_scale = (rope.magnitude * gain).powi(2) / (params.key_size as f32).sqrt();
    }
    params.sigmoid_routing = params.vocabulary == GLM_VOCABULARY;
    params.normalized_routing = false;
    Ok(())
}

pub(super) fn block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let x = mix_tokens(b, x, latent_attention)?;
    feed_forward(b, x)
}

fn latent_attention(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let Params { keys, width, key_size, value_size, attention_scale: scale, .. } = *b.params;
    let heads = b.count("attention.head_count", None, 1..=MOST_HEADS)?;
    let latent = keys.get("attention.kv_lora_rank", None, 1..=MOST_HEADS)?;
    let turned = keys.get("rope.dimension_count", None, 2..=key_size - 1)?;
    let (plain, rope) = (key_size - turned, b.params.rope.as_ref());
    let split = keys.find::<u32>("attention.key_length_mla")?.is_some();
    let each = split.then(|| b.op(Op::Heads { count: heads })).transpose()?;

    let queries = queries(b, x, heads * key_size)?;
    let mut q = b.op(Op::Slice { x: queries, group: key_size, start: 0, len: plain })?;
    if split {
        q = b.project(q, b.matrix("attn_k_b", plain, latent, heads)?.for_heads(), each)?;
    }
    let q_turned = b.op(Op::Slice { x: queries, group: key_size, start: plain, len: turned })?;
    let q_turned = rotate(b, q_turned, turned, rope, None)?;
    q = b.op(Op::Join { a: q, b: q_turned, groups: heads })?;
    if let Some((growth, period)) = b.params.temperature {
        q = b.op(Op::Temperature { x: q, growth, period })?;
    }

    let to_kv = b.matrix("attn_kv_a_mqa", width, latent + turned, 0)?;
    let low = b.project(x, to_kv.rows(&(0..latent), 1), None)?;
    let low = norm_groups(b, low, "attn_kv_a_norm", latent)?;
    let k_turned = b.project(x, to_kv.rows(&(latent..latent + turned), 1), None)?;
    let k_turned = rotate(b, k_turned, turned, rope, None)?;

    let (window, sinks) = (None, None);
    let mixed = if split {
        let k = b.op(Op::Join { a: low, b: k_turned, groups: 1 })?;
        let keys = b.paged_cache(Cache::paged(0, b.options.keys, 1, latent + turned), None)?;
        let mixed = b.op(Op::Attention {
            q,
            k,
            v: None,
            keys,
            values: None,
            value_size: latent,
            scale,
            window,
            sinks,
            ahead: None,
        })?;
        b.project(mixed, b.matrix("attn_v_b", latent, value_size, heads)?.for_heads(), each)?
    } else {
        let group = plain + value_size;
        let both = b.project(low, b.matrix("attn_kv_b", latent, heads * group, 0)?, None)?;
        let k = b.op(Op::Slice { x: both, group, start: 0, len: plain })?;
        let v = Some(b.op(Op::Slice { x: both, group, start: plain, len: value_size })?);
        let k_turned = repeat(b, k_turned, heads)?;
        let k = b.op(Op::Join { a: k, b: k_turned, groups: heads })?;
        let keys = b.paged_cache(Cache::paged(0, b.options.keys, heads, key_size), None)?;
        let values = Some(b.paged_cache(Cache::paged(0, b.options.values, heads, value_size), None)?);
        b.op(Op::Attention { q, k, v, keys, values, value_size, scale, window, sinks, ahead: None })?
    };
    b.project(mixed, b.matrix("attn_output", heads * value_size, width, 0)?, None)
}

/// The queries come from one matrix, or from two with a norm between them.
fn queries(b: &mut Builder<'_>, x: ValueId, height: u32) -> Result<ValueId> {
    let width = b.params.width;
    if b.has(&b.name("attn_q", "weight")) {
        return b.project(x, b.matrix("attn_q", width, height, 0)?, None);
    }
    let rank = b.params.keys.get("attention.q_lora_rank", None, 1..=MAX_DIMENSION)?;
    let low = b.project(x, b.matrix("attn_q_a", width, rank, 0)?, None)?;
    let low = norm_groups(b, low, "attn_q_a_norm", rank)?;
    b.project(low, b.matrix("attn_q_b", rank, height, 0)?, None)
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

//! DeepSeek V2 and V3: attention over one latent vector for each token, which is all that the cache holds.
//!
//! Each head's matrices for keys and values are applied to its query and to its result, so they are never applied
//! to the past. Tensor parallelism does not divide this attention.

use plimsoll_backend_api::graph::{Cache, MAX_DIMENSION, Op, ValueId};

use crate::blocks::{feed_forward, mix_tokens, norm_groups, rotate};
use crate::builder::Builder;
use crate::params::{MOST_HEADS, Params};
use crate::{Error, Result};

/// GLM-4.7-Flash routes by sigmoid, and its first files did not say so.
const GLM_VOCABULARY: u32 = 154_880;

pub(super) fn tune(params: &mut Params<'_>) -> Result<()> {
    let keys = params.keys;
    if keys.find::<u32>("attention.key_length_mla")?.is_none() {
        return Err(Error::Feature("a DeepSeek file from before its latent matrices were split".into()));
    }
    params.key_size = keys.get("attention.key_length_mla", None, 2..=MOST_HEADS)?;
    params.value_size = keys.get("attention.value_length_mla", None, 1..=MOST_HEADS)?;
    params.rope_halves = false;
    if let Some(growth) = keys.factor("attention.temperature_scale")? {
        params.temperature = Some((growth, keys.get("attention.temperature_length", None, 1..=u32::MAX)?));
    }
    // YaRN's gain goes on all of each score here, and not on the turned part alone.
    if let Some(rope) = &mut params.rope {
        let stated = keys.factor("rope.scaling.yarn_log_multiplier")?;
        rope.magnitude = stated.map_or(rope.magnitude, |_| 1.0);
        let gain = 1.0 + stated.unwrap_or(0.0) * keys.factor("rope.scaling.factor")?.unwrap_or(1.0).ln();
        params.attention_scale = (rope.magnitude * gain).powi(2) / (params.key_size as f32).sqrt();
    }
    params.read_routing(params.vocabulary == GLM_VOCABULARY)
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

    let queries = if b.has(&b.name("attn_q", "weight")) {
        b.project(x, b.matrix("attn_q", width, heads * key_size, 0)?, None)?
    } else {
        let rank = keys.get("attention.q_lora_rank", None, 1..=MAX_DIMENSION)?;
        let low = b.project(x, b.matrix("attn_q_a", width, rank, 0)?, None)?;
        let low = norm_groups(b, low, "attn_q_a_norm", rank)?;
        b.project(low, b.matrix("attn_q_b", rank, heads * key_size, 0)?, None)?
    };
    let each = Some(b.op(Op::Heads { count: heads })?);
    let q = b.op(Op::Slice { x: queries, group: key_size, start: 0, len: plain })?;
    let q = b.project(q, b.matrix("attn_k_b", plain, latent, heads)?.for_heads(), each)?;
    let q_turned = b.op(Op::Slice { x: queries, group: key_size, start: plain, len: turned })?;
    let q_turned = rotate(b, q_turned, turned, rope, None)?;
    let mut q = b.op(Op::Join { a: q, b: q_turned, groups: heads })?;
    if let Some((growth, period)) = b.params.temperature {
        q = b.op(Op::Temperature { x: q, growth, period })?;
    }

    let to_kv = b.matrix("attn_kv_a_mqa", width, latent + turned, 0)?;
    let k = b.project(x, to_kv.rows(&(0..latent), 1), None)?;
    let k = norm_groups(b, k, "attn_kv_a_norm", latent)?;
    let k_turned = b.project(x, to_kv.rows(&(latent..latent + turned), 1), None)?;
    let k_turned = rotate(b, k_turned, turned, rope, None)?;
    let k = Some(b.op(Op::Join { a: k, b: k_turned, groups: 1 })?);

    let (keys, (v, values, window, sinks)) =
        (b.paged_cache(Cache::paged(0, b.options.keys, 1, latent + turned), None)?, Default::default());
    let mixed = b.op(Op::Attention { q, k, v, keys, values, value_size: latent, scale, window, sinks })?;
    let mixed = b.project(mixed, b.matrix("attn_v_b", latent, value_size, heads)?.for_heads(), each)?;
    b.project(mixed, b.matrix("attn_output", heads * value_size, width, 0)?, None)
}

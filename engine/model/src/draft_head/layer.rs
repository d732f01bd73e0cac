//! One layer of a draft head. Its KV cache is shared between a fill stage and the stages that attend over it.

use plimsoll_backend_api::graph::{Cache, Op, ValueId};

use crate::blocks::{dense_ffn, residual, rms_norm, rms_norm_groups};
use crate::builder::Builder;
use crate::params::MOST_HEADS;
use crate::rope::Rope;
use crate::{Error, Result};

/// The attention of one layer.
pub(super) struct Attention {
    heads: u32,
    kv_heads: u32,
    head_size: u32,
    /// 0 for full attention, and 1 for SWA.
    pub(super) pool: u32,
    pub(super) window: Option<u32>,
    /// Layers with the same number have the same KV cache.
    pub(super) cache: u32,
    rope: Option<Rope>,
    rope_factors: Option<&'static str>,
}

impl Attention {
    /// That of the builder's layer, with a cache of its own.
    pub(super) fn read(b: &Builder<'_>) -> Result<Self> {
        let params = b.params;
        let layer = b.layer.unwrap_or(0);
        if params.key_size != params.value_size {
            return Err(Error::Feature("a draft head whose keys and values differ in length".into()));
        }
        let heads = b.count("attention.head_count", None, 1..=MOST_HEADS)?;
        let swa = params.swa_of(layer);
        let swa_rope = swa.and_then(|swa| swa.rope.clone());
        Ok(Self {
            heads,
            kv_heads: b.count("attention.head_count_kv", Some(heads), 1..=heads)?,
            head_size: swa.and_then(|swa| swa.head_size).unwrap_or(params.key_size),
            pool: swa.is_some().into(),
            window: swa.map(|swa| swa.window),
            cache: layer,
            rope_factors: params.rope_factors.filter(|_| swa_rope.is_none()),
            rope: swa_rope.or_else(|| params.rope.clone()),
        })
    }

    /// The values in a token's keys, and in its values.
    pub(super) fn kv_width(&self) -> u32 {
        self.kv_heads * self.head_size
    }

    /// The queries. `positions` has at least one for each rotary pair, in place of the tokens' own.
    pub(super) fn queries(
        &self,
        b: &mut Builder<'_>,
        x: ValueId,
        positions: Option<ValueId>,
    ) -> Result<ValueId> {
        let q = b.linear(x, "attn_q", self.heads * self.head_size)?;
        self.norm_and_rope(b, q, "attn_q_norm", positions)
    }

    /// In a layer with no weights for the values, those are the keys under an RMSNorm with no gains.
    pub(super) fn keys_and_values(&self, b: &mut Builder<'_>, x: ValueId) -> Result<[ValueId; 2]> {
        let k = b.linear(x, "attn_k", self.kv_width())?;
        let v = match b.has(&b.name("attn_v", "weight")) {
            true => b.linear(x, "attn_v", self.kv_width())?,
            false => {
                b.op(Op::RmsNorm { x: k, group: self.head_size, gains: None, epsilon: b.params.epsilon })?
            }
        };
        Ok([self.norm_and_rope(b, k, "attn_k_norm", None)?, v])
    }

    fn norm_and_rope(
        &self,
        b: &mut Builder<'_>,
        x: ValueId,
        norm: &str,
        positions: Option<ValueId>,
    ) -> Result<ValueId> {
        let head_size = self.head_size;
        let x = if b.has(&b.name(norm, "weight")) { rms_norm_groups(b, x, norm, head_size)? } else { x };
        let Some(Rope { frequencies, magnitude }) = self.rope.clone() else { return Ok(x) };
        let pairs = frequencies.len() as u32;
        let factors = self.rope_factors.map(|name| b.table(name, &[pairs], false)).transpose()?;
        let first_pairs = |x: ValueId| b.columns(x, 0..pairs);
        let positions = positions.map(first_pairs).transpose()?;
        b.op(Op::Rope {
            x,
            head_size,
            frequencies,
            halves: b.params.rope_neox,
            factors,
            magnitude,
            positions,
        })
    }

    /// Stores keys and values, by attention in which each token sees only itself. The result is of no use.
    pub(super) fn store(&self, b: &mut Builder<'_>, [k, v]: [ValueId; 2]) -> Result<ValueId> {
        let q = b.copy(v)?;
        let op = Self { window: Some(1), rope: None, ..*self }.op(b, [q, k, v], None, false)?;
        b.op(op)
    }

    /// Stores `k` and `v`, attends over the cache, and applies the output projection.
    pub(super) fn attend(
        &self,
        b: &mut Builder<'_>,
        qkv: [ValueId; 3],
        ahead: Option<ValueId>,
    ) -> Result<ValueId> {
        let op = self.op(b, qkv, ahead, true)?;
        let x = b.op(op)?;
        b.linear(x, "attn_output", b.params.width)
    }

    fn op(
        &self,
        b: &mut Builder<'_>,
        [q, k, v]: [ValueId; 3],
        ahead: Option<ValueId>,
        takes_sinks: bool,
    ) -> Result<Op> {
        let Self { heads, kv_heads, head_size, pool, window, cache, .. } = *self;
        let id = 2 * cache as u8;
        let keys = b.paged_cache(Cache::paged(pool, b.options.keys, kv_heads, head_size), Some(id))?;
        let values =
            b.paged_cache(Cache::paged(pool, b.options.values, kv_heads, head_size), Some(id + 1))?;
        let name = b.name("attn_sinks", "weight");
        let sinks = if takes_sinks { b.optional_vector(&name, heads, 0..heads)? } else { None };
        Ok(Op::Attention {
            q,
            k,
            v: Some(v),
            keys,
            values: Some(values),
            value_size: head_size,
            scale: b.params.attention_scale,
            window,
            sinks,
            ahead,
        })
    }
}

/// The rest of a layer whose attention has made `change` of `x`: the residual connection and the FFN. As in Gemma 4,
/// the file may have a norm after each sublayer, and a scale at the end.
pub(super) fn after_attention(b: &mut Builder<'_>, x: ValueId, change: ValueId) -> Result<ValueId> {
    let add = |b: &mut Builder<'_>, x: ValueId, change: ValueId, norm: &str| {
        let change = if b.has(&b.name(norm, "weight")) { rms_norm(b, change, norm)? } else { change };
        residual(b, x, change)
    };
    let x = add(b, x, change, "post_attention_norm")?;
    let normed = rms_norm(b, x, "ffn_norm")?;
    let change = dense_ffn(b, normed).and_then(|parts| b.sum(parts))?;
    let x = add(b, x, change, "post_ffw_norm")?;
    let factor = b.optional_vector(&b.name("layer_output_scale", "weight"), 1, 0..1)?;
    factor.map_or(Ok(x), |factor| b.op(Op::Scale { x, factor, choices: None, bias: None }))
}

//! Grouped-query attention (GQA), of which MHA and MQA are special cases. Tensor parallelism splits its KV heads.
//!
//! [`attention`] is the usual kind. An architecture with another kind composes it from the steps of a [`Shard`].

use std::ops::Range;

use plimsoll_backend_api::graph::{Cache, Op, RowCount, Shape, ValueId};

use super::{Selection, rms_norm_groups};
use crate::builder::Builder;
use crate::matrix::Matrix;
use crate::params::MOST_HEADS;
use crate::rope::Rope;
use crate::{Error, Result, Side, Task};

/// QKV projections, QK norms if the file has them, RoPE, attention, and the output projection.
pub(crate) fn attention(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    Gqa::read(b)?.attention(b, x)
}

/// The shape of one block's attention.
pub(crate) struct Gqa<'a> {
    pub(crate) heads: u32,
    pub(crate) kv_heads: u32,
    pub(crate) key_size: u32,
    pub(crate) value_size: u32,
    /// Whether other blocks of its pool use the same KV cache. Tensor parallelism does not split such a block.
    pub(crate) shares_cache: bool,
    /// Makes it sparse.
    pub(crate) selection: Option<Selection>,
    /// The soft cap on its scores.
    pub(crate) cap: Option<f32>,
    pub(crate) window: Option<u32>,
    rope: Option<&'a Rope>,
    /// The name of the tensor of RoPE's frequency factors.
    rope_factors: Option<&'static str>,
}

impl<'a> Gqa<'a> {
    pub(crate) fn read(b: &Builder<'a>) -> Result<Self> {
        let params = b.params;
        let heads = b.count("attention.head_count", None, 1..=MOST_HEADS)?;
        let kv_heads = b.count("attention.head_count_kv", Some(heads), 1..=heads)?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(Error::Feature(format!("sharing {kv_heads} KV heads among {heads} heads")));
        }
        let swa = params.swa_of(b.layer.unwrap_or(0));
        let swa_head_size = swa.and_then(|swa| swa.head_size);
        let swa_rope = swa.and_then(|swa| swa.rope.as_ref());
        Ok(Self {
            heads,
            kv_heads,
            key_size: swa_head_size.unwrap_or(params.key_size),
            value_size: swa_head_size.unwrap_or(params.value_size),
            shares_cache: false,
            selection: None,
            cap: None,
            window: swa.map(|swa| swa.window),
            rope: swa_rope.or(params.rope.as_ref()),
            rope_factors: params.rope_factors.filter(|_| swa_rope.is_none()),
        })
    }

    /// For an architecture in which some layers have no positions (NoPE). This one has RoPE as the file says, or else
    /// if that is `usual`.
    pub(crate) fn with_rope_pattern(self, b: &Builder<'_>, usual: bool) -> Result<Self> {
        let stated = b.params.keys.flag_of_layer("attention.rope_pattern", b.layer.unwrap_or(0))?;
        Ok(Self { rope: self.rope.filter(|_| stated.unwrap_or(usual)), ..self })
    }

    /// As [`attention`], for a block that has changed some of the fields.
    pub(crate) fn attention(&self, b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
        let weights = self.qkv_weights(b, self.key_size)?;
        self.each_shard(b, |b, shard| shard.usual_heads(b, x, &weights))
    }

    /// The KV pool of its cache: 0 for full attention, and 1 for SWA.
    pub(crate) fn pool(&self) -> u32 {
        u32::from(self.window.is_some())
    }

    /// The Q, K and V weights, fused or separate. Q has `query_size` rows for each head.
    pub(crate) fn qkv_weights(&self, b: &Builder<'_>, query_size: u32) -> Result<[Matrix; 3]> {
        let parts = [
            ("attn_q", self.heads * query_size),
            ("attn_k", self.kv_heads * self.key_size),
            ("attn_v", self.kv_heads * self.value_size),
        ];
        b.matrices("attn_qkv", parts, b.params.width, 0)
    }

    /// Has `heads` compute each rank's heads, applies the output projection to them, and sums the ranks' results.
    pub(crate) fn each_shard(
        &self,
        b: &mut Builder<'_>,
        heads: impl Fn(&mut Builder<'_>, &Shard<'_>) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let output = b.matrix("attn_output", self.heads * self.value_size, b.params.width, 0)?;
        let columns = self.heads / self.kv_heads * self.value_size;
        let build = |b: &mut Builder<'_>, kv_heads: &Range<u32>| {
            let x = heads(b, &Shard { gqa: self, kv_heads: kv_heads.clone() })?;
            b.project(x, output.columns(kv_heads, columns), None)
        };
        if self.shares_cache {
            return build(b, &(0..self.kv_heads));
        }
        b.sharded(self.kv_heads, output.column_step(columns), build).and_then(|parts| b.sum(parts))
    }
}

/// One rank's KV heads and the query heads of their groups. Without tensor parallelism it has them all.
pub(crate) struct Shard<'a> {
    gqa: &'a Gqa<'a>,
    kv_heads: Range<u32>,
}

impl Shard<'_> {
    /// Projects by this shard's rows of the Q, K or V weights.
    pub(crate) fn project(&self, b: &mut Builder<'_>, x: ValueId, weights: &Matrix) -> Result<ValueId> {
        b.project(x, weights.rows(&self.kv_heads, weights.height() / self.gqa.kv_heads), None)
    }

    pub(crate) fn project_all(
        &self,
        b: &mut Builder<'_>,
        x: ValueId,
        [q, k, v]: &[Matrix; 3],
    ) -> Result<[ValueId; 3]> {
        Ok([self.project(b, x, q)?, self.project(b, x, k)?, self.project(b, x, v)?])
    }

    /// The heads' results: the projections, QK norms if the file has them, RoPE and attention.
    pub(crate) fn usual_heads(
        &self,
        b: &mut Builder<'_>,
        x: ValueId,
        weights: &[Matrix; 3],
    ) -> Result<ValueId> {
        let [q, k, v] = self.project_all(b, x, weights)?;
        let q = self.norm_and_rope(b, q, "attn_q_norm")?;
        let k = self.norm_and_rope(b, k, "attn_k_norm")?;
        self.attend(b, [q, k, v])
    }

    /// This shard's heads of queries or keys that were computed for all of them.
    pub(crate) fn own_heads(&self, b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
        let group = b.shape(x).width;
        let unit = group / self.gqa.kv_heads;
        let len = self.kv_heads.len() as u32 * unit;
        if len == group {
            Ok(x)
        } else {
            b.op(Op::Slice { x, group, start: self.kv_heads.start * unit, len })
        }
    }

    pub(crate) fn rope(&self, b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
        apply_rope(b, x, self.gqa.key_size, self.gqa.rope, self.gqa.rope_factors)
    }

    /// Applies the QK norm `norm` to each head if the file has it, and then RoPE.
    pub(crate) fn norm_and_rope(&self, b: &mut Builder<'_>, x: ValueId, norm: &str) -> Result<ValueId> {
        let key_size = self.gqa.key_size;
        let x = if b.has(&b.name(norm, "weight")) { rms_norm_groups(b, x, norm, key_size)? } else { x };
        self.rope(b, x)
    }

    /// Writes `k` and `v` to the KV cache and attends over it, with attention sinks if the file has them.
    pub(crate) fn attend(&self, b: &mut Builder<'_>, [q, k, v]: [ValueId; 3]) -> Result<ValueId> {
        let Gqa { heads, kv_heads, key_size, value_size, window, shares_cache, cap, .. } = *self.gqa;
        let pool = self.gqa.pool();
        let count = self.kv_heads.len() as u32;
        let shared = shares_cache.then_some(2 * pool as u8);
        let keys = b.paged_cache(Cache::paged(pool, b.options.keys, count, key_size), shared)?;
        let values = Cache::paged(pool, b.options.values, count, value_size);
        let values = b.paged_cache(values, shared.map(|id| id + 1))?;
        let scale = b.params.attention_scale;
        let is_bidirectional = b.params.task != Task::Causal || b.options.images.looks_ahead(window);
        if cap.is_some() {
            if is_bidirectional {
                let name = b.params.keys.architecture;
                return Err(Error::Feature(format!("{name}.attention.causal = false with a soft cap")));
            }
            return b.op(Op::BiasedAttention {
                q,
                k,
                v,
                keys,
                values,
                scale,
                window,
                cap,
                relative: None,
                distances: None,
                sinks: None,
            });
        }

        let group = heads / kv_heads;
        let own_heads = self.kv_heads.start * group..self.kv_heads.end * group;
        let sinks = b.optional_vector(&b.name("attn_sinks", "weight"), heads, own_heads)?;
        let lookahead = Shape::floats(RowCount::Tokens, 1);
        let is_symmetric = b.params.task == Task::Encoder && window.is_some();
        let side = if is_symmetric { Side::WindowLookahead } else { Side::Lookahead };
        let ahead = is_bidirectional.then(|| b.fed(side, lookahead)).transpose()?;
        let dense = Op::Attention {
            q,
            k,
            v: Some(v),
            keys,
            values: Some(values),
            value_size,
            scale,
            window,
            sinks,
            ahead,
        };
        b.op(self.gqa.selection.map_or(Ok(dense.clone()), |selection| selection.restrict(dense))?)
    }
}

/// Applies RoPE to each head, unless there is no `rope`. `factors` names the tensor of frequency factors.
pub(crate) fn apply_rope(
    b: &mut Builder<'_>,
    x: ValueId,
    head_size: u32,
    rope: Option<&Rope>,
    factors: Option<&str>,
) -> Result<ValueId> {
    let Some(Rope { frequencies, magnitude }) = rope.cloned() else { return Ok(x) };
    let is_long = factors.is_some() && b.params.long_rope.is_some();
    let fed = if is_long { frequencies.len() } else { b.options.images.mrope_axes.len() };
    let factors = factors.map(|name| b.table(name, &[frequencies.len() as u32], false)).transpose()?;
    let pairs = Shape::floats(RowCount::Tokens, fed as u32);
    let positions = (pairs.width > 0).then(|| b.fed(Side::Positions, pairs)).transpose()?;
    b.op(Op::Rope { x, head_size, frequencies, halves: b.params.rope_neox, factors, magnitude, positions })
}

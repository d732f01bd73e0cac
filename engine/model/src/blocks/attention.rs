//! Grouped-query attention. Tensor parallelism divides its KV heads.

use std::ops::Range;

use plimsoll_backend_api::graph::{Activation, Cache, Op, RowCount, Shape, ValueId};

use super::norm_groups;
use crate::builder::Builder;
use crate::matrix::Matrix;
use crate::params::{MOST_HEADS, Params};
use crate::rope::Rope;
use crate::{Error, Result, Side};

/// One block's attention, before it is divided.
struct Layer<'a> {
    heads: u32,
    kv_heads: u32,
    key_size: u32,
    value_size: u32,
    window: Option<u32>,
    rope: Option<&'a Rope>,
    /// The name of rope's divisors.
    factors: Option<&'static str>,
    /// Whether its caches are also other blocks'.
    shared: bool,
    to_q: Matrix,
    /// Absent in a block that takes another's keys and values.
    to_k: Option<Matrix>,
    /// Also absent where the values are the keys.
    to_v: Option<Matrix>,
    output: Matrix,
}

pub(crate) fn attention(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let layer = Layer::read(b)?;
    if layer.shared {
        return layer.build(b, x, &(0..layer.kv_heads));
    }
    let step = layer.output.column_step(layer.heads / layer.kv_heads * layer.value_size);
    b.divided(layer.kv_heads, step, |b, own| layer.build(b, x, own)).and_then(|parts| b.sum(parts))
}

impl<'a> Layer<'a> {
    fn read(b: &Builder<'a>) -> Result<Self> {
        let (params, block) = (b.params, b.layer.unwrap_or(0));
        let windowed = |block: u32| params.window.as_ref().filter(|window| window.layers[block as usize]);
        let window = windowed(block);
        let own_size = window.and_then(|window| window.head_size);
        let (key_size, value_size) =
            (own_size.unwrap_or(params.key_size), own_size.unwrap_or(params.value_size));
        let heads = b.count("attention.head_count", None, 1..=MOST_HEADS)?;
        let kv_heads = b.count("attention.head_count_kv", Some(heads), 1..=heads)?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(Error::Feature(format!("sharing {kv_heads} KV heads among {heads} heads")));
        }

        let alike = |other: &u32| windowed(*other).is_some() == window.is_some();
        let borrowed = (params.first_borrower..params.blocks).any(|other| alike(&other));
        let lender = (0..params.first_borrower.min(params.blocks)).rfind(alike);
        let lenders_heads = lender.map(|lender| {
            params.keys.of_layer("attention.head_count_kv", lender, Some(heads), 0..=MOST_HEADS)
        });
        let borrows = block >= params.first_borrower;
        if borrows && lenders_heads.transpose()? != Some(kv_heads) {
            return Err(no_lender(block));
        }

        let query_size = key_size + if params.gated_attention { value_size } else { 0 };
        let [q, k, v] = [
            ("attn_q", heads * query_size),
            ("attn_k", kv_heads * key_size),
            ("attn_v", kv_heads * value_size),
        ];
        let (to_q, to_k, to_v) = if borrows {
            (b.matrix(q.0, params.width, q.1, 0)?, None, None)
        } else if params.normed_values && !b.has(&b.name(v.0, "weight")) {
            b.matrices("attn_qkv", [q, k], params.width, 0).map(|[q, k]| (q, Some(k), None))?
        } else {
            b.matrices("attn_qkv", [q, k, v], params.width, 0).map(|[q, k, v]| (q, Some(k), Some(v)))?
        };
        let own_rope = window.and_then(|window| window.rope.as_ref());
        Ok(Self {
            heads,
            kv_heads,
            key_size,
            value_size,
            window: window.map(|window| window.positions),
            rope: own_rope.or(params.rope.as_ref()),
            factors: params.rope_factors.filter(|_| own_rope.is_none()),
            shared: borrows || (borrowed && lender == Some(block)),
            to_q,
            to_k,
            to_v,
            output: b.matrix("attn_output", heads * value_size, params.width, 0)?,
        })
    }

    /// The work of the KV heads `own`, and of the query heads that share them.
    fn build(&self, b: &mut Builder<'_>, x: ValueId, own: &Range<u32>) -> Result<ValueId> {
        let Params { attention_scale: scale, gated_attention, normed_values, epsilon, .. } = *b.params;
        let Self { key_size, value_size, window, .. } = *self;
        let (group, query_size) = (self.heads / self.kv_heads, self.to_q.height() / self.heads);
        let queries = b.project(x, self.to_q.rows(own, group * query_size), None)?;
        let mut project = |matrix: &Option<Matrix>, size: u32| {
            matrix.as_ref().map(|matrix| b.project(x, matrix.rows(own, size), None)).transpose()
        };
        let (k, v) = (project(&self.to_k, key_size)?, project(&self.to_v, value_size)?);
        let norm = |x: ValueId| Op::RmsNorm { x, group: value_size, gains: None, epsilon };
        let v = v.or(k).map(|v| if normed_values { b.op(norm(v)) } else { Ok(v) }).transpose()?;
        let slice = |start: u32, len: u32| Op::Slice { x: queries, group: query_size, start, len };
        let q = if gated_attention { b.op(slice(0, key_size))? } else { queries };
        let mut q = self.prepare(b, q, "attn_q_norm")?;
        let k = k.map(|k| self.prepare(b, k, "attn_k_norm")).transpose()?;
        if let Some((growth, period)) = b.params.temperature {
            q = b.op(Op::Temperature { x: q, growth, period })?;
        }

        let (pool, count) = (u32::from(window.is_some()), own.len() as u32);
        let (k, v) = (self.share(b, Side::Keys(pool), k)?, Some(self.share(b, Side::Values(pool), v)?));
        let id = self.shared.then_some(2 * pool as u8);
        let keys = b.paged_cache(Cache::paged(pool, b.options.keys, count, key_size), id)?;
        let values = Cache::paged(pool, b.options.values, count, value_size);
        let values = Some(b.paged_cache(values, id.map(|id| id + 1))?);
        let sinks = b.optional_vector(
            &b.name("attn_sinks", "weight"),
            self.heads,
            own.start * group..own.end * group,
        )?;
        let looks_ahead = b.params.diffusion.is_some() || b.params.is_encoder || b.options.images.looks_ahead;
        let ahead =
            looks_ahead.then(|| b.fed(Side::Ahead, Shape::floats(RowCount::Tokens, 1))).transpose()?;
        let mut mixed =
            b.op(Op::Attention { q, k, v, keys, values, value_size, scale, window, sinks, ahead })?;
        if gated_attention {
            let gate = b.op(slice(key_size, value_size))?;
            mixed = b.op(Op::Gate { gate, up: Some(mixed), activation: Activation::Sigmoid })?;
        }
        b.project(mixed, self.output.columns(own, group * value_size), None)
    }

    /// What this block `made`, which later ones may take; or else what an earlier one did.
    fn share(&self, b: &mut Builder<'_>, side: Side, made: Option<ValueId>) -> Result<ValueId> {
        let Some(made) = made else {
            return b.take(side)?.ok_or_else(|| no_lender(b.layer.unwrap_or(0)));
        };
        if self.shared {
            b.give(side, made);
        }
        Ok(made)
    }

    /// Norms each head of the queries or the keys if the file has gains for it, and turns it.
    fn prepare(&self, b: &mut Builder<'_>, x: ValueId, norm: &str) -> Result<ValueId> {
        let x = if b.has(&b.name(norm, "weight")) { norm_groups(b, x, norm, self.key_size)? } else { x };
        rotate(b, x, self.key_size, self.rope, self.factors)
    }
}

fn no_lender(block: u32) -> Error {
    Error::Feature(format!("block {block}, which has no earlier one of its kind to share KV with,"))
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
    let is_long = factors.is_some() && b.params.long_rope.is_some();
    let fed = if is_long { frequencies.len() } else { b.options.images.axes.len() };
    let factors = factors.map(|name| b.table(name, &[frequencies.len() as u32], false)).transpose()?;
    let pairs = Shape::floats(RowCount::Tokens, fed as u32);
    let positions = (pairs.width > 0).then(|| b.fed(Side::Positions, pairs)).transpose()?;
    b.op(Op::Rope { x, head_size, frequencies, halves: b.params.rope_halves, factors, magnitude, positions })
}

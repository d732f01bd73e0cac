//! The rules for the ops that have a cache.

use super::shape::Operands;
use super::{Attending, Cache, CacheId, Element, MAX_SELECTED, Op, RowCount, Shape, ValueId};
use crate::error::ensure;
use crate::{Error, PAGE_TOKENS, Result};

impl Operands<'_> {
    /// Whether a paged cache can store the rows of `new`.
    fn fills(&self, new: ValueId, id: CacheId) -> bool {
        let cache = self.0[id];
        cache.pool.is_some() && self.0[new] == Shape::floats(RowCount::Tokens, cache.heads * cache.width)
    }

    fn state(&self, id: CacheId, rows: u32, width: u32) -> Result<()> {
        ensure!(self.0[id] == Cache::state(rows, width), "the state misfits");
        Ok(())
    }

    fn selection(&self, value: Option<ValueId>) -> Result<()> {
        let is_indices = |shape: Shape| shape.element == Element::Index && shape.rows == RowCount::Tokens;
        ensure!(
            value.is_none_or(|value| is_indices(self.0[value])),
            "{value:?} is not indices for each token"
        );
        Ok(())
    }

    pub(super) fn stateful(&self, op: &Op) -> Result<Shape> {
        let width = match (self.0.attending(op), op) {
            (Some(attending), _) => self.attention(op, attending)?,
            (_, &Op::Index { q, weights, k, keys, count, block, candidates, candidate_block }) => {
                let q = self.per_token(q)?;
                let size = self.0[keys].width;
                ensure!(self.0[keys].heads == 1 && self.fills(k, keys), "the keys misfit their cache");
                ensure!(q.is_multiple_of(size), "{q} values are not heads of {size}");
                self.optional_per_token(weights, q / size).and(self.selection(candidates))?;
                ensure!(count <= MAX_SELECTED, "it chooses more than {MAX_SELECTED}");
                let sizes = [block.unwrap_or(1), candidate_block];
                ensure!(
                    sizes.iter().all(|size| (1..=1 << 12).contains(size)),
                    "a block is empty or too large"
                );
                ensure!(block.is_none() || candidates.is_none(), "it has both blocks and candidates");
                return Ok(Shape { rows: RowCount::Tokens, width: count, element: Element::Index });
            }
            _ => self.recurrent(op)?,
        };
        Ok(Shape::floats(RowCount::Tokens, width))
    }

    /// The width of the result.
    fn attention(&self, op: &Op, attending: Attending) -> Result<u32> {
        let graph = self.0;
        let Attending { q, k, v, keys, values, value_size, window, .. } = attending;
        let q = self.per_token(q)?;
        let stored = graph[keys];
        ensure!(stored.stride.is_none() && self.fills(k, keys), "the keys misfit their cache");
        ensure!(
            q.is_multiple_of(stored.heads * stored.width),
            "the query heads do not share the KV heads evenly"
        );
        ensure!(window != Some(0), "the window is empty");
        let fits = match values {
            None => v.is_none() && value_size <= stored.width,
            Some(id) => {
                let alike = graph[id] == Cache { encoding: graph[id].encoding, width: value_size, ..stored };
                alike && id != keys && v.is_some_and(|v| self.fills(v, id))
            }
        };
        ensure!(fits, "the values misfit their cache");

        let heads = q / stored.width;
        match *op {
            Op::Attention { sinks, ahead, .. } => {
                self.optional_vector(sinks, heads).and(self.optional_per_token(ahead, 1))?;
            }
            Op::SparseAttention { selection, block, .. } => {
                self.selection(Some(selection))?;
                ensure!(
                    block.is_power_of_two() && block <= PAGE_TOKENS,
                    "a block cannot be {block} positions"
                );
            }
            Op::CompressedAttention { compressed, entries, selection, sinks, .. } => {
                let alike =
                    [stored.heads, graph[entries].heads] == [1; 2] && graph[entries].width == stored.width;
                ensure!(alike && entries != keys && self.fills(compressed, entries), "the entries misfit");
                self.selection(selection).and(self.optional_vector(sinks, heads))?;
            }
            Op::BiasedAttention { cap, relative, distances, sinks, .. } => {
                ensure!(cap.is_none_or(|cap| cap > 0.0), "the cap is not above 0");
                ensure!(relative.is_some() == distances.is_some(), "it has half of a position bias");
                let [_, features] = distances.map_or(Ok([0; 2]), |id| self.table(id))?;
                self.optional_per_token(relative, heads.saturating_mul(features))?;
                self.optional_per_token(sinks, heads)?;
            }
            _ => return Err(no_rule()),
        }
        Ok(heads.saturating_mul(value_size))
    }

    /// The width of the result.
    fn recurrent(&self, op: &Op) -> Result<u32> {
        Ok(match *op {
            Op::ShortConv { x, taps, state } => {
                let [count, channels] = self.table(taps)?;
                self.optional_per_token(Some(x), channels).and(self.state(state, count - 1, channels))?;
                channels
            }
            Op::Convolve { x, taps, state, dilation, bias, dynamic, .. } => {
                let [count, channels] = self.table(taps)?;
                self.optional_per_token(Some(x), channels).and(self.optional_vector(bias, channels))?;
                self.state(state, (count - 1).saturating_mul(dilation), channels)?;
                let own = dynamic.map_or(Ok(count), |id| self.per_token(id))?;
                ensure!(
                    own.is_multiple_of(count) && channels.is_multiple_of(own / count),
                    "a token's taps misfit"
                );
                channels
            }
            Op::DeltaRule { qkv, decay, strength, rates, state, key_heads, .. } => {
                let width = self.per_token(qkv)?;
                let heads = self.per_token(decay)?;
                self.alike(&[decay, strength])?;
                self.optional_vector(Some(rates), heads)?;
                ensure!(heads.is_multiple_of(key_heads), "{heads} value heads cannot share {key_heads} keys");
                let size = width / (2 * key_heads + heads);
                ensure!(size * (2 * key_heads + heads) == width, "{width} values are not whole heads");
                self.state(state, heads, size.saturating_mul(size))?;
                heads * size
            }
            Op::ChannelDeltaRule { qkv, decay, strength, rates, state, .. } => {
                let width = self.per_token(decay)?;
                let heads = self.per_token(strength)?;
                self.optional_per_token(Some(qkv), 3 * width)
                    .and(self.optional_vector(Some(rates), heads))?;
                ensure!(width.is_multiple_of(heads), "{width} values are not {heads} heads");
                self.state(state, heads, (width / heads).saturating_mul(width / heads))?;
                width
            }
            Op::SelectiveScan { xbc, steps, rates, skips, state, groups, state_size } => {
                let heads = self.per_token(steps)?;
                self.optional_vector(Some(rates), heads).and(self.optional_vector(Some(skips), heads))?;
                ensure!(heads.is_multiple_of(groups), "{heads} heads are not {groups} groups");
                let inner = self.per_token(xbc)?.saturating_sub((2 * groups).saturating_mul(state_size));
                ensure!(inner.is_multiple_of(heads), "{inner} values are not {heads} heads");
                self.state(state, heads, (inner / heads).saturating_mul(state_size))?;
                inner
            }
            Op::Compress { x, gates, biases, state, stride, overlap } => {
                let width = self.per_token(x)?;
                self.optional_per_token(gates, width)?;
                let table = biases.map(|id| self.table(id)).transpose()?;
                ensure!(
                    table.is_none_or(|table| gates.is_some() && table == [width, stride]),
                    "the biases misfit"
                );
                let blocks = 1 + u32::from(overlap);
                ensure!(width.is_multiple_of(blocks), "{width} values have no halves");
                self.state(state, stride.saturating_mul(blocks), width * (1 + u32::from(gates.is_some())))?;
                width / blocks
            }
            _ => return Err(no_rule()),
        })
    }
}

fn no_rule() -> Error {
    Error::invalid("it has no rule for its shape")
}

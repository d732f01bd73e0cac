//! The order in which attention adds positions up. It depends on nothing but the positions themselves, so a token's
//! result is the same to the bit in any step, beside any other tokens, and on any number of threads.
//!
//! Tiles start at multiples of [`TILE`]. Tile `t` belongs to strand `t mod STRANDS`, and each strand is an online
//! softmax over its tiles in order. The strands are then merged in a binary tree: the tiles of one residue modulo `m`
//! are the merge of its two residues modulo `2m`. So a context can be split among any power of two of tasks, which
//! get even shares at any depth, and the scratch stays bounded. Positions that a token does not see add exact zeros.

use std::ops::Range;

use super::{Attention, AttentionShape, Block, PAGE};
use crate::kernels::{Kernels, Running, Sweep};

/// The positions whose scores are held at once. With fewer, the merges slow decoding down.
pub(super) const TILE: usize = TILE_PAGES * PAGE;
const TILE_PAGES: usize = 8;
/// The depth of the tree of merges.
pub(super) const LEVELS: usize = 5;
/// The most threads that one token's KV head can occupy.
pub(super) const STRANDS: usize = 1 << LEVELS;

/// A block's attention to some of its tiles: each row's softmax, and sums that are not yet divided by its total.
pub(super) struct Partial<'a> {
    pub(super) sums: &'a mut [f32],
    pub(super) running: &'a mut [Running],
}

impl<'a> Partial<'a> {
    pub(super) fn new(floats: &'a mut [f32], rows: usize, value_size: usize) -> Self {
        let (sums, rest) = floats.split_at_mut(rows * value_size);
        // SAFETY: a `Running` is two floats.
        let running = unsafe { std::slice::from_raw_parts_mut(rest[..2 * rows].as_mut_ptr().cast(), rows) };
        Self { sums, running }
    }

    pub(super) fn merge(&mut self, kernels: &Kernels, other: &Partial<'_>) {
        kernels.merge_softmax(self.running, self.sums, other.running, other.sums);
    }
}

/// One task's walk over a block's tiles.
struct Walk<'a> {
    attention: &'a Attention<'a>,
    block: &'a Block,
    table: &'a [u32],
    /// The positions that any of the block's tokens sees, and their pages.
    visible: Range<u32>,
    pages: Range<usize>,
    queries: &'a [f32],
    scores: &'a mut [f32],
    spare: &'a mut [f32],
}

impl Attention<'_> {
    /// Attends to every `parts`th of the tiles that a block sees. `parts` is a power of two, up to [`STRANDS`].
    pub(super) fn reduce_part(
        &self,
        block: &Block,
        part: usize,
        parts: usize,
        own: &mut [f32],
        result: &mut Partial<'_>,
    ) {
        let AttentionShape { kv_heads, group, key_size, .. } = self.shape;
        let visible = self.visible(block);
        let pages = visible.start as usize / PAGE..(visible.end as usize).div_ceil(PAGE);
        let first = pages.start / TILE_PAGES + part;
        if first * TILE_PAGES >= pages.end {
            result.sums.fill(0.0);
            return result.running.fill(Running::EMPTY);
        }
        let rows = result.running.len();
        let (stack, rest) = own.split_at_mut(LEVELS * self.shape.partial_floats());
        let (queries, rest) = rest.split_at_mut(rows * key_size);
        let (scores, spare) = rest.split_at_mut(rows * TILE);
        for (row, queries) in (block.row..).zip(queries.chunks_mut(group * key_size)) {
            // SAFETY: the queries are only read.
            let source = unsafe {
                self.queries.slice::<f32>((row * kv_heads + block.head) * queries.len(), queries.len())
            };
            queries.iter_mut().zip(source).for_each(|(to, from)| *to = from * self.scale);
        }
        let table = self.frame.step.table(self.pool, block.span.sequence);
        let mut walk = Walk { attention: self, block, table, visible, pages, queries, scores, spare };
        walk.reduce(first, parts, None, result, stack);
    }
}

impl Walk<'_> {
    /// Sets `result` from the tile `first` and every `stride`th after it. `then` is the tile that the walk takes next.
    fn reduce(
        &mut self,
        first: usize,
        stride: usize,
        then: Option<usize>,
        result: &mut Partial<'_>,
        stack: &mut [f32],
    ) {
        let end = self.pages.end.div_ceil(TILE_PAGES);
        let after = |tile: usize| Some(tile + stride).filter(|&next| next < end);
        let Some(second) = after(first).filter(|_| stride < STRANDS) else {
            result.running.fill(Running::EMPTY);
            for tile in (first..end).step_by(stride) {
                self.add_tile(tile, tile == first, after(tile).or(then), result);
            }
            return;
        };
        let shape = self.attention.shape;
        let (top, stack) = stack.split_at_mut(shape.partial_floats());
        let mut other = Partial::new(top, result.running.len(), shape.value_size);
        self.reduce(first, 2 * stride, Some(second), result, stack);
        self.reduce(second, 2 * stride, then, &mut other, stack);
        result.merge(self.attention.frame.kernels, &other);
    }

    /// Adds a tile to its strand's online softmax, and prefetches the keys of the tile `then`.
    fn add_tile(&mut self, tile: usize, starts_strand: bool, then: Option<usize>, result: &mut Partial<'_>) {
        let Self { attention, block, table, .. } = *self;
        let AttentionShape { group, key_size, value_size, .. } = attention.shape;
        let kernels = attention.frame.kernels;
        let rows = result.running.len();
        let first = self.pages.start.max(tile * TILE_PAGES);
        let pages = &table[first..self.pages.end.min((tile + 1) * TILE_PAGES)];
        let within = |positions: &Range<u32>, start: usize, len: usize| {
            let clamp =
                |position: u32| (position as usize).saturating_sub(first * PAGE).clamp(start, start + len);
            clamp(positions.start)..clamp(positions.end)
        };
        for (index, &page) in pages.iter().enumerate() {
            let sweep = Sweep {
                rows,
                depth: key_size,
                width: PAGE,
                left_stride: key_size,
                out_stride: TILE,
                add: false,
                next: attention.values.extent(page, block.head),
            };
            // SAFETY: the step's pages exist, and this head of them is no longer being written; the sweep is inside the panel.
            unsafe {
                let keys = attention.keys.panel(kernels, (page, block.head), true, rows, self.spare);
                kernels.sweep(&sweep, self.queries, keys, &mut self.scores[index * PAGE..]);
            }
        }
        for (row, running) in result.running.iter_mut().enumerate() {
            let seen = within(&attention.seen_by(block, row / group), 0, pages.len() * PAGE);
            let scores = &mut self.scores[row * TILE..][..pages.len() * PAGE];
            attention.adjust(block, row, first * PAGE + seen.start, &mut scores[seen.clone()]);
            kernels.softmax(scores, seen, running, &mut result.sums[row * value_size..][..value_size]);
        }
        for (index, &page) in pages.iter().enumerate() {
            // Positions that no token sees may hold anything, even NaN, so they are not multiplied by zero.
            let seen = within(&self.visible, index * PAGE, PAGE);
            let later = then.map(|then| table[(then * TILE_PAGES + index).min(self.pages.end - 1)]);
            let sweep = Sweep {
                rows,
                depth: seen.len(),
                width: value_size,
                left_stride: TILE,
                out_stride: value_size,
                add: !starts_strand || index > 0,
                next: later.map_or((std::ptr::null(), 0), |page| attention.keys.extent(page, block.head)),
            };
            // SAFETY: as above.
            unsafe {
                let values = attention.values.panel(kernels, (page, block.head), false, rows, self.spare);
                let values = values.skip(seen.start - index * PAGE);
                kernels.sweep(&sweep, &self.scores[seen.start..], values, result.sums);
            }
        }
    }
}

//! The indexer of sparse attention. It keeps only the best scores so far, so scratch does not grow with the context.
//!
//! Scores with their entries are in a total order, so the selection is the same however the context is split.

use plimsoll_backend_api::Limits;
use plimsoll_backend_api::graph::{Graph, NO_INDEX, Op, ValueId};

use super::Frame;
use super::entries::{MAX_QUERIES, by_tiles, score};
use crate::buffer::Pointer;
use crate::kernels::{TILE_ROWS, TileRow};
use crate::pool::Pool;

#[derive(Clone, Copy)]
pub(crate) struct IndexShape {
    key_size: usize,
    count: usize,
}

impl IndexShape {
    pub(crate) fn of(graph: &Graph, value: ValueId) -> Self {
        let Op::Index { keys, count, .. } = *graph.op(value) else { unreachable!() };
        Self { key_size: graph[keys].width as usize, count: count as usize }
    }

    /// One [`Best`], and then gathered keys.
    fn part_bytes(&self) -> usize {
        (2 * self.count * 8 + TILE_ROWS * self.key_size * 4).next_multiple_of(128)
    }

    /// A part for each thread, or for each task of a step that has fewer tokens than threads.
    pub(crate) fn workspace_bytes(&self, limits: &Limits) -> u64 {
        self.part_bytes() as u64 * 2 * u64::from(limits.threads)
    }
}

/// The best entries so far, among up to as many others. Each is a rank: its score, and then its number inverted.
struct Best<'a> {
    ranks: &'a mut [u64],
    len: usize,
    /// No rank below this is among the best.
    least: u64,
}

impl<'a> Best<'a> {
    fn new(ranks: &'a mut [u64]) -> Self {
        Self { ranks, len: 0, least: 0 }
    }

    fn offer(&mut self, score: f32, entry: u32) {
        let bits = score.to_bits();
        let ordered = if score.is_sign_negative() { !bits } else { bits | 1 << 31 };
        self.push(u64::from(ordered) << 32 | u64::from(!entry));
    }

    fn push(&mut self, rank: u64) {
        if rank > self.least {
            self.ranks[self.len] = rank;
            self.len += 1;
            if self.len == self.ranks.len() {
                self.prune();
            }
        }
    }

    /// Leaves the best in the first half. Zeros stand for those that are lacking.
    fn prune(&mut self) {
        let count = self.ranks.len() / 2;
        self.ranks[self.len..].fill(0);
        self.least = *self.ranks.select_nth_unstable_by(count - 1, |a, b| b.cmp(a)).1;
        self.len = count;
    }

    fn write(&self, out: &mut [u32]) {
        out.iter_mut().zip(&*self.ranks).for_each(|(to, &rank)| *to = !(rank as u32));
        out.sort_unstable();
    }
}

impl Frame<'_> {
    pub(super) fn index(&self, pool: &mut Pool, value: ValueId, workspace: Pointer) {
        let graph = &self.program.plan.graph;
        let op = graph.op(value);
        let Op::Index { k, keys, block, candidates, .. } = *op else { unreachable!() };
        self.store_entries(k, keys);
        let shape @ IndexShape { key_size, count } = IndexShape::of(graph, value);
        let tokens = self.step.tokens.len();
        let parts = pool.threads().div_ceil(tokens.max(1));
        let place = |index: usize| workspace.offset(index * shape.part_bytes());
        // The number of entries or blocks that a token sees, if it takes them all.
        let all = |row: usize| {
            let (sequence, position) = self.token(row);
            let seen = self.entries(keys, sequence).before(position + 1).div_ceil(block.unwrap_or(1));
            Some(seen).filter(|&seen| candidates.is_none() && seen as usize <= count)
        };
        // SAFETY: one task, or else the caller after them, finishes each row.
        let finish = |row: usize, best: &Best<'_>| unsafe {
            let out = self.write::<u32>(value, row, 0..count);
            match all(row) {
                Some(seen) => {
                    (0..).zip(out).for_each(|(index, to)| *to = if index < seen { index } else { NO_INDEX })
                }
                None => best.write(out),
            }
        };
        pool.run(tokens * parts, &|task, thread| {
            let row = tokens - 1 - task / parts;
            let own = place(if parts == 1 { thread } else { task });
            // SAFETY: each running task has its own part of the workspace.
            let (ranks, spare) = unsafe {
                (own.slice_mut(0, 2 * count), own.offset(2 * count * 8).slice_mut(0, TILE_ROWS * key_size))
            };
            let mut best = Best::new(ranks);
            if all(row).is_none() {
                self.rank_entries(op, row, [task % parts, parts], spare, &mut best);
                best.prune();
            }
            if parts == 1 {
                finish(row, &best);
            }
        });
        for index in 0..if parts > 1 { tokens } else { 0 } {
            let row = tokens - 1 - index;
            // SAFETY: the tasks have ended, and no part is borrowed twice.
            let part = |part: usize| unsafe { place(index * parts + part).slice_mut::<u64>(0, 2 * count) };
            let mut best = Best { len: count, ..Best::new(part(0)) };
            if all(row).is_none() {
                (1..parts).flat_map(|other| &part(other)[..count]).for_each(|&rank| best.push(rank));
                best.prune();
            }
            finish(row, &best);
        }
    }

    /// Offers one of `parts` shares of what the step's token `row` can choose from.
    fn rank_entries(
        &self,
        op: &Op,
        row: usize,
        [part, parts]: [usize; 2],
        spare: &mut [f32],
        best: &mut Best<'_>,
    ) {
        let Op::Index { q, weights, keys, block, candidates, candidate_block, .. } = *op else {
            unreachable!()
        };
        let key_size = self.program.plan.graph[keys].width as usize;
        let (sequence, position) = self.token(row);
        let keys = self.entries(keys, sequence);
        let seen = keys.before(position + 1);
        let candidates = candidates.map(|id| self.read::<u32>(id, row));
        let size = candidates.map_or(block.unwrap_or(1), |_| candidate_block);
        let count = candidates.map_or(seen.div_ceil(size) as usize, <[u32]>::len);
        let blocks = (count * part / parts..count * (part + 1) / parts)
            .map(|at| candidates.map_or(at as u32, |all| all[at]));
        let entries = blocks.flat_map(|block| {
            block.saturating_mul(size)..seen.min(block.saturating_add(1).saturating_mul(size))
        });

        let weights = weights.map(|id| self.row(id, row));
        let mut products = [TileRow::ZERO; MAX_QUERIES];
        let mut max = f32::NEG_INFINITY;
        by_tiles(entries, |tile| {
            // SAFETY: the token sees each entry, and all are stored by now.
            let panel = unsafe { keys.gather(tile, 0, spare) };
            let mut scores = [0.0; TILE_ROWS];
            for (first, queries) in
                (0..).step_by(MAX_QUERIES).zip(self.row(q, row).chunks(MAX_QUERIES * key_size))
            {
                let products = &mut products[..queries.len() / key_size];
                // SAFETY: the panel has a row for each entry.
                unsafe { score(self.kernels, panel, tile.len(), queries, products) };
                for (head, products) in (first..).zip(&*products) {
                    let weight = weights.map_or(1.0, |weights| weights[head]);
                    scores
                        .iter_mut()
                        .zip(products.0)
                        .for_each(|(sum, x)| *sum += weight * if x > 0.0 { x } else { 0.0 });
                }
            }
            for (&entry, score) in tile.iter().zip(scores) {
                let Some(size) = block else {
                    best.offer(score, entry);
                    continue;
                };
                max = if entry + 1 == seen { f32::INFINITY } else { max.max(score) };
                if entry + 1 == seen || (entry + 1).is_multiple_of(size) {
                    best.offer(std::mem::replace(&mut max, f32::NEG_INFINITY), entry / size);
                }
            }
        });
    }
}

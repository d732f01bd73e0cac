//! Attention over entries that differ from token to token: an indexer's selection, or a window and compressed entries.
//!
//! A task takes some query heads of one token and one KV head through its entries in order, a tile at a time. So a
//! head's result does not depend on the step or on the threads.

use plimsoll_backend_api::graph::{Attending, Graph, Op, ValueId};
use plimsoll_backend_api::{Limits, Span};

use super::Frame;
use super::attention::normalize;
use super::entries::{Entries, MAX_QUERIES, by_tiles, score};
use crate::buffer::Pointer;
use crate::kernels::{Kernels, Running, Sweep, TILE_ROWS, TileRow};
use crate::pool::Pool;

#[derive(Clone, Copy)]
pub(crate) struct GatherShape {
    kv_heads: usize,
    /// Query heads for each KV head.
    group: usize,
    key_size: usize,
    value_size: usize,
}

impl GatherShape {
    pub(crate) fn of(graph: &Graph, value: ValueId) -> Self {
        let Attending { q, keys, value_size, .. } = graph.attending(graph.op(value)).expect("attention");
        let [kv_heads, key_size, value_size] =
            [graph[keys].heads, graph[keys].width, value_size].map(|n| n as usize);
        Self { kv_heads, group: graph[q].width as usize / key_size / kv_heads, key_size, value_size }
    }

    /// A thread's queries, sums and gathered entries.
    fn thread_floats(&self) -> usize {
        let heads = self.group.min(MAX_QUERIES) * (self.key_size + self.value_size);
        (heads + TILE_ROWS * self.key_size.max(self.value_size)).next_multiple_of(32)
    }

    pub(crate) fn workspace_bytes(&self, limits: &Limits) -> u64 {
        self.thread_floats() as u64 * u64::from(limits.threads) * 4
    }
}

/// One task's online softmax.
struct Walk<'a> {
    kernels: &'a Kernels,
    kv_head: usize,
    queries: &'a [f32],
    scores: &'a mut [TileRow],
    running: &'a mut [Running],
    sums: &'a mut [f32],
    spare: &'a mut [f32],
}

impl Walk<'_> {
    /// Without `values`, each key's start serves as its value.
    ///
    /// # Safety
    /// As for [`Entries::gather`].
    unsafe fn add(
        &mut self,
        keys: Entries<'_>,
        values: Option<Entries<'_>>,
        entries: impl Iterator<Item = u32>,
    ) {
        let kernels = self.kernels;
        let rows = self.running.len();
        let width = self.sums.len() / rows;
        // SAFETY: the caller vouches for the entries, and each panel has a row for each of the tile's.
        by_tiles(entries, |tile| unsafe {
            let panel = keys.gather(tile, self.kv_head, self.spare);
            score(kernels, panel, tile.len(), self.queries, self.scores);
            for ((scores, running), sums) in
                self.scores.iter_mut().zip(&mut *self.running).zip(self.sums.chunks_mut(width))
            {
                kernels.softmax(&mut scores.0, 0..tile.len(), running, sums);
            }
            let panel = values.map_or(panel, |values| values.gather(tile, self.kv_head, self.spare));
            let next = (std::ptr::null(), 0);
            let sweep = Sweep {
                rows,
                depth: tile.len(),
                width,
                left_stride: TILE_ROWS,
                out_stride: width,
                add: true,
                next,
            };
            kernels.sweep(&sweep, TileRow::flatten(self.scores), panel, self.sums);
        });
    }
}

impl Frame<'_> {
    pub(super) fn gather(&self, pool: &mut Pool, value: ValueId, workspace: Pointer) {
        let graph = &self.program.plan.graph;
        let op = graph.op(value);
        let attending @ Attending { q, k, v, keys, values, scale, .. } =
            graph.attending(op).expect("attention");
        self.store_entries(k, keys);
        v.zip(values).inspect(|&(v, values)| self.store_entries(v, values));
        if let Op::CompressedAttention { compressed, entries, .. } = *op {
            self.store_entries(compressed, entries);
        }

        let shape @ GatherShape { kv_heads, group, key_size, value_size } = GatherShape::of(graph, value);
        let groups = self.step.tokens.len() * kv_heads;
        let most = group.div_ceil(pool.threads().div_ceil(groups.max(1))).min(MAX_QUERIES);
        let parts = group.div_ceil(most);
        pool.run(groups * parts, &|task, thread| {
            // Later tokens see more and take longer. They go first, so that the threads end close together.
            let row = (groups - 1 - task / parts) / kv_heads;
            let kv_head = task / parts % kv_heads;
            let first = task % parts * most;
            let heads = kv_head * group + first..kv_head * group + group.min(first + most);
            // SAFETY: each thread has its own part of the workspace.
            let own =
                unsafe { workspace.slice_mut::<f32>(thread * shape.thread_floats(), shape.thread_floats()) };
            let (queries, rest) = own.split_at_mut(heads.len() * key_size);
            let (sums, spare) = rest.split_at_mut(heads.len() * value_size);
            queries
                .iter_mut()
                .zip(&self.row(q, row)[heads.start * key_size..])
                .for_each(|(to, from)| *to = from * scale);
            sums.fill(0.0);
            let scores = &mut [TileRow::ZERO; MAX_QUERIES][..heads.len()];
            let running = &mut [Running::EMPTY; MAX_QUERIES][..heads.len()];
            let mut walk = Walk { kernels: self.kernels, kv_head, queries, scores, running, sums, spare };
            self.walk(op, attending, row, &mut walk);
            for ((head, sums), &own) in heads.zip(walk.sums.chunks(value_size)).zip(&*walk.running) {
                // SAFETY: each task has its own heads of its own token.
                let out = unsafe { self.write(value, row, head * value_size..(head + 1) * value_size) };
                normalize(self.kernels, sums, own, self.sink(op, row, head), out);
            }
        });
    }

    /// Takes `walk` through all that the step's token `row` attends to.
    fn walk(
        &self,
        op: &Op,
        Attending { keys, values, window, .. }: Attending,
        row: usize,
        walk: &mut Walk<'_>,
    ) {
        let (sequence, position) = self.token(row);
        let end = position + 1;
        let keys = self.entries(keys, sequence);
        let values = values.map(|id| self.entries(id, sequence));
        let selected = |id: ValueId, count: u32| {
            self.read::<u32>(id, row).iter().copied().filter(move |&index| index < count)
        };
        // SAFETY: every entry ends at the token or before it, within its window, and all are stored by now.
        unsafe {
            match *op {
                Op::SparseAttention { selection, block, tail, .. } => {
                    let whole =
                        selected(selection, end / block).flat_map(|index| index * block..(index + 1) * block);
                    walk.add(keys, values, whole.chain(if tail { end / block * block } else { end }..end));
                }
                Op::CompressedAttention { entries, selection, .. } => {
                    walk.add(keys, None, Span { sequence, position, len: 1 }.visible(window));
                    let entries = self.entries(entries, sequence);
                    match selection {
                        Some(selection) => walk.add(entries, None, selected(selection, entries.before(end))),
                        None => walk.add(entries, None, 0..entries.before(end)),
                    }
                }
                _ => unreachable!("{} gathers nothing", op.name()),
            }
        }
    }
}

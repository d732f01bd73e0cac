//! The launches of the indexer: one that stores its keys, one that scores them, and up to two that merge.

use plimsoll_backend_api::graph::{Graph, Op, ValueId};
use plimsoll_backend_api::{Error, Limits, Result};
use plimsoll_gpu_kernels::Kernel;
use plimsoll_gpu_kernels::records::{self, Array, INDEX_LEVELS, Part, THREADS};

use super::{Frame, SHARED_BYTES, shared_bytes};
use crate::lower::Workspace;

/// The most blocks in a launch. Each has a list of its best so far, so a step with more tokens takes several.
const MAX_BLOCKS: u32 = 512;

/// The most blocks among which one token's context is split, and the most blocks of a launch that is split.
const MAX_PARTS: u32 = 128;
const MAX_SPLIT_BLOCKS: u32 = 256;

/// Up to this many parts are merged by one block.
const FEW_PARTS: u32 = 4;

/// The keys that a block can score at once.
const ROUNDS: [u32; 3] = [128, 64, 32];

/// The shared memory of `TopK`.
const TOP_K_BYTES: u32 = 4 * THREADS + 32 + 16;

#[derive(Clone, Copy, Debug)]
pub(crate) struct IndexShape {
    heads: u32,
    key_size: u32,
    count: u32,
}

impl IndexShape {
    pub(crate) fn of(graph: &Graph, op: &Op) -> Self {
        let Op::Index { q, keys, count, .. } = *op else { unreachable!("{} is not an indexer", op.name()) };
        let key_size = graph[keys].width;
        Self { heads: graph[q].width / key_size, key_size, count }
    }

    fn shared_bytes(&self, round: u32) -> u32 {
        let heads = self.heads.next_multiple_of(16);
        let row = 2 * (self.key_size.next_multiple_of(16) + 8);
        let floats = [heads, 16 * (round + 4), round, 2].map(|count| 4 * count);
        shared_bytes([TOP_K_BYTES, heads * row, round * row, 2 * round * 12]) + shared_bytes(floats)
    }

    /// The most keys that fit in shared memory beside the queries.
    pub(crate) fn round(&self) -> Result<u32> {
        let Self { heads, key_size, .. } = *self;
        let too_many =
            || Error::unsupported(format!("an indexer's {heads} heads of {key_size} do not fit in 64 KiB"));
        ROUNDS.into_iter().find(|&round| self.shared_bytes(round) <= SHARED_BYTES).ok_or_else(too_many)
    }

    /// The ranks in a block's list. Once it is nearly full, the best are kept.
    fn room(&self) -> u32 {
        self.count + self.count.max(2 * ROUNDS[0])
    }

    /// The sizes of each block's list, and of what the blocks leave to be merged.
    pub(crate) fn workspace(&self, limits: &Limits) -> Workspace {
        let lists = |most: u32| 8 * u64::from(self.room()) * u64::from(most.min(limits.tokens * MAX_PARTS));
        [lists(MAX_BLOCKS.min(limits.tokens).max(MAX_SPLIT_BLOCKS)), lists(MAX_SPLIT_BLOCKS), 0, 0, 0, 0]
    }
}

impl Frame<'_> {
    pub(super) fn index(&mut self, result: ValueId, [from, to, ..]: Workspace) {
        let op = self.graph.op(result);
        let Op::Index { q, weights, k, keys, block, candidates, candidate_block, .. } = *op else {
            unreachable!()
        };
        let shape @ IndexShape { heads, key_size, count } = IndexShape::of(self.graph, op);
        let keys = self.cache(keys);
        let stored = Part { cache: keys, width: key_size, ..Part::default() };
        self.prepare(self.preparation(&[(self.prologue(k), stored)]));

        let tokens = self.size.tokens;
        let first = ((2 * self.traits.multiprocessors).min(MAX_SPLIT_BLOCKS) / tokens).clamp(1, MAX_PARTS);
        let parts = [first, if first > FEW_PARTS { first.isqrt() } else { 1 }, 1];
        let round = shape.round().expect("it is supported");
        let mut record = records::Index {
            keys,
            q: self.value(q),
            weights: self.value(weights),
            candidates: self.value(candidates),
            out: self.value(result),
            from,
            to,
            tokens: self.places.tokens,
            pages: self.places.pages,
            parts: Array(parts),
            level: 0,
            first_row: 0,
            room: shape.room(),
            round,
            heads,
            key_size,
            count,
            block: block.unwrap_or(0),
            candidate_count: candidates.map_or(0, |candidates| self.width(candidates)),
            candidate_block,
        };
        for first_row in (0..tokens).step_by(MAX_BLOCKS as usize) {
            let grid = [MAX_BLOCKS.min(tokens - first_row), first, 1];
            self.launch(
                Kernel::Index,
                grid,
                shape.shared_bytes(round),
                &records::Index { first_row, ..record },
            );
        }
        for level in (1..INDEX_LEVELS).take_while(|&level| parts[level as usize - 1] > 1) {
            record = records::Index { level, from: record.to, to: record.from, ..record };
            self.launch(Kernel::MergeRanks, [tokens, parts[level as usize], 1], TOP_K_BYTES, &record);
        }
    }
}

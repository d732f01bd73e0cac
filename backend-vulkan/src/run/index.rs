//! The launches of the indexer: one that stores its keys, one that scores them, and up to two that merge.

use plimsoll_backend_api::graph::{Op, ValueId};
use plimsoll_backend_api::{Limits, Result};

use super::{Frame, Launch, THREADS};
use crate::lower::BufferKey;

/// The most workgroups in a launch. Each has a list of its best so far, so a step with more tokens takes several.
const MAX_GROUPS: u32 = 512;

/// A context is split until there are this many workgroups, on a GPU and on processor cores.
const WANTED_GROUPS: [u32; 2] = [256, 32];

/// The most workgroups among which one token's context is split, and the most whose lists one alone merges.
const MAX_PARTS: u32 = 128;
const FEW_PARTS: u32 = 4;

/// The keys that a workgroup scores at once.
const ROUND: u32 = 2 * THREADS;

/// The heads whose products a thread keeps in registers.
const HEADS_AT_ONCE: u32 = 16;

/// The ranks in a workgroup's list. Once it is nearly full, the best `count` are kept.
fn room(count: u32) -> u32 {
    count + count.max(2 * ROUND)
}

/// The sizes of the workgroups' lists, and of what they leave to be merged.
pub(crate) fn ranks_bytes(count: u32, limits: &Limits) -> [u64; 2] {
    let split = WANTED_GROUPS[0].min(limits.tokens * MAX_PARTS);
    [MAX_GROUPS.min(limits.tokens).max(split), split]
        .map(|lists| 8 * u64::from(room(count)) * u64::from(lists))
}

impl Frame<'_> {
    pub(super) fn index(&mut self, value: ValueId) -> Result<()> {
        let Op::Index { q, weights, k, keys, count, block, candidates, candidate_block } =
            *self.graph.op(value)
        else {
            return Ok(());
        };
        self.store(k, keys, true)?;
        let cache = self.graph[keys];
        let tokens = self.shape.tokens;
        let heads = self.graph[q].width / cache.width;
        let stride = cache.stride.unwrap_or(1);
        let candidate_count = candidates.map_or(0, |candidates| self.graph[candidates].width);
        let listed = candidates.map_or(u32::MAX, |_| candidate_count.saturating_mul(candidate_block));
        let places = listed.min(self.shape.reach / stride).max(1);
        let is_choosing = candidates.is_some() || places.div_ceil(block.unwrap_or(1)) > count;
        let most = if is_choosing { places.div_ceil(ROUND).min(MAX_PARTS) } else { 1 };
        let first_parts = (WANTED_GROUPS[self.profile.software as usize] / tokens).clamp(1, most);
        let parts = [first_parts, if first_parts > FEW_PARTS { first_parts.isqrt() } else { 1 }, 1];

        // Beside the scores, a round may search a block for its best, and take its share of keeping the best ranks.
        let each = heads.div_ceil(HEADS_AT_ONCE) * (cache.width.div_ceil(8) + 2)
            + 2 * block.unwrap_or(0).min(ROUND)
            + 24;
        let rounds = places.div_ceil(first_parts * ROUND);
        self.allow_iterations(u64::from(rounds) * u64::from(each), "index a context this long")?;

        let start = |template: &'static str, first_row: u32, level: usize| {
            let mut launch = Launch::new(template, [MAX_GROUPS.min(tokens - first_row), parts[level], 1]);
            launch.number("first_row", first_row).number("level", level as u32);
            launch
                .number("first_parts", parts[0])
                .number("second_parts", parts[1])
                .number("room", room(count));
            launch.number("count", count).number("stride", stride).number("size", block.unwrap_or(1));
            launch.number("candidate_count", candidate_count).number("candidate_block", candidate_block);
            let [ranks, kept] = [level, level + 1].map(|set| self.item(BufferKey::Ranks(value, set % 2)));
            launch.write("ranks", ranks).write("kept", kept).write("result", self.value(value));
            self.with_step(&mut launch);
            launch
        };
        let mut launches = Vec::new();
        for first_row in (0..tokens).step_by(MAX_GROUPS as usize) {
            let mut launch = start("index.wgsl", first_row, 0);
            launch.work = u64::from(rounds * ROUND) * u64::from(self.graph[q].width);
            launch.set("c", self.cache("keys", keys, true)?).read("keys", &self.bound.caches[keys.index()]);
            launch
                .set("heads", heads)
                .set("at_once", heads.min(HEADS_AT_ONCE))
                .set("blocked", block.is_some());
            launch.number("pool", cache.pool.unwrap_or_default()).read("q", self.value(q));
            self.optional_value(&mut launch, "weighted", "weights", weights);
            self.optional_value(&mut launch, "has_candidates", "candidates", candidates);
            launches.push(launch);
        }
        let levels = (1..parts.len()).take_while(|level| parts[level - 1] > 1);
        launches.extend(levels.map(|level| start("merge_ranks.wgsl", 0, level)));
        self.launches.extend(launches);
        Ok(())
    }
}

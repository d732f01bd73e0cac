//! The paged KV cache: which pages of each pool belong to which sequence, and each sequence's checkpoints.
//!
//! Sequences may share pages. A sequence writes only past the end of every other that has the same page, unless it is
//! [rewound](Pages::rewind).

mod snapshots;

use std::collections::HashSet;
use std::ops::Range;

use plimsoll_backend_api::{NO_PAGE, PAGE_TOKENS, Span};

use crate::{Error, Result};
pub(crate) use snapshots::Unit;

/// A unit to copy in every cache of a pool, or in every recurrent state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct UnitCopy {
    pub(crate) pool: Option<u32>,
    pub(crate) from: u32,
    pub(crate) to: u32,
}

/// A length whose window and whose recurrent state are kept.
#[derive(Clone, Copy)]
struct Checkpoint {
    len: u32,
    /// The unit that has the state.
    unit: u32,
}

#[derive(Clone, Default)]
struct Sequence {
    len: u32,
    /// The shortest first.
    checkpoints: Vec<Checkpoint>,
}

struct Pool {
    window: Option<u32>,
    /// The lowest pages are taken first, so that a short context touches little of the pool.
    free: Vec<u32>,
    /// For each page, the number of tables that have it.
    users: Vec<u32>,
    /// For each sequence, a page for each run of its positions.
    tables: Vec<Vec<u32>>,
}

pub(crate) struct Pages {
    pools: Vec<Pool>,
    /// Those that can take a step, and after them the snapshots.
    sequences: Vec<Sequence>,
    /// How many can take a step. Each of those has the unit of recurrent state with its number.
    active: u32,
    context: u32,
    /// The most checkpoints that a sequence keeps, beside its spare one.
    checkpoints: u32,
    recurrent: bool,
}

/// The entries of a page table that cover `positions`.
fn entries(positions: Range<u32>) -> Range<usize> {
    (positions.start / PAGE_TOKENS) as usize..positions.end.div_ceil(PAGE_TOKENS) as usize
}

impl Pool {
    /// The entries that a sequence of `len` tokens needs to go on.
    fn needed(&self, len: u32) -> Range<usize> {
        entries(Span { sequence: 0, position: len, len: 1 }.visible(self.window).start..len)
    }

    fn take(&mut self) -> Option<u32> {
        self.free.pop().inspect(|&page| self.users[page as usize] = 1)
    }

    fn release(&mut self, page: u32) {
        let Some(users) = self.users.get_mut(page as usize) else { return };
        *users -= 1;
        self.free.extend((*users == 0).then_some(page));
    }

    /// Releases the pages that have left the window of a sequence, and of all its checkpoints.
    fn sweep(&mut self, index: usize, sequence: &Sequence) {
        for entry in (0..self.needed(sequence.len).start).rev() {
            let kept = |checkpoint: &Checkpoint| self.needed(checkpoint.len).contains(&entry);
            if self.tables[index][entry] != NO_PAGE && !sequence.checkpoints.iter().any(kept) {
                let page = std::mem::replace(&mut self.tables[index][entry], NO_PAGE);
                self.release(page);
            }
        }
    }

    /// Gives table `to`, which is empty, the first `count` entries of table `from`.
    fn share(&mut self, from: usize, to: usize, count: usize) {
        self.tables[to] = self.tables[from][..count].to_vec();
        let held = self.tables[to].iter().filter(|&&page| page != NO_PAGE);
        held.for_each(|&page| self.users[page as usize] += 1);
    }

    /// The page in which a sequence of `len` tokens goes on, if another has it too.
    fn shared_tail(&self, index: usize, len: u32) -> Option<u32> {
        let page = *self.tables[index].get((len / PAGE_TOKENS) as usize)?;
        self.users.get(page as usize).is_some_and(|&users| users > 1).then_some(page)
    }
}

impl Pages {
    /// `pools` gives each one's window and its number of pages. The first has no window.
    pub(crate) fn new(
        pools: impl Iterator<Item = (Option<u32>, u32)>,
        context: u32,
        sequences: u32,
        checkpoints: u32,
        recurrent: bool,
    ) -> Self {
        let pool = |(window, pages): (Option<u32>, u32)| Pool {
            window,
            free: (0..pages).rev().collect(),
            users: vec![0; pages as usize],
            tables: vec![Vec::new(); sequences as usize],
        };
        Self {
            pools: pools.map(pool).collect(),
            sequences: vec![Sequence::default(); sequences as usize],
            active: sequences,
            context,
            checkpoints,
            recurrent,
        }
    }

    /// Leaves it with no pools and no sequences.
    pub(crate) fn clear(&mut self) {
        self.pools = Vec::new();
        self.sequences = Vec::new();
        self.active = 0;
    }

    pub(crate) fn len(&self, sequence: u32) -> Option<u32> {
        self.sequences.get(sequence as usize).map(|sequence| sequence.len)
    }

    /// How many positions of a sequence of `len` tokens the layers of this pool attend to.
    pub(crate) fn visible(&self, pool: u32, len: usize) -> usize {
        self.pools[pool as usize].window.map_or(len, |window| len.min(window as usize))
    }

    /// The positions in the pages that are free. An SWA pool never runs out sooner.
    pub(crate) fn room(&self) -> u32 {
        self.pools.first().map_or(0, |pool| pool.free.len() as u32 * PAGE_TOKENS)
    }

    /// Checks that a sequence could be emptied and filled again to `len` tokens. Pages that it shares stay taken.
    pub(crate) fn check_refill(&self, sequence: u32, len: usize) -> Result<()> {
        let has_room = self.pools.first().is_none_or(|pool| {
            let table = &pool.tables[sequence as usize];
            let own = table.iter().filter(|&&page| pool.users.get(page as usize) == Some(&1)).count();
            pool.free.len() + own >= len.div_ceil(PAGE_TOKENS as usize)
        });
        if has_room && len <= self.context as usize {
            return Ok(());
        }
        let others =
            self.sequences[..self.active as usize].iter().map(|held| held.len as usize).sum::<usize>();
        let needed = others - self.sequences[sequence as usize].len as usize + len;
        Err(Error::ContextFull { needed, context: self.context })
    }

    /// Gives each span, which starts at its sequence's end, the pages that it needs, and returns the step's page
    /// tables. If there is no room, no length changes.
    pub(crate) fn extend(&mut self, spans: &[Span]) -> Result<Vec<u32>> {
        let context = self.context;
        let mut ends = spans.iter().map(|span| span.position as usize + span.len as usize);
        if let Some(needed) = ends.find(|&end| end > context as usize) {
            return Err(Error::ContextFull { needed, context });
        }
        for pool in &mut self.pools {
            let mut wanted = 0;
            for span in spans {
                let index = span.sequence as usize;
                wanted += span.table_len() - pool.tables[index].len();
                pool.sweep(index, &self.sequences[index]);
            }
            if pool.free.len() < wanted {
                let held = self.sequences[..self.active as usize].iter().map(|held| held.len);
                let lengths = held.chain(spans.iter().map(|span| span.len));
                return Err(Error::ContextFull { needed: lengths.map(|len| len as usize).sum(), context });
            }
        }
        spans.iter().for_each(|span| self.sequences[span.sequence as usize].len += span.len);
        let mut all = Vec::new();
        for pool in &mut self.pools {
            for span in spans {
                let index = span.sequence as usize;
                let new: Vec<u32> =
                    (pool.tables[index].len()..span.table_len()).filter_map(|_| pool.take()).collect();
                pool.tables[index].extend(new);
                all.extend_from_slice(&pool.tables[index]);
            }
        }
        Ok(all)
    }

    /// Lets a sequence's next step, which must follow at once, store its last position again in place. False if it has
    /// none, or if that is in a whole page that is shared, where another sequence may have gone on.
    pub(crate) fn rewind(&mut self, sequence: u32) -> bool {
        let index = sequence as usize;
        let len = self.sequences[index].len;
        let is_shared = |pool: &Pool| pool.shared_tail(index, len - 1).is_some();
        let can = len > 0 && !(len.is_multiple_of(PAGE_TOKENS) && self.pools.iter().any(is_shared));
        self.sequences[index].len -= u32::from(can);
        can
    }

    /// Makes a sequence's present length a checkpoint, in place of its shortest if it has as many as it may.
    ///
    /// The `spare` one is apart from the others. Only a plan with speculative decoding has room for it, and only
    /// one with a draft model or an MTP block has room for its window beyond the next step.
    pub(crate) fn checkpoint(&mut self, sequence: u32, spare: bool) -> Option<UnitCopy> {
        let all = self.active;
        let each = self.checkpoints;
        let (first, count) =
            if spare { (self.spare_unit(sequence), 1) } else { (all + sequence * each, each) };
        let units = first..first + count;
        let unused = self.unused_unit(units.clone());
        let Sequence { len, checkpoints } = &mut self.sequences[sequence as usize];
        if *len == 0 || checkpoints.iter().any(|held| held.len == *len && units.contains(&held.unit)) {
            return None;
        }
        let unit =
            unused.or_else(|| checkpoints.iter().map(|held| held.unit).find(|unit| units.contains(unit)))?;
        checkpoints.retain(|held| held.unit != unit);
        checkpoints.push(Checkpoint { len: *len, unit });
        self.recurrent.then_some(UnitCopy { pool: None, from: sequence, to: unit })
    }

    pub(crate) fn drop_spare_checkpoint(&mut self, sequence: u32) {
        let spare = self.spare_unit(sequence);
        self.sequences[sequence as usize].checkpoints.retain(|held| held.unit != spare);
    }

    fn spare_unit(&self, sequence: u32) -> u32 {
        self.active * (1 + self.checkpoints) + sequence
    }

    fn unused_unit(&self, mut units: Range<u32>) -> Option<u32> {
        let taken = self.sequences.iter().flat_map(|sequence| &sequence.checkpoints);
        let taken: HashSet<u32> = taken.map(|checkpoint| checkpoint.unit).collect();
        units.find(|unit| !taken.contains(unit))
    }

    /// Makes sequence `to` the longest start of `from`, up to `len` tokens, from which it can go on. They may be
    /// the same sequence. Returns the copies that this needs.
    pub(crate) fn fork(&mut self, from: u32, to: u32, len: u32) -> Vec<UnitCopy> {
        self.branch(from, to, len, false)
    }

    /// As [`fork`](Self::fork). With `empties_source`, `from` is left empty, which may spare a page.
    pub(crate) fn branch(&mut self, from: u32, to: u32, len: u32, empties_source: bool) -> Vec<UnitCopy> {
        let source = from as usize;
        let index = to as usize;
        let Checkpoint { len, unit } = self.latest(from, len);
        if from != to {
            self.shorten(index, 0);
            self.pools.iter_mut().for_each(|pool| pool.share(source, index, entries(0..len).end));
        }
        self.shorten(index, len);
        if from != to {
            self.pools.iter_mut().for_each(|pool| pool.sweep(index, &self.sequences[index]));
            if empties_source {
                self.shorten(source, 0);
            }
        }
        if self.pools.iter().any(|pool| pool.free.is_empty() && pool.shared_tail(index, len).is_some()) {
            // Recurrent state is only known at `len`, so this goes on to an earlier checkpoint or to nothing.
            return self.fork(to, to, len - len % PAGE_TOKENS);
        }

        let mut copies = Vec::from_iter((self.recurrent && len > 0 && unit != to).then_some(UnitCopy {
            pool: None,
            from: unit,
            to,
        }));
        for (number, pool) in (0..).zip(&mut self.pools) {
            let Some((shared, own)) =
                pool.shared_tail(index, len).and_then(|page| Some((page, pool.take()?)))
            else {
                continue;
            };
            pool.tables[index][(len / PAGE_TOKENS) as usize] = own;
            pool.release(shared);
            copies.push(UnitCopy { pool: Some(number), from: shared, to: own });
        }
        copies
    }

    /// The longest start of a sequence, up to `len`, whose windows and state are still held.
    fn latest(&self, sequence: u32, len: u32) -> Checkpoint {
        let held = &self.sequences[sequence as usize];
        let len = len.min(held.len);
        let windowed = |pool: &Pool| !pool.tables[sequence as usize][pool.needed(len)].contains(&NO_PAGE);
        let has_state = !self.recurrent || (len == held.len && sequence < self.active);
        if has_state && self.pools.iter().all(windowed) {
            return Checkpoint { len, unit: sequence };
        }
        let earlier = held.checkpoints.iter().rfind(|checkpoint| checkpoint.len <= len);
        earlier.copied().unwrap_or(Checkpoint { len: 0, unit: sequence })
    }

    fn shorten(&mut self, index: usize, len: u32) {
        let sequence = &mut self.sequences[index];
        sequence.len = len;
        sequence.checkpoints.retain(|checkpoint| checkpoint.len <= len);
        for pool in &mut self.pools {
            let dropped = pool.tables[index].split_off(entries(0..len).end);
            dropped.into_iter().rev().for_each(|page| pool.release(page));
            pool.tables[index].shrink_to_fit();
        }
    }
}

#[cfg(test)]
mod tests;

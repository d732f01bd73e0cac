//! Snapshots: sequences beyond the plan's, which take no steps and only keep a prefix's pages. One of a model with
//! recurrent state or sliding windows takes one of the plan's checkpoints.
//!
//! Also the units that a prefix is made of, for copying it out of the pools and back.

use plimsoll_backend_api::{NO_PAGE, PAGE_TOKENS};

use super::{Checkpoint, Pages, Pool, Sequence, UnitCopy, entries};

/// A page of the pool with this number, or a unit of recurrent state.
pub(crate) type Unit = (Option<u32>, u32);

impl Pages {
    /// Whether a sequence can go on only from its end or from a checkpoint.
    pub(crate) fn needs_checkpoints(&self) -> bool {
        self.recurrent || self.pools.iter().any(|pool| pool.window.is_some())
    }

    /// A number for a new snapshot.
    pub(crate) fn unused_snapshot(&self) -> u32 {
        let mut numbers = self.active..self.sequences.len() as u32;
        numbers
            .find(|&number| self.sequences[number as usize].len == 0)
            .unwrap_or(self.sequences.len() as u32)
    }

    /// Makes `snapshot` what `from` is now, and returns the copy that this needs. Without a checkpoint for it, it is
    /// left empty, and the result is `None`.
    pub(crate) fn snapshot(&mut self, from: u32, snapshot: u32) -> Option<Option<UnitCopy>> {
        let index = snapshot as usize;
        if self.sequences.len() <= index {
            self.sequences.resize(index + 1, Sequence::default());
            self.pools.iter_mut().for_each(|pool| pool.tables.resize(index + 1, Vec::new()));
        }
        self.shorten(index, 0);
        let len = Some(self.sequences[from as usize].len).filter(|&len| len > 0)?;
        let mut checkpoints = Vec::new();
        if self.needs_checkpoints() {
            let unit = self.unused_unit(self.active..self.active * (1 + self.checkpoints))?;
            checkpoints.push(Checkpoint { len, unit });
        }
        let copy = checkpoints.first().map(|checkpoint| UnitCopy { pool: None, from, to: checkpoint.unit });
        self.sequences[index] = Sequence { len, checkpoints };
        for pool in &mut self.pools {
            pool.share(from as usize, index, entries(0..len).end);
            pool.sweep(index, &self.sequences[index]);
        }
        Some(copy.filter(|_| self.recurrent))
    }

    /// Shortens a snapshot to at most `pages` whole pages. Only one that needs no checkpoint is then of any use.
    pub(crate) fn trim(&mut self, snapshot: u32, pages: u32) {
        let len = self.sequences[snapshot as usize].len;
        if len > pages * PAGE_TOKENS {
            self.shorten(snapshot as usize, if self.needs_checkpoints() { 0 } else { pages * PAGE_TOKENS });
        }
    }

    pub(crate) fn empty_snapshots(&mut self) {
        (self.active as usize..self.sequences.len()).for_each(|snapshot| self.shorten(snapshot, 0));
    }

    /// The length that a [`fork`](Self::fork) to `len` would have, given a free page.
    pub(crate) fn resumable(&self, sequence: u32, len: u32) -> u32 {
        self.latest(sequence, len).len
    }

    /// How many of a sequence's last pages no other has, in the first pool.
    pub(crate) fn exclusive(&self, sequence: u32) -> usize {
        self.pools.first().map_or(0, |Pool { tables, users, .. }| {
            tables[sequence as usize].iter().rev().take_while(|&&page| users[page as usize] == 1).count()
        })
    }

    /// How many pages of the first pool are outside these starts of sequences, each given by its number of pages.
    /// A model without a pool has no limit.
    pub(crate) fn pages_beside(&self, starts: impl Iterator<Item = (u32, usize)>) -> usize {
        let Some(Pool { tables, users, .. }) = self.pools.first() else { return usize::MAX };
        let mut is_beside = vec![true; users.len()];
        for (sequence, count) in starts {
            tables[sequence as usize].iter().take(count).for_each(|&page| is_beside[page as usize] = false);
        }
        is_beside.into_iter().filter(|&is_beside| is_beside).count()
    }

    /// The pages at one entry of a sequence's tables, in the pools without a window.
    pub(crate) fn page_units(&self, sequence: u32, entry: usize) -> Vec<Unit> {
        let full = (0..).zip(&self.pools).filter(|(_, pool)| pool.window.is_none());
        full.map(|(number, pool)| (Some(number), pool.tables[sequence as usize][entry])).collect()
    }

    /// What a sequence needs to go on from `len` beside its whole pages: a last page that is part full, its windows and
    /// its state.
    pub(crate) fn checkpoint_units(&self, sequence: u32, len: u32) -> Vec<Unit> {
        let mut units = Vec::new();
        for (number, pool) in (0..).zip(&self.pools) {
            let wanted = if pool.window.is_some() { pool.needed(len) } else { entries(len..len) };
            units.extend(pool.tables[sequence as usize][wanted].iter().map(|&page| (Some(number), page)));
        }
        units.extend(self.recurrent.then(|| (None, self.latest(sequence, len).unit)));
        units
    }

    /// Begins to rebuild sequence `to` with the first `count` pages of `from`, which may be itself, in the pools without a
    /// window. If the model needs checkpoints, it cannot go on until it has [`add_checkpoint`](Self::add_checkpoint).
    pub(crate) fn keep_pages(&mut self, from: u32, to: u32, count: usize) {
        let index = to as usize;
        if from != to {
            self.shorten(index, 0);
            self.pools.iter_mut().for_each(|pool| pool.share(from as usize, index, count));
        }
        self.shorten(index, count as u32 * PAGE_TOKENS);
        self.sequences[index].checkpoints.clear();
        for pool in self.pools.iter_mut().filter(|pool| pool.window.is_some()) {
            let pages = std::mem::replace(&mut pool.tables[index], vec![NO_PAGE; count]);
            pages.into_iter().for_each(|page| pool.release(page));
        }
    }

    /// Adds from 1 to a page of tokens to a sequence that is being rebuilt, if there is room.
    pub(crate) fn add_page(&mut self, sequence: u32, tokens: u32) -> bool {
        if self.pools.iter().any(|pool| pool.window.is_none() && pool.free.is_empty()) {
            return false;
        }
        for pool in &mut self.pools {
            let page = pool.window.map_or_else(|| pool.take(), |_| None);
            pool.tables[sequence as usize].push(page.unwrap_or(NO_PAGE));
        }
        self.sequences[sequence as usize].len += tokens;
        true
    }

    /// Ends the rebuilding of a sequence at `len`, in the page after those that it has, and gives it its windows. False
    /// if there is no room.
    pub(crate) fn add_checkpoint(&mut self, sequence: u32, len: u32) -> bool {
        let rest = len - self.sequences[sequence as usize].len;
        let fits = |pool: &Pool| pool.window.is_none() || pool.free.len() >= pool.needed(len).len();
        if !self.pools.iter().all(fits) || (rest > 0 && !self.add_page(sequence, rest)) {
            return false;
        }
        for pool in self.pools.iter_mut().filter(|pool| pool.window.is_some()) {
            for entry in pool.needed(len) {
                pool.tables[sequence as usize][entry] = pool.take().unwrap_or(NO_PAGE);
            }
        }
        true
    }
}

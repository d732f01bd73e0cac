//! The host's memory for a table of n-gram embeddings, which stays in the file.

use crate::{Bytes, CacheCost, Request};

/// A direct-mapped cache of a table's rows: a tag of four bytes for each slot, and then the slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RowCache {
    /// The rows that it holds.
    pub slots: u64,
    /// The size of each.
    pub row_bytes: u64,
}

impl RowCache {
    /// The tokens that each sequence keeps, to hash its next n-grams from.
    pub const HISTORY: usize = 16;

    /// It takes an eighth of a table's `rows`, and at most 64 MiB of them.
    pub fn new(rows: u64, table: Bytes) -> Self {
        let row_bytes = (table.0 / rows.max(1)).max(1);
        Self { slots: (rows / 8).min((64 << 20) / row_bytes).max(1), row_bytes }
    }

    /// Where a slot starts.
    pub fn slot(&self, slot: u64) -> u64 {
        4 * self.slots + slot * self.row_bytes
    }

    /// Its size.
    pub fn bytes(&self) -> Bytes {
        Bytes(self.slot(self.slots))
    }

    /// The sequences' last tokens are recurrent state, so that they are forked, kept and stored with the rest of it.
    pub fn history(request: &Request) -> CacheCost {
        CacheCost::new(Bytes(4 * Self::HISTORY as u64), request.states())
    }
}

//! The host's memory for a table of n-gram embeddings, which stays in the file.
//!
//! A direct-mapped cache has the rows that were read last. Each sequence's last tokens are recurrent state, so they
//! are forked, kept and stored with the rest of it.

use plimsoll_backend_api::ALIGNMENT;
use plimsoll_model::{Derived, Model, NGrams};
use plimsoll_placement::{self as placement, Bytes, CacheCost};

/// The most that the cache's rows take.
const CACHE_BYTES: u64 = 64 << 20;

/// The bytes of one sequence's last tokens.
pub(crate) const HISTORY_BYTES: u64 = 4 * NGrams::LONGEST as u64;

/// The cache has a tag for each slot, and then the slots.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RowCache {
    pub(crate) slots: u64,
    pub(crate) row_bytes: u64,
}

impl RowCache {
    /// `None` if the model has no such table. All its n-gram layers share one.
    pub(crate) fn of(model: &Model) -> Option<Self> {
        model.derived.iter().find_map(|(_, derived)| {
            let Derived::NGrams(NGrams { table, .. }) = derived else { return None };
            let rows = table.values() / table.shape()[0];
            let row_bytes = table.bytes() / rows;
            Some(Self { slots: rows.min(CACHE_BYTES / row_bytes), row_bytes })
        })
    }

    /// Where a slot starts.
    pub(crate) fn slot(&self, slot: u64) -> u64 {
        4 * self.slots + slot * self.row_bytes
    }

    pub(crate) fn bytes(&self) -> Bytes {
        Bytes(self.slot(self.slots)).round_up(ALIGNMENT)
    }
}

pub(crate) fn history_cost(request: &placement::Request) -> CacheCost {
    CacheCost::new(Bytes(HISTORY_BYTES), request.states())
}

//! Snapshots of sequences, of which the prefix cache is made. A snapshot has a number past the plan's sequences, and
//! can be forked from as they can.

use crate::Result;
use crate::exec::engine::Engine;

impl Engine {
    /// Keeps what a sequence holds now, in pages that it shares with it. `None` if the model needs a checkpoint for
    /// that, and all of the plan's are taken.
    pub(crate) fn snapshot(&mut self, sequence: u32) -> Result<Option<u32>> {
        let devices = &mut self.loaded.runtime.devices;
        let snapshot = self.model.pages.unused_snapshot();
        if !self.model.snapshot(devices, sequence, snapshot)? {
            return Ok(None);
        }
        self.vision.iter_mut().for_each(|vision| vision.fork(sequence, snapshot));
        if let Some(drafter) = &mut self.drafter {
            drafter.snapshot(devices, &self.model, sequence, snapshot)?;
        }
        Ok(Some(snapshot))
    }

    /// Empties one of the plan's sequences or a snapshot.
    pub(crate) fn release(&mut self, sequence: u32) -> Result<()> {
        if self.is_snapshot(sequence) {
            self.trim(sequence, 0);
            self.model.long_rope.iter_mut().for_each(|rope| rope.set(sequence, &[], false));
            return Ok(());
        }
        self.truncate(sequence, 0).map(drop)
    }

    /// Shortens a snapshot to its first `pages` pages, or empties it if the model needs checkpoints.
    pub(crate) fn trim(&mut self, snapshot: u32, pages: u32) {
        self.model.pages.trim(snapshot, pages);
        if let Some(drafter) = &mut self.drafter {
            drafter.executor.pages.trim(snapshot, pages);
            drafter.forget_features(snapshot);
        }
    }

    pub(crate) fn is_snapshot(&self, sequence: u32) -> bool {
        sequence >= self.model.limits.sequences
    }

    /// The most of its first `len` tokens from which a sequence or a snapshot can go on.
    pub(crate) fn resumable(&self, sequence: u32, len: usize) -> usize {
        self.model.pages.resumable(sequence, len as u32) as usize
    }

    /// The KV pages that emptying it would free.
    pub(crate) fn exclusive_pages(&self, sequence: u32) -> usize {
        self.model.pages.exclusive(sequence)
    }

    /// The KV pages that would be free if only these starts of sequences were kept, each given by its number of pages.
    pub(crate) fn pages_beside(&self, starts: impl Iterator<Item = (u32, usize)>) -> usize {
        self.model.pages.pages_beside(starts)
    }

    /// Makes the next picture be encoded, even if it was the last one to be.
    pub(crate) fn forget_picture(&mut self) {
        self.vision.iter_mut().for_each(|vision| vision.forget_picture());
    }

    /// Whether a text of `len` tokens has LongRoPE's long factors. Its keys are then of no use to a shorter one.
    pub(crate) fn is_long(&self, len: usize) -> bool {
        self.model.long_rope.as_ref().is_some_and(|rope| rope.is_long(len))
    }

    /// Whether a sequence has been computed with those.
    pub(crate) fn has_long(&self, sequence: u32) -> bool {
        self.model.long_rope.as_ref().is_some_and(|rope| rope.has_long(sequence))
    }
}

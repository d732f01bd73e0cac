//! Copies a prefix out of the KV pools as bytes, and rebuilds a sequence from those.
//!
//! A prefix is a record for each whole page and, if the model needs checkpoints, one for all else that it needs to go
//! on. The bytes are laid out as the backends have them. Those of an MTP block or a draft head follow the model's in each
//! record, after a byte that says whether they are there, since it could not compute them again. A draft model can.

use std::io::{self, Read, Write};

use plimsoll_backend_api::PAGE_TOKENS;

use crate::exec::devices::{DeviceAddress, Devices, after};
use crate::exec::engine::Engine;
use crate::exec::executor::Executor;
use crate::exec::pages::{Pages, Unit};
use crate::{Error, Result};

/// The bytes that are on the heap at once.
const STAGING_BYTES: u64 = 1 << 20;

/// One record of a sequence.
#[derive(Clone, Copy)]
pub(crate) enum Record {
    /// The whole page with this index.
    Page(usize),
    /// What a sequence of this length needs beside its whole pages.
    Checkpoint(usize),
}

impl Record {
    /// The length of the sequence that ends with it.
    fn end(self) -> u32 {
        match self {
            Self::Page(index) => (index as u32 + 1) * PAGE_TOKENS,
            Self::Checkpoint(len) => len as u32,
        }
    }

    /// The length of a sequence to which it can be added.
    fn start(self) -> u32 {
        match self {
            Self::Page(index) => index as u32 * PAGE_TOKENS,
            Self::Checkpoint(len) => len as u32 / PAGE_TOKENS * PAGE_TOKENS,
        }
    }

    fn units(self, pages: &Pages, sequence: u32) -> Vec<Unit> {
        match self {
            Self::Page(index) => pages.page_units(sequence, index),
            Self::Checkpoint(_) => pages.checkpoint_units(sequence, self.end()),
        }
    }

    /// Gives a sequence the units for it, if that is where it has come to and there is room.
    fn allocate(self, pages: &mut Pages, sequence: u32) -> bool {
        pages.len(sequence) == Some(self.start())
            && match self {
                Self::Page(_) => pages.add_page(sequence, PAGE_TOKENS),
                Self::Checkpoint(_) => pages.add_checkpoint(sequence, self.end()),
            }
    }
}

fn failed(error: io::Error) -> Error {
    Error::Io { file: "the prefix cache".into(), error }
}

impl Executor {
    /// The pieces of a record, none larger than the staging buffer.
    fn pieces(&self, sequence: u32, record: Record) -> Vec<(DeviceAddress, u64)> {
        let mut pieces = Vec::new();
        for (pool, unit) in record.units(&self.pages, sequence) {
            for cache in self.caches.iter().filter(|cache| cache.pool == pool) {
                let start = after(cache.start, u64::from(unit) * cache.unit);
                let offsets = (0..cache.unit).step_by(STAGING_BYTES as usize);
                pieces.extend(offsets.map(|at| (after(start, at), STAGING_BYTES.min(cache.unit - at))));
            }
        }
        pieces
    }

    fn export(
        &self,
        devices: &mut Devices,
        sequence: u32,
        record: Record,
        out: &mut dyn Write,
    ) -> Result<()> {
        let mut staged = Vec::new();
        self.pieces(sequence, record).into_iter().try_for_each(|(address, bytes)| {
            staged.resize(bytes as usize, 0);
            devices.read(address, &mut staged)?;
            out.write_all(&staged).map_err(failed)
        })
    }

    fn import(
        &self,
        devices: &mut Devices,
        sequence: u32,
        record: Record,
        from: &mut dyn Read,
    ) -> Result<()> {
        let mut staged = Vec::new();
        self.pieces(sequence, record).into_iter().try_for_each(|(address, bytes)| {
            staged.resize(bytes as usize, 0);
            from.read_exact(&mut staged).map_err(failed)?;
            devices.write(address, &staged)
        })
    }
}

impl Engine {
    /// The MTP block or the draft head, if it has kept up with a sequence and so has its share of every record.
    fn follower_of(&self, sequence: u32) -> Option<&Executor> {
        let follower = &self.drafter.as_ref().filter(|drafter| drafter.follows())?.executor;
        let len = self.model.pages.len(sequence)?;
        let own = follower.pages.len(sequence)?;
        (own == len || follower.pages.resumable(sequence, len) == len).then_some(follower)
    }

    /// The bytes that [`export`](Self::export) writes.
    pub(crate) fn record_bytes(&self, sequence: u32, record: Record) -> u64 {
        let executors = [&self.model].into_iter().chain(self.follower_of(sequence));
        1 + executors.flat_map(|own| own.pieces(sequence, record)).map(|(_, bytes)| bytes).sum::<u64>()
    }

    /// Writes one record of a sequence or a snapshot. A checkpoint's length is that of the sequence.
    pub(crate) fn export(&mut self, sequence: u32, record: Record, out: &mut dyn Write) -> Result<()> {
        let has_follower = self.follower_of(sequence).is_some();
        let devices = &mut self.loaded.runtime.devices;
        self.model.export(devices, sequence, record, out)?;
        out.write_all(&[has_follower.into()]).map_err(failed)?;
        let follower = self.drafter.as_ref().filter(|_| has_follower);
        follower.map_or(Ok(()), |follower| follower.executor.export(devices, sequence, record, out))
    }

    /// Begins to rebuild sequence `to`, with the first `pages` pages of `from`, which may be itself. They hold no image.
    /// Records are then [imported](Self::import) in order, and [`end_import`](Self::end_import) follows.
    pub(crate) fn begin_import(&mut self, from: u32, to: u32, pages: usize) -> Result<()> {
        self.model.pages.keep_pages(from, to, pages);
        self.vision.iter_mut().for_each(|vision| vision.clear(to));
        let Some(drafter) = &mut self.drafter else { return Ok(()) };
        let len = pages as u32 * PAGE_TOKENS;
        if !drafter.follows() {
            return drafter.executor.fork(&mut self.loaded.runtime.devices, from, to, len).map(drop);
        }
        let known = drafter.executor.len(from)?.min(len);
        drafter.executor.pages.keep_pages(from, to, (known / PAGE_TOKENS) as usize);
        drafter.forget_features(to);
        Ok(())
    }

    /// Adds the next record, and returns whether there was room. After false or an error, only the sequence's earlier
    /// pages are sound.
    pub(crate) fn import(&mut self, sequence: u32, record: Record, from: &mut dyn Read) -> Result<bool> {
        if !record.allocate(&mut self.model.pages, sequence) {
            return Ok(false);
        }
        let devices = &mut self.loaded.runtime.devices;
        self.model.import(devices, sequence, record, from)?;
        let mut has_follower = [0];
        from.read_exact(&mut has_follower).map_err(failed)?;
        if let Some(follower) =
            self.drafter.as_mut().filter(|drafter| drafter.follows() && has_follower == [1])
            && record.allocate(&mut follower.executor.pages, sequence)
        {
            follower.executor.import(devices, sequence, record, from)?;
        }
        Ok(true)
    }

    /// Says which tokens a rebuilt sequence holds, and whether they were computed with LongRoPE's long factors.
    pub(crate) fn end_import(&mut self, sequence: u32, tokens: &[u32], is_long: bool) -> Result<()> {
        self.model.long_rope.iter_mut().for_each(|rope| rope.set(sequence, tokens, is_long));
        let is_lost = self.follower_of(sequence).is_none();
        let Some(follower) = self.drafter.as_mut().filter(|drafter| drafter.follows()) else { return Ok(()) };
        follower.executor.long_rope.iter_mut().for_each(|rope| rope.set(sequence, tokens, is_long));
        if is_lost || (follower.executor.pages.needs_checkpoints() && !self.model.pages.needs_checkpoints()) {
            follower.executor.fork(&mut self.loaded.runtime.devices, sequence, sequence, 0)?;
        }
        Ok(())
    }
}

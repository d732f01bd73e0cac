//! A buffer whose regions start full of NaN and have guard bytes on both sides.

use std::ops::Range;

use plimsoll_backend_api::{ALIGNMENT, Address, BufferId, Result};

use crate::subject::{Checked, Stop, Subject};

/// NaN in every float encoding, and `u32::MAX`.
pub(crate) const POISON: u8 = 0xff;

/// Finite and huge in every float encoding, since a maximum or a comparison can swallow a NaN.
pub(crate) const JUNK: u8 = 0x7b;

pub(crate) struct Guarded {
    pub(crate) buffer: BufferId,
    len: usize,
    regions: Vec<(String, Range<usize>)>,
}

impl Guarded {
    /// Allocates regions with these names and sizes.
    pub(crate) fn new(subject: &mut Subject, sizes: impl IntoIterator<Item = (String, u64)>) -> Result<Self> {
        let guard = ALIGNMENT as usize;
        let mut len = guard;
        let mut regions = Vec::new();
        for (name, bytes) in sizes {
            regions.push((name, len..len + bytes as usize));
            len += (bytes as usize).next_multiple_of(guard) + guard;
        }
        let this = Self { buffer: subject.alloc(len as u64)?, len, regions };
        subject.device.write(this.buffer.at(0), &this.blank())?;
        Ok(this)
    }

    /// The contents that the buffer starts with.
    pub(crate) fn blank(&self) -> Vec<u8> {
        vec![POISON; self.len]
    }

    pub(crate) fn range(&self, region: usize) -> Range<usize> {
        self.regions[region].1.clone()
    }

    pub(crate) fn address(&self, region: usize) -> Address {
        self.buffer.at(self.range(region).start as u64)
    }

    pub(crate) fn fill(&self, subject: &mut Subject, region: usize, byte: u8) -> Result<()> {
        let bytes = vec![byte; self.range(region).len()];
        if bytes.is_empty() { Ok(()) } else { subject.device.write(self.address(region), &bytes) }
    }

    /// The whole buffer, if its guards are intact.
    pub(crate) fn read(&self, subject: &mut Subject) -> Checked<Vec<u8>> {
        let mut bytes = vec![0; self.len];
        subject.device.read(self.buffer.at(0), &mut bytes)?;
        let damage = |gap: Range<usize>| bytes[gap].iter().position(|&byte| byte != POISON);
        for (index, (name, range)) in self.regions.iter().enumerate() {
            if index == 0 && damage(0..range.start).is_some() {
                return Err(Stop::Failed(format!("it wrote before the start of {name}")));
            }
            let next = self.regions.get(index + 1).map_or(self.len, |(_, next)| next.start);
            if let Some(past) = damage(range.end..next) {
                let size = range.len();
                return Err(Stop::Failed(format!(
                    "it wrote {past} bytes past the end of {name}, which has {size}"
                )));
            }
        }
        Ok(bytes)
    }

    /// Fails if `region` differs between two readings.
    pub(crate) fn unchanged(&self, region: usize, before: &[u8], after: &[u8]) -> Checked {
        let (name, range) = &self.regions[region];
        let same = before[range.clone()] == after[range.clone()];
        if same { Ok(()) } else { Err(Stop::Failed(format!("it wrote to {name}, which it may only read"))) }
    }
}

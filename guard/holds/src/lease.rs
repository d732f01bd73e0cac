//! The holder's side of a hold.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::process::Command;

use plimsoll_guard::Hold;
use plimsoll_placement::Bytes;
use rustix::io::{FdFlags, fcntl_setfd};

use crate::Error;
use crate::entry::Entry;
use crate::record::{Record, plain};

/// Recorded holds. They end when this is dropped, or when the process ends in any way.
#[derive(Debug)]
#[must_use = "the holds end when the lease is dropped"]
pub struct Lease {
    entry: Entry,
    record: Record,
    lock: File,
}

impl Lease {
    pub(crate) fn new(entry: Entry, holds: &[Hold]) -> Result<Self, Error> {
        let lease = Self { lock: entry.claim()?, record: Record::new(holds), entry };
        lease.entry.write(&lease.record)?;
        Ok(lease)
    }

    /// The holds, as they are recorded.
    pub fn holds(&self) -> &[Hold] {
        &self.record.holds
    }

    /// Says that `used` of what is held on `device` is already missing from free memory.
    ///
    /// `device` is spelled as it was recorded, in any case. Several holds on it are filled in order, each up to
    /// its size. After an error the earlier figure stands.
    pub fn set_used(&mut self, device: &str, used: Bytes) -> Result<(), Error> {
        let device = plain(device);
        let is_there = |hold: &Hold| hold.device.eq_ignore_ascii_case(&device);
        if !self.record.holds.iter().any(is_there) {
            return Err(Error::NotHeld(device));
        }
        let (mut record, mut left) = (self.record.clone(), used);
        for hold in record.holds.iter_mut().filter(|hold| is_there(hold)) {
            hold.used = left.min(hold.bytes);
            left = left - hold.used;
        }
        self.entry.write(&record)?;
        self.record = record;
        Ok(())
    }

    /// Replaces this process with `command`, which keeps the holds until it ends. From then on, readers measure
    /// what it and its descendants use.
    ///
    /// This returns only if the job could not be started, and then the holds have ended.
    pub fn exec(mut self, mut command: Command) -> Error {
        self.record.job = true;
        self.record.holds.iter_mut().for_each(|hold| hold.used = Bytes::ZERO);
        if let Err(error) = self.entry.write(&self.record) {
            return error;
        }
        // The job inherits the lock, for the sake of readers who cannot see its pid.
        let error = match fcntl_setfd(&self.lock, FdFlags::empty()) {
            Ok(()) => command.exec(),
            Err(errno) => errno.into(),
        };
        Error::Exec { program: command.get_program().into(), error }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.entry.remove();
    }
}

//! The optional calls, each with the way to do without it.

use std::sync::Arc;

use super::Device;
use crate::error::ensure;
use crate::extension::{ArgmaxCalls, Calls, CopyCalls, PeerCopyCalls};
use crate::{Address, Argmax, ErrorKind, Result};

/// The most that a copy through the host holds at once.
const BOUNCE_BYTES: u64 = 1 << 20;

impl Device {
    fn calls<T: Calls>(&self) -> Option<T> {
        // SAFETY: the ABI gives each extension's number one layout, and plugins are never unloaded.
        self.plugin.extension(T::EXTENSION.id()).map(|table| unsafe { table.cast::<T>().read() })
    }

    /// Copies between two places that do not overlap, through the host if the backend cannot.
    pub fn copy(&mut self, from: Address, to: Address, bytes: u64) -> Result<()> {
        ensure!(!from.overlaps(to, bytes), "{bytes} bytes at {from:?} overlap those at {to:?}");
        // SAFETY: the handle came from this table's `open`.
        let reply = self.calls().map(|CopyCalls { call }| unsafe { call(&mut self.handle, from, to, bytes) });
        unless_declined(reply.map(Into::into), || {
            bounce(bytes, |offset, piece| {
                self.read(from.after(offset), piece)?;
                self.write(to.after(offset), piece)
            })
        })
    }

    /// Copies from any other device, through the host unless their backend has a direct way.
    pub fn copy_from(&mut self, source: &mut Self, from: Address, to: Address, bytes: u64) -> Result<()> {
        let calls = self.calls().filter(|_| Arc::ptr_eq(&self.plugin.0, &source.plugin.0));
        // SAFETY: both handles came from this table's `open`.
        let reply = calls.map(|PeerCopyCalls { call }| unsafe {
            call(&mut self.handle, &mut source.handle, from, to, bytes)
        });
        unless_declined(reply.map(Into::into), || {
            bounce(bytes, |offset, piece| {
                source.read(from.after(offset), piece)?;
                self.write(to.after(offset), piece)
            })
        })
    }

    /// Finds the largest of `len` floats once all that was submitted has ended, on the host if the backend cannot.
    pub fn argmax(&mut self, row: Address, len: u32) -> Result<Argmax> {
        ensure!(len > 0 && row.offset.is_multiple_of(4), "{len} floats at {row:?} are not a row");
        // SAFETY: the handle came from this table's `open`.
        let reply = self.calls().map(|ArgmaxCalls { call }| unsafe { call(&mut self.handle, row, len) });
        let found = unless_declined(reply.map(Into::into), || {
            let (mut best, mut largest) = (Argmax { index: 0, finite: true }, f32::NEG_INFINITY);
            bounce(u64::from(len) * 4, |offset, piece| {
                self.read(row.after(offset), piece)?;
                for (index, &bytes) in piece.as_chunks().0.iter().enumerate() {
                    let value = f32::from_le_bytes(bytes);
                    best.finite &= value.is_finite();
                    if value > largest {
                        (best.index, largest) = ((offset / 4) as u32 + index as u32, value);
                    }
                }
                Ok(())
            })
            .map(|()| best)
        })?;
        ensure!(!found.finite || found.index < len, "the backend chose float {} of {len}", found.index);
        Ok(found)
    }
}

fn unless_declined<T>(reply: Option<Result<T>>, instead: impl FnOnce() -> Result<T>) -> Result<T> {
    let declined =
        |reply: &Result<T>| reply.as_ref().is_err_and(|error| error.kind() == ErrorKind::UNSUPPORTED);
    reply.filter(|reply| !declined(reply)).unwrap_or_else(instead)
}

/// Calls `pass` with each piece's offset, and host memory of its size.
fn bounce(bytes: u64, mut pass: impl FnMut(u64, &mut [u8]) -> Result<()>) -> Result<()> {
    let mut memory = vec![0; bytes.min(BOUNCE_BYTES) as usize];
    (0..bytes)
        .step_by(BOUNCE_BYTES as usize)
        .try_for_each(|offset| pass(offset, &mut memory[..(bytes - offset).min(BOUNCE_BYTES) as usize]))
}

//! Where a header's bytes come from: a mapped file, memory, or anything that can be read by range.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use crate::{Stamp, limits};

/// A file whose first bytes can be made available on demand. A header keeps its source and points into it.
pub trait Source: Send + Sync {
    /// The size of the whole file.
    fn size(&self) -> u64;

    /// The start of the file, as far as it is available.
    fn head(&self) -> &[u8];

    /// Makes [`head`](Self::head) at least `len` bytes long. `len` is never more than the size.
    fn extend(&mut self, _len: usize) -> io::Result<()> {
        Ok(())
    }

    /// Says that the header ends after `len` bytes, so that what was read past it need not be kept.
    fn trim(&mut self, _len: usize) {}
}

impl Source for Vec<u8> {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn head(&self) -> &[u8] {
        self
    }
}

/// A source over a function that fills a buffer from an offset, such as an HTTP Range request.
///
/// It reads 1 MiB at first and doubles that as needed, so a header costs few calls and at most twice its size.
pub struct Ranged<F> {
    size: u64,
    head: Vec<u8>,
    read_at: F,
}

impl<F: FnMut(u64, &mut [u8]) -> io::Result<()>> Ranged<F> {
    /// A source of `size` bytes.
    pub fn new(size: u64, read_at: F) -> Self {
        Self { size, head: Vec::new(), read_at }
    }
}

impl<F: FnMut(u64, &mut [u8]) -> io::Result<()> + Send + Sync> Source for Ranged<F> {
    fn size(&self) -> u64 {
        self.size
    }

    fn head(&self) -> &[u8] {
        &self.head
    }

    fn extend(&mut self, len: usize) -> io::Result<()> {
        let had = self.head.len();
        let wanted = len.max((had * 2).clamp(1 << 20, limits::HEADER_BYTES as usize)) as u64;
        self.head.resize(wanted.min(self.size) as usize, 0);
        (self.read_at)(had as u64, &mut self.head[had..]).inspect_err(|_| self.head.truncate(had))
    }

    fn trim(&mut self, len: usize) {
        self.head.truncate(len);
        self.head.shrink_to_fit();
    }
}

/// A file mapped read-only. Clones share the mapping, and no page is read until it is touched.
///
/// As with any mapping, the file must not be changed in place while this exists. Replacing or deleting it is fine.
#[derive(Clone, Debug)]
pub struct Mapping(Arc<(File, memmap2::Mmap, Stamp)>);

impl Mapping {
    /// Maps the regular file at `path`.
    #[allow(unsafe_code)]
    pub fn open(path: &Path) -> io::Result<Self> {
        // Checked first, because opening a pipe would block.
        if !path.metadata()?.is_file() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "not a regular file"));
        }
        let file = File::open(path)?;
        let stamp = file.metadata()?.into();
        // SAFETY: the mapping is read-only, and the type's contract rules out writes to the file.
        let map = unsafe { memmap2::Mmap::map(&file) }.map_err(|error| match error.kind() {
            kind @ io::ErrorKind::OutOfMemory => {
                io::Error::new(kind, "the address space has no room to map this file; raise `ulimit -v`")
            }
            _ => error,
        })?;
        Ok(Self(Arc::new((file, map, stamp))))
    }

    /// The file as it was when it was mapped.
    pub fn stamp(&self) -> Stamp {
        self.0.2
    }

    /// Whether the file has been written to since it was mapped, or can no longer be reached.
    pub fn has_changed(&self) -> bool {
        self.file().metadata().ok().map(Stamp::from) != Some(self.stamp())
    }

    /// The open file, for reads that should bypass the mapping.
    pub fn file(&self) -> &File {
        &self.0.0
    }

    /// Takes the pages of `range` out of this process's resident memory. They are read again if touched.
    #[allow(unsafe_code)]
    pub fn release(&self, range: Range<usize>) {
        #[cfg(unix)]
        if range.start < range.end && range.end <= self.0.1.len() {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the range is inside a shared read-only mapping, so its pages come back unchanged.
            // The advice fails only on locked pages, which are meant to stay.
            let _ = unsafe { self.0.1.unchecked_advise_range(advice, range.start, range.len()) };
        }
        #[cfg(not(unix))]
        let _ = range;
    }
}

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        &self.0.1
    }
}

impl Source for Mapping {
    fn size(&self) -> u64 {
        self.as_ref().len() as u64
    }

    fn head(&self) -> &[u8] {
        self.as_ref()
    }

    fn trim(&mut self, len: usize) {
        // The kernel maps the pages around one that is touched, which adds up over thousands of shards.
        let start = len.next_multiple_of(4096);
        self.release(start..self.head().len().min(start + (2 << 20)));
    }
}

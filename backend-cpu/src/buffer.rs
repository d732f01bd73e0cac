//! The CPU's device memory: anonymous mappings, or the host's own memory.

use std::ptr::NonNull;

use memmap2::MmapMut;
use plimsoll_backend_api::plugin::Place;
use plimsoll_backend_api::{Error, ErrorKind, Result};

/// An address that threads may share. Each use says why its accesses do not race.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pointer(*mut u8);

// SAFETY: a pointer is only a number until it is used, and every use is unsafe.
unsafe impl Send for Pointer {}
// SAFETY: as above.
unsafe impl Sync for Pointer {}

impl Pointer {
    pub(crate) fn at(place: &Place<'_, Buffer>) -> Self {
        place.buffer.start.offset(place.offset as usize)
    }

    pub(crate) fn offset(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes))
    }

    /// The address of element `index` of an array of `T`.
    pub(crate) fn element<T>(self, index: usize) -> *mut T {
        self.0.cast::<T>().wrapping_add(index)
    }

    /// # Safety
    /// The elements must be inside one buffer and aligned, and nothing may write them while the slice lives.
    pub(crate) unsafe fn slice<'a, T>(self, start: usize, len: usize) -> &'a [T] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.element(start), len) }
    }

    /// # Safety
    /// The elements must be inside one buffer and aligned, and nothing else may use them while the slice lives.
    pub(crate) unsafe fn slice_mut<'a, T>(self, start: usize, len: usize) -> &'a mut [T] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.element(start), len) }
    }
}

pub(crate) struct Buffer {
    start: Pointer,
    len: usize,
    /// `None` when the memory is imported.
    _owned: Option<MmapMut>,
}

impl Buffer {
    /// Zeroed pages that take no memory until they are touched, and go back to the system when dropped.
    pub(crate) fn new(bytes: u64) -> Result<Self> {
        let mut map = MmapMut::map_anon(usize::try_from(bytes).unwrap_or(usize::MAX)).map_err(|error| {
            Error::new(ErrorKind::OUT_OF_MEMORY, format!("{bytes} bytes cannot be allocated: {error}"))
                .with_native(error.raw_os_error().unwrap_or(0).into())
        })?;
        // Generation reads every weight once per token, which small pages slow down with TLB misses.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self { start: Pointer(map.as_mut_ptr()), len: map.len(), _owned: Some(map) })
    }

    pub(crate) fn imported(memory: NonNull<[u8]>) -> Self {
        Self { start: Pointer(memory.as_ptr().cast()), len: memory.len(), _owned: None }
    }

    /// The pages stay locked until they are unmapped.
    pub(crate) fn lock(&self) -> Result<()> {
        // SAFETY: the range is mapped, and locking changes nothing in it.
        unsafe { rustix::mm::mlock(self.start.element(0), self.len) }.map_err(|error| {
            Error::new(ErrorKind::OUT_OF_MEMORY, format!("{} bytes cannot be locked: {error}", self.len))
                .with_native(error.raw_os_error().into())
        })
    }
}

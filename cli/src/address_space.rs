//! Keeps the C library from spending a limited address space behind the plan's back.

use rustix::process::{Resource, getrlimit};

/// glibc sets 64 MiB of addresses aside for each thread that allocates. That costs no memory, but `ulimit -v` counts
/// it. So under that limit, the threads share one heap.
#[allow(unsafe_code)]
pub(crate) fn economize() {
    if getrlimit(Resource::As).current.is_some() {
        // SAFETY: this only sets a parameter of the allocator, to a valid value, before any other thread exists.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }
}

//! Two signals that would end the process without a word.

use std::sync::Arc;

use signal_hook::consts::{SIGBUS, SIGXFSZ};
use signal_hook::{flag, low_level};

use crate::Status;

/// If a handler cannot be set, its signal keeps its usual effect.
#[allow(unsafe_code)]
pub(crate) fn handle() {
    // With a handler, passing the limit on file sizes is an error that can be reported, and not the end.
    let _ = flag::register(SIGXFSZ, Arc::default());
    // Reading a mapped file past its new end cannot be made to fail in any other way.
    let report = || {
        let _ = rustix::io::write(
            rustix::stdio::stderr(),
            b"error: the model's file shrank or became unreadable while in use\n",
        );
        low_level::exit(Status::Failed as i32)
    };
    // SAFETY: the handler makes only the system calls `write` and `_exit`, which are safe in one.
    let _ = unsafe { low_level::register(SIGBUS, report) };
}

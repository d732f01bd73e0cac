//! Turns a panic into an error of one line. One that left a plugin would end the process.

use std::cell::Cell;
use std::env;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use crate::{Error, ErrorKind, Result};

thread_local! {
    /// Whether a panic on this thread will be caught.
    static CONTAINED: Cell<bool> = const { Cell::new(false) };
    /// The file and line of the last one that was.
    static PLACE: Cell<Option<String>> = const { Cell::new(None) };
}

pub(super) fn contain<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    let outer = CONTAINED.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(call));
    CONTAINED.set(outer);
    result.unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        let text = text.unwrap_or("no message").split_whitespace().collect::<Vec<_>>().join(" ");
        let place = PLACE.try_with(Cell::take).ok().flatten().map(|place| format!(" (at {place})"));
        Err(Error::new(
            ErrorKind::PANIC,
            format!("the backend panicked: {text}{}", place.unwrap_or_default()),
        ))
    })
}

/// Drops `object`, for which a panic is no reason to stop.
pub(super) fn discard<T>(object: T) {
    let _ = contain(|| {
        drop(object);
        Ok(())
    });
}

/// Keeps a plugin file's own runtime from printing the panics that become errors, unless a backtrace is wanted.
pub(super) fn silence() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let print = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if CONTAINED.get() {
                let _ = PLACE.try_with(|place| place.set(info.location().map(ToString::to_string)));
            }
            if !CONTAINED.get() || env::var_os("RUST_BACKTRACE").is_some_and(|value| value != "0") {
                print(info);
            }
        }));
    });
}

//! Stand-ins for the vendors' libraries, so that the real backends' driver code runs too.
//!
//! Their callers owe them what they owe the real ones: pointers that are valid for the call.
#![allow(non_snake_case, reason = "these are the vendors' names")]

mod cuda;
mod hip;
mod nvrtc;
mod state;

use std::ffi::c_char;

/// An error's number, which is the same for both vendors.
type Code = u32;
type Reply<T = ()> = Result<T, Code>;

const INVALID_VALUE: Code = 1;
const OUT_OF_MEMORY: Code = 2;
const NOT_INITIALIZED: Code = 3;
const DEVICE_UNAVAILABLE: Code = 46;
const NO_DEVICE: Code = 100;
const INVALID_DEVICE: Code = 101;
const INVALID_CONTEXT: Code = 201;
const NO_BINARY_FOR_GPU: Code = 209;
const PEER_ACCESS_UNSUPPORTED: Code = 217;
const INVALID_HANDLE: Code = 400;
const ILLEGAL_STATE: Code = 401;
const NOT_FOUND: Code = 500;
const PEER_ACCESS_ALREADY_ENABLED: Code = 704;
const LAUNCH_FAILED: Code = 719;
const CAPTURE_UNSUPPORTED: Code = 900;
const CAPTURE_INVALIDATED: Code = 901;

/// Exports C functions. Each body gives a [`Reply`], and may follow its arguments' pointers.
macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, clippy::redundant_closure_call, reason = "bodies differ, and `?` needs a function")]
        pub(super) unsafe extern "C" fn $name($($argument: $type),*) -> Code {
            // SAFETY: the caller passes what the vendor's manual asks for.
            let reply: Reply = unsafe { (|| $body)() };
            reply.err().unwrap_or(0)
        }
    )*};
}
use exports;

fn ensure(condition: bool, code: Code) -> Reply {
    if condition { Ok(()) } else { Err(code) }
}

fn give<T>(to: &mut T, value: T) -> Reply {
    *to = value;
    Ok(())
}

/// # Safety
/// `to` has room for `len` bytes.
unsafe fn give_text(to: *mut c_char, len: i32, text: &str) -> Reply {
    ensure(text.len() < len as usize, INVALID_VALUE)?;
    // SAFETY: the text and its zero fit.
    unsafe { to.cast::<u8>().copy_from(format!("{text}\0").as_ptr(), text.len() + 1) };
    Ok(())
}

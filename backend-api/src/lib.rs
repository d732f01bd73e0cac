#![doc = include_str!("../README.md")]
#![warn(missing_debug_implementations, unreachable_pub)]

mod abi;
pub mod arena;
mod error;
mod extension;
#[cfg(test)]
mod frozen;
pub mod graph;
pub mod host;
pub mod plugin;
mod step;
mod types;

pub use abi::Table;
pub use error::{Error, ErrorKind, Result};
pub use extension::Extension;
pub use plimsoll_quant::Encoding;
pub use step::{Limits, NO_PAGE, PAGE_TOKENS, Span, Step};
pub use types::{
    ALIGNMENT, Address, Argmax, Bindings, BufferId, DeviceInfo, DeviceKind, Fallback, Memory, NO_SLOT,
    ProgramId, ROW_GROUP, Rows, WeightLayout,
};

/// The version of the ABI. A host and a plugin work together if its first number is the same.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

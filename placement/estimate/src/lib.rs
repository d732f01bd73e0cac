#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod caches;
mod error;
mod experts;
mod family;
mod keys;
mod names;
mod scratch;
mod stages;
mod summary;

pub use error::Error;
pub use names::role;
pub use stages::tabulate;
pub use summary::{Summary, summary};

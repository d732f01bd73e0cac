#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod codec;
mod encoding;
mod float;
mod search;
mod small_block;
mod super_block;

pub use codec::Codec;
pub use encoding::Encoding;

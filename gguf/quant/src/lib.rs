#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod bits;
mod codebook;
mod codec;
mod encoding;
mod finite;
mod float;
mod grid;
mod lookup;
mod points;
mod search;
mod small_block;
mod super_block;
mod ternary;
mod transpose;

pub use codebook::Codebook;
pub use codec::{Codec, Decoder};
pub use encoding::Encoding;
pub use transpose::Transposition;

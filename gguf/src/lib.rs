#![doc = include_str!("../README.md")]
#![deny(unsafe_code)]

mod amend;
mod damage;
mod error;
mod forks;
mod header;
mod identify;
mod metadata;
mod model;
mod ollama;
mod parse;
mod source;
mod stamp;
mod tensor;
mod value;
mod writer;

pub use amend::Override;
pub use damage::check_tail;
pub use error::{Error, FileError, MetadataError};
pub use header::Header;
pub use identify::NotAModel;
pub use metadata::{Encode, Metadata};
pub use model::{Gguf, Shard, shard_names};
pub use ollama::{is_bundled_key, is_bundled_tensor};
pub use plimsoll_quant::Encoding;
pub use source::{Mapping, Ranged, Source};
pub use stamp::Stamp;
pub use tensor::{Tensor, TensorSpec};
pub use value::{Array, FromValue, Kind, Value};
pub use writer::Writer;

const MAGIC: [u8; 4] = *b"GGUF";
const ALIGNMENT_KEY: &str = "general.alignment";
const DEFAULT_ALIGNMENT: u32 = 32;

/// What the reader accepts. Each limit is far above any real model.
pub mod limits {
    /// Bytes of metadata and tensor tables in one model, over all its shards. This also bounds a string and an array.
    pub const HEADER_BYTES: u64 = 128 << 20;
    /// Metadata keys in one model, over all its shards.
    pub const KEYS: u64 = 1 << 16;
    /// Tensors in one model.
    pub const TENSORS: u64 = 1 << 17;
    /// Files of one split model.
    pub const SHARDS: u64 = 1 << 12;
    /// Bytes in a key or in a tensor's name.
    pub const NAME_BYTES: u64 = 256;
    /// Dimensions of a tensor.
    pub const DIMENSIONS: u64 = 4;
    /// Levels of arrays inside arrays.
    pub const NESTING: u64 = 8;
    /// Bytes of tensor alignment.
    pub const ALIGNMENT: u64 = 1 << 24;
}

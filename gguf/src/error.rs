//! What can be wrong with a GGUF file.

use std::io;

use crate::Encoding;

/// Why one file could not be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The source or the destination failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The file is something else; the text says what it looks like.
    #[error("not a GGUF file: {0}")]
    Foreign(&'static str),
    /// A version other than 2 or 3.
    #[error("GGUF version {0} is not supported (2 and 3 are); use a file of one of those")]
    Version(u32),
    /// The file was written for a machine of the other byte order.
    #[error("the file is big-endian; use the little-endian one")]
    BigEndian,
    /// The file ends early.
    #[error(
        "the file is truncated: it has {size} bytes, and {what} needs {needed}; finish the download, or start it again"
    )]
    Truncated {
        /// The part that is cut off.
        what: &'static str,
        /// Where that part ends.
        needed: u64,
        /// Where the file ends.
        size: u64,
    },
    /// One of the [`limits`](crate::limits) is passed.
    #[error("too many {what}: {found}, and the limit is {limit}")]
    Limit {
        /// What is counted.
        what: &'static str,
        /// The count in the file.
        found: u64,
        /// The most that is accepted.
        limit: u64,
    },
    /// A tensor's type number is not one of ggml's.
    #[error("tensor {tensor:?} has the unknown type {id}")]
    UnknownEncoding {
        /// The tensor's name.
        tensor: String,
        /// The type number.
        id: u32,
    },
    /// A tensor has a type that only a fork of llama.cpp reads.
    #[error("tensor {tensor:?} has a fork's type {id}, {name}, which is not supported; {remedy}")]
    ForkEncoding {
        /// The tensor's name.
        tensor: String,
        /// The type number, which llama.cpp may use for another type.
        id: u32,
        /// What the fork means by it.
        name: &'static str,
        /// What to get instead.
        remedy: &'static str,
    },
    /// A tensor's type number has other meanings in forks, and its bytes fit none that is known.
    #[error(
        "tensor {tensor:?} spans {found} bytes, and as {encoding} it would have {expected}; the file is damaged, or is from a fork that gives type {} another meaning, as TurboQuant's do; use a file that was made for llama.cpp itself",
        .encoding.id()
    )]
    Span {
        /// The tensor's name.
        tensor: String,
        /// What llama.cpp means by its type number.
        encoding: Encoding,
        /// Its size in that encoding.
        expected: u64,
        /// The bytes from its start to the next tensor, or to the end of the file.
        found: u64,
    },
    /// A weight, or a block's scale, is infinite or NaN.
    #[error(
        "tensor {tensor:?} has a value or a scale that is not finite, so the file is damaged; download it again"
    )]
    NotFinite {
        /// The tensor's name.
        tensor: String,
    },
    /// The file has its size, and not its last part.
    #[error(
        "the file is zeros from tensor {tensor:?} to its end, as an unfinished download is; finish the download, or start it again"
    )]
    ZeroTail {
        /// The tensor in which the zeros start.
        tensor: String,
    },
    /// The file has its size, and lacks a part in the middle.
    #[error(
        "the file is zeros in and around tensor {tensor:?}, as an unfinished download is; finish the download, or start it again"
    )]
    ZeroGap {
        /// A tensor in that part.
        tensor: String,
    },
    /// One file of a split model is absent.
    #[error("this shard of a split model is missing; put all of them in one folder")]
    MissingShard,
    /// A key that the format itself defines is wrong.
    #[error(transparent)]
    Metadata(#[from] MetadataError),
    /// The file breaks a rule of the format.
    #[error("{0}")]
    Malformed(String),
}

impl Error {
    pub(crate) fn check_limit(what: &'static str, found: u64, limit: u64) -> Result<u64, Self> {
        if found > limit { Err(Self::Limit { what, found, limit }) } else { Ok(found) }
    }
}

/// An [`Error`] with the file in which it happened.
#[derive(Debug, thiserror::Error)]
#[error("{file}: {error}")]
pub struct FileError {
    /// The file's path or address.
    pub file: String,
    /// What is wrong with it.
    pub error: Error,
}

/// A metadata key is absent, or its value is not what the caller needs.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum MetadataError {
    /// The key is absent.
    #[error("the metadata key {0:?} is missing")]
    Missing(String),
    /// The value has another type, or is out of range.
    #[error("the metadata key {key:?} should be {expected}, but is {found}")]
    Mismatch {
        /// The key.
        key: String,
        /// What was asked for.
        expected: &'static str,
        /// What is there.
        found: String,
    },
}

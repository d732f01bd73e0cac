//! Block sizes and codecs of the ggml tensor encodings.
#![forbid(unsafe_code)]

mod encoding;

pub use encoding::Encoding;

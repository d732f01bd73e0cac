#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod bpe;
mod chat;
mod decoder;
mod error;
mod merge;
mod sentencepiece;
mod special;
mod split;
mod texts;
mod tokenizer;
mod vocabulary;

pub use chat::{ChatTemplate, Message};
pub use decoder::Decoder;
pub use error::Error;
pub use tokenizer::{Options, Tokenizer};

/// What is accepted. Each limit is far above any real model or conversation.
pub mod limits {
    /// Tokens in a vocabulary, and merges in one.
    pub const ENTRIES: usize = 1 << 22;
    /// Bytes in a chat template.
    pub const TEMPLATE_BYTES: usize = 128 << 10;
    /// Instructions that one rendering of a chat template may run.
    pub const RENDER_STEPS: u64 = 5_000_000;
    /// Bytes in a rendered conversation.
    pub const RENDER_BYTES: usize = 64 << 20;
}

//! Conversions of small seeded checkpoints, through the public interface.

mod bad_sources;
mod encodings;
mod fixture;
mod output;
mod tensors;
mod vocabulary;

//! A loaded model and one step of it: actions, KV pages, streamed experts, drafting and images.
//!
//! It imports `plan`, and never `load`, which builds it.

pub(crate) mod allocations;
pub(crate) mod derived;
pub(crate) mod devices;
pub(crate) mod diffusion;
pub(crate) mod draft;
pub(crate) mod embed;
pub(crate) mod encode;
pub(crate) mod engine;
pub(crate) mod executor;
mod extent;
pub(crate) mod feed;
pub(crate) mod integrity;
pub(crate) mod long_rope;
pub(crate) mod ngrams;
pub(crate) mod pages;
pub(crate) mod platform;
mod projector;
pub(crate) mod runtime;
mod snapshots;
pub(crate) mod step_cost;
pub(crate) mod stream;
pub(crate) mod transfer;
pub(crate) mod upload;
mod vision;

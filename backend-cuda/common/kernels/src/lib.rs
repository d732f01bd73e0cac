#![doc = include_str!("../README.md")]

mod clang;
mod format;
mod module;
mod nvrtc;
#[doc(hidden)]
pub mod records;
mod source;

pub use clang::Clang;
pub use format::Format;
pub use module::{Kernel, Module};
pub use nvrtc::Nvrtc;
pub use plimsoll_quant::Encoding;
pub use source::{NO_TENSOR_CORES, edited_sources, fingerprint, source};

/// A module that did not compile.
#[derive(Debug, thiserror::Error)]
#[error("{compiler} cannot compile the {module} kernels for {target}: {log}")]
pub struct CompileError {
    /// The compiler and its version.
    pub compiler: String,
    /// The module.
    pub module: Module,
    /// The architecture.
    pub target: String,
    /// What the compiler said.
    pub log: String,
}

/// A module for one architecture.
#[derive(Clone, Debug)]
pub struct Compiled {
    /// What the driver loads. PTX ends in a zero.
    pub image: Vec<u8>,
    /// What the compiler said.
    pub log: String,
}

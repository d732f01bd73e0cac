//! The kernels, the modules that they are compiled in, and the text of those.

use std::fmt::{self, Write};
use std::sync::LazyLock;

use crate::{Encoding, Format, records};

/// An entry point.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    /// The ops on single values.
    Rows,
    /// An RMS norm or a layer norm.
    Norm,
    /// Norms, ropes and stores into a cache, by heads.
    Prepare,
    /// Attention.
    Attend,
    /// Chooses experts.
    Route,
    /// Sorts choices by expert.
    Sort,
    /// Turns a prompt's inputs into halves.
    Narrow,
    /// A causal convolution.
    Convolve,
    /// The gated delta rule.
    Delta,
    /// Finds the largest value.
    Argmax,
    /// Products with one vector.
    MatVec(Encoding),
    /// Products with a few.
    MatVecFew(Encoding),
    /// Products with a prompt's.
    MatMul(Encoding),
    /// Looks tokens up in a tiled table.
    Embed(Encoding),
}

impl Kernel {
    /// The module that has it.
    pub fn module(self) -> Module {
        match self {
            Self::MatVec(of) | Self::MatVecFew(of) | Self::MatMul(of) | Self::Embed(of) => {
                Module::Encoding(of)
            }
            _ => Module::Core,
        }
    }

    /// Its symbol.
    pub fn name(self) -> String {
        format!("plimsoll_{self:?}").replace('(', "_").replace(')', "").to_lowercase()
    }

    /// Its definition. The number is how many blocks must fit a multiprocessor, which bounds their registers.
    fn define(self, text: &mut String) -> fmt::Result {
        let name = self.name();
        let (entry, arguments, resident, code) = match self {
            Self::Rows => ("ENTRY", "Rows", 4, "rows".into()),
            Self::Norm => ("ENTRY", "Norm", 4, "norm".into()),
            Self::Prepare => ("ENTRY", "Prepare", 2, "prepare".into()),
            Self::Attend => ("MATRIX_ENTRY", "Attend", 2, "Attention".into()),
            Self::Route => ("ENTRY", "Route", 4, "route".into()),
            Self::Sort => ("ENTRY", "Sort", 1, "sort".into()),
            Self::Narrow => ("ENTRY", "Narrow", 4, "narrow".into()),
            Self::Convolve => ("ENTRY", "Convolve", 4, "convolve".into()),
            Self::Delta => ("ENTRY", "Delta", 1, "delta_rule".into()),
            Self::Argmax => ("ENTRY", "Argmax", 4, "argmax".into()),
            Self::MatVec(of) => ("ENTRY", "Product", 2, format!("(MatVec<{of}, 1>::run)")),
            Self::MatVecFew(of) => ("ENTRY", "Product", 2, format!("(MatVec<{of}, FEW_TOKENS>::run)")),
            Self::MatMul(of) => ("MATRIX_ENTRY", "Product", 1, format!("MatMul<{of}>")),
            Self::Embed(of) => ("ENTRY", "Embed", 1, format!("embed<{of}>")),
        };
        writeln!(text, "{entry}({name}, {arguments}, {resident}, {code})")
    }
}

/// Kernels that are compiled together. A model needs the core, and one module for each of its encodings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Module {
    /// All that reads no tiled weight.
    Core,
    /// All that reads weights of this encoding.
    Encoding(Encoding),
}

impl Module {
    /// Every module.
    pub fn all() -> Vec<Self> {
        [Self::Core].into_iter().chain(Format::all().map(|format| Self::Encoding(format.encoding))).collect()
    }

    /// Its kernels.
    pub fn kernels(self) -> Vec<Kernel> {
        use Kernel::*;
        match self {
            Self::Core => vec![Rows, Norm, Prepare, Attend, Route, Sort, Narrow, Convolve, Delta, Argmax],
            Self::Encoding(of) => {
                let narrows = Format::of(of).is_some_and(Format::narrows);
                [MatVec(of), MatVecFew(of), Embed(of)]
                    .into_iter()
                    .chain(narrows.then_some(MatMul(of)))
                    .collect()
            }
        }
    }
}

impl fmt::Display for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if let Self::Encoding(encoding) = self { encoding.name() } else { "core" })
    }
}

macro_rules! files {
    ($($name:literal),*) => {
        concat!($("#line 1 \"", $name, ".cuh\"\n", include_str!(concat!("../device/", $name, ".cuh")),)*)
    };
}

pub(crate) const CUDA: &str = files!("cuda");
pub(crate) const HIP: &str = files!("hip");

/// The whole text of some modules, over a platform layer such as `device/cuda.cuh`. It includes no header.
pub fn source(platform: &str, modules: &[Module]) -> String {
    let mut text = [files!("types"), &records::declare_constants(), platform, files!("pointers")].concat();
    text += "#line 1 \"records\"\n";
    text += &records::declare_records();
    Format::all().try_for_each(|format| format.declare(&mut text)).expect("a string takes any text");
    text += files!(
        "block",
        "matrix",
        "unpack",
        "route",
        "matvec",
        "matmul",
        "kv",
        "attention",
        "recurrent",
        "rows"
    );
    text += "#line 1 \"entries\"\n";
    let mut kernels = modules.iter().flat_map(|module| module.kernels());
    kernels.try_for_each(|kernel| kernel.define(&mut text)).expect("a string takes any text");
    text
}

/// Changes whenever the text of any kernel does. It names what is cached.
pub fn fingerprint() -> u64 {
    static HASH: LazyLock<u64> = LazyLock::new(|| {
        // FNV-1a, which is the same in every build.
        let text = source(&[CUDA, HIP].concat(), &Module::all());
        text.bytes()
            .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
    });
    *HASH
}

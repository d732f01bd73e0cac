//! Every ggml tensor encoding, with its number in a file and the size of its block.

use std::fmt;

macro_rules! encodings {
    ($($name:ident = $id:literal: $values:literal in $bytes:literal,)*) => {
        /// How a tensor's values are stored: in blocks of a fixed number of values and bytes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[allow(non_camel_case_types, reason = "these are the names that ggml and its users know")]
        #[non_exhaustive]
        pub enum Encoding {
            $(#[doc = concat!("Blocks of ", $values, " in ", $bytes, " bytes.")] $name = $id,)*
        }

        impl Encoding {
            /// Every encoding, in the order of their numbers.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// The name in ggml's spelling, such as `Q4_K`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$name => stringify!($name),)* }
            }

            /// The values in one block.
            #[inline]
            pub const fn block_values(self) -> usize {
                match self { $(Self::$name => $values,)* }
            }

            /// The bytes in one block.
            #[inline]
            pub const fn block_bytes(self) -> usize {
                match self { $(Self::$name => $bytes,)* }
            }
        }
    };
}

encodings! {
    F32 = 0: 1 in 4,
    F16 = 1: 1 in 2,
    Q4_0 = 2: 32 in 18,
    Q4_1 = 3: 32 in 20,
    Q5_0 = 6: 32 in 22,
    Q5_1 = 7: 32 in 24,
    Q8_0 = 8: 32 in 34,
    Q8_1 = 9: 32 in 36,
    Q2_K = 10: 256 in 84,
    Q3_K = 11: 256 in 110,
    Q4_K = 12: 256 in 144,
    Q5_K = 13: 256 in 176,
    Q6_K = 14: 256 in 210,
    Q8_K = 15: 256 in 292,
    IQ2_XXS = 16: 256 in 66,
    IQ2_XS = 17: 256 in 74,
    IQ3_XXS = 18: 256 in 98,
    IQ1_S = 19: 256 in 50,
    IQ4_NL = 20: 32 in 18,
    IQ3_S = 21: 256 in 110,
    IQ2_S = 22: 256 in 82,
    IQ4_XS = 23: 256 in 136,
    I8 = 24: 1 in 1,
    I16 = 25: 1 in 2,
    I32 = 26: 1 in 4,
    I64 = 27: 1 in 8,
    F64 = 28: 1 in 8,
    IQ1_M = 29: 256 in 56,
    BF16 = 30: 1 in 2,
    TQ1_0 = 34: 256 in 54,
    TQ2_0 = 35: 256 in 66,
    MXFP4 = 39: 32 in 17,
    NVFP4 = 40: 64 in 36,
    Q1_0 = 41: 128 in 18,
    Q2_0 = 42: 64 in 18,
    F8_E4M3 = 43: 1 in 1,
}

impl Encoding {
    /// The number that stands for this encoding in a GGUF file.
    pub const fn id(self) -> u32 {
        self as u32
    }

    /// The encoding with this number, unless it is retired or unknown.
    pub fn from_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|encoding| encoding.id() == id)
    }

    /// The encoding with this name, in any case.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|encoding| encoding.name().eq_ignore_ascii_case(name))
    }

    /// The bytes that hold `values` values; `None` if they are not whole blocks, or on overflow.
    pub fn bytes_for(self, values: u64) -> Option<u64> {
        let block = self.block_values() as u64;
        values.is_multiple_of(block).then(|| (values / block).checked_mul(self.block_bytes() as u64))?
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

//! How each encoding's rows are cut into the units that a thread holds.

use std::fmt::Write;

use plimsoll_quant::Encoding::{self, *};

use crate::records::{INT8_HALF_SUMS, INT8_INPUT};

/// An encoding that the kernels can read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    /// The encoding.
    pub encoding: Encoding,
    /// The bytes of scales that start each block. They move behind the unit's last block, which aligns the rest.
    pub head: usize,
}

impl Format {
    /// The format of `encoding`, if it has an unpack routine.
    pub fn of(encoding: Encoding) -> Option<Self> {
        let head = match encoding {
            F32 | F16 | BF16 | F8_E4M3 | Q2_K | Q3_K | Q4_K | Q5_K | Q6_K | IQ1_M | TQ1_0 | TQ2_0 => 0,
            MXFP4 => 1,
            Q8_0 | Q4_0 | Q1_0 | Q2_0 | IQ4_NL | IQ3_S | IQ3_XXS | IQ2_S | IQ2_XS | IQ2_XXS | IQ1_S => 2,
            Q4_1 | NVFP4 => 4,
            Q5_0 => 6,
            Q5_1 | IQ4_XS => 8,
            _ => return None,
        };
        Some(Self { encoding, head })
    }

    /// Every format.
    pub fn all() -> impl Iterator<Item = Self> {
        Encoding::ALL.iter().copied().filter_map(Self::of)
    }

    /// The values in a unit.
    pub fn values(self) -> u32 {
        self.encoding.block_values().max(64) as u32
    }

    /// The bytes in a unit.
    pub fn bytes(self) -> u32 {
        self.values() / self.encoding.block_values() as u32 * self.encoding.block_bytes() as u32
    }

    /// Whether it is multiplied by inputs of eight bits when there are few tokens.
    pub fn is_quantized(self) -> bool {
        self.encoding.block_values() > 1
    }

    /// Whether prefill multiplies it in f16. F32 is what routers are kept in, and it keeps its precision.
    pub fn narrows(self) -> bool {
        self.encoding != F32
    }

    /// The form of the input that its matmuls in int8 read, if it is quantized.
    pub fn int8_input(self) -> Option<u32> {
        self.is_quantized().then_some(if self.encoding == Q2_K { INT8_HALF_SUMS } else { INT8_INPUT })
    }

    /// The type that stands for it in the kernels, with its codebook.
    pub(crate) fn declare(self, text: &mut String) -> std::fmt::Result {
        let name = self.encoding.name();
        let book = self.encoding.codebook();
        let points = book.map_or(&[][..], |book| book.points);
        if !points.is_empty() {
            writeln!(
                text,
                "TABLE u32 {name}_POINTS[] = {{{}}};",
                format!("{points:?}").trim_matches(['[', ']'])
            )?;
        }
        writeln!(text, "struct {name} {{")?;
        writeln!(text, "    static constexpr u32 VALUES = {}, BYTES = {};", self.values(), self.bytes())?;
        writeln!(text, "    static constexpr bool QUANTIZED = {};", self.is_quantized())?;
        for (index, levels) in book.iter().flat_map(|book| book.levels.as_chunks::<4>().0).enumerate() {
            let word = u32::from_le_bytes(levels.map(i8::cast_unsigned));
            writeln!(text, "    static constexpr u32 LEVELS_{index} = {word:#x}u;")?;
        }
        if !points.is_empty() {
            writeln!(text, "    static DEVICE u32 point(u32 index) {{ return {name}_POINTS[index]; }}")?;
        }
        writeln!(text, "}};")
    }
}

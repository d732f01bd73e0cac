//! One routine for each quantized encoding: from its interleaved block to unsigned bytes and scales.

mod grid;
mod lookup;
mod small_block;
mod super_block;
mod ternary;

use plimsoll_backend_api::Encoding;

pub(super) use grid::{Grid, Points, gather_words};

use super::integer::{IntegerKernels, tile};
use super::sets::TileKernel;
use super::simd::unrolled;
use super::{BLOCK, Bits, Simd};
use crate::layout::LANES;

/// The kernel that multiplies a tile of a quantized encoding.
#[inline(always)]
pub(super) fn kernel<P: IntegerKernels>(encoding: Encoding) -> TileKernel {
    match encoding {
        Encoding::Q8_0 => tile::<P, small_block::Q8_0>,
        Encoding::Q4_0 => tile::<P, small_block::Q4_0>,
        Encoding::Q5_0 => tile::<P, small_block::Q5_0>,
        Encoding::Q4_1 => tile::<P, small_block::Raised<small_block::Q4_0>>,
        Encoding::Q5_1 => tile::<P, small_block::Raised<small_block::Q5_0>>,
        Encoding::Q2_K => tile::<P, super_block::Q2K>,
        Encoding::Q3_K => tile::<P, super_block::Q3K>,
        Encoding::Q4_K => tile::<P, super_block::Q4K>,
        Encoding::Q5_K => tile::<P, super_block::Q5K>,
        Encoding::Q6_K => tile::<P, super_block::Q6K>,
        Encoding::IQ4_NL => tile::<P, lookup::Iq4Nl>,
        Encoding::IQ4_XS => tile::<P, lookup::Iq4Xs>,
        Encoding::MXFP4 => tile::<P, lookup::Mxfp4>,
        Encoding::NVFP4 => tile::<P, lookup::Nvfp4>,
        Encoding::TQ1_0 => tile::<P, ternary::Tq1>,
        Encoding::TQ2_0 => tile::<P, ternary::Tq2>,
        Encoding::Q1_0 => tile::<P, ternary::Q1_0>,
        Encoding::Q2_0 => tile::<P, ternary::Q2_0>,
        other => grid_kernel::<P>(other).unwrap_or_else(|| unreachable!("{other} has no layout")),
    }
}

/// The same, if the encoding has a grid.
#[inline(always)]
pub(super) fn grid_kernel<P: IntegerKernels>(encoding: Encoding) -> Option<TileKernel> {
    Some(match encoding {
        Encoding::IQ3_S => tile::<P, grid::Iq3S>,
        Encoding::IQ3_XXS => tile::<P, grid::Iq3Xxs>,
        Encoding::IQ2_S => tile::<P, grid::Iq2S>,
        Encoding::IQ2_XS => tile::<P, grid::Iq2Xs>,
        Encoding::IQ2_XXS => tile::<P, grid::Iq2Xxs>,
        Encoding::IQ1_S => tile::<P, grid::Iq1S>,
        Encoding::IQ1_M => tile::<P, grid::Iq1M>,
        _ => return None,
    })
}

/// One block of each row of a vector, in its first group and its last. Offsets are those of the file's block.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a, S>(pub(super) S, pub(super) [&'a [u8]; 2]);

impl<'a, S: Bits> Fields<'a, S> {
    /// The same fields, at an address that the compiler does not recognize. It then reads them again as operands,
    /// where it would have kept earlier reads on the stack. Wider sets have the registers to keep them.
    #[inline(always)]
    #[allow(clippy::pointers_in_nomem_asm_block, reason = "nothing is read")]
    pub(super) fn afresh(self) -> Self {
        #[cfg(target_arch = "x86_64")]
        if S::GROUPS == 1 {
            let mut start = self.1[0].as_ptr();
            // SAFETY: there is no instruction, so the slice is the same.
            unsafe {
                std::arch::asm!("/* {0} */", inout(reg) start, options(nomem, nostack, preserves_flags));
                return Self(self.0, [std::slice::from_raw_parts(start, self.1[0].len()); 2]);
            }
        }
        self
    }

    /// The fields from `offset` on.
    #[inline(always)]
    fn skip(self, offset: usize) -> Self {
        Self(self.0, [&self.1[0][offset * LANES..], &self.1[1][offset * LANES..]])
    }

    /// The `N` bytes of each group that hold the field at `offset`.
    #[inline(always)]
    fn at<const N: usize>(self, offset: usize) -> [&'a [u8; N]; 2] {
        let [first, last] = self.skip(offset).1;
        [first.first_chunk().expect("inside the block"), last.first_chunk().expect("inside the block")]
    }

    /// The four bytes at `offset`, from each row.
    #[inline(always)]
    fn word(self, offset: usize) -> S::I {
        let g = self.0.group();
        let [first, last] = self.at(offset);
        self.0.join([g.load_bytes(first), g.load_bytes(last)])
    }

    /// The f16 at `offset`, from each row.
    #[inline(always)]
    fn half(self, offset: usize) -> S::F {
        let s = self.0;
        let g = self.0.group();
        let [first, last] = self.at::<16>(offset);
        // SAFETY: any sixteen bytes are eight `u16`.
        let [first, last] = unsafe { std::mem::transmute::<[[u8; 16]; 2], [[u16; 8]; 2]>([*first, *last]) };
        s.bits_to_float(s.join([g.float_to_bits(g.widen_f16(first)), g.float_to_bits(g.widen_f16(last))]))
    }

    /// The byte at `offset`, from each row.
    #[inline(always)]
    fn byte(self, offset: usize) -> S::I {
        let g = self.0.group();
        let [first, last] = self.at(offset);
        self.0.join([g.widen_bytes(*first), g.widen_bytes(*last)])
    }

    /// The `count` bits that start at bit `from` of the words at `offset`. They must lie in one word.
    #[inline(always)]
    fn number(self, offset: usize, from: usize, count: usize) -> S::I {
        let s = self.0;
        s.and(self.onward(offset, from), s.splat_int((1 << count) - 1))
    }

    /// The same with all the higher bits of that word.
    #[inline(always)]
    fn onward(self, offset: usize, from: usize) -> S::I {
        self.0.shift_right(self.word(offset + from / 32 * 4), from % 32)
    }

    /// From each byte of the word at `offset`, `count` bits that start at bit `from`, moved to bit `to`.
    #[inline(always)]
    pub(super) fn bits(self, offset: usize, from: usize, count: usize, to: usize) -> S::I {
        let s = self.0;
        let word = self.word(offset);
        let moved = if from >= to { s.shift_right(word, from - to) } else { s.shift_left(word, to - from) };
        s.and(moved, s.splat_int(i32::from_ne_bytes([((1 << count) - 1) << to; 4])))
    }
}

/// The [place](Unpack::place) of four of the 256 two-bit weights at `offset`, as Q2_K, Q3_K and TQ2_0 order them.
#[inline(always)]
fn two_bits(offset: usize, part: usize, index: usize) -> (usize, usize) {
    (offset + part / 4 * 32 + 4 * index, part % 4 * 2)
}

/// How unsigned weights `q` stand for real ones.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    /// `scales[0] · (q - offset)`.
    Offset(i16),
    /// The same, with `scales[1]` for the last 16 columns.
    SplitOffset(i16),
    /// `scales[0] · q - scales[1]`.
    Minimum,
    /// `scales[0] · q - minimums[0]`, and the second of each for the last 16 columns.
    SplitMinimums,
}

impl Form {
    pub(super) const fn has_split_scales(self) -> bool {
        matches!(self, Self::SplitOffset(_) | Self::SplitMinimums)
    }

    pub(super) const fn has_minimum(self) -> bool {
        matches!(self, Self::Minimum | Self::SplitMinimums)
    }

    pub(super) const fn offset(self) -> i16 {
        if let Self::Offset(offset) | Self::SplitOffset(offset) = self { offset } else { 0 }
    }
}

pub(super) trait Unpack {
    const ENCODING: Encoding;
    /// The bits in a weight.
    const BITS: usize;
    const FORM: Form;
    /// Whether it gets a kernel for one input, and code of its own for each part of a block. That takes many times
    /// the code, and gains little where gathering is most of the work.
    const DIRECT: bool = true;
    /// The columns of a point, if it has a grid.
    const POINT_COLUMNS: usize = 0;
    /// How many consecutive parts take their bits from the same bytes, and are best unpacked together: 1 or 4.
    const SHARING: usize = 1;
    /// The parts of 32 columns in a block.
    const PARTS: usize = Self::ENCODING.block_values() / BLOCK;
    /// Whether a block is too short to be worth finishing one vector's before the next one's is begun.
    const SHORT: bool = Self::PARTS == 1 || Self::ENCODING.block_bytes() < BLOCK;

    /// The word that has columns `4 · index..` of part `part`, and the bit of each byte at which they start, if the
    /// weights are plain runs of bits. Within a part, that bit never falls.
    #[inline(always)]
    fn place(_part: usize, _index: usize) -> Option<(usize, usize)> {
        None
    }

    /// Those four columns. An encoding that is [direct](Self::DIRECT) defines this or [`place`](Self::place).
    #[inline(always)]
    fn quants<S: Bits>(fields: Fields<'_, S>, part: usize, index: usize) -> S::I {
        let (offset, bit) = Self::place(part, index).expect("a place");
        fields.bits(offset, bit, Self::BITS, 0)
    }

    /// All 32 columns of a part. Only a grid's may be [transposed](super::Block::transposed).
    #[inline(always)]
    fn words<S: Bits, const TRANSPOSED: bool>(fields: Fields<'_, S>, part: usize) -> [S::I; 8] {
        let mut words = [fields.0.splat_int(0); 8];
        unrolled!(index < 8, { words[index] = Self::quants(fields, part, index) });
        words
    }

    /// The scales of the 32 columns that are part `part` of the block.
    #[inline(always)]
    fn scales<S: Bits>(fields: Fields<'_, S>, _part: usize) -> [S::F; 2] {
        [fields.half(0); 2]
    }

    /// The minimums of those columns, for [`Form::SplitMinimums`].
    #[inline(always)]
    fn minimums<S: Bits>(fields: Fields<'_, S>, _part: usize) -> [S::F; 2] {
        [fields.0.splat(0.0); 2]
    }
}

/// The levels that the four-bit `codes` of an encoding stand for, raised by its form's offset.
#[inline(always)]
fn levels<S: Bits, U: Unpack>(s: S, codes: S::I) -> S::I {
    s.look_up(&const { raised_levels::<U>() }, codes)
}

pub(super) const fn raised_levels<U: Unpack>() -> [u8; 16] {
    let levels = U::ENCODING.codebook().expect("levels").levels;
    let mut table = [0; 16];
    let mut code = 0;
    while code < 16 {
        let raised = levels[code] as i16 + U::FORM.offset();
        assert!(raised >> U::BITS == 0, "a wider weight could saturate a sum");
        table[code] = raised as u8;
        code += 1;
    }
    table
}

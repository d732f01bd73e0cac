//! Matmuls of quantized weights and quantized activations.
//!
//! A vector holds four columns of a row in each lane. Four activations at a time are broadcast against it, so each
//! lane sums one row. There are kernels for one input ([matvec](super::matvec)), a few ([matvec_few]) and
//! a batch ([gemm]). Their integer sums are equal and they round in the same order, so a result does not depend on
//! how many inputs share its step.

use std::mem::MaybeUninit;

use super::gemm::{self, Batch, Part};
use super::simd::unrolled;
use super::unpack::{Fields, Form, Unpack};
use super::{
    BLOCK, Bits, Block, LINE, Lanes, Scales, Simd, TILE_GROUPS, Tile, TileRow, matvec_few, prefetch,
    prefetch_bytes,
};
use crate::layout::LANES;

/// The least distance at which sixteen lanes ask for long blocks, which they get through sooner than eight.
const WIDE_PREFETCH_BYTES: usize = 1536;

/// The scale of a block whose largest value or pair is `largest`, and the factor that quantizes it.
#[inline(always)]
pub(super) fn block_scale(largest: f32, scales: Scales) -> (f32, f32) {
    if scales == Scales::Powers && (1e-30..f32::INFINITY).contains(&largest) {
        const FRACTION: u32 = (1 << 23) - 1;
        let scale = ((largest / 127.0).to_bits() + FRACTION) & !FRACTION;
        return (f32::from_bits(scale), f32::from_bits((254 << 23) - scale));
    }
    // 127 and not 128: rounding each half of a pair can add one to their sum.
    if largest < 1e-30 { (0.0, 0.0) } else { (largest / 127.0, 127.0 / largest) }
}

#[inline(always)]
pub(super) fn finish_block(quants: [i8; BLOCK], scale: f32, [low, high]: [f32; 2]) -> Block {
    let negated_sums = [-low as i32, -high as i32];
    let exponent = if scale.is_normal() { (scale.to_bits() >> 23) as f32 - 127.0 } else { scale };
    Block {
        quants,
        scale,
        sum: (low + high) * scale,
        half_sums: [low * scale, high * scale],
        negated_sums,
        exponent,
    }
}

#[inline(always)]
pub(super) unsafe fn quantize<S: Simd>(values: &[f32], scales: Scales, blocks: &mut [Block]) {
    // SAFETY: the caller vouches for the instruction set.
    let s = unsafe { S::new() };
    for (values, block) in values.as_chunks().0.iter().zip(blocks) {
        *block = s.quantize(values, scales);
    }
}

/// The integer kernels of one instruction set, each a function of its own: one that held them all would compile
/// slowly. They are defined by [`integer_kernels`], and are as unsafe as
/// [`Kernels::multiply`](super::Kernels::multiply).
pub(super) trait IntegerKernels: Lanes {
    /// The vectors that unpack.
    type Unpacker: Bits + IntegerKernels;

    unsafe fn single<U: Unpack>(tile: &Tile<'_>, sums: &mut TileRow);
    unsafe fn few<U: Unpack, const N: usize>(tile: &Tile<'_>, sums: &mut [TileRow]);
    unsafe fn stage<U: Unpack>(weights: &[*const u8; TILE_GROUPS], parts: &mut [MaybeUninit<Part>]);
    unsafe fn batch<const SPLIT_SCALES: bool, const MINIMUM: bool, const RUN: usize, const POWERS: bool>(
        batch: &Batch<'_>,
        sums: &mut [TileRow],
    );
}

/// Implements [`IntegerKernels`] for a set. It may leave unpacking for a batch to another set, and runs a batch
/// `$inputs` inputs at a time.
macro_rules! integer_kernels {
    ($(#[$features:meta])? $set:ty, unpacker: $unpacker:ty, inputs: $inputs:literal) => {
        const _: () = {
            use std::mem::MaybeUninit;

            use $crate::kernels::gemm::{self, Batch, Part};
            use $crate::kernels::integer::IntegerKernels;
            use $crate::kernels::unpack::Unpack;
            use $crate::kernels::{Lanes, TILE_GROUPS, TILE_ROWS, Tile, TileRow, matvec, matvec_few};

            const VECTORS: usize = TILE_ROWS / <$set>::WIDTH;

            impl IntegerKernels for $set {
                type Unpacker = $unpacker;

                $(#[$features])?
                #[inline(never)]
                unsafe fn single<U: Unpack>(tile: &Tile<'_>, sums: &mut TileRow) {
                    // SAFETY: the same promise as this function's.
                    unsafe { matvec::single::<Self, U, VECTORS>(tile, sums) }
                }

                $(#[$features])?
                #[inline(never)]
                unsafe fn few<U: Unpack, const N: usize>(tile: &Tile<'_>, sums: &mut [TileRow]) {
                    // SAFETY: as above.
                    unsafe { matvec_few::few::<Self, U, N, VECTORS>(tile, sums) }
                }

                $(#[$features])?
                #[inline(never)]
                unsafe fn stage<U: Unpack>(weights: &[*const u8; TILE_GROUPS], parts: &mut [MaybeUninit<Part>]) {
                    // SAFETY: as above.
                    unsafe { gemm::stage::<Self, U>(weights, parts) }
                }

                $(#[$features])?
                #[inline(never)]
                unsafe fn batch<const SPLIT_SCALES: bool, const MINIMUM: bool, const RUN: usize, const POWERS: bool>(
                    batch: &Batch<'_>,
                    sums: &mut [TileRow],
                ) {
                    // SAFETY: as above.
                    unsafe { gemm::batch::<Self, VECTORS, $inputs, SPLIT_SCALES, MINIMUM, RUN, POWERS>(batch, sums) }
                }
            }
        };
    };
}
pub(super) use integer_kernels;

/// Whether an encoding's weights are made signed, because they are too large for the set's signed products.
const fn is_centred<L: Lanes, U: Unpack>() -> bool {
    L::SIGNED && U::BITS == 8
}

/// What to take from each unpacked weight.
pub(super) const fn offset<L: Lanes, U: Unpack>() -> i16 {
    const { assert!(U::FORM.offset().count_ones() <= 1, "an offset is applied as a shift") };
    U::FORM.offset() - if is_centred::<L, U>() { 128 } else { 0 }
}

/// How many products can be summed in 16 bits, up to all that share a scale.
pub(super) const fn run<U: Unpack>() -> usize {
    let safe = 256 >> U::BITS;
    let all = if U::FORM.has_split_scales() { 4 } else { 8 };
    if safe < all { safe } else { all }
}

pub(super) unsafe fn tile<P: IntegerKernels, U: Unpack>(tile: &Tile<'_>, sums: &mut [TileRow]) {
    // SAFETY: the caller's promise.
    unsafe {
        if let [sums] = sums {
            if const { P::Unpacker::UNROLLS && U::DIRECT } {
                return P::single::<U>(tile, sums);
            } else if const { P::Unpacker::UNROLLS } {
                return P::few::<U, 1>(tile, std::slice::from_mut(sums));
            }
        }
        if const { P::Unpacker::UNROLLS && matvec_few::suits::<U>() } {
            match sums.len() {
                2 => return P::few::<U, 2>(tile, sums),
                3 | 4 => return P::few::<U, 4>(tile, sums),
                _ => (),
            }
        }
        gemm::tile::<P, U>(tile, sums);
    }
}

/// One block of the rows in a vector of the tile.
#[inline(always)]
pub(super) unsafe fn fields<'a, S: Bits, U: Unpack>(
    s: S,
    weights: &[*const u8; TILE_GROUPS],
    vector: usize,
    block: usize,
) -> Fields<'a, S> {
    let bytes = U::ENCODING.block_bytes() * LANES;
    // SAFETY: the caller vouches for the block.
    let of = |group: usize| unsafe { std::slice::from_raw_parts(weights[group].add(block * bytes), bytes) };
    Fields(s, [of(vector * S::GROUPS), of((vector + 1) * S::GROUPS - 1)])
}

/// Asks for the lines that come later, a share with each part of each vector's block.
#[inline(always)]
pub(super) fn fetch<S: Bits, U: Unpack>(
    weights: &[*const u8; TILE_GROUPS],
    block: usize,
    vector: usize,
    part: usize,
) {
    let bytes = U::ENCODING.block_bytes() * LANES;
    if const { U::SHORT || S::GROUPS > 1 } {
        let least = if U::SHORT { 0 } else { WIDE_PREFETCH_BYTES };
        let next = block * bytes + prefetch_bytes(U::ENCODING).max(least);
        let lines = bytes.div_ceil(LINE);
        for group in &weights[vector * S::GROUPS..][..S::GROUPS] {
            for line in lines * part / U::PARTS..lines * (part + 1) / U::PARTS {
                prefetch(group.wrapping_add(next + line * LINE));
            }
        }
        return;
    }
    // On eight lanes, long blocks are read one group after another. The requests go round the groups all the
    // same, a quarter of the next block at a time, since memory serves several streams faster than one.
    let quarter = bytes / TILE_GROUPS;
    let lines = bytes.div_ceil(TILE_GROUPS * LINE) * TILE_GROUPS;
    let start = block * bytes + prefetch_bytes(U::ENCODING) + vector * quarter;
    for line in lines * part / U::PARTS..lines * (part + 1) / U::PARTS {
        prefetch(weights[line % TILE_GROUPS].wrapping_add(start + line / TILE_GROUPS * LINE));
    }
}

/// All the words of a part.
#[inline(always)]
pub(super) fn words<S: Bits, U: Unpack, const TRANSPOSED: bool>(
    fields: Fields<'_, S>,
    part: usize,
) -> [S::I; 8] {
    let mut words = U::words::<S, TRANSPOSED>(fields, part);
    unrolled!(index < 8, { words[index] = centred::<S, U>(fields.0, words[index]) });
    words
}

#[inline(always)]
pub(super) fn word<S: Bits, U: Unpack>(fields: Fields<'_, S>, part: usize, index: usize) -> S::I {
    centred::<S, U>(fields.0, U::quants(fields, part, index))
}

#[inline(always)]
fn centred<S: Bits, U: Unpack>(s: S, quants: S::I) -> S::I {
    if is_centred::<S, U>() { s.xor(quants, s.splat_int(i32::from_ne_bytes([128; 4]))) } else { quants }
}

/// The scales and the minimums of each half.
#[inline(always)]
pub(super) fn factors<S: Bits, U: Unpack>(fields: Fields<'_, S>, part: usize) -> ([S::F; 2], [S::F; 2]) {
    let scales = U::scales(fields, part);
    (scales, if U::FORM == Form::Minimum { [scales[1]; 2] } else { U::minimums(fields, part) })
}

/// The columns in the first word of a transposed half, for a grid whose points have this many. Each further word has the
/// next ones.
#[inline(always)]
pub(super) const fn transposed_columns(point_columns: usize) -> [usize; 4] {
    if point_columns == 8 { [0, 8, 4, 12] } else { [0, 4, 8, 12] }
}

impl Block {
    /// The same with each half in the order of [`transposed_columns`].
    #[inline(always)]
    pub(super) fn transposed(&self, point_columns: usize) -> Self {
        let starts = transposed_columns(point_columns);
        let mut quants = self.quants;
        unrolled!(word < 8, {
            unrolled!(byte < 4, {
                quants[4 * word + byte] = self.quants[word / 4 * 16 + starts[byte] + word % 4]
            });
        });
        Self { quants, ..*self }
    }

    #[inline(always)]
    pub(super) fn word(&self, index: usize) -> i32 {
        i32::from_ne_bytes(self.quants.as_chunks().0[index].map(i8::cast_unsigned))
    }

    #[inline(always)]
    pub(super) fn sum_of(&self, split_scales: bool, half: usize) -> f32 {
        if split_scales { self.half_sums[half] } else { self.sum }
    }
}

/// What the weights' minimum or scale multiplies, to make up for their being unsigned: the `sum` of an input's
/// values, times `offset` unless the form has a minimum.
#[inline(always)]
pub(super) fn excess<L: Lanes>(l: L, minimum: bool, sum: f32, offset: i16) -> L::F {
    if minimum { l.splat(sum) } else { l.mul_by_power(l.settle(l.splat(sum)), l.exponent(offset.into())) }
}

/// Adds one stretch of columns to `total`, given its integer product, the input's scale and [`excess`], and the
/// weights' scale and minimum. With `powers`, the input's scale is an [exponent](Lanes::exponent), and the offset is
/// already out of the product. The result is the same to the bit.
#[inline(always)]
pub(super) fn rescale<L: Lanes>(
    l: L,
    total: L::F,
    dots: L::I,
    ([input_scale, excess], powers): ([L::F; 2], bool),
    (scale, minimum): (L::F, Option<L::F>),
) -> L::F {
    let dots = l.to_float(dots);
    match minimum {
        Some(minimum) if powers => {
            l.mul_add(l.mul_by_power(dots, input_scale), scale, l.sub_mul(total, minimum, excess))
        }
        None if powers => l.mul_add(l.mul_by_power(dots, input_scale), scale, total),
        Some(minimum) => l.mul_add(l.mul(dots, input_scale), scale, l.sub_mul(total, minimum, excess)),
        None => l.mul_add(l.mul_sub(dots, input_scale, excess), scale, total),
    }
}

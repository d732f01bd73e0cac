//! Products of quantized weights and quantized activations.
//!
//! Eight registers hold 32 columns of eight rows. Four activations at a time are broadcast against them, so each
//! lane sums one row.

use super::unpack::{Fields, Form, Unpack, Unpacked};
use super::{BLOCK, Block, Simd, Tile, TileRow};
use crate::layout::LANES;

/// How far ahead of its reads a kernel asks for weights.
const PREFETCH_BYTES: usize = 2048;

/// The scale of a block whose largest value or pair is `largest`, and the factor that quantizes it.
#[inline(always)]
pub(super) fn block_scale(largest: f32) -> (f32, f32) {
    // 127 and not 128: rounding each half of a pair can add one to their sum.
    (largest / 127.0, if largest > 1e-30 { 127.0 / largest } else { 0.0 })
}

#[inline(always)]
pub(super) fn finish_block(quants: [i8; BLOCK], scale: f32, [low, high]: [f32; 2]) -> Block {
    let factor = 128.0 * scale;
    Block { quants, scale, sum: (low + high) * factor, half_sums: [low * factor, high * factor] }
}

#[inline(always)]
pub(super) unsafe fn quantize<S: Simd>(values: &[f32], blocks: &mut [Block]) {
    // SAFETY: the caller vouches for the instruction set.
    let s = unsafe { S::new() };
    for (values, block) in values.as_chunks().0.iter().zip(blocks) {
        *block = s.quantize(values);
    }
}

/// Runs the body for each 32-column part of a block. Unrolled, `$part` is a constant, so shifts and offsets fold.
macro_rules! for_each_part {
    ($part:ident in $unpack:ty, $simd:ty, $body:block) => {
        if const { <$simd>::UNROLLS && <$unpack>::UNROLLED } {
            for_each_part!(@ $part, $unpack, $body, 0 1 2 3 4 5 6 7);
        } else {
            for $part in 0..const { <$unpack>::ENCODING.block_values() / BLOCK } $body
        }
    };
    (@ $part:ident, $unpack:ty, $body:block, $($index:literal)*) => {$(
        if const { <$unpack>::ENCODING.block_values() / BLOCK > $index } {
            let $part: usize = $index;
            $body
        }
    )*};
}

#[inline(always)]
pub(super) unsafe fn tile<S: Simd, U: Unpack>(tile: &Tile<'_>, sums: &mut [TileRow]) {
    let (bytes, parts) = (U::ENCODING.block_bytes() * LANES, U::ENCODING.block_values() / BLOCK);
    let blocks = tile.columns / U::ENCODING.block_values();
    // SAFETY: the caller vouches for the instruction set, for whole groups of rows and for whole vectors.
    unsafe {
        let s = S::new();
        for group in 0..tile.rows.div_ceil(LANES) {
            let weights = tile.weights.add(group * blocks * bytes);
            if let ([input], [sums]) = (tile.inputs, &mut *sums) {
                let mut sum = s.splat(0.0);
                for block in 0..blocks {
                    let fields = fetch(s, weights.add(block * bytes), bytes);
                    for_each_part!(part in U, S, {
                        let x = &*input.cast::<Block>().add(block * parts + part);
                        sum = accumulate::<S, U>(s, &unpack::<S, U>(fields, part), x, sum);
                    });
                }
                *lanes(sums, group) = s.store(sum);
                continue;
            }
            for sums in &mut *sums {
                *lanes(sums, group) = [0.0; LANES];
            }
            for block in 0..blocks {
                let fields = fetch(s, weights.add(block * bytes), bytes);
                for_each_part!(part in U, S, {
                    let unpacked = unpack::<S, U>(fields, part);
                    for (input, sums) in tile.inputs.iter().zip(&mut *sums) {
                        let (x, sum) = (&*input.cast::<Block>().add(block * parts + part), lanes(sums, group));
                        *sum = s.store(accumulate::<S, U>(s, &unpacked, x, s.load(sum)));
                    }
                });
            }
        }
    }
}

#[inline(always)]
fn lanes(sums: &mut TileRow, group: usize) -> &mut [f32; LANES] {
    let groups = sums.0.as_chunks_mut().0;
    &mut groups[group % groups.len()]
}

#[inline(always)]
unsafe fn fetch<'a, S: Simd>(s: S, start: *const u8, bytes: usize) -> Fields<'a, S> {
    for line in 0..bytes.div_ceil(64) {
        s.prefetch(start.wrapping_add(PREFETCH_BYTES + line * 64));
    }
    // SAFETY: the caller vouches for the block.
    Fields(s, unsafe { std::slice::from_raw_parts(start, bytes) })
}

/// Unpacks one part, with its scales adjusted for the 128 in a [`Block`]'s sums.
#[inline(always)]
fn unpack<S: Simd, U: Unpack>(fields: Fields<'_, S>, part: usize) -> Unpacked<S> {
    // Written out, because the compiler leaves a loop over the longer routines rolled, and then shares nothing.
    macro_rules! vectors {
        ($($index:literal)*) => { [$(U::quants(fields, part, $index)),*] };
    }
    let quants = vectors!(0 1 2 3 4 5 6 7);
    let (s, [first, second]) = (fields.0, U::scales(fields, part));
    let scales = match U::FORM {
        Form::Offset(128) => [first, second],
        Form::Offset(offset) | Form::Halves(offset) => {
            let factor = s.splat(f32::from(offset) / 128.0);
            [s.mul(first, factor), s.mul(second, factor)]
        }
        Form::Minimum => [first, s.mul(second, s.splat(-1.0 / 128.0))],
        Form::HalfMinimums => [first, second],
    };
    let [low, high] = U::minimums(fields, part);
    let minimums = [s.mul(low, s.splat(-1.0 / 128.0)), s.mul(high, s.splat(-1.0 / 128.0))];
    Unpacked { quants, scales, minimums }
}

/// Adds each row's product with `x` to `sum`.
#[inline(always)]
fn accumulate<S: Simd, U: Unpack>(s: S, weights: &Unpacked<S>, x: &Block, sum: S::F) -> S::F {
    let ([first, second], scale) = (weights.scales, s.splat(x.scale));
    match U::FORM {
        Form::Offset(offset) => {
            let dots = dots::<S, U>(s, weights, x, 0, 8, 128 / offset);
            s.mul_add(s.mul_sub(dots, scale, s.splat(x.sum)), first, sum)
        }
        Form::Halves(offset) => {
            let low =
                s.mul_sub(dots::<S, U>(s, weights, x, 0, 4, 128 / offset), scale, s.splat(x.half_sums[0]));
            let high =
                s.mul_sub(dots::<S, U>(s, weights, x, 4, 4, 128 / offset), scale, s.splat(x.half_sums[1]));
            s.mul_add(high, second, s.mul_add(low, first, sum))
        }
        Form::Minimum => {
            let dots = s.mul(dots::<S, U>(s, weights, x, 0, 8, 1), scale);
            s.mul_add(dots, first, s.mul_add(second, s.splat(x.sum), sum))
        }
        Form::HalfMinimums => {
            let low = s.mul(dots::<S, U>(s, weights, x, 0, 4, 1), first);
            let both = s.mul_add(dots::<S, U>(s, weights, x, 4, 4, 1), second, low);
            let least = s.mul(weights.minimums[0], s.splat(x.half_sums[0]));
            let least = s.mul_add(weights.minimums[1], s.splat(x.half_sums[1]), least);
            s.add(s.mul_add(both, scale, least), sum)
        }
    }
}

/// `factor` times the integer product over `count` vectors from `first`, widening as seldom as is safe.
#[inline(always)]
fn dots<S: Simd, U: Unpack>(
    s: S,
    weights: &Unpacked<S>,
    x: &Block,
    first: usize,
    count: usize,
    factor: i16,
) -> S::F {
    let run = count.min(256 >> U::BITS);
    let (mut total, mut narrow) = (s.splat_int(0), s.splat_int(0));
    for index in first..first + count {
        // SAFETY: the index is below eight, and the quants are eight aligned words.
        let quants = unsafe { *x.quants.as_ptr().cast::<i32>().add(index) };
        narrow = s.add_dots(narrow, s.dot(weights.quants[index], quants));
        if (index + 1) % run == 0 {
            total = s.add_int(total, s.widen_dots(narrow, factor));
            narrow = s.splat_int(0);
        }
    }
    s.to_float(total)
}

//! Products of quantized weights and quantized activations.
//!
//! A vector holds four columns of a row in each lane. Four activations at a time are broadcast against it, so each
//! lane sums one row. One input is multiplied as the weights are unpacked. For more, 256 columns of the tile are
//! unpacked into the first-level cache, and every input passes over them. Both ways do the same arithmetic in the
//! same order, so a result does not depend on how many inputs share its step.

use std::mem::MaybeUninit;

use super::simd::unrolled;
use super::unpack::{Fields, Form, Unpack};
use super::{BLOCK, Block, Lanes, Simd, TILE_GROUPS, TILE_ROWS, Tile, TileRow};
use crate::layout::LANES;

/// How far ahead of its reads the kernel for one input asks for each group's weights.
const PREFETCH_BYTES: usize = 1024;
/// The parts that are unpacked at once.
const STAGED_PARTS: usize = 8;
const LINE: usize = 64;

/// The scale of a block whose largest value or pair is `largest`, and the factor that quantizes it.
#[inline(always)]
pub(super) fn block_scale(largest: f32) -> (f32, f32) {
    // 127 and not 128: rounding each half of a pair can add one to their sum.
    (largest / 127.0, if largest > 1e-30 { 127.0 / largest } else { 0.0 })
}

#[inline(always)]
pub(super) fn finish_block(quants: [i8; BLOCK], scale: f32, [low, high]: [f32; 2]) -> Block {
    Block { quants, scale, sum: (low + high) * scale, half_sums: [low * scale, high * scale] }
}

#[inline(always)]
pub(super) unsafe fn quantize<S: Simd>(values: &[f32], blocks: &mut [Block]) {
    // SAFETY: the caller vouches for the instruction set.
    let s = unsafe { S::new() };
    for (values, block) in values.as_chunks().0.iter().zip(blocks) {
        *block = s.quantize(values);
    }
}

/// 32 columns of a tile, unpacked. Each array runs over the tile's rows, so vectors of any width can read it.
#[repr(C, align(64))]
pub(super) struct Part {
    words: [[i32; TILE_ROWS]; BLOCK / 4],
    /// For each half, or only the first where the form has no halves.
    scales: [[f32; TILE_ROWS]; 2],
    minimums: [[f32; TILE_ROWS]; 2],
}

/// Unpacked parts, and the inputs to pass over them.
pub(super) struct Batch<'a> {
    /// Only the fields that the form uses have been written.
    parts: &'a [MaybeUninit<Part>],
    inputs: &'a [*const u8],
    /// The block of each input that goes with the first part. At 0 the sums start afresh.
    first: usize,
    offset: f32,
    /// Each group's next weights, which are fetched meanwhile, and how many bytes they are.
    ahead: ([*const u8; TILE_GROUPS], usize),
}

/// The integer kernels of one instruction set, each a function of its own: one that held them all would compile
/// slowly. They are defined by [`products`], and are as unsafe as [`Kernels::multiply`](super::Kernels::multiply).
pub(super) trait Products {
    /// The vectors that unpack.
    type Unpacker: Simd + Products;

    unsafe fn single<U: Unpack>(tile: &Tile<'_>, sums: &mut TileRow);
    unsafe fn stage<U: Unpack>(weights: &[*const u8; TILE_GROUPS], parts: &mut [MaybeUninit<Part>]);
    unsafe fn batch<const HALVES: bool, const MINIMUM: bool, const RUN: usize>(
        batch: &Batch<'_>,
        sums: &mut [TileRow],
    );
}

/// Implements [`Products`] for a set of eight lanes. It may leave unpacking for a batch to another set, and runs
/// a batch `$inputs` inputs at a time on `$wide` vectors.
macro_rules! products {
    ($(#[$features:meta])? $set:ty, unpacker: $unpacker:ty, batch: $wide:ty, inputs: $inputs:literal) => {
        const _: () = {
            use std::mem::MaybeUninit;

            use $crate::kernels::integer::{self, Batch, Part, Products};
            use $crate::kernels::unpack::Unpack;
            use $crate::kernels::{Lanes, TILE_GROUPS, TILE_ROWS, Tile, TileRow};

            impl Products for $set {
                type Unpacker = $unpacker;

                $(#[$features])?
                #[inline(never)]
                unsafe fn single<U: Unpack>(tile: &Tile<'_>, sums: &mut TileRow) {
                    // SAFETY: the same promise as this function's.
                    unsafe { integer::single::<Self, U>(tile, sums) }
                }

                $(#[$features])?
                #[inline(never)]
                unsafe fn stage<U: Unpack>(weights: &[*const u8; TILE_GROUPS], parts: &mut [MaybeUninit<Part>]) {
                    // SAFETY: as above.
                    unsafe { integer::stage::<Self, U>(weights, parts) }
                }

                $(#[$features])?
                #[inline(never)]
                unsafe fn batch<const HALVES: bool, const MINIMUM: bool, const RUN: usize>(
                    batch: &Batch<'_>,
                    sums: &mut [TileRow],
                ) {
                    const VECTORS: usize = TILE_ROWS / <$wide>::WIDTH;
                    // SAFETY: as above.
                    unsafe { integer::batch::<$wide, VECTORS, $inputs, HALVES, MINIMUM, RUN>(batch, sums) }
                }
            }
        };
    };
}
pub(super) use products;

/// Runs the body for each 32-column part of a block. Unrolled, `$part` is a constant, so shifts and offsets fold.
macro_rules! for_each_part {
    ($part:ident in $unpack:ty, $simd:ty, $body:block) => {
        if const { <$simd>::UNROLLS && <$unpack>::UNROLLED } {
            unrolled!($part < <$unpack>::PARTS, $body);
        } else {
            for $part in 0..<$unpack>::PARTS $body
        }
    };
}

/// Whether an encoding's weights are made signed, because they are too large for the set's signed products.
const fn is_centred<L: Lanes, U: Unpack>() -> bool {
    L::SIGNED && U::BITS == 8
}

/// What to take from each unpacked weight.
const fn offset<L: Lanes, U: Unpack>() -> f32 {
    U::FORM.offset() as f32 - if is_centred::<L, U>() { 128.0 } else { 0.0 }
}

/// How many products can be summed in 16 bits, up to all that share a scale.
const fn run<U: Unpack>() -> usize {
    let (safe, all) = (256 >> U::BITS, if U::FORM.has_halves() { 4 } else { 8 });
    if safe < all { safe } else { all }
}

pub(super) unsafe fn tile<P: Products, U: Unpack>(tile: &Tile<'_>, sums: &mut [TileRow]) {
    if const { P::Unpacker::UNROLLS && U::DIRECT }
        && let [sums] = sums
    {
        // SAFETY: the caller's promise.
        return unsafe { P::single::<U>(tile, sums) };
    }
    let batch = const {
        match (U::FORM.has_halves(), U::FORM.has_minimum(), run::<U>()) {
            (false, false, 1) => P::batch::<false, false, 1> as unsafe fn(&Batch<'_>, &mut [TileRow]),
            (false, false, 2) => P::batch::<false, false, 2>,
            (false, false, 8) => P::batch::<false, false, 8>,
            (true, false, 2) => P::batch::<true, false, 2>,
            (true, false, 4) => P::batch::<true, false, 4>,
            (false, true, 8) => P::batch::<false, true, 8>,
            (true, true, 4) => P::batch::<true, true, 4>,
            _ => panic!("this form and width need a row above"),
        }
    };
    let bytes = U::ENCODING.block_bytes() * LANES * STAGED_PARTS / U::PARTS;
    let (mut staged, mut weights) = ([const { MaybeUninit::uninit() }; STAGED_PARTS], tile.weights);
    let (total, offset) = (tile.columns / BLOCK, offset::<P::Unpacker, U>());
    for first in (0..total).step_by(STAGED_PARTS) {
        let parts = &mut staged[..STAGED_PARTS.min(total - first)];
        // SAFETY: the caller vouches for the instruction set, for whole groups of rows and for whole vectors.
        unsafe {
            P::Unpacker::stage::<U>(&weights, parts);
            weights = weights.map(|group| group.wrapping_add(bytes / STAGED_PARTS * parts.len()));
            batch(&Batch { parts, inputs: tile.inputs, first, offset, ahead: (weights, bytes) }, sums);
        }
    }
}

#[inline(always)]
unsafe fn fields<'a, S: Simd, U: Unpack>(s: S, group: *const u8, block: usize) -> Fields<'a, S> {
    let bytes = U::ENCODING.block_bytes() * LANES;
    // SAFETY: the caller vouches for the block.
    Fields(s, unsafe { std::slice::from_raw_parts(group.add(block * bytes), bytes) })
}

#[inline(always)]
fn word<S: Simd, U: Unpack>(fields: Fields<'_, S>, part: usize, index: usize) -> S::I {
    let (s, quants) = (fields.0, U::quants(fields, part, index));
    if is_centred::<S, U>() { s.xor(quants, s.splat_int(i32::from_ne_bytes([128; 4]))) } else { quants }
}

/// The scales and the minimums of each half.
#[inline(always)]
fn factors<S: Simd, U: Unpack>(fields: Fields<'_, S>, part: usize) -> ([S::F; 2], [S::F; 2]) {
    let scales = U::scales(fields, part);
    (scales, if U::FORM == Form::Minimum { [scales[1]; 2] } else { U::minimums(fields, part) })
}

impl Block {
    #[inline(always)]
    fn word(&self, index: usize) -> i32 {
        i32::from_ne_bytes(self.quants.as_chunks().0[index].map(i8::cast_unsigned))
    }

    #[inline(always)]
    fn sum_of(&self, halves: bool, half: usize) -> f32 {
        if halves { self.half_sums[half] } else { self.sum }
    }
}

/// Adds one stretch of columns to `total`, given its integer product, the input's scale and sum, and the weights'
/// scale. With `MINIMUM` the last is their minimum, and otherwise their offset.
#[inline(always)]
fn rescale<L: Lanes, const MINIMUM: bool>(
    l: L,
    total: L::F,
    dots: L::I,
    [input_scale, input_sum]: [f32; 2],
    [scale, below]: [L::F; 2],
) -> L::F {
    let (dots, input_scale, input_sum) = (l.to_float(dots), l.splat(input_scale), l.splat(input_sum));
    if MINIMUM {
        l.mul_add(l.mul(dots, input_scale), scale, l.sub_mul(total, below, input_sum))
    } else {
        l.mul_add(l.mul_sub(dots, input_scale, l.mul(below, input_sum)), scale, total)
    }
}

#[inline(always)]
pub(super) unsafe fn single<S: Simd, U: Unpack>(tile: &Tile<'_>, sums: &mut TileRow) {
    // SAFETY: the caller vouches for the instruction set, for whole groups of rows and for a whole vector.
    unsafe {
        let s = S::new();
        let mut totals = [s.splat(0.0); TILE_GROUPS];
        for block in 0..tile.columns / U::ENCODING.block_values() {
            let x = tile.inputs[0].cast::<Block>().add(block * U::PARTS);
            // Short blocks are unrolled over the groups, which then share their broadcasts.
            if const { U::PARTS == 1 } {
                unrolled!(group < TILE_GROUPS, {
                    totals[group] = single_block::<S, U>(s, tile.weights[group], block, x, totals[group]);
                });
            } else {
                for (total, &group) in totals.iter_mut().zip(&tile.weights) {
                    *total = single_block::<S, U>(s, group, block, x, *total);
                }
            }
        }
        for (sums, total) in sums.0.as_chunks_mut().0.iter_mut().zip(totals) {
            *sums = s.store(total);
        }
    }
}

#[inline(always)]
unsafe fn single_block<S: Simd, U: Unpack>(
    s: S,
    group: *const u8,
    block: usize,
    x: *const Block,
    mut total: S::F,
) -> S::F {
    // SAFETY: the caller vouches for the block, and for the input's blocks that go with it.
    let (fields, x) = unsafe { (fields::<S, U>(s, group, block), std::slice::from_raw_parts(x, U::PARTS)) };
    let (halves, lines) = (U::FORM.has_halves(), fields.1.len().div_ceil(LINE));
    let words = if halves { 4 } else { 8 };
    for_each_part!(part in U, S, {
        for line in 0..lines.div_ceil(U::PARTS) {
            let within = part * fields.1.len() / U::PARTS + line * LINE;
            s.prefetch(fields.1.as_ptr().wrapping_add(PREFETCH_BYTES + within));
        }
        let (x, (scales, minimums)) = (&x[part], factors::<S, U>(fields, part));
        let (mut dots, mut narrow) = (s.splat_int(0), s.splat_int(0));
        unrolled!(index < 8, {
            narrow = s.dot(narrow, word::<S, U>(fields, part, index), s.splat_int(x.word(index)));
            if (index + 1).is_multiple_of(if S::NARROW { run::<U>() } else { words }) {
                (dots, narrow) = (s.widen_dots(dots, narrow), s.splat_int(0));
            }
            if (index + 1).is_multiple_of(words) {
                let (half, dots) = (index / words, std::mem::replace(&mut dots, s.splat_int(0)));
                let input = [x.scale, x.sum_of(halves, half)];
                total = if U::FORM.has_minimum() {
                    rescale::<S, true>(s, total, dots, input, [scales[half], minimums[half]])
                } else {
                    rescale::<S, false>(s, total, dots, input, [scales[half], s.splat(offset::<S, U>())])
                };
            }
        });
        let _ = narrow;
    });
    total
}

#[inline(always)]
pub(super) unsafe fn stage<S: Simd, U: Unpack>(
    weights: &[*const u8; TILE_GROUPS],
    parts: &mut [MaybeUninit<Part>],
) {
    // SAFETY: the caller vouches for the instruction set and the blocks. Each store is one group's lanes of a part.
    unsafe {
        let s = S::new();
        for (block, parts) in parts.chunks_exact_mut(U::PARTS).enumerate() {
            for (row, &group) in (0..).step_by(LANES).zip(weights) {
                let fields = fields::<S, U>(s, group, block);
                for_each_part!(part in U, S, {
                    let (to, (scales, minimums)) = (parts[part].as_mut_ptr(), factors::<S, U>(fields, part));
                    // All are worked out before any is stored, or the compiler would share nothing among them.
                    let mut words = [s.splat_int(0); 8];
                    unrolled!(index < 8, { words[index] = word::<S, U>(fields, part, index) });
                    for (index, word) in words.into_iter().enumerate() {
                        s.write((&raw mut (*to).words[index]).cast::<f32>().add(row), s.bits_to_float(word));
                    }
                    for half in 0..1 + usize::from(U::FORM.has_halves()) {
                        s.write((&raw mut (*to).scales[half]).cast::<f32>().add(row), scales[half]);
                        if U::FORM.has_minimum() {
                            s.write((&raw mut (*to).minimums[half]).cast::<f32>().add(row), minimums[half]);
                        }
                    }
                });
            }
        }
    }
}

/// `V` vectors cover the tile's rows, and `N` inputs are taken at once.
#[inline(always)]
pub(super) unsafe fn batch<
    L: Lanes,
    const V: usize,
    const N: usize,
    const HALVES: bool,
    const MINIMUM: bool,
    const RUN: usize,
>(
    batch: &Batch<'_>,
    sums: &mut [TileRow],
) {
    let (inputs, last_inputs) = batch.inputs.as_chunks::<N>();
    let turns = (inputs.len() + last_inputs.len()) * batch.parts.len();
    let mut fetch = Fetch { done: 0, step: batch.ahead.1.div_ceil(turns.max(1) * LINE) * LINE };
    let (whole, last) = sums.as_chunks_mut::<N>();
    // SAFETY: the caller's promise.
    unsafe {
        for (index, (inputs, sums)) in inputs.iter().zip(whole).enumerate() {
            let next = batch.inputs.get((index + 1) * N..).and_then(<[_]>::first_chunk).unwrap_or(inputs);
            pass::<L, V, N, HALVES, MINIMUM, RUN>(batch, inputs, next, sums, &mut fetch);
        }
        for (&input, sums) in last_inputs.iter().zip(last) {
            let sums = std::array::from_mut(sums);
            pass::<L, V, 1, HALVES, MINIMUM, RUN>(batch, &[input], &[input], sums, &mut fetch);
        }
    }
}

/// Spreads the requests for the next weights over a batch's turns: all at once, they would stall it.
struct Fetch {
    done: usize,
    step: usize,
}

#[inline(always)]
unsafe fn pass<
    L: Lanes,
    const V: usize,
    const N: usize,
    const HALVES: bool,
    const MINIMUM: bool,
    const RUN: usize,
>(
    batch: &Batch<'_>,
    inputs: &[*const u8; N],
    next: &[*const u8; N],
    sums: &mut [TileRow; N],
    fetch: &mut Fetch,
) {
    let words = if HALVES { 4 } else { 8 };
    // SAFETY: the caller vouches for the instruction set and the inputs. The form's fields of a part are written.
    unsafe {
        let l = L::new();
        let mut totals = [[l.splat(0.0); V]; N];
        if batch.first > 0 {
            unrolled!(n < N, v < V, { totals[n][v] = l.read(sums[n].0.as_ptr().add(v * L::WIDTH)) });
        }
        for (block, part) in (batch.first..).zip(batch.parts) {
            if fetch.done < batch.ahead.1 {
                let end = fetch.done + fetch.step;
                while fetch.done < end {
                    unrolled!(group < TILE_GROUPS, {
                        l.prefetch(batch.ahead.0[group].wrapping_add(fetch.done))
                    });
                    fetch.done += LINE;
                }
            }
            unrolled!(n < N, { l.prefetch(next[n].wrapping_add(block * size_of::<Block>())) });
            let (part, x) = (part.as_ptr(), inputs.map(|input| &*input.cast::<Block>().add(block)));
            let (mut dots, mut narrow) = ([[l.splat_int(0); V]; N], [[l.splat_int(0); V]; N]);
            unrolled!(index < 8, {
                unrolled!(v < V, n < N, {
                    let weights =
                        l.read_int((&raw const (*part).words[index]).cast::<i32>().add(v * L::WIDTH));
                    narrow[n][v] = l.dot(narrow[n][v], weights, l.splat_int(x[n].word(index)));
                    if (index + 1).is_multiple_of(if L::NARROW { RUN } else { words }) {
                        (dots[n][v], narrow[n][v]) = (l.widen_dots(dots[n][v], narrow[n][v]), l.splat_int(0));
                    }
                });
                if (index + 1).is_multiple_of(words) {
                    let half = index / words;
                    let (scales, minimums) =
                        (&raw const (*part).scales[half], &raw const (*part).minimums[half]);
                    for v in 0..V {
                        let scale = l.read(scales.cast::<f32>().add(v * L::WIDTH));
                        let below = if MINIMUM {
                            l.read(minimums.cast::<f32>().add(v * L::WIDTH))
                        } else {
                            l.splat(batch.offset)
                        };
                        for n in 0..N {
                            let input = [x[n].scale, x[n].sum_of(HALVES, half)];
                            totals[n][v] =
                                rescale::<L, MINIMUM>(l, totals[n][v], dots[n][v], input, [scale, below]);
                            dots[n][v] = l.splat_int(0);
                        }
                    }
                }
            });
        }
        unrolled!(n < N, v < V, { l.write(sums[n].0.as_mut_ptr().add(v * L::WIDTH), totals[n][v]) });
    }
}

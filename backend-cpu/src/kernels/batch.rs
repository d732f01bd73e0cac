//! The product of a quantized tile and several inputs. 256 columns at a time are unpacked into the first-level
//! cache, and every input passes over them.

use std::mem::MaybeUninit;

use super::integer::{Products, excess, factors, fields, offset, rescale, run, word};
use super::simd::unrolled;
use super::unpack::{Fields, Unpack};
use super::{BLOCK, Block, LINE, Lanes, Simd, TILE_GROUPS, TILE_ROWS, Tile, TileRow};
use crate::layout::LANES;

/// The parts that are unpacked at once.
const STAGED_PARTS: usize = 8;

/// 32 columns of a tile, unpacked. Each array runs over the tile's rows, so vectors of any width can read it.
#[repr(C, align(64))]
pub(super) struct Part {
    words: [[i32; TILE_ROWS]; BLOCK / 4],
    /// For each half, or only the first where the form has no halves.
    scales: [[f32; TILE_ROWS]; 2],
    minimums: [[f32; TILE_ROWS]; 2],
    /// Where [`is_swapped`], the sums to start from: -128 times the weights.
    lowered: [[i32; TILE_ROWS]; 2],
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

/// Whether weights and inputs change places in [`Lanes::dot`]. Only its signed operand can come straight from
/// memory, so small weights go there, and the inputs are raised by 128. A sum of 16 bits may then wrap, and comes
/// right when it is lowered by as much.
const fn is_swapped<L: Lanes>(halves: bool, run: usize) -> bool {
    L::NARROW && run == if halves { 4 } else { 8 }
}

pub(super) unsafe fn tile<P: Products, U: Unpack>(tile: &Tile<'_>, sums: &mut [TileRow]) {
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
pub(super) unsafe fn stage<S: Simd, U: Unpack>(
    weights: &[*const u8; TILE_GROUPS],
    parts: &mut [MaybeUninit<Part>],
) {
    // SAFETY: the caller vouches for the instruction set and the blocks.
    unsafe {
        let s = S::new();
        for (block, parts) in parts.chunks_exact_mut(U::PARTS).enumerate() {
            for (row, &group) in (0..).step_by(LANES).zip(weights) {
                let fields = fields::<S, U>(s, group, block);
                // Unrolled, a part's number is a constant, so shifts and offsets fold.
                if const { S::UNROLLS && U::DIRECT } {
                    unrolled!(part < U::PARTS, { stage_part::<S, U>(fields, part, row, &mut parts[part]) });
                } else {
                    for (part, to) in parts.iter_mut().enumerate() {
                        stage_part::<S, U>(fields, part, row, to);
                    }
                }
            }
        }
    }
}

/// Unpacks one part of the group that starts at `row`.
#[inline(always)]
fn stage_part<S: Simd, U: Unpack>(
    fields: Fields<'_, S>,
    part: usize,
    row: usize,
    to: &mut MaybeUninit<Part>,
) {
    let (s, to, halves) = (fields.0, to.as_mut_ptr(), U::FORM.has_halves());
    let ((scales, minimums), row) = (factors::<S, U>(fields, part), row % TILE_ROWS / LANES * LANES);
    // All are worked out before any is stored, or the compiler would share nothing among them.
    let mut words = [s.splat_int(0); 8];
    unrolled!(index < 8, { words[index] = word::<S, U>(fields, part, index) });
    // SAFETY: each store is one group's lanes of an array of the part.
    unsafe {
        for (index, word) in words.into_iter().enumerate() {
            s.write((&raw mut (*to).words[index]).cast::<f32>().add(row), s.bits_to_float(word));
        }
        for (half, words) in words.chunks(if halves { 4 } else { 8 }).enumerate() {
            s.write((&raw mut (*to).scales[half]).cast::<f32>().add(row), scales[half]);
            if U::FORM.has_minimum() {
                s.write((&raw mut (*to).minimums[half]).cast::<f32>().add(row), minimums[half]);
            }
            if is_swapped::<S>(halves, run::<U>()) {
                let (mut bytes, mut lowered) = (s.splat_int(0), s.splat_int(0));
                for &word in words {
                    bytes = s.add_int(bytes, word);
                }
                // Twice by 64, since once by 128 could saturate.
                for _ in 0..2 {
                    lowered =
                        s.dot(lowered, bytes, s.splat_int(i32::from_ne_bytes([(-64i8).cast_unsigned(); 4])));
                }
                s.write((&raw mut (*to).lowered[half]).cast::<f32>().add(row), s.bits_to_float(lowered));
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
    // Sums of 16 bits leave registers for several inputs only where each is widened at once.
    let together = if const { L::NARROW && RUN > 1 } { 0 } else { sums.len() / N * N };
    let ((inputs, last_inputs), (whole, last)) =
        (batch.inputs.split_at(together), sums.split_at_mut(together));
    let (inputs, whole) = (inputs.as_chunks::<N>().0, whole.as_chunks_mut::<N>().0);
    let turns = (inputs.len() + last_inputs.len()) * batch.parts.len();
    let mut fetch = Fetch { done: 0, step: batch.ahead.1.div_ceil(turns.max(1) * LINE) * LINE };
    // SAFETY: the caller's promise.
    unsafe {
        for (index, (inputs, sums)) in inputs.iter().zip(whole).enumerate() {
            let next = batch.inputs.get((index + 1) * N..).and_then(<[_]>::first_chunk).unwrap_or(inputs);
            pass::<L, V, N, HALVES, MINIMUM, RUN>(batch, inputs, next, sums, &mut fetch);
        }
        for (index, (&input, sums)) in last_inputs.iter().zip(last).enumerate() {
            let (next, sums) = (*last_inputs.get(index + 1).unwrap_or(&input), std::array::from_mut(sums));
            pass::<L, V, 1, HALVES, MINIMUM, RUN>(batch, &[input], &[next], sums, &mut fetch);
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
    // SAFETY: the caller vouches for the instruction set and the inputs.
    unsafe {
        let l = L::new();
        let mut totals = [[l.splat(0.0); V]; N];
        if batch.first > 0 {
            unrolled!(n < N, v < V, { totals[n][v] = l.read(sums[n].0.as_ptr().add(v * L::WIDTH)) });
        }
        for next in next {
            for line in 0..STAGED_PARTS * size_of::<Block>() / LINE {
                l.prefetch(next.wrapping_add(batch.first * size_of::<Block>() + line * LINE));
            }
        }
        let (mut x, mut raised) = ([&[][..]; N], [[MaybeUninit::uninit(); STAGED_PARTS]; N]);
        for ((x, raised), input) in x.iter_mut().zip(&mut raised).zip(inputs) {
            *x = std::slice::from_raw_parts(input.cast::<Block>().add(batch.first), batch.parts.len());
            if is_swapped::<L>(HALVES, RUN) {
                for (raised, x) in raised.iter_mut().zip(*x) {
                    let mut quants = x.quants;
                    quants.iter_mut().for_each(|quant| *quant ^= i8::MIN);
                    raised.write(std::mem::transmute::<[i8; BLOCK], [i32; 8]>(quants));
                }
            }
        }
        for (index, part) in batch.parts.iter().enumerate() {
            if fetch.done < batch.ahead.1 {
                let end = fetch.done + fetch.step;
                while fetch.done < end {
                    unrolled!(group < TILE_GROUPS, {
                        l.prefetch(batch.ahead.0[group].wrapping_add(fetch.done))
                    });
                    fetch.done += LINE;
                }
            }
            let mut blocks = [(&x[0][index], std::ptr::null()); N];
            for n in 0..N {
                let (block, raised) = (&x[n][index], raised[n].as_ptr().add(index).cast());
                blocks[n] =
                    (block, if is_swapped::<L>(HALVES, RUN) { raised } else { block.quants.as_ptr().cast() });
            }
            add_part::<L, V, N, HALVES, MINIMUM, RUN>(l, &mut totals, part.as_ptr(), blocks, batch.offset);
        }
        unrolled!(n < N, v < V, { l.write(sums[n].0.as_mut_ptr().add(v * L::WIDTH), totals[n][v]) });
    }
}

/// # Safety
/// The form's fields of the part must have been written. Each input comes with the eight words to multiply by.
#[inline(always)]
unsafe fn add_part<
    L: Lanes,
    const V: usize,
    const N: usize,
    const HALVES: bool,
    const MINIMUM: bool,
    const RUN: usize,
>(
    l: L,
    totals: &mut [[L::F; V]; N],
    part: *const Part,
    x: [(&Block, *const i32); N],
    offset: f32,
) {
    let (words, swapped, zero) = (if HALVES { 4 } else { 8 }, is_swapped::<L>(HALVES, RUN), l.splat_int(0));
    let (mut dots, mut narrow) = ([[zero; V]; N], [[zero; V]; N]);
    // SAFETY: the caller's promise; each read is some lanes of an array of the part.
    unsafe {
        unrolled!(index < 8, {
            let half = index / words;
            unrolled!(v < V, n < N, {
                let weights = l.read_int((&raw const (*part).words[index]).cast::<i32>().add(v * L::WIDTH));
                let (quants, narrow) = (l.splat_int(*x[n].1.add(index)), &mut narrow[n][v]);
                if swapped && index.is_multiple_of(words) {
                    *narrow = l.read_int((&raw const (*part).lowered[half]).cast::<i32>().add(v * L::WIDTH));
                }
                *narrow =
                    if swapped { l.dot(*narrow, quants, weights) } else { l.dot(*narrow, weights, quants) };
                if (index + 1).is_multiple_of(if L::NARROW { RUN } else { words }) {
                    (dots[n][v], *narrow) = (l.settle_int(l.widen_dots(dots[n][v], *narrow, 0)), zero);
                } else {
                    *narrow = l.settle_int(*narrow);
                }
            });
            if (index + 1).is_multiple_of(words) {
                let mut inputs = [[l.splat(0.0); 2]; N];
                for (input, (x, _)) in inputs.iter_mut().zip(x) {
                    *input = [l.splat(x.scale), excess(l, MINIMUM, x.sum_of(HALVES, half), offset)];
                }
                unrolled!(v < V, n < N, {
                    let scale = l.read((&raw const (*part).scales[half]).cast::<f32>().add(v * L::WIDTH));
                    let minimums = (&raw const (*part).minimums[half]).cast::<f32>().add(v * L::WIDTH);
                    let minimum = if MINIMUM { Some(l.read(minimums)) } else { None };
                    totals[n][v] = rescale(l, totals[n][v], dots[n][v], inputs[n], (scale, minimum));
                    dots[n][v] = zero;
                });
            }
        });
    }
}

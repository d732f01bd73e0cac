//! Matmuls by weights that are not quantized, and are used where they lie in the file.
//!
//! A row is summed a chunk at a time, so that the inputs of a chunk stay in the first-level cache while a tile's rows
//! pass. The chunks are the same for any number of inputs, and so is the result.

use std::marker::PhantomData;
use std::ops::Range;

use half::{bf16, f16};
use plimsoll_backend_api::Encoding;

use super::simd::{e4m3_as_f16, unrolled};
use super::{LINE, Lanes, PREFETCH_BYTES, TILE_GROUPS, Tile, TileRow, prefetch};
use crate::layout::LANES;

/// The bytes of one input in a chunk.
const CHUNK_BYTES: usize = 4096;
/// The columns in one iteration of the inner loop.
const COLUMNS: usize = 32;

/// How a set multiplies one kind of weight.
pub(super) trait Product<L: Lanes> {
    type Weight: Copy + Into<f32>;
    type Input: Copy + Into<f32>;
    /// The columns in a vector.
    const WIDTH: usize = L::WIDTH;
    /// How many times too small [`weights`](Self::weights) gives them: a power of two.
    const GAIN: f32 = 1.0;

    /// # Safety
    /// This and the next need a whole vector at the address.
    unsafe fn weights(l: L, from: *const Self::Weight) -> L::F;

    #[inline(always)]
    unsafe fn input(l: L, from: *const Self::Input) -> L::F {
        // SAFETY: the caller's promise.
        unsafe { l.read(from.cast()) }
    }

    #[inline(always)]
    fn mul_add(l: L, weights: L::F, input: L::F, total: L::F) -> L::F {
        l.mul_add(weights, input, total)
    }
}

/// Weights of type `T`, multiplied as `f32`.
struct Widened<T>(PhantomData<T>);

#[derive(Clone, Copy)]
#[repr(transparent)]
struct E4m3(i8);

impl E4m3 {
    const GAIN: f32 = 256.0;
}

impl From<E4m3> for f32 {
    #[inline(always)]
    fn from(E4m3(bits): E4m3) -> Self {
        E4m3::GAIN * e4m3_as_f16(bits).to_f32()
    }
}

macro_rules! widened {
    ($($type:ty: $read:ident * $gain:expr,)*) => {$(
        impl<L: Lanes> Product<L> for Widened<$type> {
            type Weight = $type;
            type Input = f32;
            const GAIN: f32 = $gain;

            #[inline(always)]
            unsafe fn weights(l: L, from: *const $type) -> L::F {
                // SAFETY: the caller's promise; the narrow types are transparent.
                unsafe { l.$read(from.cast()) }
            }
        }
    )*};
}

widened! {
    f32: read * 1.0,
    f16: read_f16 * 1.0,
    bf16: read_bf16 * 1.0,
    E4m3: read_e4m3 * E4m3::GAIN,
}

#[inline(always)]
pub(super) unsafe fn multiply_floats<L: Lanes>(tile: &Tile<'_>, sums: &mut [TileRow]) {
    // SAFETY: the caller's promise.
    unsafe {
        match tile.encoding {
            Encoding::F16 => multiply_as::<L, Widened<f16>>(tile, sums),
            Encoding::BF16 => multiply_as::<L, Widened<bf16>>(tile, sums),
            Encoding::F8_E4M3 => multiply_as::<L, Widened<E4m3>>(tile, sums),
            _ => multiply_as::<L, Widened<f32>>(tile, sums),
        }
    }
}

#[inline(always)]
pub(super) unsafe fn multiply_as<L: Lanes, P: Product<L>>(tile: &Tile<'_>, sums: &mut [TileRow]) {
    // The sums of this many inputs fill the registers, of which sets of sixteen lanes have twice as many.
    let most = 3 * L::WIDTH / LANES;
    let chunk = CHUNK_BYTES / size_of::<P::Input>();
    let lanes = tile.rows.min(LANES);
    // Few inputs wait for memory, which serves whole rows faster.
    let lanes_at_once = if sums.len() <= 2 * most { 1 } else { lanes };
    sums.fill(TileRow::ZERO);
    for lanes in (0..lanes).step_by(lanes_at_once).map(|first| first..first + lanes_at_once) {
        for columns in (0..tile.columns).step_by(chunk).map(|first| first..tile.columns.min(first + chunk)) {
            let mut done = 0;
            while done < sums.len() {
                let part = Part { tile, lanes: lanes.clone(), columns: columns.clone(), first_input: done };
                // SAFETY: the caller's promise.
                done += unsafe {
                    match most.min(sums.len() - done) {
                        6 if sums.len() - done != 8 => part.add::<L, P, 6>(sums),
                        4.. => part.add::<L, P, 4>(sums),
                        3 if sums.len() - done != 4 => part.add::<L, P, 3>(sums),
                        2.. => part.add::<L, P, 2>(sums),
                        _ => part.add::<L, P, 1>(sums),
                    }
                };
            }
        }
    }
}

/// One chunk of some rows of each group, and the inputs from one on.
struct Part<'a> {
    tile: &'a Tile<'a>,
    lanes: Range<usize>,
    columns: Range<usize>,
    first_input: usize,
}

impl Part<'_> {
    /// Adds the products of `N` inputs to their sums, and returns `N`. A row of each group is taken at once, so each
    /// group is one stream from memory. Past the tile's end, its first row stands in.
    #[inline(always)]
    unsafe fn add<L: Lanes, P: Product<L>, const N: usize>(self, sums: &mut [TileRow]) -> usize {
        let Self { tile, lanes, columns, first_input } = self;
        let len = columns.len();
        let input = |index: usize, column: usize| tile.inputs[index].cast::<P::Input>().wrapping_add(column);
        let inputs: [_; N] = std::array::from_fn(|n| input(first_input + n, columns.start));
        // When all rows pass, what follows this chunk is the same one of the next row.
        let skipped = if lanes.len() > 1 { tile.columns - len } else { 0 };
        let distance = PREFETCH_BYTES / size_of::<P::Weight>() / if lanes.len() > 1 { 2 } else { 1 };
        for lane in lanes {
            let rows: [_; TILE_GROUPS] = std::array::from_fn(|group| {
                let (group, lane) = if group * LANES + lane < tile.rows { (group, lane) } else { (0, 0) };
                tile.weights[group].cast::<P::Weight>().wrapping_add(lane * tile.columns + columns.start)
            });
            // Each lane asks for one of the inputs that come next.
            let next = match first_input + N + lane.min(N - 1) {
                index if index < sums.len() => input(index, columns.start),
                index => input(index % sums.len(), columns.end),
            };
            // SAFETY: the caller vouches for the instruction set, the rows and the inputs.
            unsafe {
                let l = L::new();
                let mut totals = [[l.splat(0.0); TILE_GROUPS]; N];
                let lines = len / COLUMNS * COLUMNS;
                let whole = len / P::WIDTH * P::WIDTH;
                for first in (0..lines).step_by(COLUMNS) {
                    let ahead = first + distance + if first + distance < len { 0 } else { skipped };
                    unrolled!(line < (COLUMNS * size_of::<P::Weight>()).div_ceil(LINE), {
                        for row in rows {
                            prefetch(row.wrapping_add(ahead).cast::<u8>().wrapping_add(line * LINE));
                        }
                    });
                    unrolled!(line < (if N > 2 { COLUMNS * size_of::<P::Input>() / LINE } else { 0 }), {
                        super::prefetch_far(next.wrapping_add(first).cast::<u8>().wrapping_add(line * LINE));
                    });
                    unrolled!(vector < COLUMNS / P::WIDTH, {
                        add_columns::<L, P, N>(l, &mut totals, rows, inputs, first + P::WIDTH * vector)
                    });
                }
                for column in (lines..whole).step_by(P::WIDTH) {
                    add_columns::<L, P, N>(l, &mut totals, rows, inputs, column);
                }
                let sums = &mut sums[first_input..][..N];
                unrolled!(n < N, {
                    let totals = l.sum_each(totals[n]);
                    unrolled!(group < TILE_GROUPS, {
                        sums[n].0[group * LANES + lane % LANES] += P::GAIN * totals[group]
                    });
                });
                for column in whole..len {
                    for (input, sums) in inputs.iter().zip(&mut *sums) {
                        for (row, sum) in rows.iter().zip(sums.0[lane..].iter_mut().step_by(LANES)) {
                            *sum += (*row.add(column)).into() * (*input.add(column)).into();
                        }
                    }
                }
            }
        }
        N
    }
}

/// Adds the products of one vector of columns.
#[inline(always)]
unsafe fn add_columns<L: Lanes, P: Product<L>, const N: usize>(
    l: L,
    totals: &mut [[L::F; TILE_GROUPS]; N],
    rows: [*const P::Weight; TILE_GROUPS],
    inputs: [*const P::Input; N],
    column: usize,
) {
    // SAFETY: the caller vouches for those columns of the rows and the inputs.
    unsafe {
        let mut values = [l.splat(0.0); N];
        unrolled!(n < N, { values[n] = P::input(l, inputs[n].add(column)) });
        unrolled!(group < TILE_GROUPS, {
            let weights = P::weights(l, rows[group].add(column));
            unrolled!(n < N, {
                totals[n][group] = l.settle(P::mul_add(l, weights, values[n], totals[n][group]))
            });
        });
    }
}

//! Products by weights that are not quantized.

use half::{bf16, f16};
use plimsoll_backend_api::Encoding;

use super::simd::unrolled;
use super::{LINE, PREFETCH_BYTES, Simd, TILE_GROUPS, Tile, TileRow, prefetch};
use crate::layout::LANES;

/// A stored number.
trait Float: Copy {
    fn widen<S: Simd>(s: S, values: [Self; 8]) -> S::F;
    fn to_f32(self) -> f32;
}

impl Float for f32 {
    #[inline(always)]
    fn widen<S: Simd>(s: S, values: [Self; 8]) -> S::F {
        s.load(&values)
    }

    fn to_f32(self) -> f32 {
        self
    }
}

macro_rules! sixteen_bits {
    ($($type:ty: $widen:ident),*) => {$(
        impl Float for $type {
            #[inline(always)]
            fn widen<S: Simd>(s: S, values: [Self; 8]) -> S::F {
                // SAFETY: the type is a transparent `u16`.
                s.$widen(unsafe { std::mem::transmute::<[Self; 8], [u16; 8]>(values) })
            }

            fn to_f32(self) -> f32 {
                self.to_f32_const()
            }
        }
    )*};
}

sixteen_bits!(f16: widen_f16, bf16: widen_bf16);

#[inline(always)]
unsafe fn load<S: Simd, T: Float>(s: S, start: *const T) -> S::F {
    // SAFETY: the caller vouches for eight values.
    T::widen(s, unsafe { start.cast::<[T; 8]>().read() })
}

#[inline(always)]
pub(super) unsafe fn multiply_floats<S: Simd>(tile: &Tile<'_>, sums: &mut [TileRow]) {
    // SAFETY: the caller's promise.
    unsafe {
        match tile.encoding {
            Encoding::F16 => multiply_as::<S, f16>(tile, sums),
            Encoding::BF16 => multiply_as::<S, bf16>(tile, sums),
            _ => multiply_as::<S, f32>(tile, sums),
        }
    }
}

#[inline(always)]
unsafe fn multiply_as<S: Simd, T: Float>(tile: &Tile<'_>, sums: &mut [TileRow]) {
    for lane in 0..tile.rows.min(LANES) {
        for (index, (inputs, sums)) in tile.inputs.chunks(3).zip(sums.chunks_mut(3)).enumerate() {
            // SAFETY: the caller's promise.
            unsafe {
                match (inputs.len(), index) {
                    (1, _) => dots::<S, T, 1, true>(tile, lane, inputs, sums),
                    (2, _) => dots::<S, T, 2, true>(tile, lane, inputs, sums),
                    (_, 0) => dots::<S, T, 3, true>(tile, lane, inputs, sums),
                    _ => dots::<S, T, 3, false>(tile, lane, inputs, sums),
                }
            }
        }
    }
}

/// Multiplies row `lane` of each group by `N` inputs, so that each group is one stream from memory. Past the tile's
/// end, its first row stands in. With `FETCH`, later weights are asked for meanwhile.
#[inline(always)]
unsafe fn dots<S: Simd, T: Float, const N: usize, const FETCH: bool>(
    tile: &Tile<'_>,
    lane: usize,
    inputs: &[*const u8],
    sums: &mut [TileRow],
) {
    let (columns, whole) = (tile.columns, tile.columns / 8 * 8);
    let rows: [*const T; TILE_GROUPS] = std::array::from_fn(|group| {
        let (group, lane) = if group * LANES + lane < tile.rows { (group, lane) } else { (0, 0) };
        tile.weights[group].cast::<T>().wrapping_add(lane * columns)
    });
    let inputs: [*const f32; N] = std::array::from_fn(|index| inputs[index].cast());
    // SAFETY: the caller vouches for the instruction set, the rows and the inputs.
    unsafe {
        let s = S::new();
        let mut totals = [[s.splat(0.0); N]; TILE_GROUPS];
        let lines = whole / 32 * 32;
        for first in (0..lines).step_by(32) {
            for row in if FETCH { &rows[..] } else { &[] } {
                for line in 0..32 * size_of::<T>() / LINE {
                    prefetch(row.wrapping_add(first).cast::<u8>().wrapping_add(PREFETCH_BYTES + line * LINE));
                }
            }
            unrolled!(vector < 4, { add_columns(s, &mut totals, rows, inputs, first + 8 * vector) });
        }
        for column in (lines..whole).step_by(8) {
            add_columns(s, &mut totals, rows, inputs, column);
        }
        for (index, (row, totals)) in rows.iter().zip(totals).enumerate() {
            for ((input, total), sums) in inputs.iter().zip(totals).zip(&mut *sums) {
                let rest: f32 =
                    (whole..columns).map(|column| (*row.add(column)).to_f32() * *input.add(column)).sum();
                sums.0[index * LANES + lane] = s.sum_lanes(total) + rest;
            }
        }
    }
}

/// Adds the products of eight columns.
#[inline(always)]
unsafe fn add_columns<S: Simd, T: Float, const N: usize>(
    s: S,
    totals: &mut [[S::F; N]; TILE_GROUPS],
    rows: [*const T; TILE_GROUPS],
    inputs: [*const f32; N],
    column: usize,
) {
    // SAFETY: the caller vouches for those columns of the rows and the inputs.
    unsafe {
        let mut values = [s.splat(0.0); N];
        for (values, input) in values.iter_mut().zip(inputs) {
            *values = load(s, input.add(column));
        }
        for (row, totals) in rows.iter().zip(totals) {
            let weights = load(s, row.add(column));
            for (&values, total) in values.iter().zip(totals) {
                *total = s.settle(s.mul_add(weights, values, *total));
            }
        }
    }
}

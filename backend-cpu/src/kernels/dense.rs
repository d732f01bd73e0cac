//! Products in floating point: by weights that are not quantized, and inside attention.

use half::{bf16, f16};
use plimsoll_backend_api::Encoding;

use super::{Panel, Simd, Sweep, Tile, TileRow};

/// A stored number.
pub(super) trait Float: Copy {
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

/// The weight rows that are multiplied at once.
const ROWS: usize = 4;

#[inline(always)]
pub(super) unsafe fn tile<S: Simd, T: Float>(tile: &Tile<'_>, sums: &mut [TileRow]) {
    for first in (0..tile.rows).step_by(ROWS) {
        for (inputs, sums) in tile.inputs.chunks(3).zip(sums.chunks_mut(3)) {
            // SAFETY: the caller's promise.
            unsafe {
                match inputs.len() {
                    1 => dots::<S, T, 1>(tile, first, inputs, sums),
                    2 => dots::<S, T, 2>(tile, first, inputs, sums),
                    _ => dots::<S, T, 3>(tile, first, inputs, sums),
                }
            }
        }
    }
}

/// Multiplies the rows from `first` by `N` inputs. Past the tile's end, its last row stands in.
#[inline(always)]
unsafe fn dots<S: Simd, T: Float, const N: usize>(
    tile: &Tile<'_>,
    first: usize,
    inputs: &[*const u8],
    sums: &mut [TileRow],
) {
    let (columns, whole) = (tile.columns, tile.columns / 8 * 8);
    let rows: [*const T; ROWS] = std::array::from_fn(|row| {
        tile.weights.cast::<T>().wrapping_add((first + row).min(tile.rows - 1) * columns)
    });
    let inputs: [*const f32; N] = std::array::from_fn(|index| inputs[index].cast());
    // SAFETY: the caller vouches for the instruction set, the rows and the inputs.
    unsafe {
        let s = S::new();
        let mut totals = [[s.splat(0.0); N]; ROWS];
        for column in (0..whole).step_by(8) {
            for (row, totals) in rows.iter().zip(&mut totals) {
                if N == 1 {
                    s.prefetch(row.wrapping_add(ROWS * columns + column).cast());
                }
                let weights = load(s, row.add(column));
                for (input, total) in inputs.iter().zip(totals) {
                    *total = s.mul_add(weights, load(s, input.add(column)), *total);
                }
            }
        }
        for (index, (row, totals)) in rows.iter().zip(totals).enumerate() {
            for ((input, total), sums) in inputs.iter().zip(totals).zip(&mut *sums) {
                let rest: f32 =
                    (whole..columns).map(|column| (*row.add(column)).to_f32() * *input.add(column)).sum();
                sums.0[first + index] = s.sum_lanes(total) + rest;
            }
        }
    }
}

#[inline(always)]
pub(super) unsafe fn sweep<S: Simd>(sweep: &Sweep, left: &[f32], right: Panel, out: &mut [f32]) {
    let last = sweep.rows - 1;
    assert!(
        last * sweep.left_stride + sweep.depth <= left.len()
            && last * sweep.out_stride + sweep.width <= out.len()
    );
    // SAFETY: the caller vouches for the panel, and the rest was checked above.
    unsafe {
        match right.encoding {
            Encoding::F16 => sweep_as::<S, f16>(sweep, left.as_ptr(), right, out.as_mut_ptr()),
            _ => sweep_as::<S, f32>(sweep, left.as_ptr(), right, out.as_mut_ptr()),
        }
    }
}

#[inline(always)]
unsafe fn sweep_as<S: Simd, T: Float>(sweep: &Sweep, left: *const f32, right: Panel, out: *mut f32) {
    let (start, stride) = (right.start.cast::<T>(), right.stride);
    // SAFETY: every patch is inside the three matrices.
    unsafe {
        let mut row = 0;
        while row < sweep.rows {
            // Three rows fill the registers, but four are better done as two and two.
            let rows = match sweep.rows - row {
                1 => 1,
                2 | 4 => 2,
                _ => 3,
            };
            let (left, out) = (left.add(row * sweep.left_stride), out.add(row * sweep.out_stride));
            let mut column = 0;
            while column + 8 <= sweep.width {
                let (right, out) = (start.add(column), out.add(column));
                column += match (rows, column + 32 <= sweep.width) {
                    (1, true) => patch::<S, T, 1, 4>(sweep, left, right, stride, out),
                    (2, true) => patch::<S, T, 2, 4>(sweep, left, right, stride, out),
                    (_, true) => patch::<S, T, 3, 4>(sweep, left, right, stride, out),
                    (1, false) => patch::<S, T, 1, 1>(sweep, left, right, stride, out),
                    (2, false) => patch::<S, T, 2, 1>(sweep, left, right, stride, out),
                    (_, false) => patch::<S, T, 3, 1>(sweep, left, right, stride, out),
                };
            }
            for column in column..sweep.width {
                for row in 0..rows {
                    let term = |k: usize| {
                        *left.add(row * sweep.left_stride + k) * (*start.add(k * stride + column)).to_f32()
                    };
                    let out = out.add(row * sweep.out_stride + column);
                    *out = (0..sweep.depth).map(term).sum::<f32>() + if sweep.add { *out } else { 0.0 };
                }
            }
            row += rows;
        }
    }
}

/// Computes `R` rows by `V` vectors of the output in registers, and returns the number of columns done.
#[inline(always)]
unsafe fn patch<S: Simd, T: Float, const R: usize, const V: usize>(
    sweep: &Sweep,
    left: *const f32,
    right: *const T,
    stride: usize,
    out: *mut f32,
) -> usize {
    // SAFETY: the caller vouches for the instruction set and for the patch.
    unsafe {
        let s = S::new();
        let mut totals = [[s.splat(0.0); V]; R];
        if sweep.add {
            for (row, totals) in totals.iter_mut().enumerate() {
                for (vector, total) in totals.iter_mut().enumerate() {
                    *total = load(s, out.add(row * sweep.out_stride + vector * 8));
                }
            }
        }
        for k in 0..sweep.depth {
            let mut factors = [s.splat(0.0); R];
            for (row, factor) in factors.iter_mut().enumerate() {
                *factor = s.splat(*left.add(row * sweep.left_stride + k));
            }
            for vector in 0..V {
                let values = load(s, right.add(k * stride + vector * 8));
                for (totals, &factor) in totals.iter_mut().zip(&factors) {
                    totals[vector] = s.mul_add(factor, values, totals[vector]);
                }
            }
        }
        for (row, totals) in totals.iter().enumerate() {
            for (vector, &total) in totals.iter().enumerate() {
                *out.add(row * sweep.out_stride + vector * 8).cast() = s.store(total);
            }
        }
    }
    V * 8
}

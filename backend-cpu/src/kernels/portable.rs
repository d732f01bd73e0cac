//! [`Simd`] in plain arrays, for any processor.

use std::array::from_fn;

use half::{bf16, f16};

use super::integer::{block_scale, finish_block, integer_kernels};
use super::simd::methods;
use super::{BLOCK, Bits, Block, Lanes, Scales, Simd};

/// Kernels use eight lanes. Tests use sixteen too, in place of a set that their processor lacks.
#[derive(Clone, Copy)]
pub(super) struct Portable<const N: usize = 8>;

integer_kernels!(Portable, unpacker: Portable, inputs: 1);

type F = [f32; 8];
type I = [i32; 8];

/// Defines methods by what they do in lane `$lane`.
macro_rules! lanes {
    ($lane:ident: $(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            from_fn(|$lane| $body)
        }
    )*};
}

impl<const N: usize> Lanes for Portable<N> {
    type F = [f32; N];
    type I = [i32; N];
    const WIDTH: usize = N;

    unsafe fn new() -> Self {
        Self
    }

    methods! {
        @unsafe fn read(from: *const f32) -> [f32; N] { from.cast::<[f32; N]>().read() }
        @unsafe fn read_f16(from: *const u16) -> [f32; N] { from.cast::<[f16; N]>().read().map(f16::to_f32_const) }
        @unsafe fn read_bf16(from: *const u16) -> [f32; N] { from.cast::<[bf16; N]>().read().map(bf16::to_f32_const) }
        @unsafe fn read_e4m3(from: *const i8) -> [f32; N] {
            from.cast::<[i8; N]>().read().map(|bits| super::simd::e4m3_as_f16(bits).to_f32_const())
        }
        @unsafe fn read_int(from: *const i32) -> [i32; N] { from.cast::<[i32; N]>().read() }
        @unsafe fn read_i8(from: *const i8) -> [i32; N] { from.cast::<[i8; N]>().read().map(i32::from) }
        @unsafe fn write(to: *mut f32, x: [f32; N]) -> () { to.cast::<[f32; N]>().write(x) }
    }

    fn splat(self, x: f32) -> [f32; N] {
        [x; N]
    }

    fn splat_f16(self, bits: u16) -> [f32; N] {
        [f16::from_bits(bits).to_f32_const(); N]
    }

    fn sum_lanes(self, x: [f32; N]) -> f32 {
        x.iter().sum()
    }

    fn splat_int(self, x: i32) -> [i32; N] {
        [x; N]
    }

    lanes! { i:
        fn to_float(x: Self::I) -> Self::F { x[i] as f32 }
        fn mul(a: Self::F, b: Self::F) -> Self::F { a[i] * b[i] }
        fn mul_add(a: Self::F, b: Self::F, c: Self::F) -> Self::F { a[i] * b[i] + c[i] }
        fn mul_sub(a: Self::F, b: Self::F, c: Self::F) -> Self::F { a[i] * b[i] - c[i] }
        fn sub_mul(a: Self::F, b: Self::F, c: Self::F) -> Self::F { a[i] - b[i] * c[i] }
        fn widen_dots(total: Self::I, sums: Self::I, bits: usize) -> Self::I { total[i] + (sums[i] << bits) }
    }

    /// A call, since the kernels repeat it hundreds of times.
    #[inline(never)]
    fn dot(self, sums: Self::I, weights: Self::I, quants: Self::I) -> Self::I {
        from_fn(|i| {
            let term =
                |byte: usize| (weights[i] >> (8 * byte) & 255) * i32::from((quants[i] >> (8 * byte)) as i8);
            sums[i] + term(0) + term(1) + term(2) + term(3)
        })
    }
}

impl<const N: usize> Bits for Portable<N> {
    type Group = Portable;
    // Sixteen lanes stand in for a set that unrolls, and must reach the same kernels.
    const UNROLLS: bool = N == 16;

    fn gather(self, table: &[u32], low: Self::I, high: Self::I) -> [Self::I; 4] {
        gather(table, low, high)
    }

    fn max_lanes(self, x: Self::F) -> f32 {
        x.into_iter().fold(f32::MIN, f32::max)
    }

    lanes! { i:
        fn add(a: Self::F, b: Self::F) -> Self::F { a[i] + b[i] }
        fn div(a: Self::F, b: Self::F) -> Self::F { a[i] / b[i] }
        fn max(a: Self::F, b: Self::F) -> Self::F { if a[i] > b[i] { a[i] } else { b[i] } }
        fn min(a: Self::F, b: Self::F) -> Self::F { if a[i] < b[i] { a[i] } else { b[i] } }

        fn join(groups: [I; 2]) -> Self::I { groups.as_flattened()[i] }
        fn low_f16(x: Self::I) -> Self::F { f16::from_bits(x[i] as u16).to_f32_const() }
        fn and(a: Self::I, b: Self::I) -> Self::I { a[i] & b[i] }
        fn or(a: Self::I, b: Self::I) -> Self::I { a[i] | b[i] }
        fn xor(a: Self::I, b: Self::I) -> Self::I { a[i] ^ b[i] }
        fn add_int(a: Self::I, b: Self::I) -> Self::I { a[i].wrapping_add(b[i]) }
        fn shift_left(x: Self::I, bits: usize) -> Self::I { x[i] << bits }
        fn shift_right(x: Self::I, bits: usize) -> Self::I { (x[i].cast_unsigned() >> bits).cast_signed() }
        fn shift_right_signed(x: Self::I, bits: usize) -> Self::I { x[i] >> bits }
        fn spread_nibble(x: Self::I, nibble: usize, value: u8) -> Self::I {
            i32::from_le_bytes(from_fn(|bit| (x[i] >> (4 * nibble + bit) & 1) as u8 * value))
        }
        fn shuffle_bytes(x: Self::I, order: [u8; 4]) -> Self::I {
            i32::from_le_bytes(order.map(|byte| (x[i] >> (8 * byte)) as u8))
        }
        fn look_up(table: &[u8; 16], codes: Self::I) -> Self::I {
            i32::from_le_bytes(codes[i].to_le_bytes().map(|code| table[usize::from(code & 15)]))
        }
        fn ternary_digits(x: Self::I, power: u8) -> Self::I {
            let tripled = |bytes: i32| (((bytes & 0x00ff_00ff) * i32::from(power)) & 0x00ff_00ff) * 3;
            ((tripled(x[i]) >> 8) & 0x0003_0003) | (tripled(x[i] >> 8) & 0x0300_0300)
        }
        fn float_to_bits(x: Self::F) -> Self::I { x[i].to_bits().cast_signed() }
        fn bits_to_float(x: Self::I) -> Self::F { f32::from_bits(x[i].cast_unsigned()) }
    }
}

/// [`Bits::gather`], a lane at a time.
#[inline(always)]
pub(super) fn gather<const N: usize>(table: &[u32], low: [i32; N], high: [i32; N]) -> [[i32; N]; 4] {
    let index =
        |lane: usize, byte: usize| u16::from_le_bytes([low, high].map(|x| x[lane].to_le_bytes()[byte]));
    from_fn(|byte| from_fn(|lane| table[usize::from(index(lane, byte)) & (table.len() - 1)].cast_signed()))
}

impl Simd for Portable {
    lanes! { i:
        fn load(values: &F) -> F { values[i] }
        fn store(x: F) -> F { x[i] }
        fn widen_f16(bits: [u16; 8]) -> F { f16::from_bits(bits[i]).to_f32_const() }
        fn narrow_f16(x: F) -> [u16; 8] { f16::from_f32_const(x[i]).to_bits() }

        fn load_bytes(bytes: &[u8; 32]) -> I { i32::from_le_bytes(bytes.as_chunks().0[i]) }
        fn widen_bytes(bytes: [u8; 8]) -> I { bytes[i].into() }
    }

    fn quantize(self, values: &[f32; BLOCK], scales: Scales) -> Block {
        let pairs = values
            .as_chunks()
            .0
            .iter()
            .flat_map(|&[a, b]| [a, b, if scales == Scales::Any { a + b } else { a }]);
        // Unlike `f32::max`, this order keeps a NaN.
        let (scale, inverse) = block_scale(pairs.map(f32::abs).max_by(f32::total_cmp).unwrap_or(0.0), scales);
        let quants = values.map(|x| (x * inverse).round_ties_even() as i8);
        let sum = |half: &[i8]| half.iter().copied().map(f32::from).sum();
        finish_block(quants, scale, [sum(&quants[..BLOCK / 2]), sum(&quants[BLOCK / 2..])])
    }
}

//! The vector operations that kernels are written in: eight lanes of 32 bits.
//!
//! A kernel must be inlined into a function that enables the instruction set, so everything that it calls is
//! `#[inline(always)]`, and it uses these operations in no closure.

use super::unpack::Unpack;
use super::{BLOCK, Block, Tile, TileRow};

/// An instruction set. Holding a value of the type proves that the processor runs it.
pub(super) trait Simd: Copy {
    /// Eight `f32`.
    type F: Copy;
    /// Eight `i32`, each also seen as four bytes.
    type I: Copy;
    /// Whether speed is worth the code, and the time to compile it, of [`Unpack::UNROLLED`].
    const UNROLLS: bool;

    /// # Safety
    /// The processor must run this instruction set.
    unsafe fn new() -> Self;

    /// The integer kernel for one encoding, as a function of its own: one that held them all would compile slowly.
    ///
    /// # Safety
    /// As for [`new`](Self::new) and [`Kernels::multiply`](super::Kernels::multiply).
    unsafe fn integer_tile<U: Unpack>(tile: &Tile<'_>, sums: &mut [TileRow]);

    fn splat(self, x: f32) -> Self::F;
    fn load(self, values: &[f32; 8]) -> Self::F;
    fn store(self, x: Self::F) -> [f32; 8];
    fn widen_f16(self, bits: [u16; 8]) -> Self::F;
    fn widen_bf16(self, bits: [u16; 8]) -> Self::F;
    /// The half-precision number in the low 16 bits of each lane.
    fn low_f16(self, x: Self::I) -> Self::F;
    fn narrow_f16(self, x: Self::F) -> [u16; 8];

    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    /// `b` where either is NaN.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    /// `b` where either is NaN.
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a · b + c`.
    fn mul_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// `a · b - c`.
    fn mul_sub(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    fn sum_lanes(self, x: Self::F) -> f32;
    fn max_lanes(self, x: Self::F) -> f32;

    fn splat_int(self, x: i32) -> Self::I;
    fn load_bytes(self, bytes: &[u8; 32]) -> Self::I;
    /// One unsigned byte to a lane.
    fn widen_bytes(self, bytes: [u8; 8]) -> Self::I;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn or(self, a: Self::I, b: Self::I) -> Self::I;
    fn xor(self, a: Self::I, b: Self::I) -> Self::I;
    fn add_int(self, a: Self::I, b: Self::I) -> Self::I;
    fn shift_left(self, x: Self::I, bits: usize) -> Self::I;
    fn shift_right(self, x: Self::I, bits: usize) -> Self::I;
    fn shift_right_signed(self, x: Self::I, bits: usize) -> Self::I;
    /// Bits `4 · nibble..` of each lane, one to a byte: 16 where the bit is set, else 0.
    fn spread_nibble(self, x: Self::I, nibble: usize) -> Self::I;
    /// The entry of `table` for each byte, which must be below 16.
    fn look_up(self, table: &[u8; 16], codes: Self::I) -> Self::I;
    /// The entry of `table` for each lane, of which only the low bits count. Its length must be a power of two.
    fn gather(self, table: &[u32], indices: Self::I) -> Self::I;
    /// For each byte, the first digit in base three of the fractional part of `byte · power / 256`.
    fn ternary_digits(self, x: Self::I, power: u8) -> Self::I;
    fn to_float(self, x: Self::I) -> Self::F;
    fn float_to_bits(self, x: Self::F) -> Self::I;
    fn bits_to_float(self, x: Self::I) -> Self::F;

    /// Each lane's four unsigned bytes times the same four signed ones, in whatever form is cheapest.
    fn dot(self, weights: Self::I, quants: i32) -> Self::I;
    /// Adds results of [`dot`](Self::dot). The largest weights of all the terms must sum to at most 255.
    fn add_dots(self, a: Self::I, b: Self::I) -> Self::I;
    /// Turns a result of [`dot`](Self::dot) into one `i32` for each lane, times `factor`.
    fn widen_dots(self, dots: Self::I, factor: i16) -> Self::I;

    fn quantize(self, values: &[f32; BLOCK]) -> Block;

    /// Asks for the cache line at `address`, which need not be valid.
    fn prefetch(self, address: *const u8);

    /// `e^x` to about two units in the last place, and a tiny positive number below `x = -87`.
    #[inline(always)]
    fn exp(self, x: Self::F) -> Self::F {
        // Adding 1.5 · 2^23 rounds to an integer, and leaves it in the low bits.
        const ROUND: f32 = 12_582_912.0;
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
        let x = self.min(self.splat(88.0), self.max(self.splat(-87.0), x));
        let shifted = self.mul_add(x, self.splat(std::f32::consts::LOG2_E), self.splat(ROUND));
        let power = self.add(shifted, self.splat(-ROUND));
        let rest = self.mul_add(power, self.splat(-LN_2_LOW), self.mul_add(power, self.splat(-LN_2_HIGH), x));
        let mut series = self.splat(1.0 / 720.0);
        for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
            series = self.mul_add(series, rest, self.splat(coefficient));
        }
        let exponent =
            self.add_int(self.shift_left(self.float_to_bits(shifted), 23), self.splat_int(127 << 23));
        self.mul(series, self.bits_to_float(exponent))
    }
}

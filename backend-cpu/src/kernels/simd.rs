//! The vector operations that kernels are written in.
//!
//! A kernel must be inlined into a function that enables the instruction set, so everything that it calls is
//! `#[inline(always)]`, and it uses these operations in no closure.

use half::f16;

use super::unpack::{Grid, Points, gather_words};
use super::{BLOCK, Block, Scales};
use crate::layout::LANES;

/// Repeats the body for each index below a constant of at most eight. The compiler leaves loops as long as the
/// kernels' rolled, and their arrays then stay out of the registers.
macro_rules! unrolled {
    ($index:ident < $count:expr, $body:block) => {
        unrolled!(@ $index, $count, $body, 0 1 2 3 4 5 6 7)
    };
    (@ $index:ident, $count:expr, $body:block, $($value:literal)*) => {{
        const { assert!($count <= 8) };
        $(if const { $count > $value } {
            let $index: usize = std::convert::identity($value);
            $body
        })*
    }};
}
pub(super) use unrolled;

/// Defines methods whose bodies need nothing but the instruction set, and what an unsafe one's caller promises.
macro_rules! methods {
    ($($(@$unsafe:tt)? fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        $($unsafe)? fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` proves the instruction set; loads and transmutes are of whole arrays of their size.
            unsafe { $body }
        }
    )*};
}
pub(super) use methods;

/// The indices that put the bytes of four lanes in this order.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
pub(super) fn byte_order(order: [u8; 4]) -> [u8; 16] {
    std::array::from_fn(|at| at as u8 / 4 * 4 + order[at % 4])
}

/// What is kept of an E4M3 value that is sign-extended to 16 bits and shifted left by seven.
pub(super) const E4M3_BITS: i16 = 0xbf80u16.cast_signed();

/// The `f16` with the same fields, which is a 256th of the value. NaN becomes a number, and a load refuses it.
#[inline(always)]
pub(super) fn e4m3_as_f16(bits: i8) -> f16 {
    f16::from_bits((i16::from(bits) << 7 & E4M3_BITS).cast_unsigned())
}

/// What the matmuls need of an instruction set, on vectors of any width. Holding a value of the type proves
/// that the processor runs it.
pub(super) trait Lanes: Copy {
    /// A vector of `f32`.
    type F: Copy;
    /// A vector of `i32`, each also seen as four bytes.
    type I: Copy;
    /// The lanes in a vector.
    const WIDTH: usize;
    /// Whether [`dot`](Self::dot) sums in 16 bits. The largest weights of a sum's terms must then add up to at
    /// most 255.
    const NARROW: bool = false;
    /// Whether [`dot`](Self::dot) takes its weights as signed.
    const SIGNED: bool = false;

    /// # Safety
    /// The processor must run this instruction set.
    unsafe fn new() -> Self;

    /// # Safety
    /// This and the next six need a whole vector at the address, which is aligned only for one lane.
    unsafe fn read(self, from: *const f32) -> Self::F;
    unsafe fn read_f16(self, from: *const u16) -> Self::F;
    unsafe fn read_bf16(self, from: *const u16) -> Self::F;
    /// Each value [as an `f16`](e4m3_as_f16).
    unsafe fn read_e4m3(self, from: *const i8) -> Self::F;
    unsafe fn read_int(self, from: *const i32) -> Self::I;
    unsafe fn read_i8(self, from: *const i8) -> Self::I;
    unsafe fn write(self, to: *mut f32, x: Self::F);

    /// Eight F16 from the first address, and in a vector of sixteen lanes eight more from the second.
    ///
    /// # Safety
    /// They must be there.
    #[inline(always)]
    unsafe fn read_f16_groups(self, groups: [*const u16; 2]) -> Self::F {
        // SAFETY: the caller's promise.
        unsafe {
            if Self::WIDTH == LANES {
                return self.read_f16(groups[0]);
            }
            let both = [groups[0].cast::<[u16; LANES]>().read(), groups[1].cast::<[u16; LANES]>().read()];
            self.read_f16(both.as_ptr().cast())
        }
    }

    fn splat(self, x: f32) -> Self::F;
    fn splat_f16(self, bits: u16) -> Self::F;
    fn splat_int(self, x: i32) -> Self::I;
    fn to_float(self, x: Self::I) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a · b + c`.
    fn mul_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// `a · b - c`.
    fn mul_sub(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// `a - b · c`.
    fn sub_mul(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    fn sum_lanes(self, x: Self::F) -> f32;

    #[inline(always)]
    fn sum_each(self, [a, b, c, d]: [Self::F; 4]) -> [f32; 4] {
        [self.sum_lanes(a), self.sum_lanes(b), self.sum_lanes(c), self.sum_lanes(d)]
    }

    /// Adds each lane's four `weights` times its four signed `quants` to `sums`, in whatever form is cheapest.
    fn dot(self, sums: Self::I, weights: Self::I, quants: Self::I) -> Self::I;
    /// Adds the `sums` that [`dot`](Self::dot) made to one `i32` in each lane, shifted left by `bits`.
    fn widen_dots(self, total: Self::I, sums: Self::I, bits: usize) -> Self::I;

    /// The first vector of `values`.
    #[inline(always)]
    fn first(self, values: &[f32]) -> Self::F {
        // SAFETY: the slice is a whole vector.
        unsafe { self.read(values[..Self::WIDTH].as_ptr()) }
    }

    #[inline(always)]
    fn set_first(self, values: &mut [f32], x: Self::F) {
        // SAFETY: the slice is a whole vector.
        unsafe { self.write(values[..Self::WIDTH].as_mut_ptr(), x) }
    }

    /// A power of two or zero, in the form that [`mul_by_power`](Self::mul_by_power) takes.
    #[inline(always)]
    fn exponent(self, power: f32) -> Self::F {
        self.splat(power)
    }

    /// The same for a block's scale.
    #[inline(always)]
    fn exponent_of(self, block: &Block) -> Self::F {
        self.exponent(block.scale)
    }

    /// Some sets can do this without their multipliers.
    #[inline(always)]
    fn mul_by_power(self, x: Self::F, exponent: Self::F) -> Self::F {
        self.mul(x, exponent)
    }

    /// `x`, worked out before whatever follows. It keeps the compiler from starting more than the registers hold.
    #[inline(always)]
    fn settle(self, x: Self::F) -> Self::F {
        x
    }

    #[inline(always)]
    fn settle_int(self, x: Self::I) -> Self::I {
        x
    }
}

/// What unpacking weights and taking a softmax need. A vector holds one or two groups of eight rows.
pub(super) trait Bits: Lanes {
    /// The vectors that hold one group. Every processor that runs this set must run that one.
    type Group: Simd;
    /// Whether speed is worth more code, and the time to compile it.
    const UNROLLS: bool;
    /// Whether it makes a grid's words faster if they are [transposed](Block::transposed).
    const TRANSPOSES: bool = false;
    /// The groups in a vector.
    const GROUPS: usize = Self::WIDTH / LANES;

    #[inline(always)]
    fn group(self) -> Self::Group {
        // SAFETY: `self` proves this instruction set, which includes the group's.
        unsafe { Self::Group::new() }
    }

    /// The first [`GROUPS`](Self::GROUPS) of `groups`, side by side.
    fn join(self, groups: [<Self::Group as Lanes>::I; 2]) -> Self::I;

    /// The f16 in the low 16 bits of each lane.
    fn low_f16(self, x: Self::I) -> Self::F;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn or(self, a: Self::I, b: Self::I) -> Self::I;
    fn xor(self, a: Self::I, b: Self::I) -> Self::I;
    fn add_int(self, a: Self::I, b: Self::I) -> Self::I;
    fn shift_left(self, x: Self::I, bits: usize) -> Self::I;
    fn shift_right(self, x: Self::I, bits: usize) -> Self::I;
    fn shift_right_signed(self, x: Self::I, bits: usize) -> Self::I;
    /// Bits `4 · nibble..` of each lane, one to a byte: `value` where the bit is set, else 0.
    fn spread_nibble(self, x: Self::I, nibble: usize, value: u8) -> Self::I;
    /// The bytes of each lane, in this order.
    fn shuffle_bytes(self, x: Self::I, order: [u8; 4]) -> Self::I;
    /// The entry of `table` for each byte, which must be below 16.
    fn look_up(self, table: &[u8; 16], codes: Self::I) -> Self::I;
    /// Four entries of `table` for each lane, whose indices have a byte in `low` and a byte in `high`. The table's
    /// length must be a power of two, and bits past it do not count.
    fn gather(self, table: &[u32], low: Self::I, high: Self::I) -> [Self::I; 4];
    /// For each byte, the first digit in base three of the fractional part of `byte · power / 256`.
    fn ternary_digits(self, x: Self::I, power: u8) -> Self::I;
    fn float_to_bits(self, x: Self::F) -> Self::I;
    fn bits_to_float(self, x: Self::I) -> Self::F;

    /// For each lane, the four bytes that start at bits `from`, `from + stride` and so on. Past the lane's end, their
    /// bits are unspecified.
    #[inline(always)]
    fn pick_bytes(self, x: Self::I, from: usize, stride: usize) -> Self::I {
        pick_bytes(self, x, from, stride)
    }

    /// The weights that four points of a grid stand for, in words of four. Bit `first` of `flags` goes with the first.
    /// Only a set that [transposes](Self::TRANSPOSES) is asked to.
    #[inline(always)]
    fn grid_words<G: Grid, const TRANSPOSED: bool>(
        self,
        points: Points<'_, Self>,
        flags: Self::I,
        first: usize,
        words: &mut [Self::I],
    ) {
        gather_words::<Self, G>(self, points, flags, first, words);
    }

    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    /// `b` where either is NaN.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    /// `b` where either is NaN.
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    fn max_lanes(self, x: Self::F) -> f32;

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

/// [`Bits::pick_bytes`] with shifts.
#[inline(always)]
pub(super) fn pick_bytes<S: Bits>(s: S, x: S::I, from: usize, stride: usize) -> S::I {
    let mut bytes = s.splat_int(0);
    unrolled!(byte < 4, {
        let picked = s.and(s.shift_right(x, from + byte * stride), s.splat_int(255));
        bytes = s.or(bytes, s.shift_left(picked, 8 * byte));
    });
    bytes
}

/// Everything else that kernels need, on eight lanes.
pub(super) trait Simd: Bits {
    fn load(self, values: &[f32; 8]) -> Self::F;
    fn store(self, x: Self::F) -> [f32; 8];
    fn widen_f16(self, bits: [u16; 8]) -> Self::F;
    fn narrow_f16(self, x: Self::F) -> [u16; 8];

    #[inline(always)]
    fn transpose(self, rows: [Self::F; 8]) -> [Self::F; 8] {
        let mut columns = rows;
        for (index, column) in columns.iter_mut().enumerate() {
            let mut values = [0.0; 8];
            unrolled!(row < 8, { values[row] = self.store(rows[row])[index] });
            *column = self.load(&values);
        }
        columns
    }

    fn load_bytes(self, bytes: &[u8; 32]) -> Self::I;
    /// One unsigned byte to a lane.
    fn widen_bytes(self, bytes: [u8; 8]) -> Self::I;

    /// A NaN among the values makes the scale NaN, so that it reaches the logits.
    fn quantize(self, values: &[f32; BLOCK], scales: Scales) -> Block;
}

//! [`Simd`] for 64-bit Arm with the dot product extension. Eight lanes are two registers.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::mem::transmute;

use super::integer::{block_scale, finish_block, integer_kernels};
use super::simd::{byte_order, methods};
use super::{BLOCK, Bits, Block, Lanes, Scales, Simd};

pub(super) fn available() -> bool {
    is_aarch64_feature_detected!("dotprod")
}

#[derive(Clone, Copy)]
pub(super) struct Neon(());

integer_kernels!(#[target_feature(enable = "dotprod")] Neon, unpacker: Neon, inputs: 2);

type F = [float32x4_t; 2];
type I = [uint32x4_t; 2];

/// Defines methods by what they do in register `$half`.
macro_rules! per_register {
    ($half:ident: $($(@$unsafe:tt)? fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {
        methods! {$(
            $(@$unsafe)? fn $name($($argument: $type),*) -> $result {
                [{ let $half: usize = 0; $body }, { let $half: usize = 1; $body }]
            }
        )*}
    };
}

/// The intrinsic for this instruction is not stable.
#[target_feature(enable = "dotprod")]
#[inline]
fn signed_dot(mut sums: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sums, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

#[inline(always)]
unsafe fn widen(bits: uint16x4_t) -> float32x4_t {
    // SAFETY: every 64-bit Arm processor has these.
    unsafe { vcvt_f32_f16(vreinterpret_f16_u16(bits)) }
}

impl Lanes for Neon {
    type F = F;
    type I = I;
    const WIDTH: usize = 8;
    const SIGNED: bool = true;

    #[inline(always)]
    unsafe fn new() -> Self {
        Self(())
    }

    methods! {
        @unsafe fn read_e4m3(from: *const i8) -> F {
            let bits = vandq_s16(vshll_n_s8::<7>(vld1_s8(from)), vdupq_n_s16(super::simd::E4M3_BITS));
            let bits = vreinterpretq_u16_s16(bits);
            [widen(vget_low_u16(bits)), widen(vget_high_u16(bits))]
        }
        @unsafe fn read_i8(from: *const i8) -> I {
            let halves = vmovl_s8(vld1_s8(from));
            [vreinterpretq_u32_s32(vmovl_s16(vget_low_s16(halves))), vreinterpretq_u32_s32(vmovl_high_s16(halves))]
        }
        @unsafe fn write(to: *mut f32, x: F) -> () { to.cast::<F>().write_unaligned(x) }
        fn splat(x: f32) -> F { [vdupq_n_f32(x); 2] }
        fn splat_f16(bits: u16) -> F { [widen(vdup_n_u16(bits)); 2] }
        fn splat_int(x: i32) -> I { [vdupq_n_u32(x.cast_unsigned()); 2] }
        fn sum_lanes(x: F) -> f32 { vaddvq_f32(vaddq_f32(x[0], x[1])) }
    }

    per_register! { h:
        @unsafe fn read(from: *const f32) -> F { vld1q_f32(from.add(4 * h)) }
        @unsafe fn read_f16(from: *const u16) -> F { widen(vld1_u16(from.add(4 * h))) }
        @unsafe fn read_bf16(from: *const u16) -> F { vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(from.add(4 * h)))) }
        @unsafe fn read_int(from: *const i32) -> I { vld1q_u32(from.add(4 * h).cast()) }

        fn to_float(x: I) -> F { vcvtq_f32_s32(vreinterpretq_s32_u32(x[h])) }
        fn mul(a: F, b: F) -> F { vmulq_f32(a[h], b[h]) }
        fn mul_add(a: F, b: F, c: F) -> F { vfmaq_f32(c[h], a[h], b[h]) }
        fn mul_sub(a: F, b: F, c: F) -> F { vfmaq_f32(vnegq_f32(c[h]), a[h], b[h]) }
        fn sub_mul(a: F, b: F, c: F) -> F { vfmsq_f32(a[h], b[h], c[h]) }

        fn dot(sums: I, weights: I, quants: I) -> I { signed_dot(sums[h], weights[h], quants[h]) }
        fn widen_dots(total: I, sums: I, bits: usize) -> I { vaddq_u32(total[h], vshlq_u32(sums[h], vdupq_n_s32(bits as i32))) }
    }
}

impl Bits for Neon {
    type Group = Self;
    const UNROLLS: bool = true;

    #[inline(always)]
    fn join(self, [first, _]: [I; 2]) -> I {
        first
    }

    methods! {
        fn max_lanes(x: F) -> f32 { vmaxvq_f32(vmaxq_f32(x[0], x[1])) }
        fn gather(table: &[u32], low: I, high: I) -> [I; 4] {
            let [low, high] = transmute::<[I; 2], [[i32; 8]; 2]>([low, high]);
            transmute::<[[i32; 8]; 4], [I; 4]>(super::portable::gather(table, low, high))
        }
    }

    per_register! { h:
        fn add(a: F, b: F) -> F { vaddq_f32(a[h], b[h]) }
        fn div(a: F, b: F) -> F { vdivq_f32(a[h], b[h]) }
        fn max(a: F, b: F) -> F { vbslq_f32(vcgtq_f32(a[h], b[h]), a[h], b[h]) }
        fn min(a: F, b: F) -> F { vbslq_f32(vcltq_f32(a[h], b[h]), a[h], b[h]) }
        fn low_f16(x: I) -> F { widen(vmovn_u32(x[h])) }
        fn and(a: I, b: I) -> I { vandq_u32(a[h], b[h]) }
        fn or(a: I, b: I) -> I { vorrq_u32(a[h], b[h]) }
        fn xor(a: I, b: I) -> I { veorq_u32(a[h], b[h]) }
        fn add_int(a: I, b: I) -> I { vaddq_u32(a[h], b[h]) }
        fn shift_left(x: I, bits: usize) -> I { vshlq_u32(x[h], vdupq_n_s32(bits as i32)) }
        fn shift_right(x: I, bits: usize) -> I { vshlq_u32(x[h], vdupq_n_s32(-(bits as i32))) }
        fn shift_right_signed(x: I, bits: usize) -> I {
            vreinterpretq_u32_s32(vshlq_s32(vreinterpretq_s32_u32(x[h]), vdupq_n_s32(-(bits as i32))))
        }
        fn shuffle_bytes(x: I, order: [u8; 4]) -> I {
            vreinterpretq_u32_u8(vqtbl1q_u8(vreinterpretq_u8_u32(x[h]), transmute::<[u8; 16], uint8x16_t>(byte_order(order))))
        }
        fn spread_nibble(x: I, nibble: usize, value: u8) -> I {
            let byte = vreinterpretq_u8_u32(Self::new().shuffle_bytes(x, [nibble as u8 / 2; 4])[h]);
            let bits = vreinterpretq_u8_u32(vdupq_n_u32(0x0804_0201 << (nibble % 2 * 4)));
            vreinterpretq_u32_u8(vandq_u8(vtstq_u8(byte, bits), vdupq_n_u8(value)))
        }
        fn look_up(table: &[u8; 16], codes: I) -> I {
            vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_u32(codes[h])))
        }
        fn ternary_digits(x: I, power: u8) -> I {
            // Halving adds give three quarters of the fraction without overflow, and its top bits are the digit.
            let fractions = vmulq_u8(vreinterpretq_u8_u32(x[h]), vdupq_n_u8(power));
            vreinterpretq_u32_u8(vshrq_n_u8::<6>(vhaddq_u8(fractions, vshrq_n_u8::<1>(fractions))))
        }
        fn float_to_bits(x: F) -> I { vreinterpretq_u32_f32(x[h]) }
        fn bits_to_float(x: I) -> F { vreinterpretq_f32_u32(x[h]) }
    }
}

impl Simd for Neon {
    methods! {
        fn load(values: &[f32; 8]) -> F { transmute::<[f32; 8], F>(*values) }
        fn store(x: F) -> [f32; 8] { transmute::<F, [f32; 8]>(x) }
        fn narrow_f16(x: F) -> [u16; 8] { transmute::<float16x8_t, [u16; 8]>(vcvt_high_f16_f32(vcvt_f16_f32(x[0]), x[1])) }
        fn load_bytes(bytes: &[u8; 32]) -> I { transmute::<[u8; 32], I>(*bytes) }
        fn widen_bytes(bytes: [u8; 8]) -> I { transmute::<[u32; 8], I>(bytes.map(u32::from)) }
    }

    per_register! { h:
        fn widen_f16(bits: [u16; 8]) -> F { widen(vld1_u16(bits.as_ptr().add(4 * h))) }
    }

    #[inline(always)]
    fn quantize(self, values: &[f32; BLOCK], scales: Scales) -> Block {
        // SAFETY: `self` proves the instruction set, and the transmutes are between arrays of numbers of one size.
        unsafe {
            let values = transmute::<[f32; BLOCK], [float32x4_t; 8]>(*values);
            let mut largest = vdupq_n_f32(0.0);
            for x in values {
                let pairs = if scales == Scales::Any { vpaddq_f32(x, x) } else { x };
                largest = vmaxq_f32(largest, vmaxq_f32(vabsq_f32(x), vabsq_f32(pairs)));
            }
            let (scale, inverse) = block_scale(vmaxvq_f32(largest), scales);
            let mut quants = [vdup_n_s8(0); 4];
            for (quants, &[a, b]) in quants.iter_mut().zip(values.as_chunks().0) {
                let a = vcvtnq_s32_f32(vmulq_n_f32(a, inverse));
                let b = vcvtnq_s32_f32(vmulq_n_f32(b, inverse));
                *quants = vqmovn_s16(vqmovn_high_s32(vqmovn_s32(a), b));
            }
            let [low, high] = transmute::<[int8x8_t; 4], [int8x16_t; 2]>(quants);
            let sums = [f32::from(vaddlvq_s8(low)), f32::from(vaddlvq_s8(high))];
            finish_block(transmute::<[int8x8_t; 4], [i8; BLOCK]>(quants), scale, sums)
        }
    }
}

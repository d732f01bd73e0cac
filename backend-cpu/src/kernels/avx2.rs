//! [`Simd`] for x86-64 with AVX2, FMA and F16C.

use std::arch::x86_64::*;
use std::marker::PhantomData;
use std::mem::transmute;

use super::integer::{block_scale, finish_block, integer_kernels};
use super::simd::{byte_order, methods, unrolled};
use super::{BLOCK, Bits, Block, Lanes, Scales, Simd};

pub(super) fn available() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
}

/// A way to multiply bytes, which is all that the sets with 256-bit vectors differ in.
pub(super) trait Dot: Copy {
    /// As [`Lanes::NARROW`].
    const NARROW: bool = false;

    /// As [`Lanes::dot`].
    ///
    /// # Safety
    /// The processor must run it.
    unsafe fn dot(sums: __m256i, weights: __m256i, quants: __m256i) -> __m256i;
}

/// Pairs of products in 16 bits.
#[derive(Clone, Copy)]
pub(super) struct Pairs;

impl Dot for Pairs {
    const NARROW: bool = true;

    #[inline(always)]
    unsafe fn dot(sums: __m256i, weights: __m256i, quants: __m256i) -> __m256i {
        // SAFETY: the caller's promise.
        unsafe { _mm256_add_epi16(sums, _mm256_maddubs_epi16(weights, quants)) }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Avx2<D = Pairs>(PhantomData<D>);

integer_kernels!(#[target_feature(enable = "avx2,fma,f16c")] Avx2, unpacker: Avx2, inputs: 2);

#[target_feature(enable = "avx")]
#[inline]
fn settled(mut x: __m256) -> __m256 {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) x, options(nomem, nostack, preserves_flags)) };
    x
}

/// `x` in a general register. The compiler would take each of its fields out of a vector on its own.
#[inline(always)]
fn in_register(mut x: u64) -> u64 {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {0} */", inout(reg) x, options(pure, nomem, nostack, preserves_flags)) };
    x
}

impl<D: Dot> Lanes for Avx2<D> {
    type F = __m256;
    type I = __m256i;
    const WIDTH: usize = 8;
    const NARROW: bool = D::NARROW;

    #[inline(always)]
    unsafe fn new() -> Self {
        Self(PhantomData)
    }

    methods! {
        @unsafe fn read(from: *const f32) -> __m256 { _mm256_loadu_ps(from) }
        @unsafe fn read_f16(from: *const u16) -> __m256 { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
        @unsafe fn read_bf16(from: *const u16) -> __m256 {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))))
        }
        @unsafe fn read_e4m3(from: *const i8) -> __m256 {
            let wide = _mm_slli_epi16::<7>(_mm_cvtepi8_epi16(_mm_loadl_epi64(from.cast())));
            _mm256_cvtph_ps(_mm_and_si128(wide, _mm_set1_epi16(super::simd::E4M3_BITS)))
        }
        @unsafe fn read_int(from: *const i32) -> __m256i { _mm256_loadu_si256(from.cast()) }
        @unsafe fn read_i8(from: *const i8) -> __m256i { _mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast())) }
        @unsafe fn write(to: *mut f32, x: __m256) -> () { _mm256_storeu_ps(to, x) }

        fn splat(x: f32) -> __m256 { _mm256_set1_ps(x) }
        fn splat_f16(bits: u16) -> __m256 { _mm256_cvtph_ps(_mm_set1_epi16(bits.cast_signed())) }
        fn splat_int(x: i32) -> __m256i { _mm256_set1_epi32(x) }
        fn to_float(x: __m256i) -> __m256 { _mm256_cvtepi32_ps(x) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn mul_sub(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmsub_ps(a, b, c) }
        fn sub_mul(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fnmadd_ps(b, c, a) }
        fn sum_lanes(x: __m256) -> f32 {
            let x = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps::<1>(x));
            let x = _mm_add_ps(x, _mm_movehl_ps(x, x));
            _mm_cvtss_f32(_mm_add_ss(x, _mm_movehdup_ps(x)))
        }
        fn sum_each(x: [__m256; 4]) -> [f32; 4] {
            let x = _mm256_hadd_ps(_mm256_hadd_ps(x[0], x[1]), _mm256_hadd_ps(x[2], x[3]));
            transmute::<__m128, [f32; 4]>(_mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps::<1>(x)))
        }

        fn dot(sums: __m256i, weights: __m256i, quants: __m256i) -> __m256i { D::dot(sums, weights, quants) }
        fn widen_dots(total: __m256i, sums: __m256i, bits: usize) -> __m256i {
            let paired = _mm256_madd_epi16(sums, _mm256_set1_epi16(1 << bits));
            _mm256_add_epi32(total, if D::NARROW { paired } else { _mm256_sllv_epi32(sums, _mm256_set1_epi32(bits as i32)) })
        }
        fn settle(x: __m256) -> __m256 { settled(x) }
        fn settle_int(x: __m256i) -> __m256i { _mm256_castps_si256(settled(_mm256_castsi256_ps(x))) }
    }
}

impl<D: Dot> Bits for Avx2<D> {
    type Group = Self;
    const UNROLLS: bool = true;

    #[inline(always)]
    fn join(self, [first, _]: [__m256i; 2]) -> __m256i {
        first
    }

    methods! {
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn min(a: __m256, b: __m256) -> __m256 { _mm256_min_ps(a, b) }
        fn max_lanes(x: __m256) -> f32 {
            let x = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps::<1>(x));
            let x = _mm_max_ps(x, _mm_movehl_ps(x, x));
            _mm_cvtss_f32(_mm_max_ss(x, _mm_movehdup_ps(x)))
        }

        fn low_f16(x: __m256i) -> __m256 {
            let x = _mm256_and_si256(x, _mm256_set1_epi32(0xffff));
            _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256::<1>(x)))
        }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn xor(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn add_int(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(a, b) }
        fn shift_left(x: __m256i, bits: usize) -> __m256i { _mm256_sllv_epi32(x, _mm256_set1_epi32(bits as i32)) }
        fn shift_right(x: __m256i, bits: usize) -> __m256i { _mm256_srlv_epi32(x, _mm256_set1_epi32(bits as i32)) }
        fn shift_right_signed(x: __m256i, bits: usize) -> __m256i { _mm256_srav_epi32(x, _mm256_set1_epi32(bits as i32)) }
        fn shuffle_bytes(x: __m256i, order: [u8; 4]) -> __m256i {
            _mm256_shuffle_epi8(x, _mm256_broadcastsi128_si256(transmute::<[u8; 16], __m128i>(byte_order(order))))
        }
        fn spread_nibble(x: __m256i, nibble: usize, value: u8) -> __m256i {
            let byte = Self::new().shuffle_bytes(x, [nibble as u8 / 2; 4]);
            let bits = _mm256_set1_epi32(0x0804_0201 << (nibble % 2 * 4));
            _mm256_and_si256(_mm256_cmpeq_epi8(_mm256_and_si256(byte, bits), bits), _mm256_set1_epi8(value.cast_signed()))
        }
        fn look_up(table: &[u8; 16], codes: __m256i) -> __m256i {
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(transmute::<[u8; 16], __m128i>(*table)), codes)
        }
        fn ternary_digits(x: __m256i, power: u8) -> __m256i {
            let power = _mm256_set1_epi16(power.into());
            let high = _mm256_set1_epi16(!255);
            let even = _mm256_andnot_si256(high, _mm256_mullo_epi16(x, power));
            let fractions = _mm256_or_si256(even, _mm256_mullo_epi16(_mm256_and_si256(x, high), power));
            // The digit is how many thirds of 256 a fraction is past. Bytes compare as signed, and true is -1.
            let centred = _mm256_xor_si256(fractions, _mm256_set1_epi8(-128));
            let past_one = _mm256_cmpgt_epi8(centred, _mm256_set1_epi8(-43));
            _mm256_abs_epi8(_mm256_add_epi8(past_one, _mm256_cmpgt_epi8(centred, _mm256_set1_epi8(42))))
        }
        fn float_to_bits(x: __m256) -> __m256i { _mm256_castps_si256(x) }
        fn bits_to_float(x: __m256i) -> __m256 { _mm256_castsi256_ps(x) }
    }

    /// Plain loads, which on an AMD EPYC are faster than the gather instruction.
    #[inline(always)]
    fn gather(self, table: &[u32], low: __m256i, high: __m256i) -> [__m256i; 4] {
        assert!(table.len().is_power_of_two() && (256..=1 << 15).contains(&table.len()));
        // SAFETY: the transmutes are between integers, and the mask keeps each index inside the table.
        unsafe {
            let high = self.and(high, _mm256_set1_epi8((table.len() / 256 - 1) as i8));
            let pairs = [_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)];
            let pairs = transmute::<[__m256i; 2], [u64; 8]>(pairs);
            let mut indices = pairs;
            // Unpacking works within each half of a register, which leaves the lanes out of order.
            unrolled!(lane < 8, { indices[lane] = in_register(pairs[[0, 1, 4, 5, 2, 3, 6, 7][lane]]) });
            let mut entries = [self.splat_int(0); 4];
            unrolled!(point < 4, {
                let mut lanes = [0; 8];
                unrolled!(lane < 8, {
                    lanes[lane] = *table.get_unchecked(usize::from((indices[lane] >> (16 * point)) as u16));
                });
                entries[point] = self.settle_int(transmute::<[u32; 8], __m256i>(lanes));
            });
            entries
        }
    }
}

impl<D: Dot> Simd for Avx2<D> {
    methods! {
        fn load(values: &[f32; 8]) -> __m256 { _mm256_loadu_ps(values.as_ptr()) }
        fn store(x: __m256) -> [f32; 8] { transmute::<__m256, [f32; 8]>(x) }
        fn widen_f16(bits: [u16; 8]) -> __m256 { _mm256_cvtph_ps(transmute::<[u16; 8], __m128i>(bits)) }
        fn narrow_f16(x: __m256) -> [u16; 8] {
            transmute::<__m128i, [u16; 8]>(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x))
        }

        fn transpose(rows: [__m256; 8]) -> [__m256; 8] {
            let mut quads = rows;
            unrolled!(half < 2, {
                let [a, b, c, d] = rows.as_chunks().0[half];
                let pairs = [[_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d)], [_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d)]];
                unrolled!(at < 2, {
                    quads[4 * half + 2 * at] = _mm256_shuffle_ps::<0x44>(pairs[at][0], pairs[at][1]);
                    quads[4 * half + 2 * at + 1] = _mm256_shuffle_ps::<0xee>(pairs[at][0], pairs[at][1]);
                });
            });
            let mut columns = rows;
            unrolled!(at < 4, {
                columns[at] = _mm256_permute2f128_ps::<0x20>(quads[at], quads[at + 4]);
                columns[at + 4] = _mm256_permute2f128_ps::<0x31>(quads[at], quads[at + 4]);
            });
            columns
        }

        fn load_bytes(bytes: &[u8; 32]) -> __m256i { _mm256_loadu_si256(bytes.as_ptr().cast()) }
        fn widen_bytes(bytes: [u8; 8]) -> __m256i { _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(i64::from_le_bytes(bytes))) }
    }

    #[inline(always)]
    fn quantize(self, values: &[f32; BLOCK], scales: Scales) -> Block {
        let values = values.as_chunks::<8>().0;
        // SAFETY: `self` proves the instruction set, and the transmute is between 32 bytes of integers.
        unsafe {
            // Magnitudes are compared as integers, among which a NaN is the largest. As a float it would be dropped.
            let magnitude = self.splat_int(i32::MAX);
            let pair_magnitude = if scales == Scales::Any { magnitude } else { self.splat_int(0) };
            let mut largest = self.splat_int(0);
            for values in values {
                let x = self.load(values);
                let pairs = self.add(x, _mm256_permute_ps::<0b1011_0001>(x));
                let x = self.and(self.float_to_bits(x), magnitude);
                let pairs = self.and(self.float_to_bits(pairs), pair_magnitude);
                largest = _mm256_max_epi32(largest, _mm256_max_epi32(x, pairs));
            }
            let four = _mm_max_epi32(_mm256_castsi256_si128(largest), _mm256_extracti128_si256::<1>(largest));
            let two = _mm_max_epi32(four, _mm_shuffle_epi32::<0b0100_1110>(four));
            let one = _mm_max_epi32(two, _mm_shuffle_epi32::<0b1011_0001>(two));
            let (scale, inverse) =
                block_scale(f32::from_bits(_mm_cvtsi128_si32(one).cast_unsigned()), scales);
            let mut rounded = [self.splat_int(0); 4];
            for (rounded, values) in rounded.iter_mut().zip(values) {
                *rounded = _mm256_cvtps_epi32(self.mul(self.load(values), self.splat(inverse)));
            }
            let [a, b, c, d] = rounded;
            // Packing works within each half of a register, which leaves the words out of order.
            let packed = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
            let quants = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
            let low = self.sum_lanes(self.to_float(self.add_int(a, b)));
            let high = self.sum_lanes(self.to_float(self.add_int(c, d)));
            finish_block(transmute::<__m256i, [i8; BLOCK]>(quants), scale, [low, high])
        }
    }
}

//! The sets for x86-64 with AVX-512 and VNNI: what takes most of the time on sixteen lanes, and the rest as AVX2.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::Range;

use plimsoll_backend_api::graph::Activation;

use super::avx2::{self, Avx2};
use super::integer::integer_kernels;
use super::sets::AVX2;
use super::simd::{self, byte_order, methods};
use super::unpack::{Grid, Points, gather_words};
use super::{Bits, Block, DeltaStep, Kernels, Lanes, Panel, Running, ScanStep, Sweep, Tile, TileRow};
use super::{attention, delta, dense, elementwise, outer, panel, unpack, vbmi};

/// A kernel, compiled with AVX-512.
macro_rules! compiled {
    ($kernel:expr, $($argument:ident: $type:ty),*) => {{
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni")]
        unsafe fn compiled($($argument: $type),*) {
            // SAFETY: the same promise as this function's.
            unsafe { $kernel($($argument),*) }
        }
        compiled
    }};
}

pub(super) const AVX512_VNNI: Kernels = Kernels {
    name: "avx512-vnni",
    available: || {
        avx2::available()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni")
    },
    proven: false,
    quantized: unpack::kernel::<Avx512>,
    multiply_floats: compiled!(dense::multiply_floats::<Avx512>, tile: &Tile<'_>, sums: &mut [TileRow]),
    multiply_interleaved_f16: compiled!(outer::multiply_interleaved_f16::<Avx512>, tile: &Tile<'_>, sums: &mut [TileRow]),
    sweep: compiled!(attention::sweep_wide::<Avx512, 2>, sweep: &Sweep, left: &[f32], right: Panel, out: &mut [f32]),
    decode: compiled!(panel::decode_wide::<Avx512, 2>, panel: Panel, out: &mut [f32]),
    softmax: compiled!(
        elementwise::softmax::<Avx512>, scores: &mut [f32], seen: Range<usize>, running: &mut Running, sums: &mut [f32]
    ),
    gate: compiled!(elementwise::gate::<Avx512>, activation: Activation, gates: &[f32], values: &mut [f32]),
    delta_step: compiled!(delta::delta_step_wide::<Avx512, 2>, step: &DeltaStep<'_>, state: &mut [f32], out: &mut [f32]),
    scan_step: compiled!(delta::scan_step_wide::<Avx512, 2>, step: &ScanStep<'_>, strip: &mut [f32], out: &mut [f32]),
    ..AVX2
};

/// The same, with the grids of the IQ encodings in registers.
pub(super) const AVX512_VBMI: Kernels = Kernels {
    name: "avx512-vbmi",
    available: || (AVX512_VNNI.available)() && is_x86_feature_detected!("avx512vbmi"),
    quantized: |encoding| {
        unpack::grid_kernel::<Avx512<true>>(encoding).unwrap_or_else(|| unpack::kernel::<Avx512>(encoding))
    },
    ..AVX512_VNNI
};

#[derive(Clone, Copy)]
pub(super) struct Avx512<const VBMI: bool = false>(());

integer_kernels!(
    #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni")]
    Avx512, unpacker: Avx512, inputs: 6
);
integer_kernels!(
    #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni,avx512vbmi")]
    Avx512<true>, unpacker: Avx512<true>, inputs: 6
);

#[target_feature(enable = "avx512f")]
#[inline]
fn settled(mut x: __m512) -> __m512 {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {0} */", inout(zmm_reg) x, options(nomem, nostack, preserves_flags)) };
    x
}

impl<const VBMI: bool> Lanes for Avx512<VBMI> {
    type F = __m512;
    type I = __m512i;
    const WIDTH: usize = 16;

    #[inline(always)]
    unsafe fn new() -> Self {
        Self(())
    }

    methods! {
        @unsafe fn read(from: *const f32) -> __m512 { _mm512_loadu_ps(from) }
        @unsafe fn read_f16(from: *const u16) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
        @unsafe fn read_f16_groups(groups: [*const u16; 2]) -> __m512 {
            _mm512_cvtph_ps(_mm256_loadu2_m128i(groups[1].cast(), groups[0].cast()))
        }
        @unsafe fn read_bf16(from: *const u16) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))))
        }
        @unsafe fn read_e4m3(from: *const i8) -> __m512 {
            let wide = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())));
            _mm512_cvtph_ps(_mm256_and_si256(wide, _mm256_set1_epi16(simd::E4M3_BITS)))
        }
        @unsafe fn read_int(from: *const i32) -> __m512i { _mm512_loadu_si512(from.cast()) }
        @unsafe fn read_i8(from: *const i8) -> __m512i { _mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())) }
        @unsafe fn write(to: *mut f32, x: __m512) -> () { _mm512_storeu_ps(to, x) }

        fn splat(x: f32) -> __m512 { _mm512_set1_ps(x) }
        fn splat_f16(bits: u16) -> __m512 { _mm512_cvtph_ps(_mm256_set1_epi16(bits.cast_signed())) }
        fn splat_int(x: i32) -> __m512i { _mm512_set1_epi32(x) }
        fn to_float(x: __m512i) -> __m512 { _mm512_cvtepi32_ps(x) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn mul_sub(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmsub_ps(a, b, c) }
        fn sub_mul(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fnmadd_ps(b, c, a) }
        fn sum_lanes(x: __m512) -> f32 { _mm512_reduce_add_ps(x) }
        fn sum_each(x: [__m512; 4]) -> [f32; 4] {
            let front = _mm512_add_ps(_mm512_unpacklo_ps(x[0], x[1]), _mm512_unpackhi_ps(x[0], x[1]));
            let back = _mm512_add_ps(_mm512_unpacklo_ps(x[2], x[3]), _mm512_unpackhi_ps(x[2], x[3]));
            let x = _mm512_add_ps(_mm512_shuffle_ps::<0x44>(front, back), _mm512_shuffle_ps::<0xee>(front, back));
            let [low, high] = transmute::<__m512, [__m256; 2]>(x);
            let [low, high] = transmute::<__m256, [__m128; 2]>(_mm256_add_ps(low, high));
            transmute::<__m128, [f32; 4]>(_mm_add_ps(low, high))
        }
        fn exponent(power: f32) -> __m512 { _mm512_getexp_ps(_mm512_set1_ps(power)) }
        // A volatile read is made again for a block's second half, where the first would be kept on the stack.
        fn exponent_of(block: &Block) -> __m512 { _mm512_set1_ps(std::ptr::read_volatile(&block.exponent)) }
        fn mul_by_power(x: __m512, exponent: __m512) -> __m512 { _mm512_scalef_ps(x, exponent) }
        fn settle(x: __m512) -> __m512 { settled(x) }
        fn settle_int(x: __m512i) -> __m512i { _mm512_castps_si512(settled(_mm512_castsi512_ps(x))) }

        fn dot(sums: __m512i, weights: __m512i, quants: __m512i) -> __m512i { _mm512_dpbusd_epi32(sums, weights, quants) }
        fn widen_dots(total: __m512i, sums: __m512i, bits: usize) -> __m512i {
            _mm512_add_epi32(total, _mm512_sllv_epi32(sums, _mm512_set1_epi32(bits as i32)))
        }
    }
}

impl<const VBMI: bool> Bits for Avx512<VBMI> {
    type Group = Avx2;
    const UNROLLS: bool = true;
    const TRANSPOSES: bool = VBMI;

    methods! {
        fn join(groups: [__m256i; 2]) -> __m512i { _mm512_inserti64x4::<1>(_mm512_castsi256_si512(groups[0]), groups[1]) }

        fn low_f16(x: __m512i) -> __m512 { _mm512_cvtph_ps(_mm512_cvtepi32_epi16(x)) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn add_int(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn shift_left(x: __m512i, bits: usize) -> __m512i { _mm512_sllv_epi32(x, _mm512_set1_epi32(bits as i32)) }
        fn shift_right(x: __m512i, bits: usize) -> __m512i { _mm512_srlv_epi32(x, _mm512_set1_epi32(bits as i32)) }
        fn shift_right_signed(x: __m512i, bits: usize) -> __m512i { _mm512_srav_epi32(x, _mm512_set1_epi32(bits as i32)) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn max_lanes(x: __m512) -> f32 { _mm512_reduce_max_ps(x) }
        fn shuffle_bytes(x: __m512i, order: [u8; 4]) -> __m512i {
            _mm512_shuffle_epi8(x, _mm512_broadcast_i32x4(transmute::<[u8; 16], __m128i>(byte_order(order))))
        }
        fn spread_nibble(x: __m512i, nibble: usize, value: u8) -> __m512i {
            let byte = Self::new().shuffle_bytes(x, [nibble as u8 / 2; 4]);
            let bits = _mm512_set1_epi32(0x0804_0201 << (nibble % 2 * 4));
            _mm512_maskz_set1_epi8(_mm512_test_epi8_mask(byte, bits), value.cast_signed())
        }
        fn look_up(table: &[u8; 16], codes: __m512i) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), codes)
        }
        fn float_to_bits(x: __m512) -> __m512i { _mm512_castps_si512(x) }
        fn bits_to_float(x: __m512i) -> __m512 { _mm512_castsi512_ps(x) }
    }

    #[inline(always)]
    fn gather(self, table: &[u32], low: __m512i, high: __m512i) -> [__m512i; 4] {
        let ([low, last_low], [high, last_high]) = (self.split(low), self.split(high));
        let [a, b, c, d] = self.group().gather(table, low, high);
        let last = self.group().gather(table, last_low, last_high);
        [self.join([a, last[0]]), self.join([b, last[1]]), self.join([c, last[2]]), self.join([d, last[3]])]
    }

    #[inline(always)]
    fn pick_bytes(self, x: __m512i, from: usize, stride: usize) -> __m512i {
        if const { !VBMI } {
            return simd::pick_bytes(self, x, from, stride);
        }
        let (from, stride) = (from as isize, stride as isize);
        // SAFETY: `self` proves the instruction set.
        unsafe { vbmi::pick_bytes(x, [from, from + stride, from + 2 * stride, from + 3 * stride]) }
    }

    #[inline(always)]
    fn grid_words<G: Grid, const TRANSPOSED: bool>(
        self,
        points: Points<'_, Self>,
        flags: __m512i,
        first: usize,
        words: &mut [__m512i],
    ) {
        if const { !VBMI } {
            return gather_words::<Self, G>(self, points, flags, first, words);
        }
        // SAFETY: `self` proves the instruction set.
        unsafe { vbmi::grid_words::<G, TRANSPOSED>([points.low, points.high], flags, first, words) }
    }

    #[inline(always)]
    fn ternary_digits(self, x: __m512i, power: u8) -> __m512i {
        let group = self.group();
        let [low, high] = self.split(x);
        self.join([group.ternary_digits(low, power), group.ternary_digits(high, power)])
    }
}

impl<const VBMI: bool> Avx512<VBMI> {
    methods! {
        fn split(x: __m512i) -> [__m256i; 2] { [_mm512_castsi512_si256(x), _mm512_extracti64x4_epi64::<1>(x)] }
    }
}

/// The set's kernels on any processor, with portable code in place of its vectors.
#[cfg(test)]
mod tests {
    use super::super::portable::Portable;
    use super::super::sets::PORTABLE;
    use super::*;

    integer_kernels!(Portable<16>, unpacker: Portable<16>, inputs: 6);

    #[test]
    fn its_shapes_agree_with_the_portable_set() {
        let kernels = Kernels {
            proven: false,
            quantized: unpack::kernel::<Portable<16>>,
            multiply_floats: dense::multiply_floats::<Portable<16>>,
            multiply_interleaved_f16: outer::multiply_interleaved_f16::<Portable<16>>,
            sweep: attention::sweep_wide::<Portable<16>, 2>,
            decode: panel::decode_wide::<Portable<16>, 2>,
            softmax: elementwise::softmax::<Portable<16>>,
            gate: elementwise::gate::<Portable<16>>,
            delta_step: delta::delta_step_wide::<Portable<16>, 2>,
            scan_step: delta::scan_step_wide::<Portable<16>, 2>,
            ..PORTABLE
        };
        assert_eq!(kernels.usable(), Ok(()));
    }
}

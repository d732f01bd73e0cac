//! The x86-64 sets whose one instruction multiplies four bytes and sums them in 32 bits.
//!
//! They are the AVX2 set with other matrix products. AVX-512 uses its whole width where arithmetic is the limit, in
//! batches and in attention, and half of it for one input, where memory is.

use std::arch::x86_64::*;

use super::avx2::{self, Avx2, Dot};
use super::integer::products;
use super::sets::AVX2;
use super::simd::methods;
use super::sweep::sweep_wide;
use super::{Kernels, Lanes, Panel, Sweep, unpack};

pub(super) const AVX_VNNI: Kernels = Kernels {
    name: "avx-vnni",
    available: || avx2::available() && is_x86_feature_detected!("avxvnni"),
    proven: false,
    quantized: unpack::kernel::<Avx2<Vex>>,
    ..AVX2
};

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
    quantized: unpack::kernel::<Avx2<Evex>>,
    sweep: {
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni")]
        unsafe fn compiled(sweep: &Sweep, left: &[f32], right: Panel, out: &mut [f32]) {
            // SAFETY: the same promise as this function's.
            unsafe { sweep_wide::<Avx2, Avx512, 2>(sweep, left, right, out) }
        }
        compiled
    },
    ..AVX2
};

/// The instruction as AVX-VNNI encodes it.
#[derive(Clone, Copy)]
struct Vex;

impl Dot for Vex {
    #[inline(always)]
    unsafe fn dot(sums: __m256i, weights: __m256i, quants: __m256i) -> __m256i {
        // SAFETY: the caller's promise.
        unsafe { _mm256_dpbusd_avx_epi32(sums, weights, quants) }
    }
}

products!(
    #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
    Avx2<Vex>, unpacker: Avx2, batch: Avx2<Vex>, inputs: 2
);

/// The instruction as AVX-512 encodes it.
#[derive(Clone, Copy)]
struct Evex;

impl Dot for Evex {
    #[inline(always)]
    unsafe fn dot(sums: __m256i, weights: __m256i, quants: __m256i) -> __m256i {
        // SAFETY: the caller's promise.
        unsafe { _mm256_dpbusd_epi32(sums, weights, quants) }
    }
}

products!(
    #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni")]
    Avx2<Evex>, unpacker: Avx2, batch: Avx512, inputs: 4
);

#[derive(Clone, Copy)]
struct Avx512(());

impl Lanes for Avx512 {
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
        @unsafe fn read_int(from: *const i32) -> __m512i { _mm512_loadu_si512(from.cast()) }
        @unsafe fn write(to: *mut f32, x: __m512) -> () { _mm512_storeu_ps(to, x) }

        fn splat(x: f32) -> __m512 { _mm512_set1_ps(x) }
        fn splat_int(x: i32) -> __m512i { _mm512_set1_epi32(x) }
        fn to_float(x: __m512i) -> __m512 { _mm512_cvtepi32_ps(x) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn mul_sub(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmsub_ps(a, b, c) }
        fn sub_mul(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fnmadd_ps(b, c, a) }

        fn dot(sums: __m512i, weights: __m512i, quants: __m512i) -> __m512i { _mm512_dpbusd_epi32(sums, weights, quants) }
        fn widen_dots(total: __m512i, sums: __m512i, bits: usize) -> __m512i {
            _mm512_add_epi32(total, _mm512_sllv_epi32(sums, _mm512_set1_epi32(bits as i32)))
        }
    }
}

/// Both sets' logic on a processor that has only AVX2: their shapes, with the one instruction written out.
#[cfg(test)]
mod tests {
    use super::super::portable::Portable;
    use super::*;

    /// Each `SHAPE` is a type of its own, for its own `products`.
    #[derive(Clone, Copy)]
    struct WrittenOut<const SHAPE: usize>;

    impl<const SHAPE: usize> Dot for WrittenOut<SHAPE> {
        #[inline(always)]
        unsafe fn dot(sums: __m256i, weights: __m256i, quants: __m256i) -> __m256i {
            // SAFETY: the caller's promise.
            unsafe {
                // With one weight of each pair at zero, nothing saturates.
                let (even, ones) = (_mm256_set1_epi16(255), _mm256_set1_epi16(1));
                let low =
                    _mm256_madd_epi16(_mm256_maddubs_epi16(_mm256_and_si256(even, weights), quants), ones);
                let high =
                    _mm256_madd_epi16(_mm256_maddubs_epi16(_mm256_andnot_si256(even, weights), quants), ones);
                _mm256_add_epi32(sums, _mm256_add_epi32(low, high))
            }
        }
    }

    products!(
        #[target_feature(enable = "avx2,fma,f16c")]
        Avx2<WrittenOut<0>>, unpacker: Avx2, batch: Avx2<WrittenOut<0>>, inputs: 2
    );
    products!(
        #[target_feature(enable = "avx2,fma,f16c")]
        Avx2<WrittenOut<1>>, unpacker: Avx2, batch: Portable<16>, inputs: 4
    );

    #[test]
    fn their_shapes_agree_with_the_portable_set() {
        if !avx2::available() {
            return eprintln!("skipped: this processor has no AVX2");
        }
        for quantized in [unpack::kernel::<Avx2<WrittenOut<0>>>, unpack::kernel::<Avx2<WrittenOut<1>>>] {
            assert_eq!(Kernels { proven: false, quantized, ..AVX2 }.usable(), Ok(()));
        }
        let sweep = sweep_wide::<Portable, Portable<16>, 2>;
        assert_eq!(Kernels { proven: false, sweep, ..AVX2 }.usable(), Ok(()));
    }
}

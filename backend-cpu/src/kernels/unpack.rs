//! One routine for each quantized encoding: from its interleaved block to unsigned bytes and scales.

use plimsoll_backend_api::Encoding;

use super::Simd;
use crate::layout::LANES;

/// One block of each of eight rows. Offsets are those of the file's block.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a, S>(pub(super) S, pub(super) &'a [u8]);

impl<S: Simd> Fields<'_, S> {
    /// The four bytes at `offset`, from each row.
    #[inline(always)]
    fn word(self, offset: usize) -> S::I {
        self.0.load_bytes(self.1[offset * LANES..].first_chunk().expect("inside the block"))
    }

    /// The half-precision number at `offset`, from each row.
    #[inline(always)]
    fn half(self, offset: usize) -> S::F {
        let bytes: &[u8; 16] = self.1[offset * LANES..].first_chunk().expect("inside the block");
        // SAFETY: the array is eight `u16`, read without regard to alignment.
        self.0.widen_f16(unsafe { bytes.as_ptr().cast::<[u16; 8]>().read_unaligned() })
    }

    /// From each byte of the word at `offset`, `count` bits that start at bit `from`, moved to bit `to`.
    #[inline(always)]
    fn bits(self, offset: usize, from: usize, count: usize, to: usize) -> S::I {
        let (s, word) = (self.0, self.word(offset));
        let moved = if from >= to { s.shift_right(word, from - to) } else { s.shift_left(word, to - from) };
        s.and(moved, s.splat_int(i32::from_ne_bytes([((1 << count) - 1) << to; 4])))
    }
}

/// How unsigned weights `q` stand for real ones.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    /// `scales[0] · (q - offset)`, where the offset divides 128.
    Offset(i16),
    /// The same, with `scales[1]` for the last 16 columns.
    Halves(i16),
    /// `scales[0] · q - scales[1]`.
    Minimum,
}

/// 32 columns of eight rows: each vector has four columns of a row in each lane.
pub(super) struct Unpacked<S: Simd> {
    pub(super) quants: [S::I; 8],
    pub(super) scales: [S::F; 2],
}

pub(super) trait Unpack {
    const ENCODING: Encoding;
    /// The bits in a weight.
    const BITS: usize;
    const FORM: Form;

    /// Columns `4 · index..` of part `part` of the block.
    fn quants<S: Simd>(fields: Fields<'_, S>, part: usize, index: usize) -> S::I;

    /// The scales of the 32 columns that are part `part` of the block.
    #[inline(always)]
    fn scales<S: Simd>(fields: Fields<'_, S>, _part: usize) -> [S::F; 2] {
        [fields.half(0); 2]
    }
}

pub(super) struct Q8_0;

impl Unpack for Q8_0 {
    const ENCODING: Encoding = Encoding::Q8_0;
    const BITS: usize = 8;
    const FORM: Form = Form::Offset(128);

    #[inline(always)]
    fn quants<S: Simd>(fields: Fields<'_, S>, _: usize, index: usize) -> S::I {
        fields.0.xor(fields.word(2 + 4 * index), fields.0.splat_int(i32::from_ne_bytes([128; 4])))
    }
}

pub(super) struct Q4_0;

impl Unpack for Q4_0 {
    const ENCODING: Encoding = Encoding::Q4_0;
    const BITS: usize = 4;
    const FORM: Form = Form::Offset(8);

    #[inline(always)]
    fn quants<S: Simd>(fields: Fields<'_, S>, _: usize, index: usize) -> S::I {
        fields.bits(2 + index % 4 * 4, index / 4 * 4, 4, 0)
    }
}

pub(super) struct Q5_0;

impl Unpack for Q5_0 {
    const ENCODING: Encoding = Encoding::Q5_0;
    const BITS: usize = 5;
    const FORM: Form = Form::Offset(16);

    #[inline(always)]
    fn quants<S: Simd>(fields: Fields<'_, S>, _: usize, index: usize) -> S::I {
        let s = fields.0;
        s.or(fields.bits(6 + index % 4 * 4, index / 4 * 4, 4, 0), s.spread_nibble(fields.word(2), index))
    }
}

/// Q4_1 and Q5_1 are Q4_0 and Q5_0 with a second half-precision number, which is added.
pub(super) struct Raised<U>(U);

impl<U: Unpack> Unpack for Raised<U> {
    const ENCODING: Encoding = if U::BITS == 4 { Encoding::Q4_1 } else { Encoding::Q5_1 };
    const BITS: usize = U::BITS;
    const FORM: Form = Form::Minimum;

    #[inline(always)]
    fn quants<S: Simd>(fields: Fields<'_, S>, part: usize, index: usize) -> S::I {
        U::quants(Fields(fields.0, &fields.1[2 * LANES..]), part, index)
    }

    #[inline(always)]
    fn scales<S: Simd>(fields: Fields<'_, S>, _: usize) -> [S::F; 2] {
        [fields.half(0), fields.0.mul(fields.half(2), fields.0.splat(-1.0))]
    }
}

/// Q4_K and Q5_K pack eight six-bit scales and as many minimums into the twelve bytes after their two factors.
#[inline(always)]
fn scale_and_minimum<S: Simd>(fields: Fields<'_, S>, part: usize) -> [S::F; 2] {
    let s = fields.0;
    let mut result = [fields.half(0), fields.half(2)];
    for (which, result) in result.iter_mut().enumerate() {
        let four = if part < 4 {
            fields.bits(4 + 4 * which, 0, 6, 0)
        } else {
            s.or(fields.bits(12, 4 * which, 4, 0), fields.bits(4 + 4 * which, 6, 2, 4))
        };
        *result = s.mul(*result, s.to_float(s.and(s.shift_right(four, part % 4 * 8), s.splat_int(255))));
    }
    result
}

pub(super) struct Q4K;

impl Unpack for Q4K {
    const ENCODING: Encoding = Encoding::Q4_K;
    const BITS: usize = 4;
    const FORM: Form = Form::Minimum;

    #[inline(always)]
    fn quants<S: Simd>(fields: Fields<'_, S>, part: usize, index: usize) -> S::I {
        fields.bits(16 + part / 2 * 32 + 4 * index, part % 2 * 4, 4, 0)
    }

    #[inline(always)]
    fn scales<S: Simd>(fields: Fields<'_, S>, part: usize) -> [S::F; 2] {
        scale_and_minimum(fields, part)
    }
}

pub(super) struct Q5K;

impl Unpack for Q5K {
    const ENCODING: Encoding = Encoding::Q5_K;
    const BITS: usize = 5;
    const FORM: Form = Form::Minimum;

    #[inline(always)]
    fn quants<S: Simd>(fields: Fields<'_, S>, part: usize, index: usize) -> S::I {
        let low = fields.bits(48 + part / 2 * 32 + 4 * index, part % 2 * 4, 4, 0);
        fields.0.or(low, fields.bits(16 + 4 * index, part, 1, 4))
    }

    #[inline(always)]
    fn scales<S: Simd>(fields: Fields<'_, S>, part: usize) -> [S::F; 2] {
        scale_and_minimum(fields, part)
    }
}

pub(super) struct Q6K;

impl Unpack for Q6K {
    const ENCODING: Encoding = Encoding::Q6_K;
    const BITS: usize = 6;
    const FORM: Form = Form::Halves(32);

    #[inline(always)]
    fn quants<S: Simd>(fields: Fields<'_, S>, part: usize, index: usize) -> S::I {
        let (half, quarter) = (part / 4, part % 4);
        let low = fields.bits(half * 64 + quarter % 2 * 32 + 4 * index, quarter / 2 * 4, 4, 0);
        fields.0.or(low, fields.bits(128 + half * 32 + 4 * index, quarter * 2, 2, 4))
    }

    #[inline(always)]
    fn scales<S: Simd>(fields: Fields<'_, S>, part: usize) -> [S::F; 2] {
        let (s, four) = (fields.0, fields.word(192 + part / 2 * 4));
        let mut result = [fields.half(208); 2];
        for (byte, result) in (part % 2 * 2..).zip(&mut result) {
            *result = s.mul(*result, s.to_float(s.shift_right_signed(s.shift_left(four, 24 - 8 * byte), 24)));
        }
        result
    }
}

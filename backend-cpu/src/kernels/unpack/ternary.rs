//! TQ1_0, TQ2_0, Q1_0 and Q2_0: the weights of ternary and binary models.

use plimsoll_backend_api::Encoding;

use super::{Bits, Fields, Form, Unpack, two_bits};

pub(super) struct Tq1;

impl Unpack for Tq1 {
    const ENCODING: Encoding = Encoding::TQ1_0;
    const BITS: usize = 2;
    const FORM: Form = Form::Offset(1);

    #[inline(always)]
    fn quants<S: Bits>(fields: Fields<'_, S>, part: usize, index: usize) -> S::I {
        let (offset, place) = match 32 * part + 4 * index {
            column @ ..160 => (column % 32, column / 32),
            column @ ..240 => (32 + column % 16, (column - 160) / 16),
            column => (48, (column - 240) / 4),
        };
        fields.0.ternary_digits(fields.word(offset), [1, 3, 9, 27, 81][place])
    }

    #[inline(always)]
    fn scales<S: Bits>(fields: Fields<'_, S>, _: usize) -> [S::F; 2] {
        [fields.half(52); 2]
    }
}

pub(super) struct Tq2;

impl Unpack for Tq2 {
    const ENCODING: Encoding = Encoding::TQ2_0;
    const BITS: usize = 2;
    const FORM: Form = Form::Offset(1);

    #[inline(always)]
    fn place(part: usize, index: usize) -> Option<(usize, usize)> {
        Some(two_bits(0, part, index))
    }

    #[inline(always)]
    fn scales<S: Bits>(fields: Fields<'_, S>, _: usize) -> [S::F; 2] {
        [fields.half(64); 2]
    }
}

/// The [place](Unpack::place) of four [transposed](Encoding::transposition) weights of `bits` bits.
#[inline(always)]
fn transposed(bits: usize, part: usize, index: usize) -> (usize, usize) {
    (2 + index % 4 * 4, (2 * part + index / 4) * bits)
}

pub(super) struct Q1_0;

impl Unpack for Q1_0 {
    const ENCODING: Encoding = Encoding::Q1_0;
    const BITS: usize = 1;
    const FORM: Form = Form::Minimum;

    #[inline(always)]
    fn place(part: usize, index: usize) -> Option<(usize, usize)> {
        Some(transposed(Self::BITS, part, index))
    }

    /// A set bit adds twice the scale to the negated scale.
    #[inline(always)]
    fn scales<S: Bits>(fields: Fields<'_, S>, _: usize) -> [S::F; 2] {
        let scale = fields.half(0);
        [fields.0.add(scale, scale), scale]
    }
}

pub(super) struct Q2_0;

impl Unpack for Q2_0 {
    const ENCODING: Encoding = Encoding::Q2_0;
    const BITS: usize = 2;
    const FORM: Form = Form::Offset(1);

    #[inline(always)]
    fn place(part: usize, index: usize) -> Option<(usize, usize)> {
        Some(transposed(Self::BITS, part, index))
    }
}

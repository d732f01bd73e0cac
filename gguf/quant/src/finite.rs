//! Finds infinities and NaNs in encoded data, without decoding it.

use crate::Encoding;

const F16_EXPONENT: u16 = 0x7c00;
const BF16_EXPONENT: u16 = 0x7f80;
/// E4M3 has no infinity. This is its NaN, in the high byte.
const E4M3_NAN: u16 = 0x7f00;
const F32_EXPONENT: u32 = 0x7f80_0000;

impl Encoding {
    /// Whether every float in the whole blocks of `bytes` is finite: the values of a float encoding, and the scales
    /// of a quantized one. An encoding that has no [decoder](Self::decoder) passes.
    pub fn is_finite(self, bytes: &[u8]) -> bool {
        match self {
            Self::F32 => {
                let carries = bytes.as_chunks().0.iter().map(|&value| {
                    (u32::from_le_bytes(value) & F32_EXPONENT) + (1 << F32_EXPONENT.trailing_zeros())
                });
                carries.fold(0, |all, carry| all | carry) >> 31 == 0
            }
            Self::F16 => scales::<2, 1>(bytes, [0]),
            Self::BF16 => no_carry(bytes, |&value| carry(u16::from_le_bytes(value), BF16_EXPONENT)),
            Self::F8_E4M3 => no_carry(bytes, |&[value]: &[u8; 1]| carry(u16::from(value) << 8, E4M3_NAN)),
            Self::Q4_0 | Self::IQ4_NL | Self::Q1_0 | Self::Q2_0 => scales::<18, 1>(bytes, [0]),
            Self::Q4_1 => scales::<20, 2>(bytes, [0, 2]),
            Self::Q5_0 => scales::<22, 1>(bytes, [0]),
            Self::Q5_1 => scales::<24, 2>(bytes, [0, 2]),
            Self::Q8_0 => scales::<34, 1>(bytes, [0]),
            Self::Q2_K => scales::<84, 2>(bytes, [80, 82]),
            Self::Q3_K => scales::<110, 1>(bytes, [108]),
            Self::Q4_K => scales::<144, 2>(bytes, [0, 2]),
            Self::Q5_K => scales::<176, 2>(bytes, [0, 2]),
            Self::Q6_K => scales::<210, 1>(bytes, [208]),
            Self::IQ1_S => scales::<50, 1>(bytes, [0]),
            Self::IQ2_XXS => scales::<66, 1>(bytes, [0]),
            Self::IQ2_XS => scales::<74, 1>(bytes, [0]),
            Self::IQ2_S => scales::<82, 1>(bytes, [0]),
            Self::IQ3_XXS => scales::<98, 1>(bytes, [0]),
            Self::IQ3_S => scales::<110, 1>(bytes, [0]),
            Self::IQ4_XS => scales::<136, 1>(bytes, [0]),
            Self::TQ1_0 => scales::<54, 1>(bytes, [52]),
            Self::TQ2_0 => scales::<66, 1>(bytes, [64]),
            // The scale is spread over the top four bits of four words, and the last two have its exponent.
            Self::IQ1_M => no_carry(bytes, |block: &[u8; 56]| {
                carry(u16::from_le_bytes([0, block[55] & 0xf0 | block[53] >> 4]), F16_EXPONENT)
            }),
            // These scales have no infinity, and all ones are their NaN.
            Self::MXFP4 => no_carry(bytes, |block: &[u8; 17]| carry(u16::from(block[0]) << 7, 0xff << 7)),
            Self::NVFP4 => no_carry(bytes, |block: &[u8; 36]| {
                block[..4].iter().fold(0, |all, &scale| all | carry(u16::from(scale) << 8, E4M3_NAN))
            }),
            _ => true,
        }
    }
}

/// Its top bit is set if all bits of `field`, which ends just under that bit, are set in `bits`.
#[inline]
fn carry(bits: u16, field: u16) -> u16 {
    (bits & field) + (1 << field.trailing_zeros())
}

/// With no early exit, this loop has no branch and is vectorized.
#[inline]
fn no_carry<const BLOCK: usize>(bytes: &[u8], carry: impl Fn(&[u8; BLOCK]) -> u16) -> bool {
    bytes.as_chunks().0.iter().fold(0, |all, block| all | carry(block)) >> 15 == 0
}

/// Whether the 16-bit floats at these offsets of each block are finite.
#[inline]
fn scales<const BLOCK: usize, const COUNT: usize>(bytes: &[u8], offsets: [usize; COUNT]) -> bool {
    no_carry(bytes, |block: &[u8; BLOCK]| {
        let scales = offsets.map(|at| u16::from_le_bytes([block[at], block[at + 1]]));
        scales.into_iter().fold(0, |all, scale| all | carry(scale, F16_EXPONENT))
    })
}

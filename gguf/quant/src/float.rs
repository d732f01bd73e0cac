//! The floating-point encodings, and the arithmetic that the quantized ones share.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// `half` uses the processor's conversion instructions only on slices of its own type, which must
/// be aligned, so F16 passes through a buffer of this many values.
const F16_BATCH: usize = 256;

/// Floats near this one are exactly 1 apart, so adding it rounds to an integer.
const ROUNDER: f32 = (3 << 22) as f32;

const E4M3_SMALLEST: f32 = 1.0 / 512.0;
const E4M3_LARGEST: f32 = 448.0;
/// The difference between the exponent biases of `f32` and E4M3, above three bits of fraction.
const E4M3_REBIAS: u32 = (127 - 7) << 3;

pub fn decode_f32(bytes: &[u8; 4], [value]: &mut [f32; 1]) {
    *value = f32::from_le_bytes(*bytes);
}

pub fn encode_f32([value]: &[f32; 1], bytes: &mut [u8; 4]) {
    *bytes = value.to_le_bytes();
}

pub fn decode_bf16(bytes: &[u8; 2], [value]: &mut [f32; 1]) {
    *value = f32::from_bits(u32::from(u16::from_le_bytes(*bytes)) << 16);
}

pub fn encode_bf16([value]: &[f32; 1], bytes: &mut [u8; 2]) {
    *bytes = bf16::from_f32(*value).to_le_bytes();
}

/// A sign, four bits of exponent with a bias of 7, and three of fraction. There is no infinity, and all ones are NaN.
pub fn decode_e4m3(&[byte]: &[u8; 1], [value]: &mut [f32; 1]) {
    let magnitude = match u32::from(byte & 0x7f) {
        0x7f => f32::NAN,
        subnormal @ ..8 => subnormal as f32 * E4M3_SMALLEST,
        normal => f32::from_bits((normal + E4M3_REBIAS) << 20),
    };
    *value = if byte < 0x80 { magnitude } else { -magnitude };
}

/// Rounds to the nearest, ties to even, and saturates.
pub fn encode_e4m3([value]: &[f32; 1], [byte]: &mut [u8; 1]) {
    let magnitude = value.abs().min(E4M3_LARGEST);
    let code = if value.is_nan() {
        0x7f
    } else if magnitude < 8.0 * E4M3_SMALLEST {
        low_byte(magnitude / E4M3_SMALLEST)
    } else {
        let bits = magnitude.to_bits();
        (((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20) - E4M3_REBIAS) as u8
    };
    *byte = code | u8::from(value.is_sign_negative()) << 7;
}

pub fn decode_f16(bytes: &[u8], values: &mut [f32]) {
    let mut batch = [f16::ZERO; F16_BATCH];
    for (bytes, values) in bytes.as_chunks().0.chunks(F16_BATCH).zip(values.chunks_mut(F16_BATCH)) {
        for (half, bytes) in batch.iter_mut().zip(bytes) {
            *half = f16::from_le_bytes(*bytes);
        }
        batch[..values.len()].convert_to_f32_slice(values);
    }
}

pub fn encode_f16(values: &[f32], bytes: &mut [u8]) {
    let mut batch = [f16::ZERO; F16_BATCH];
    for (values, bytes) in values.chunks(F16_BATCH).zip(bytes.as_chunks_mut().0.chunks_mut(F16_BATCH)) {
        batch[..values.len()].convert_from_f32_slice(values);
        for (bytes, half) in bytes.iter_mut().zip(&batch) {
            *bytes = half.to_le_bytes();
        }
    }
}

/// The 16-bit scale at the start of `bytes`.
#[inline]
pub fn read_scale(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
}

/// Stores a scale in the first two of `bytes`.
#[inline]
pub fn write_scale(scale: f32, bytes: &mut [u8]) {
    bytes[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
}

/// `1 / x`, or 0 for 0, so that a block of zeros encodes as zeros.
#[inline]
pub fn inverse(x: f32) -> f32 {
    if x == 0.0 { 0.0 } else { 1.0 / x }
}

/// The nearest integer, ties to even, for magnitudes below 2²². Unlike `f32::round` and `as`, this
/// and the functions below compile to a few vector instructions on baseline x86-64.
#[inline]
pub fn nearest(x: f32) -> f32 {
    (x + ROUNDER) - ROUNDER
}

/// The largest integer that is not above `x`, for magnitudes below 2²².
#[inline]
pub fn floor(x: f32) -> f32 {
    let nearest = nearest(x);
    nearest - if nearest > x { 1.0 } else { 0.0 }
}

/// `x` held between two bounds. NaN gives `low`.
#[inline]
pub fn clamp(x: f32, low: f32, high: f32) -> f32 {
    let x = if x > low { x } else { low };
    if x < high { x } else { high }
}

/// The low byte of a small integer, in two's complement.
#[inline]
pub fn low_byte(integer: f32) -> u8 {
    (integer + ROUNDER).to_bits() as u8
}

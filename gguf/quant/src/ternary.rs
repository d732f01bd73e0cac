//! The encodings of ternary and binary models. In TQ1_0 and TQ2_0, 256 values are -1, 0 or 1 times the 16-bit scale
//! that ends the block. Q1_0 and Q2_0 start with their scale.

use crate::bits::two_bits;
use crate::float::read_scale;

/// A byte is a fraction of 256 whose digits in base three are values. The bytes come in runs of 32, 16 and 4, and a
/// run gives the first digit of each of its bytes before any second digit.
pub fn decode_tq1_0(block: &[u8; 54], values: &mut [f32; 256]) {
    let scale = read_scale(&block[52..]);
    for (run, start, digits) in [(&block[..32], 0, 5), (&block[32..48], 160, 5), (&block[48..52], 240, 4)] {
        for (place, values) in (0..digits).zip(values[start..].chunks_mut(run.len())) {
            for (value, byte) in values.iter_mut().zip(run) {
                let digit = (u16::from(byte.wrapping_mul(3u8.pow(place))) * 3) >> 8;
                *value = scale * (f32::from(digit) - 1.0);
            }
        }
    }
}

pub fn decode_tq2_0(block: &[u8; 66], values: &mut [f32; 256]) {
    let scale = read_scale(&block[64..]);
    for (i, value) in values.iter_mut().enumerate() {
        *value = scale * (f32::from(two_bits(block, i)) - 1.0);
    }
}

/// A bit for each value, from the lowest up, which is set where the value is positive.
pub fn decode_q1_0(block: &[u8; 18], values: &mut [f32; 128]) {
    let scale = read_scale(block);
    for (i, value) in values.iter_mut().enumerate() {
        *value = if block[2 + i / 8] >> (i % 8) & 1 == 1 { scale } else { -scale };
    }
}

/// Two bits for each value, from the lowest up, which stand for -1, 0, 1 and 2.
pub fn decode_q2_0(block: &[u8; 18], values: &mut [f32; 64]) {
    let scale = read_scale(block);
    for (i, value) in values.iter_mut().enumerate() {
        *value = scale * (f32::from(block[2 + i / 4] >> (i % 4 * 2) & 3) - 1.0);
    }
}

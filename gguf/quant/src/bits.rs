//! Fields that are narrower than a byte, or that straddle two.

/// The `count` bits, at most 16, that start at bit `from` of little-endian `bytes`.
#[inline]
pub fn field(bytes: &[u8], from: usize, count: usize) -> u16 {
    let covering = &bytes[from / 8..(from + count).div_ceil(8)];
    let word = covering.iter().rev().fold(0, |word, &byte| (word << 8) | u32::from(byte));
    ((word >> (from % 8)) & ((1 << count) - 1)) as u16
}

/// One of the 256 two-bit levels of Q2_K, Q3_K or TQ2_0. Each 32 bytes hold four runs of 32, from the low bits up.
#[inline]
pub fn two_bits(bytes: &[u8], index: usize) -> u8 {
    (bytes[index / 128 * 32 + index % 32] >> (index / 32 % 4 * 2)) & 3
}

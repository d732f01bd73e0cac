//! Splits a file's blocks into planes, so that neighbouring threads make wide, aligned, neighbouring loads.

use std::array::from_fn;

/// The columns that one thread unpacks at a time.
pub(crate) const UNIT: usize = 32;

/// The levels of one unit of a block, in the order of their columns.
pub(crate) type Levels = fn(&[u8], usize) -> [u8; UNIT];

/// The same part of every block of a matrix, block after block.
#[derive(Clone, Copy)]
pub(crate) enum Plane {
    /// This many bytes from this offset, as they are.
    Bytes(usize, usize),
    /// For each unit, this many bits for each column, as `unpack/mod.wgsl` reads them.
    Bits(Levels, usize),
}

impl Plane {
    /// Its share of a block of this many units.
    pub(crate) fn bytes(self, units: usize) -> usize {
        match self {
            Self::Bytes(_, len) => len,
            Self::Bits(_, count) => units * count * UNIT / 8,
        }
    }

    /// Takes its share of one block. A block of floats may be short, and is filled out with zeros.
    #[inline]
    pub(crate) fn fill(self, block: &[u8], target: &mut [u8]) {
        match self {
            Self::Bytes(start, len) => match block.get(start..start + len) {
                Some(whole) if len == 16 => target[..16].copy_from_slice(&whole[..16]),
                Some(whole) => target.copy_from_slice(whole),
                None => {
                    let rest = block.get(start..).unwrap_or_default();
                    target.fill(0);
                    target[..rest.len()].copy_from_slice(rest);
                }
            },
            Self::Bits(levels, 4) => pack::<4, 16>(levels, block, target),
            Self::Bits(levels, 2) => pack::<2, 8>(levels, block, target),
            Self::Bits(levels, _) => pack::<1, 4>(levels, block, target),
        }
    }
}

/// Each word holds runs of four levels, one in each byte, from the low bits up. Four-bit runs are 16 columns apart,
/// and narrower ones are consecutive.
fn pack<const BITS: usize, const BYTES: usize>(levels: Levels, block: &[u8], target: &mut [u8]) {
    for (unit, target) in target.as_chunks_mut::<BYTES>().0.iter_mut().enumerate() {
        let levels = levels(block, unit);
        let run = |index: usize| u32::from_le_bytes(levels.as_chunks().0[index]);
        for (word, target) in target.as_chunks_mut().0.iter_mut().enumerate() {
            let index = |place: usize| if BITS == 4 { word + 4 * place } else { 8 / BITS * word + place };
            *target =
                (0..8 / BITS).fold(0, |bits, place| bits | run(index(place)) << (BITS * place)).to_le_bytes();
        }
    }
}

/// `count` bits from bit `from` of each of the 32 bytes at `start`.
#[inline]
fn field(block: &[u8], start: usize, from: usize, count: usize) -> [u8; UNIT] {
    let bytes: &[u8; UNIT] = block[start..].first_chunk().expect("inside the block");
    bytes.map(|byte| (byte >> from) & ((1 << count) - 1))
}

/// A byte holds consecutive columns: the fifth bits of Q5_0 and Q5_1, and the levels of Q1_0 and Q2_0.
pub(crate) fn consecutive<const START: usize, const BITS: usize>(block: &[u8], unit: usize) -> [u8; UNIT] {
    let bytes = &block[START + unit * UNIT * BITS / 8..][..UNIT * BITS / 8];
    from_fn(|column| (bytes[column * BITS / 8] >> (column * BITS % 8)) & ((1 << BITS) - 1))
}

/// The top bits of Q3_K and Q5_K: each unit has one bit of 32 bytes.
pub(crate) fn one_bit<const START: usize>(block: &[u8], unit: usize) -> [u8; UNIT] {
    field(block, START, unit, 1)
}

/// Four units share 32 bytes.
pub(crate) fn two_bits<const START: usize>(block: &[u8], unit: usize) -> [u8; UNIT] {
    field(block, START + unit / 4 * 32, unit % 4 * 2, 2)
}

/// Two units share 32 bytes.
pub(crate) fn four_bits<const START: usize>(block: &[u8], unit: usize) -> [u8; UNIT] {
    field(block, START + unit / 2 * 32, unit % 2 * 4, 4)
}

/// The units that share bytes are two apart.
pub(crate) fn q6_k_low(block: &[u8], unit: usize) -> [u8; UNIT] {
    field(block, unit / 4 * 64 + unit % 2 * 32, unit / 2 % 2 * 4, 4)
}

/// Each 16 columns have eight bytes of their own.
pub(crate) fn nvfp4(block: &[u8], unit: usize) -> [u8; UNIT] {
    from_fn(|column| (block[4 + 16 * unit + column / 16 * 8 + column % 8] >> (column / 8 % 2 * 4)) & 15)
}

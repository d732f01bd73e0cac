//! Another order for the levels of Q1_0 and Q2_0, which suits kernels.
//!
//! In a file, a byte holds consecutive values. Transposed, byte `j` holds values `j`, `j + 16`, `j + 32` and so on from
//! its low bits up, so one shift and one mask give four consecutive values, one in each byte of a word.

use crate::Encoding;

/// Reorders the 16 bytes that follow the scale of a block.
#[derive(Clone, Copy, Debug)]
pub struct Transposition {
    /// From the file's order.
    pub apply: fn(&mut [u8; 16]),
    /// Back to the file's order.
    pub undo: fn(&mut [u8; 16]),
}

impl Encoding {
    /// For Q1_0 and Q2_0, the transposition after which byte `j` of a block's levels holds values `j`, `j + 16` and so on.
    pub fn transposition(self) -> Option<Transposition> {
        match self {
            Self::Q1_0 => Some(Transposition { apply: apply::<1>, undo: undo::<1> }),
            Self::Q2_0 => Some(Transposition { apply: apply::<2>, undo: undo::<2> }),
            _ => None,
        }
    }
}

/// For each byte, its fields of `bits` bits, one in each byte.
const fn spread(bits: usize) -> [u64; 256] {
    let mut table = [0; 256];
    let mut at = 0;
    while at < 256 * 8 {
        let byte = at / 8;
        let bit = at % 8;
        table[byte] |= (byte as u64 >> bit & 1) << (bit / bits * 8 + bit % bits);
        at += 1;
    }
    table
}

fn apply<const BITS: usize>(levels: &mut [u8; 16]) {
    let table = &const { spread(BITS) };
    let mut halves = [0u64; 2];
    for (index, &byte) in levels.iter().enumerate() {
        let column = index * 8 / BITS;
        halves[column / 8 % 2] |= table[usize::from(byte)] << (column % 8 * 8 + column / 16 * BITS);
    }
    levels.copy_from_slice(halves.map(u64::to_le_bytes).as_flattened());
}

fn undo<const BITS: usize>(levels: &mut [u8; 16]) {
    let transposed = std::mem::take(levels);
    for column in 0..128 / BITS {
        let level = transposed[column % 16] >> (column / 16 * BITS) & ((1 << BITS) - 1);
        levels[column * BITS / 8] |= level << (column * BITS % 8);
    }
}

//! IQ3, IQ2 and IQ1: each run of four or eight values is a point of a fixed grid, with signs and a scale.
//!
//! A block is eight groups of 32 values. All but IQ1_M start with a 16-bit unit, which the scales multiply.

use half::f16;

use crate::bits::field;
use crate::codebook::{self, Codebook};
use crate::float::read_scale;

type Values = [f32; 256];

/// The low bytes of 64 points, their ninth bits, a sign for each value, and four bits of scale for each group.
pub fn decode_iq3_s(block: &[u8; 110], values: &mut Values) {
    let unit = read_scale(block);
    each_run::<4>(&codebook::IQ3_S, values, |i| Run {
        point: u16::from(block[2 + i]) | (field(&block[66..], i, 1) << 8),
        flags: field(&block[74..], 4 * i, 4),
        scale: unit * odd(field(&block[106..], i / 8 * 4, 4)),
    });
}

/// 64 points, then a word for each group: four times seven signs, and four bits of scale.
pub fn decode_iq3_xxs(block: &[u8; 98], values: &mut Values) {
    let unit = read_scale(block) / 4.0;
    each_run::<4>(&codebook::IQ3_XXS, values, |i| {
        let word = &block[66 + i / 8 * 4..];
        Run {
            point: block[2 + i].into(),
            flags: even_signs(field(word, i / 2 % 4 * 7, 7)) >> (i % 2 * 4),
            scale: unit * odd(field(word, 28, 4)),
        }
    });
}

/// The low bytes of 32 points, a sign for each value, the points' high two bits, and four bits of scale for each
/// half of a group.
pub fn decode_iq2_s(block: &[u8; 82], values: &mut Values) {
    let unit = read_scale(block) / 8.0;
    each_run::<8>(&codebook::IQ2_S, values, |i| Run {
        point: u16::from(block[2 + i]) | (field(&block[66..], 2 * i, 2) << 8),
        flags: block[34 + i].into(),
        scale: unit * odd(field(&block[74..], i / 2 * 4, 4)),
    });
}

/// 32 times nine bits of point and seven signs, then four bits of scale for each half of a group.
pub fn decode_iq2_xs(block: &[u8; 74], values: &mut Values) {
    let unit = read_scale(block) / 8.0;
    each_run::<8>(&codebook::IQ2_XS, values, |i| Run {
        point: field(&block[2..], 16 * i, 9),
        flags: even_signs(field(&block[2..], 16 * i + 9, 7)),
        scale: unit * odd(field(&block[66..], i / 2 * 4, 4)),
    });
}

/// For each group, four points and then a word like IQ3_XXS's.
pub fn decode_iq2_xxs(block: &[u8; 66], values: &mut Values) {
    let unit = read_scale(block) / 8.0;
    each_run::<8>(&codebook::IQ2_XXS, values, |i| {
        let (points, word) = block[2 + i / 4 * 8..].split_at(4);
        Run {
            point: points[i % 4].into(),
            flags: even_signs(field(word, i % 4 * 7, 7)),
            scale: unit * odd(field(word, 28, 4)),
        }
    });
}

/// The low bytes of 32 points, then 16 bits for each group: its points' high three bits, three bits of scale, and
/// whether its levels are lowered.
pub fn decode_iq1_s(block: &[u8; 50], values: &mut Values) {
    let unit = read_scale(block) / 8.0;
    each_run::<8>(&codebook::IQ1, values, |i| {
        let group = &block[34 + i / 4 * 2..];
        Run {
            point: u16::from(block[2 + i]) | (field(group, i % 4 * 3, 3) << 8),
            flags: field(group, 15, 1) * 255,
            scale: unit * odd(field(group, 12, 3)),
        }
    });
}

/// The low bytes of 32 points; for each, its high three bits and whether its levels are lowered; then four times
/// 16 bits, with three bits of scale for each of four half groups and a quarter of the unit.
pub fn decode_iq1_m(block: &[u8; 56], values: &mut Values) {
    let scales = &block[48..];
    let unit = (0..4).fold(0, |bits, i| bits | (field(scales, 16 * i + 12, 4) << (4 * i)));
    let unit = f16::from_bits(unit).to_f32() / 8.0;
    each_run::<8>(&codebook::IQ1, values, |i| Run {
        point: u16::from(block[i]) | (field(&block[32..], 4 * i, 3) << 8),
        flags: field(&block[32..], 4 * i + 3, 1) * 255,
        scale: unit * odd(field(scales, i / 8 * 16 + i / 2 % 4 * 3, 3)),
    });
}

/// The values that one point stands for.
struct Run {
    point: u16,
    /// Bit `i` is the fourth bit of value `i`'s code.
    flags: u16,
    scale: f32,
}

#[inline]
fn each_run<const LEN: usize>(book: &Codebook, values: &mut Values, run: impl Fn(usize) -> Run) {
    for (index, values) in values.as_chunks_mut::<LEN>().0.iter_mut().enumerate() {
        let Run { point, flags, scale } = run(index);
        let codes = book.points[usize::from(point)].to_le_bytes();
        for (i, value) in values.iter_mut().enumerate() {
            let code = usize::from((codes[i % 4] >> (i / 4 * 4)) & 7) | usize::from((flags >> i) & 1) << 3;
            *value = scale * f32::from(book.levels[code]);
        }
    }
}

/// Scales count the odd numbers.
#[inline]
fn odd(scale: u16) -> f32 {
    f32::from(2 * scale + 1)
}

/// Seven signs, and the eighth that makes the number of negative values even.
#[inline]
fn even_signs(seven: u16) -> u16 {
    seven | ((seven.count_ones() as u16 & 1) << 7)
}

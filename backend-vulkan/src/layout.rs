//! How weights and caches lie in device memory.

use plimsoll_backend_api::graph::{Cache, Weight};
use plimsoll_backend_api::{Encoding, Error, Result, Rows};

use crate::repack::Plane::{self, Bits, Bytes};
use crate::repack::{UNIT, consecutive, four_bits, nvfp4, one_bit, q6_k_low, two_bits};

/// The widest load.
pub(crate) const LOAD_BYTES: u64 = 16;

/// An encoding's planes, and the file in `kernels/unpack` that reads them.
fn format(encoding: Encoding) -> Option<(&'static str, &'static [Plane])> {
    use Encoding::*;
    Some(match encoding {
        F32 => ("float", &[]),
        F16 | BF16 => ("float", &[Bytes(0, 16), Bytes(16, 16), Bytes(32, 16), Bytes(48, 16)]),
        F8_E4M3 => ("float", &[Bytes(0, 16), Bytes(16, 16)]),
        Q8_0 => ("small_block", &[Bytes(2, 16), Bytes(18, 16), Bytes(0, 2)]),
        Q4_0 => ("small_block", &[Bytes(2, 16), Bytes(0, 2)]),
        Q4_1 => ("small_block", &[Bytes(4, 16), Bytes(0, 4)]),
        Q5_0 => ("small_block", &[Bytes(6, 16), Bits(consecutive::<2, 1>, 1), Bytes(0, 2)]),
        Q5_1 => ("small_block", &[Bytes(8, 16), Bits(consecutive::<4, 1>, 1), Bytes(0, 4)]),
        Q2_K => ("super_block", &[Bits(two_bits::<16>, 2), Bytes(0, 16), Bytes(80, 4)]),
        Q3_K => {
            ("super_block", &[Bits(two_bits::<32>, 2), Bits(one_bit::<0>, 1), Bytes(96, 12), Bytes(108, 2)])
        }
        Q4_K => ("super_block", &[Bits(four_bits::<16>, 4), Bytes(0, 16)]),
        Q5_K => ("super_block", &[Bits(four_bits::<48>, 4), Bits(one_bit::<16>, 1), Bytes(0, 16)]),
        Q6_K => {
            ("super_block", &[Bits(q6_k_low, 4), Bits(two_bits::<128>, 2), Bytes(192, 16), Bytes(208, 2)])
        }
        IQ4_NL => ("lookup", &[Bytes(2, 16), Bytes(0, 2)]),
        IQ4_XS => ("lookup", &[Bytes(8, 128), Bytes(0, 8)]),
        MXFP4 => ("lookup", &[Bytes(1, 16), Bytes(0, 1)]),
        NVFP4 => ("lookup", &[Bits(nvfp4, 4), Bytes(0, 4)]),
        IQ3_S => ("grid", &[Bytes(2, 64), Bytes(66, 8), Bytes(74, 32), Bytes(106, 4), Bytes(0, 2)]),
        IQ3_XXS => ("grid", &[Bytes(2, 64), Bytes(66, 32), Bytes(0, 2)]),
        IQ2_S => ("grid", &[Bytes(2, 32), Bytes(34, 32), Bytes(66, 8), Bytes(74, 8), Bytes(0, 2)]),
        IQ2_XS => ("grid", &[Bytes(2, 64), Bytes(66, 8), Bytes(0, 2)]),
        IQ2_XXS => ("grid", &[Bytes(2, 64), Bytes(0, 2)]),
        IQ1_S => ("grid", &[Bytes(2, 32), Bytes(34, 16), Bytes(0, 2)]),
        IQ1_M => ("grid", &[Bytes(0, 32), Bytes(32, 16), Bytes(48, 8)]),
        TQ1_0 => ("ternary", &[Bytes(0, 48), Bytes(48, 4), Bytes(52, 2)]),
        TQ2_0 => ("ternary", &[Bits(two_bits::<0>, 2), Bytes(64, 2)]),
        Q1_0 => ("ternary", &[Bits(consecutive::<2, 1>, 1), Bytes(0, 2)]),
        Q2_0 => ("ternary", &[Bits(consecutive::<2, 2>, 2), Bytes(0, 2)]),
        _ => return None,
    })
}

/// A matrix is its planes, one after another, each aligned for the widest load. It is as large as in the file but
/// for that, and for filling rows of narrower floats out to whole units. F32 is one plane of whole rows.
pub(crate) struct Layout {
    pub(crate) family: &'static str,
    /// Each plane, with its offset and its bytes for each block.
    pub(crate) planes: Vec<(Plane, u64, usize)>,
    pub(crate) matrix_bytes: u64,
    pub(crate) row_blocks: usize,
    block_bytes: usize,
    row_bytes: usize,
}

impl Layout {
    pub(crate) fn of(weight: &Weight) -> Result<Self> {
        let encoding = weight.encoding;
        let row_bytes = weight.row_bytes();
        let (family, planes) = format(encoding)
            .ok_or_else(|| Error::unsupported(format!("the Vulkan backend cannot read {encoding}")))?;
        let values = encoding.block_values().max(UNIT);
        let (planes, block_bytes) = match encoding {
            Encoding::F32 => (&[Bytes(0, row_bytes)][..], row_bytes),
            _ => (planes, values / encoding.block_values() * encoding.block_bytes()),
        };
        let row_blocks = row_bytes.div_ceil(block_bytes);
        let mut matrix_bytes = 0;
        let place = |&plane: &Plane| {
            let offset = matrix_bytes;
            let bytes = plane.bytes(values / UNIT);
            matrix_bytes +=
                ((row_blocks * bytes) as u64 * u64::from(weight.rows)).next_multiple_of(LOAD_BYTES);
            (plane, offset, bytes)
        };
        let planes = planes.iter().map(place).collect();
        Ok(Self { family, planes, matrix_bytes, row_blocks, block_bytes, row_bytes })
    }

    /// The blocks of `rows`, from number `first` on.
    pub(crate) fn blocks<'a>(&self, rows: &Rows<'a>, first: usize) -> impl Iterator<Item = &'a [u8]> {
        let all = rows.bytes.chunks(rows.stride).take(rows.count as usize).skip(first / self.row_blocks);
        all.flat_map(|row| row[..self.row_bytes].chunks(self.block_bytes)).skip(first % self.row_blocks)
    }
}

/// Whether `unpack` gives an encoding minimums, and whether it gives each half of a unit its own scale.
pub(crate) fn form(encoding: Encoding) -> (bool, bool) {
    use Encoding::*;
    (
        encoding != Q8_0 && encoding.codebook().is_none(),
        matches!(encoding, Q2_K | Q3_K | Q6_K | NVFP4 | IQ2_S | IQ2_XS | IQ1_M),
    )
}

/// The levels of each point of an encoding's grid, as `unpack/grid.wgsl` reads them. Empty if it has no grid.
pub(crate) fn grid(encoding: Encoding) -> Vec<u8> {
    let Some(book) = encoding.codebook() else { return Vec::new() };
    let len = if matches!(encoding, Encoding::IQ3_S | Encoding::IQ3_XXS) { 4 } else { 8 };
    let flags: &[u32] = if matches!(encoding, Encoding::IQ1_S | Encoding::IQ1_M) { &[0, 8] } else { &[0] };
    let points = flags.iter().flat_map(|flag| book.points.iter().map(move |point| (point, flag)));
    let codes =
        points.flat_map(|(point, flag)| (0..len).map(move |i| (point >> (i % 4 * 8 + i / 4 * 4)) & 7 | flag));
    codes.map(|code| book.levels[code as usize].cast_unsigned()).collect()
}

/// A page has a slab for each head. A slab has planes, and a plane has some items for each of the page's entries.
pub(crate) struct CacheLayout {
    /// Each plane's name, the words before it and its items for each entry, and the words in an item.
    pub(crate) planes: Vec<(&'static str, u32, u32, u32)>,
    /// The words in a slab, which is aligned for the widest load.
    pub(crate) slab_words: u32,
}

impl CacheLayout {
    pub(crate) fn of(cache: &Cache) -> Result<Self> {
        use Encoding::*;
        let octets = cache.width.div_ceil(8);
        let units = cache.width / UNIT as u32;
        // Scales without minimums go in pairs, so that no two threads write one word.
        let numbers = ("scales", units, 1);
        let scales = ("scales", units.div_ceil(2), 1);
        let nibbles = ("levels", octets, 1);
        let fifths = ("fifths", units, 1);
        let planes = match cache.encoding {
            F32 => vec![("levels", 2 * octets, 4)],
            F16 | BF16 => vec![("levels", octets, 4)],
            Q8_0 => vec![("levels", octets, 2), scales],
            Q4_0 => vec![nibbles, scales],
            Q4_1 => vec![nibbles, numbers],
            Q5_0 => vec![nibbles, fifths, scales],
            Q5_1 => vec![nibbles, fifths, numbers],
            other => return Err(Error::unsupported(format!("a Vulkan cache cannot be kept in {other}"))),
        };
        let mut words = 0;
        let place = |(name, items, each): (&'static str, u32, u32)| {
            words += items * each;
            (name, words - items * each, items, each)
        };
        let planes = planes.into_iter().map(place).collect();
        Ok(Self { planes, slab_words: (words * cache.unit_entries()).next_multiple_of(4) })
    }
}

pub(crate) fn cache_unit_bytes(cache: &Cache) -> Result<u64> {
    let words = if cache.pool.is_some() { CacheLayout::of(cache)?.slab_words } else { cache.width };
    Ok(4 * u64::from(words) * u64::from(cache.heads))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_weight_is_as_large_as_in_its_file() {
        for &encoding in Encoding::ALL {
            let weight = Weight::matrix(encoding, 1024, 64);
            let expected = encoding.decoder().map(|_| weight.row_bytes() as u64 * 64);
            assert_eq!(Layout::of(&weight).ok().map(|layout| layout.matrix_bytes), expected, "{encoding}");
        }
    }

    #[test]
    fn a_page_of_usual_heads_is_as_large_as_its_blocks() {
        use Encoding::*;
        for encoding in [F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1] {
            let bytes = cache_unit_bytes(&Cache::paged(0, encoding, 3, 128)).ok();
            assert_eq!(bytes, encoding.bytes_for(32 * 3 * 128), "{encoding}");
        }
    }
}

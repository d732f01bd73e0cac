//! How weights lie in memory.
//!
//! A quantized matrix is interleaved in groups of eight rows: each field of a block is followed by the same
//! field of the other seven rows, four bytes at a time (fewer for a lone scale). One 256-bit load then
//! has a row in each lane, and a matmul needs no sum across lanes. It is a permutation of the file's bytes,
//! padded with its last row to a whole group. The groups are dealt in turn to four stretches of the matrix, so a
//! kernel that works on four consecutive groups reads four long streams, which memory serves faster than one.
//! A small F16 matrix is interleaved in the same way, a value at a time. Every other weight stays as the file has it.
//! The levels of Q1_0 and Q2_0 are [transposed](Encoding::transposition) before they are interleaved.

use plimsoll_backend_api::graph::Weight;
use plimsoll_backend_api::{Encoding, Error, Result};

use crate::kernels::{LINE, Scales, TILE_GROUPS, prefetch};
use crate::repack::{Interleaver, interleave_transposed};

/// The rows in a group.
pub(crate) const LANES: usize = 8;

/// The largest F16 matrix that is interleaved. A larger one has rows that are long enough to be fast where they lie in
/// the file, which spares a copy.
const SMALL_F16_BYTES: usize = 8 << 20;

/// Where the parts of a block start. In order, they are single bytes, two-byte fields, four-byte words, and more
/// two-byte fields.
#[derive(Clone, Copy, Debug)]
struct Fields {
    leading: usize,
    words: usize,
    trailing: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub(crate) weight: Weight,
    /// `None` where the weight is not interleaved.
    fields: Option<Fields>,
    group_bytes: usize,
}

impl Layout {
    pub(crate) fn of(weight: &Weight) -> Result<Self> {
        use Encoding::*;
        let encoding = weight.encoding;
        let is_small = weight.experts == 0 && weight.row_bytes() * weight.rows as usize <= SMALL_F16_BYTES;
        // The bytes before a block's words, and after them.
        let ends = match encoding {
            F16 if weight.multiplied && is_small => Some((2, 0)),
            F32 | F16 | BF16 | F8_E4M3 => None,
            _ if !weight.multiplied && encoding.decoder().is_some() => None,
            IQ4_XS | IQ1_M | NVFP4 => Some((0, 0)),
            MXFP4 => Some((1, 0)),
            Q8_0 | Q4_0 | Q5_0 | IQ4_NL | IQ3_S | IQ3_XXS | IQ2_S | IQ2_XS | IQ2_XXS | IQ1_S => Some((2, 0)),
            Q1_0 | Q2_0 => Some((2, 0)),
            Q4_1 | Q5_1 | Q4_K | Q5_K => Some((4, 0)),
            Q3_K | Q6_K | TQ1_0 | TQ2_0 => Some((0, 2)),
            Q2_K => Some((0, 4)),
            _ => return Err(Error::unsupported(format!("the CPU backend has no kernel for {encoding}"))),
        };
        let fields = ends.map(|(before, after)| Fields {
            leading: before % 2,
            words: before,
            trailing: encoding.block_bytes() - after,
        });
        Ok(Self { weight: *weight, fields, group_bytes: LANES * weight.row_bytes() })
    }

    pub(crate) fn is_interleaved(&self) -> bool {
        self.fields.is_some()
    }

    /// Whether it is multiplied by inputs that are quantized too.
    pub(crate) fn is_quantized(&self) -> bool {
        self.is_interleaved() && self.weight.encoding.block_values() > 1
    }

    /// The coarsest scales that its inputs may have. Beside super-blocks of under five bits, their rounding is lost in
    /// that of the weights.
    pub(crate) fn scales(&self) -> Scales {
        let encoding = self.weight.encoding;
        let is_coarse = encoding.block_values() == 256 && encoding.block_bytes() * 8 < 5 * 256;
        if is_coarse { Scales::Powers } else { Scales::Any }
    }

    pub(crate) fn matrix_bytes(&self) -> usize {
        let unit = if self.is_interleaved() { LANES } else { 1 };
        (self.weight.rows as usize).next_multiple_of(unit) * self.weight.row_bytes()
    }

    /// Where a group of rows starts in its matrix.
    pub(crate) fn group_start(&self, group: usize) -> usize {
        let groups = (self.weight.rows as usize).div_ceil(LANES);
        let stretch = group % TILE_GROUPS;
        let dealt =
            stretch * (groups / TILE_GROUPS) + stretch.min(groups % TILE_GROUPS) + group / TILE_GROUPS;
        self.group_bytes * if self.is_interleaved() { dealt } else { group }
    }

    /// Writes up to [`LANES`] rows, which start `stride` bytes apart in `source`, as the `group` that holds them.
    pub(crate) fn store_group(&self, source: &[u8], stride: usize, rows: usize, group: &mut [u8]) {
        let row_bytes = self.weight.row_bytes();
        let block_bytes = self.weight.encoding.block_bytes();
        let row = |lane: usize| &source[lane.min(rows - 1) * stride..][..row_bytes];
        let Some(Fields { leading, words, trailing }) = self.fields else {
            return (0..rows)
                .for_each(|lane| group[lane * row_bytes..][..row_bytes].copy_from_slice(row(lane)));
        };
        if let Some(transposition) = self.weight.encoding.transposition() {
            return interleave_transposed(std::array::from_fn(row), transposition.apply, group);
        }
        let rows = std::array::from_fn(|lane| row(lane).as_ptr());
        let later = source.as_ptr().wrapping_add(LANES * stride);
        let mut to = Interleaver { rows, group: group[..self.group_bytes].as_mut_ptr(), at: 0 };
        for block in (0..row_bytes).step_by(block_bytes) {
            // Rows are too short for the processor to see where the reading goes next.
            for line in (block * LANES..(block + block_bytes) * LANES).step_by(LINE) {
                prefetch(later.wrapping_add(line));
            }
            // SAFETY: a row is whole blocks, each of which is whole fields, and the group has room for eight rows.
            unsafe {
                to.fields::<1>(block + leading);
                to.fields::<2>(block + words);
                to.words(block + trailing);
                to.fields::<2>(block + block_bytes);
            }
        }
    }

    /// Decodes one row of `matrix`.
    pub(crate) fn decode_row(&self, matrix: &[u8], row: usize, values: &mut [f32]) {
        let encoding = self.weight.encoding;
        let row_bytes = self.weight.row_bytes();
        let decoder = encoding.decoder().expect("every encoding with a layout has a decoder");
        let Some(Fields { leading, words, trailing }) = self.fields else {
            return decoder.decode(&matrix[row * row_bytes..][..row_bytes], values);
        };
        let lane = row % LANES;
        let group = matrix[self.group_start(row / LANES)..].chunks_exact(encoding.block_bytes() * LANES);
        let block = &mut [0; 256][..encoding.block_bytes()];
        for (source, values) in group.zip(values.chunks_exact_mut(encoding.block_values())) {
            gather::<1>(source, &mut block[..leading], lane);
            gather::<2>(&source[leading * LANES..], &mut block[leading..words], lane);
            gather::<4>(&source[words * LANES..], &mut block[words..trailing], lane);
            gather::<2>(&source[trailing * LANES..], &mut block[trailing..], lane);
            if let Some((transposition, levels)) = encoding.transposition().zip(block.last_chunk_mut()) {
                (transposition.undo)(levels);
            }
            decoder.decode(block, values);
        }
    }
}

fn gather<const N: usize>(interleaved: &[u8], fields: &mut [u8], lane: usize) {
    let sources = interleaved.as_chunks::<N>().0.as_chunks::<LANES>().0;
    fields.as_chunks_mut::<N>().0.iter_mut().zip(sources).for_each(|(field, lanes)| *field = lanes[lane]);
}

//! How weights lie in memory.
//!
//! A quantized matrix is interleaved in groups of eight rows: each field of a block is followed by the same
//! field of the other seven rows, four bytes at a time (fewer for a lone scale). One 256-bit load then
//! has a row in each lane, and a product needs no sum across lanes. It is a permutation of the file's bytes,
//! padded with zero rows to a whole group. The groups are dealt in turn to four stretches of the matrix, so a
//! kernel that works on four consecutive groups reads four long streams, which memory serves faster than one.
//! Every other weight stays as the file has it.

use plimsoll_backend_api::graph::Weight;
use plimsoll_backend_api::{Encoding, Error, Result};

use crate::kernels::TILE_GROUPS;

/// The rows in a group.
pub(crate) const LANES: usize = 8;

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
        // The bytes before a block's words, and after them.
        let ends = match encoding {
            F32 | F16 | BF16 => None,
            _ if !weight.multiplied && encoding.decoder().is_some() => None,
            IQ4_XS | IQ1_M | NVFP4 => Some((0, 0)),
            MXFP4 => Some((1, 0)),
            Q8_0 | Q4_0 | Q5_0 | IQ4_NL | IQ3_S | IQ3_XXS | IQ2_S | IQ2_XS | IQ2_XXS | IQ1_S => Some((2, 0)),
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

    pub(crate) fn matrix_bytes(&self) -> usize {
        let unit = if self.is_interleaved() { LANES } else { 1 };
        (self.weight.rows as usize).next_multiple_of(unit) * self.weight.row_bytes()
    }

    /// Where a group of rows starts in its matrix.
    pub(crate) fn group_start(&self, group: usize) -> usize {
        let (groups, stretch) = ((self.weight.rows as usize).div_ceil(LANES), group % TILE_GROUPS);
        let dealt =
            stretch * (groups / TILE_GROUPS) + stretch.min(groups % TILE_GROUPS) + group / TILE_GROUPS;
        self.group_bytes * if self.is_interleaved() { dealt } else { group }
    }

    /// Writes up to [`LANES`] rows, which start `stride` bytes apart in `source`, as the `group` that holds them.
    pub(crate) fn store_group(&self, source: &[u8], stride: usize, rows: usize, group: &mut [u8]) {
        let (row_bytes, block_bytes) = (self.weight.row_bytes(), self.weight.encoding.block_bytes());
        if self.is_interleaved() && rows < LANES {
            group.fill(0);
        }
        for lane in 0..rows {
            let row = &source[lane * stride..][..row_bytes];
            let Some(Fields { leading, words, trailing }) = self.fields else {
                group[lane * row_bytes..][..row_bytes].copy_from_slice(row);
                continue;
            };
            for (block, target) in
                row.chunks_exact(block_bytes).zip(group.chunks_exact_mut(block_bytes * LANES))
            {
                scatter::<1>(&block[..leading], target, lane);
                scatter::<2>(&block[leading..words], &mut target[leading * LANES..], lane);
                scatter::<4>(&block[words..trailing], &mut target[words * LANES..], lane);
                scatter::<2>(&block[trailing..], &mut target[trailing * LANES..], lane);
            }
        }
    }

    /// Decodes one row of `matrix`.
    pub(crate) fn decode_row(&self, matrix: &[u8], row: usize, values: &mut [f32]) {
        let (encoding, row_bytes) = (self.weight.encoding, self.weight.row_bytes());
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
            decoder.decode(block, values);
        }
    }
}

fn scatter<const N: usize>(fields: &[u8], interleaved: &mut [u8], lane: usize) {
    let targets = interleaved.as_chunks_mut::<N>().0.as_chunks_mut::<LANES>().0;
    fields.as_chunks::<N>().0.iter().zip(targets).for_each(|(field, lanes)| lanes[lane % LANES] = *field);
}

fn gather<const N: usize>(interleaved: &[u8], fields: &mut [u8], lane: usize) {
    let sources = interleaved.as_chunks::<N>().0.as_chunks::<LANES>().0;
    fields.as_chunks_mut::<N>().0.iter_mut().zip(sources).for_each(|(field, lanes)| *field = lanes[lane]);
}

//! How weights lie in memory.
//!
//! A quantized matrix is interleaved in groups of eight rows: each field of a block is followed by the same
//! field of the other seven rows, four bytes at a time (two for a half-precision scale). One 256-bit load then
//! has a row in each lane, and a product needs no sum across lanes. It is a permutation of the file's bytes,
//! padded with zero rows to a whole group. Every other weight stays as the file has it.

use plimsoll_backend_api::graph::Weight;
use plimsoll_backend_api::{Encoding, Error, Result};

/// The rows in a group.
pub(crate) const LANES: usize = 8;

/// The parts of a block, in order: leading two-byte fields, four-byte words, trailing two-byte fields.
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
}

impl Layout {
    pub(crate) fn of(weight: &Weight) -> Result<Self> {
        let encoding = weight.encoding;
        let halves = match encoding {
            Encoding::F32 | Encoding::F16 | Encoding::BF16 => None,
            _ if !weight.multiplied && encoding.codec().is_some() => None,
            Encoding::Q8_0 | Encoding::Q4_0 | Encoding::Q5_0 => Some((1, 0)),
            Encoding::Q4_1 | Encoding::Q5_1 | Encoding::Q4_K | Encoding::Q5_K => Some((2, 0)),
            Encoding::Q6_K => Some((0, 1)),
            _ => return Err(Error::unsupported(format!("the CPU backend has no kernel for {encoding}"))),
        };
        let fields = halves.map(|(leading, trailing)| Fields {
            leading,
            words: (encoding.block_bytes() - 2 * (leading + trailing)) / 4,
            trailing,
        });
        Ok(Self { weight: *weight, fields })
    }

    pub(crate) fn is_interleaved(&self) -> bool {
        self.fields.is_some()
    }

    pub(crate) fn matrix_bytes(&self) -> usize {
        let unit = if self.is_interleaved() { LANES } else { 1 };
        (self.weight.rows as usize).next_multiple_of(unit) * self.weight.row_bytes()
    }

    /// Writes up to [`LANES`] rows, which start `stride` bytes apart in `source`, as the `group` that holds them.
    pub(crate) fn store_group(&self, source: &[u8], stride: usize, rows: usize, group: &mut [u8]) {
        let (row_bytes, block_bytes) = (self.weight.row_bytes(), self.weight.encoding.block_bytes());
        if self.is_interleaved() && rows < LANES {
            group.fill(0);
        }
        for lane in 0..rows {
            let row = &source[lane * stride..][..row_bytes];
            let Some(Fields { leading, words, .. }) = self.fields else {
                group[lane * row_bytes..][..row_bytes].copy_from_slice(row);
                continue;
            };
            for (block, target) in
                row.chunks_exact(block_bytes).zip(group.chunks_exact_mut(block_bytes * LANES))
            {
                let (middle, end) = (leading * 2, leading * 2 + words * 4);
                scatter::<2>(&block[..middle], target, lane);
                scatter::<4>(&block[middle..end], &mut target[middle * LANES..], lane);
                scatter::<2>(&block[end..], &mut target[end * LANES..], lane);
            }
        }
    }

    /// Decodes one row of `matrix`.
    pub(crate) fn decode_row(&self, matrix: &[u8], row: usize, values: &mut [f32]) {
        let (encoding, row_bytes) = (self.weight.encoding, self.weight.row_bytes());
        let codec = encoding.codec().expect("every encoding with a layout has a codec");
        let Some(Fields { leading, words, trailing }) = self.fields else {
            return codec.decode(&matrix[row * row_bytes..][..row_bytes], values);
        };
        let (lane, middle, end) = (row % LANES, leading * 2, leading * 2 + words * 4);
        let group = matrix[(row - lane) * row_bytes..].chunks_exact(encoding.block_bytes() * LANES);
        let block = &mut [0; 256][..end + trailing * 2];
        for (source, values) in group.zip(values.chunks_exact_mut(encoding.block_values())) {
            gather::<2>(source, &mut block[..middle], lane);
            gather::<4>(&source[middle * LANES..], &mut block[middle..end], lane);
            gather::<2>(&source[end * LANES..], &mut block[end..], lane);
            codec.decode(block, values);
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

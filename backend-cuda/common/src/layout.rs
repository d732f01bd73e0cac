//! How weights and caches lie in VRAM.
//!
//! A matrix is tiles of 16 rows. A tile is one cell for each unit of a row, and a cell has the first 16 bytes of
//! that unit for each of its rows, then the next 16, and so on. So neighbouring threads that each read a row load
//! aligned, neighbouring pieces, and no encoding grows but by the padding of rows to 16 and of columns to 64.

use plimsoll_backend_api::graph::{Cache, Weight};
use plimsoll_backend_api::{Encoding, Error, PAGE_TOKENS, Result, Rows};
use plimsoll_gpu_kernels::Format;
use plimsoll_gpu_kernels::records::{self, PAGE, TILE_ROWS};

const _: () = assert!(PAGE == PAGE_TOKENS && plimsoll_backend_api::ROW_GROUP.is_multiple_of(TILE_ROWS));

const TILE: usize = TILE_ROWS as usize;
const CHUNK: usize = 16;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub(crate) weight: Weight,
    pub(crate) format: Format,
}

impl Layout {
    pub(crate) fn of(weight: &Weight) -> Result<Self> {
        let unknown = || Error::unsupported(format!("there is no kernel for {}", weight.encoding));
        Ok(Self { weight: *weight, format: Format::of(weight.encoding).ok_or_else(unknown)? })
    }

    /// Floats that are only looked up lie as the file has them.
    pub(crate) fn is_tiled(&self) -> bool {
        self.weight.multiplied || self.weight.encoding != Encoding::F32
    }

    /// The units in a row.
    pub(crate) fn units(&self) -> u32 {
        self.weight.columns.div_ceil(self.format.values())
    }

    /// The size of a cell. An untiled weight's cells are its values.
    pub(crate) fn cell_bytes(&self) -> usize {
        if self.is_tiled() { TILE * self.format.bytes() as usize } else { 4 }
    }

    /// The cells that hold `rows` rows.
    pub(crate) fn cells(&self, rows: u32) -> u64 {
        if self.is_tiled() {
            u64::from(rows.div_ceil(TILE_ROWS)) * u64::from(self.units())
        } else {
            u64::from(rows) * u64::from(self.weight.columns)
        }
    }

    pub(crate) fn matrix_bytes(&self) -> u64 {
        self.cells(self.weight.rows) * self.cell_bytes() as u64
    }

    /// Fills `to` with the cells of `rows` from number `first` on.
    pub(crate) fn store(&self, rows: &Rows<'_>, first: usize, to: &mut [u8]) {
        let row_bytes = self.weight.row_bytes();
        let row = |index: usize| &rows.bytes[index * rows.stride..][..row_bytes];
        if !self.is_tiled() {
            let mut at = first * 4;
            let mut rest = to;
            while !rest.is_empty() {
                let from = &row(at / row_bytes)[at % row_bytes..];
                let (now, later) = rest.split_at_mut(from.len().min(rest.len()));
                now.copy_from_slice(&from[..now.len()]);
                at += now.len();
                rest = later;
            }
            return;
        }
        let units = self.units() as usize;
        let unit_bytes = self.format.bytes() as usize;
        let mut spare = vec![0; unit_bytes];
        for (index, cell) in (first..).zip(to.chunks_exact_mut(self.cell_bytes())) {
            let tile = index / units;
            let start = index % units * unit_bytes;
            let (chunks, tails) = cell.split_at_mut(unit_bytes / CHUNK * CHUNK * TILE);
            let chunks = chunks.as_chunks_mut::<CHUNK>().0;
            for (lane, index) in (tile * TILE..).take(TILE).enumerate() {
                let end = row_bytes.min(start + unit_bytes);
                let blocks = if index < rows.count as usize { &row(index)[start..end] } else { &[] };
                let (whole, tail) = self.unit(blocks, &mut spare).as_chunks::<CHUNK>();
                whole.iter().enumerate().for_each(|(chunk, bytes)| chunks[chunk * TILE + lane] = *bytes);
                tails[lane * tail.len()..][..tail.len()].copy_from_slice(tail);
            }
        }
    }

    /// The bytes of a unit: its blocks' bodies and then their heads. Blocks that it lacks are zeros.
    fn unit<'a>(&self, blocks: &'a [u8], spare: &'a mut [u8]) -> &'a [u8] {
        let head = self.format.head;
        let block = self.weight.encoding.block_bytes();
        if blocks.len() < spare.len() {
            spare.fill(0);
        } else if head == 0 {
            return blocks;
        }
        let (bodies, heads) = spare.split_at_mut(spare.len() / block * (block - head));
        for (index, bytes) in blocks.chunks_exact(block).enumerate() {
            heads[index * head..][..head].copy_from_slice(&bytes[..head]);
            bodies[index * (block - head)..][..block - head].copy_from_slice(&bytes[head..]);
        }
        if let Some(transposition) = self.weight.encoding.transposition() {
            bodies.as_chunks_mut().0.iter_mut().for_each(transposition.apply);
        }
        spare
    }
}

/// A cache's shape as the kernels take it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CacheLayout(records::Cache);

impl CacheLayout {
    pub(crate) fn of(cache: &Cache) -> Result<Self> {
        use Encoding::*;
        let Cache { encoding, heads, width, pool, .. } = *cache;
        let (bits, variant) = match encoding {
            F32 => (32, 0),
            F16 | BF16 => (16, (encoding == BF16).into()),
            Q8_0 => (8, 0),
            Q5_0 | Q5_1 => (5, (encoding == Q5_1).into()),
            Q4_0 | Q4_1 => (4, (encoding == Q4_1).into()),
            _ => return Err(Error::unsupported(format!("a cache cannot be kept in {encoding}"))),
        };
        let width = if pool.is_some() { width.next_multiple_of(8) } else { width };
        let head_values = cache.unit_entries() * width;
        let bytes = head_values / encoding.block_values() as u32 * encoding.block_bytes() as u32;
        let head_bytes = if pool.is_some() { bytes.next_multiple_of(CHUNK as u32) } else { bytes };
        let pool = pool.unwrap_or_default();
        let shift = cache.stride.map_or(0, u32::ilog2);
        Ok(Self(records::Cache {
            pages: 0,
            heads,
            width,
            head_values,
            head_bytes,
            bits,
            variant,
            pool,
            shift,
        }))
    }

    pub(crate) fn unit_bytes(self) -> u64 {
        u64::from(self.0.heads) * u64::from(self.0.head_bytes)
    }

    pub(crate) fn at(self, pages: u64) -> records::Cache {
        records::Cache { pages, ..self.0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_tiles_take_what_the_file_takes() {
        for format in Format::all() {
            let weight = Weight::matrix(format.encoding, 768, 48);
            assert_eq!(
                Layout::of(&weight).unwrap().matrix_bytes(),
                48 * weight.row_bytes() as u64,
                "{format:?}"
            );
        }
    }

    #[test]
    fn cells_do_not_depend_on_how_they_are_cut() {
        let mut rng = fastrand::Rng::with_seed(1);
        let tiled = Format::all().map(|format| (format.encoding, format.encoding.block_values() as u32));
        let tiled = tiled.map(|(encoding, block)| Weight::matrix(encoding, 3 * block, 21));
        for weight in tiled.chain([Weight::table(Encoding::F32, 7, 21)]) {
            let layout = Layout::of(&weight).unwrap();
            let stride = weight.row_bytes() + 5;
            let bytes: Vec<u8> = (0..21 * stride).map(|_| rng.u8(1..)).collect();
            let rows = Rows { slot: 0, first: 0, count: 21, stride, bytes: &bytes };
            let mut whole = vec![0xff; layout.matrix_bytes() as usize];
            let mut pieces = vec![0xee; whole.len()];
            layout.store(&rows, 0, &mut whole);
            for (index, piece) in pieces.chunks_mut(5 * layout.cell_bytes()).enumerate() {
                layout.store(&rows, 5 * index, piece);
            }
            assert_eq!(whole, pieces, "{weight:?}");
            let set_bits = |bytes: &[u8]| bytes.iter().map(|byte| byte.count_ones()).sum::<u32>();
            let expected: u32 = bytes.chunks(stride).map(|row| set_bits(&row[..weight.row_bytes()])).sum();
            assert_eq!(set_bits(&whole), expected, "{weight:?}");
        }
    }
}

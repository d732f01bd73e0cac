//! Stores and gathers the entries of a cache one by one, for sparse attention and its indexer.

use plimsoll_backend_api::Encoding;
use plimsoll_backend_api::graph::{CacheId, ValueId};

use super::Frame;
use super::kv::{PAGE, Pages};
use crate::kernels::{Kernels, LINE, Panel, Scales, TILE_ROWS, Tile, TileRow, prefetch};
use crate::layout::LANES;

/// One sequence's entries in a cache that is not transposed.
#[derive(Clone, Copy)]
pub(super) struct Entries<'a> {
    kernels: &'a Kernels,
    pages: Pages,
    table: &'a [u32],
    /// The binary logarithm of the positions for each entry.
    shift: u32,
}

impl<'a> Frame<'a> {
    pub(super) fn entries(&self, id: CacheId, sequence: u32) -> Entries<'a> {
        let cache = &self.program.plan.graph[id];
        Entries {
            kernels: self.kernels,
            pages: Pages::new(self.program.caches[id.index()], cache, false),
            table: self.step.table(cache.pool.unwrap_or_default(), sequence),
            shift: cache.stride.map_or(0, u32::ilog2),
        }
    }

    /// Stores the rows of `new` that end an entry.
    pub(super) fn store_entries(&self, new: ValueId, cache: CacheId) {
        for (first, span) in self.step.placed_spans() {
            let entries = self.entries(cache, span.sequence);
            for entry in entries.before(span.position)..entries.before(span.position + span.len) {
                let (page, index) = entries.locate(entry);
                let row = first + (((entry + 1) << entries.shift) - 1 - span.position) as usize;
                for (head, values) in self.row(new, row).chunks(entries.pages.width).enumerate() {
                    // SAFETY: the step's pages exist, and one thread does it all.
                    unsafe { entries.pages.store(self.kernels, page, head, index, values) };
                }
            }
        }
    }
}

impl Entries<'_> {
    /// The number of entries that end before `position`.
    pub(super) fn before(&self, position: u32) -> u32 {
        position >> self.shift
    }

    /// An entry's page, and its place there.
    fn locate(&self, entry: u32) -> (u32, usize) {
        let last = ((entry as usize + 1) << self.shift) - 1;
        (self.table[last / PAGE], entry as usize & (self.pages.entries - 1))
    }

    /// Copies one head of up to [`TILE_ROWS`] entries to `spare`, as the rows of a panel of floats.
    ///
    /// # Safety
    /// The step must let a token of this sequence see each of them, and no thread may be writing the cache.
    pub(super) unsafe fn gather(&self, entries: &[u32], head: usize, spare: &mut [f32]) -> Panel {
        let Pages { encoding, width, row_bytes, .. } = self.pages;
        let mut rows = [std::ptr::null(); TILE_ROWS];
        for (row, &entry) in rows.iter_mut().zip(entries) {
            let (page, index) = self.locate(entry);
            *row = self.pages.head(page, head).element::<u8>(index * row_bytes).cast_const();
            // The processor finds the rest of a row by itself.
            prefetch(*row);
            prefetch(row.wrapping_add(LINE));
        }
        let spare = &mut spare[..entries.len() * width];
        let is_copied = matches!(encoding, Encoding::F16 | Encoding::F32);
        for (index, &start) in rows[..entries.len()].iter().enumerate() {
            let row = Panel { start, encoding, stride: width, transposed: false };
            // SAFETY: the caller vouches for the row, and a copy is no longer than its floats.
            unsafe {
                if is_copied {
                    start.copy_to_nonoverlapping(
                        spare.as_mut_ptr().cast::<u8>().add(index * row_bytes),
                        row_bytes,
                    );
                } else if Panel::ENCODINGS.contains(&encoding) {
                    self.kernels.decode(row, &mut spare[index * width..][..width]);
                } else {
                    let bytes = std::slice::from_raw_parts(start, row_bytes);
                    encoding
                        .codec()
                        .expect("checked when lowering")
                        .decode(bytes, &mut spare[index * width..][..width]);
                }
            }
        }
        let encoding = if is_copied { encoding } else { Encoding::F32 };
        Panel { start: spare.as_ptr().cast(), encoding, stride: width, transposed: false }
    }
}

/// The most queries that [`score`] takes.
pub(super) const MAX_QUERIES: usize = 64;

/// Sets each of `scores` to the dot products of one of `queries` with the `rows` keys that were gathered.
///
/// # Safety
/// The panel must have that many rows.
pub(super) unsafe fn score(
    kernels: &Kernels,
    keys: Panel,
    rows: usize,
    queries: &[f32],
    scores: &mut [TileRow],
) {
    let Panel { start, encoding, stride: columns, .. } = keys;
    let mut inputs = [std::ptr::null(); MAX_QUERIES];
    inputs.iter_mut().zip(queries.chunks_exact(columns)).for_each(|(to, query)| *to = query.as_ptr().cast());
    assert_eq!(queries.len(), scores.len() * columns);
    let weights =
        std::array::from_fn(|group| start.wrapping_add(group * LANES * columns * encoding.block_bytes()));
    let inputs = &inputs[..scores.len()];
    let tile = Tile { encoding, is_interleaved: false, weights, columns, rows, inputs, scales: Scales::Any };
    // SAFETY: the caller vouches for the rows, and each input is a whole query.
    unsafe { kernels.multiply(&tile, scores) }
}

/// Calls `work` with each run of [`TILE_ROWS`] of `entries`, and with those that are left.
pub(super) fn by_tiles(entries: impl Iterator<Item = u32>, mut work: impl FnMut(&[u32])) {
    let mut tile = [0; TILE_ROWS];
    let mut len = 0;
    entries.for_each(|entry| {
        tile[len] = entry;
        len = (len + 1) % TILE_ROWS;
        if len == 0 {
            work(&tile);
        }
    });
    if len > 0 {
        work(&tile[..len]);
    }
}

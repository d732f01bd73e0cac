//! The pages of one cache of keys or values.
//!
//! A page holds each head in turn. Values lie position after position. Keys are transposed where a [`Panel`] can
//! be, so that one vector load gives the same dimension of eight positions and a score needs no sum across lanes.
//! Keys that are read one by one, as [`Entries`](super::entries::Entries), lie as values do.

use plimsoll_backend_api::graph::Cache;
use plimsoll_backend_api::{Encoding, PAGE_TOKENS};

use crate::buffer::Pointer;
use crate::kernels::{BLOCK, Kernels, Panel};

pub(super) const PAGE: usize = PAGE_TOKENS as usize;
/// A quantized page that more rows than this pass over is decoded once for them all.
const FEW_ROWS: usize = 8;

#[derive(Clone, Copy)]
pub(super) struct Pages {
    start: Pointer,
    pub(super) encoding: Encoding,
    heads: usize,
    /// The entries in a page.
    pub(super) entries: usize,
    pub(super) width: usize,
    pub(super) row_bytes: usize,
    transposed: bool,
}

impl Pages {
    pub(super) fn new(start: Pointer, cache: &Cache, keys: bool) -> Self {
        let encoding = cache.encoding;
        let width = cache.width as usize;
        let row_bytes = width / encoding.block_values() * encoding.block_bytes();
        let transposed = keys && Panel::ENCODINGS.contains(&encoding);
        let entries = cache.unit_entries() as usize;
        Self { start, encoding, heads: cache.heads as usize, entries, width, row_bytes, transposed }
    }

    /// Where one head of a page starts, and its bytes.
    pub(super) fn extent(&self, page: u32, head: usize) -> (*const u8, usize) {
        (self.head(page, head).element(0), self.entries * self.row_bytes)
    }

    pub(super) fn head(&self, page: u32, head: usize) -> Pointer {
        self.start.offset((page as usize * self.heads + head) * self.entries * self.row_bytes)
    }

    /// Stores one head of the position `index` of a page.
    ///
    /// # Safety
    /// The page must exist, and no other thread may be using this head.
    pub(super) unsafe fn store(
        &self,
        kernels: &Kernels,
        page: u32,
        head: usize,
        index: usize,
        values: &[f32],
    ) {
        let start = self.head(page, head);
        let (first, stride) = if self.transposed { (index, PAGE) } else { (index * self.width, 1) };
        let len = self.entries * self.width - first;
        // SAFETY: the caller's promise; each slice ends with the head.
        unsafe {
            match (self.encoding, self.encoding.codec()) {
                (Encoding::F16, _) => kernels.store_f16(values, start.slice_mut(first, len), stride),
                (Encoding::F32, _) => {
                    start
                        .slice_mut(first, len)
                        .iter_mut()
                        .step_by(stride)
                        .zip(values)
                        .for_each(|(to, from)| *to = *from);
                }
                (encoding, Some(codec)) if self.transposed => {
                    let block = &mut [0; 2 * BLOCK][..encoding.block_bytes()];
                    let rows = start.slice_mut(0, PAGE * self.row_bytes).chunks_exact_mut(PAGE * block.len());
                    for (values, rows) in values.chunks_exact(BLOCK).zip(rows) {
                        codec.encode(values, block);
                        Panel::store_column(block, index, rows);
                    }
                }
                (_, codec) => {
                    let row = start.slice_mut(index * self.row_bytes, self.row_bytes);
                    codec.expect("checked when lowering").encode(values, row);
                }
            }
        }
    }

    /// One head of a page as a matrix: a row for each dimension if `transposed`, else for each position.
    ///
    /// Where the page does not lie that way, or is quantized and has many `readers`, it is decoded into `spare`, which has room for `PAGE + 1` rows.
    ///
    /// # Safety
    /// The page must exist, and no thread may be writing it.
    pub(super) unsafe fn panel(
        &self,
        kernels: &Kernels,
        (page, head): (u32, usize),
        transposed: bool,
        readers: usize,
        spare: &mut [f32],
    ) -> Panel {
        let (start, bytes) = self.extent(page, head);
        let width = self.width;
        let stride = |transposed| if transposed { PAGE } else { width };
        let own = Panel {
            start,
            encoding: self.encoding,
            stride: stride(self.transposed),
            transposed: self.transposed,
        };
        let is_panel = Panel::ENCODINGS.contains(&self.encoding);
        let lies_right = is_panel && transposed == self.transposed;
        if lies_right && (readers <= FEW_ROWS || self.encoding.block_values() == 1) {
            return own;
        }
        let codec = self.encoding.codec().expect("checked when lowering");
        // SAFETY: the caller's promise.
        let bytes = unsafe { std::slice::from_raw_parts(start, bytes) };
        let (matrix, line) = spare.split_at_mut(PAGE * width);
        if lies_right {
            // SAFETY: the panel is this head of the page, and its rows are whole blocks.
            unsafe { kernels.decode(own, matrix) };
        } else if self.transposed {
            // SAFETY: the panel is this head of the page.
            unsafe { kernels.transpose(own, matrix) };
        } else if transposed {
            for (index, bytes) in bytes.chunks_exact(self.row_bytes).enumerate() {
                codec.decode(bytes, &mut line[..width]);
                matrix[index..].iter_mut().step_by(PAGE).zip(&*line).for_each(|(to, from)| *to = *from);
            }
        } else {
            codec.decode(bytes, matrix);
        }
        Panel {
            start: matrix.as_ptr().cast(),
            encoding: Encoding::F32,
            stride: stride(transposed),
            transposed,
        }
    }

    /// The floats that [`panel`](Self::panel) needs as its spare.
    pub(super) fn spare_floats(width: usize) -> usize {
        (PAGE + 1) * width
    }
}

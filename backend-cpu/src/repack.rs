//! Repacking: the copying that turns eight rows into a group of the [layout](crate::layout). It sets the pace of a
//! load.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use crate::layout::LANES;

/// Goes along eight rows at once, and writes each field of theirs side by side.
pub(crate) struct Interleaver {
    pub(crate) rows: [*const u8; LANES],
    pub(crate) group: *mut u8,
    /// The bytes of each row that are done.
    pub(crate) at: usize,
}

impl Interleaver {
    /// Goes on to `end`, in fields of `N` bytes.
    ///
    /// # Safety
    /// That must be a whole number of fields. The rows must reach there, and the group must have room for them.
    #[inline(always)]
    pub(crate) unsafe fn fields<const N: usize>(&mut self, end: usize) {
        while self.at < end {
            // SAFETY: the caller's promise.
            unsafe {
                let fields = self.rows.map(|row| row.add(self.at).cast::<[u8; N]>().read());
                self.group.add(self.at * LANES).cast::<[[u8; N]; LANES]>().write(fields);
            }
            self.at += N;
        }
    }

    /// The same as [`fields`](Self::fields) of four bytes, and faster.
    ///
    /// # Safety
    /// As there.
    #[inline(always)]
    pub(crate) unsafe fn words(&mut self, end: usize) {
        // SAFETY: the caller's promise; every x86-64 processor has these instructions.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            while self.at + 16 <= end {
                for (half, rows) in self.rows.as_chunks::<4>().0.iter().enumerate() {
                    let [a, b, c, d] = rows.map(|row| _mm_loadu_si128(row.add(self.at).cast()));
                    let low = (_mm_unpacklo_epi32(a, b), _mm_unpacklo_epi32(c, d));
                    let high = (_mm_unpackhi_epi32(a, b), _mm_unpackhi_epi32(c, d));
                    let to = self.group.add(self.at * LANES).cast::<__m128i>().add(half);
                    for (index, (ab, cd)) in [low, high].into_iter().enumerate() {
                        _mm_storeu_si128(to.add(4 * index), _mm_unpacklo_epi64(ab, cd));
                        _mm_storeu_si128(to.add(4 * index + 2), _mm_unpackhi_epi64(ab, cd));
                    }
                }
                self.at += 16;
            }
            self.fields::<4>(end);
        }
    }
}

/// Makes a group of rows whose blocks are a 16-bit scale and then levels, which `transpose` reorders.
pub(crate) fn interleave_transposed(rows: [&[u8]; LANES], transpose: fn(&mut [u8; 16]), group: &mut [u8]) {
    const BYTES: usize = 18;
    let rows = rows.map(|row| row.as_chunks::<BYTES>().0);
    for (index, group) in group.chunks_exact_mut(LANES * BYTES).take(rows[0].len()).enumerate() {
        let mut blocks = rows.map(|row| row[index]);
        blocks.iter_mut().for_each(|[_, _, levels @ ..]| transpose(levels));
        let rows = blocks.each_ref().map(|block| block.as_ptr());
        let mut to = Interleaver { rows, group: group.as_mut_ptr(), at: 0 };
        // SAFETY: each row is one block, and the group has room for eight.
        unsafe {
            to.fields::<2>(2);
            to.words(BYTES);
        }
    }
}

//! Which pages of each KV pool belong to which sequence.

use std::ops::Range;

use plimsoll_backend_api::{NO_PAGE, PAGE_TOKENS, Span};

use crate::{Error, Result};

struct Pool {
    window: Option<u32>,
    /// The lowest pages are taken first, so that a short context touches little of the pool.
    free: Vec<u32>,
}

pub(crate) struct Pages {
    pools: Vec<Pool>,
    context: u32,
    /// The tokens that each sequence holds.
    lengths: Vec<u32>,
    /// As a step takes it: by pool, then by sequence, then by page of positions.
    pub(crate) tables: Vec<u32>,
}

/// The entries of a page table that cover `positions`.
fn entries(positions: Range<u32>) -> Range<usize> {
    (positions.start / PAGE_TOKENS) as usize..positions.end.div_ceil(PAGE_TOKENS) as usize
}

impl Pages {
    /// `pools` gives each one's window and its number of pages.
    pub(crate) fn new(pools: impl Iterator<Item = (Option<u32>, u32)>, context: u32, sequences: u32) -> Self {
        let pools: Vec<Pool> =
            pools.map(|(window, pages)| Pool { window, free: (0..pages).rev().collect() }).collect();
        let tables = vec![NO_PAGE; pools.len() * sequences as usize * entries(0..context).end];
        Self { pools, context, lengths: vec![0; sequences as usize], tables }
    }

    pub(crate) fn sequences(&self) -> u32 {
        self.lengths.len() as u32
    }

    pub(crate) fn table_len(&self) -> usize {
        entries(0..self.context).end
    }

    pub(crate) fn len(&self, sequence: u32) -> Option<u32> {
        self.lengths.get(sequence as usize).copied()
    }

    /// Where one sequence's table for one pool is in `tables`.
    fn table(&self, pool: usize, sequence: u32) -> Range<usize> {
        let start = (pool * self.lengths.len() + sequence as usize) * self.table_len();
        start..start + self.table_len()
    }

    fn release(&mut self, pool: usize, sequence: u32, entries: Range<usize>) {
        let table = self.table(pool, sequence);
        let pages = self.tables[table][entries].iter_mut().rev().map(|page| std::mem::replace(page, NO_PAGE));
        self.pools[pool].free.extend(pages.filter(|&page| page != NO_PAGE));
    }

    /// Gives each span, which starts at its sequence's end, the pages that it needs; or changes no length.
    pub(crate) fn extend(&mut self, spans: &[Span]) -> Result<()> {
        let end = |span: &Span| span.position as usize + span.len as usize;
        let full = |needed: usize| Error::ContextFull { needed, context: self.context };
        if let Some(span) = spans.iter().find(|span| end(span) > self.context as usize) {
            return Err(full(end(span)));
        }
        let all =
            self.lengths.iter().chain(spans.iter().map(|span| &span.len)).map(|&len| len as usize).sum();
        let no_room = full(all);
        let new = |span: &Span| entries(0..span.position).end..entries(0..span.position + span.len).end;
        for pool in 0..self.pools.len() {
            for span in spans {
                self.release(pool, span.sequence, 0..entries(span.visible(self.pools[pool].window)).start);
            }
            if self.pools[pool].free.len() < spans.iter().map(|span| new(span).len()).sum() {
                return Err(no_room);
            }
        }
        for span in spans {
            for pool in 0..self.pools.len() {
                let table = self.table(pool, span.sequence);
                self.tables[table][new(span)].fill_with(|| self.pools[pool].free.pop().unwrap_or(NO_PAGE));
            }
            self.lengths[span.sequence as usize] += span.len;
        }
        Ok(())
    }

    /// Shortens a sequence to at most `len` tokens, and returns its length. That is 0 if a window has already
    /// dropped positions that the next token would need.
    pub(crate) fn truncate(&mut self, sequence: u32, len: u32) -> u32 {
        let len = len.min(self.lengths[sequence as usize]);
        let whole = (0..self.pools.len()).all(|pool| {
            let first = Span { sequence, position: len, len: 1 }.visible(self.pools[pool].window).start;
            first == len || !self.tables[self.table(pool, sequence)][entries(first..len)].contains(&NO_PAGE)
        });
        let len = if whole { len } else { 0 };
        for pool in 0..self.pools.len() {
            self.release(
                pool,
                sequence,
                entries(0..len).end..entries(0..self.lengths[sequence as usize]).end,
            );
        }
        self.lengths[sequence as usize] = len;
        len
    }
}

#[cfg(test)]
mod tests {
    use plimsoll_backend_api::Limits;

    use super::*;
    use crate::layout::pool_pages;

    fn span(pages: &Pages, sequence: u32, len: u32) -> Span {
        Span { sequence, position: pages.len(sequence).unwrap(), len }
    }

    #[test]
    fn sequences_share_the_pool_and_one_may_use_it_all() {
        let mut pages = Pages::new([(None, 4)].into_iter(), 128, 2);
        pages.extend(&[span(&pages, 0, 33), span(&pages, 1, 64)]).unwrap();
        assert_eq!(pages.tables, [0, 1, NO_PAGE, NO_PAGE, 2, 3, NO_PAGE, NO_PAGE]);
        assert!(matches!(
            pages.extend(&[span(&pages, 0, 1), span(&pages, 1, 1)]),
            Err(Error::ContextFull { .. })
        ));
        assert_eq!((pages.len(0), pages.len(1)), (Some(33), Some(64)));
        assert_eq!(pages.truncate(1, 0), 0);
        pages.extend(&[span(&pages, 0, 95)]).unwrap();
        assert!(matches!(
            pages.extend(&[span(&pages, 0, 1)]),
            Err(Error::ContextFull { needed: 129, context: 128 })
        ));
    }

    #[test]
    fn a_windowed_pool_never_needs_more_pages_than_it_is_planned() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..50 {
            let limits = Limits { tokens: rng.u32(1..100), outputs: 1, sequences: 3, threads: 1 };
            let window = Some(rng.u32(1..150));
            let planned = pool_pages(window, &limits).at(1 << 15);
            let mut pages = Pages::new([(window, planned)].into_iter(), 1 << 15, 3);
            for _ in 0..200 {
                let span = span(&pages, rng.u32(0..3), rng.u32(1..=limits.tokens));
                pages.extend(&[span]).unwrap();
                assert!(
                    !pages.tables[pages.table(0, span.sequence)][entries(span.visible(window))]
                        .contains(&NO_PAGE)
                );
            }
            let mut held: Vec<u32> = pages
                .tables
                .iter()
                .chain(&pages.pools[0].free)
                .copied()
                .filter(|&page| page != NO_PAGE)
                .collect();
            held.sort();
            assert_eq!(held, Vec::from_iter(0..planned));
        }
    }

    #[test]
    fn a_sequence_cannot_go_back_past_its_window() {
        let mut pages = Pages::new([(None, 10), (Some(40), 10)].into_iter(), 320, 1);
        pages.extend(&[span(&pages, 0, 200)]).unwrap();
        pages.extend(&[span(&pages, 0, 10)]).unwrap();
        assert_eq!(pages.truncate(0, 205), 205);
        assert_eq!(pages.truncate(0, 150), 0);
        assert_eq!(pages.pools.iter().map(|pool| pool.free.len()).collect::<Vec<_>>(), [10, 10]);
    }
}

//! Which pages of each KV pool belong to which sequence.

use std::ops::Range;

use plimsoll_backend_api::{NO_PAGE, PAGE_TOKENS, Span};

use crate::{Error, Result};

struct Pool {
    window: Option<u32>,
    /// The lowest pages are taken first, so that a short context touches little of the pool.
    free: Vec<u32>,
    /// For each sequence, a page for each run of its positions. Together they are about as long as the context.
    tables: Vec<Vec<u32>>,
}

pub(crate) struct Pages {
    pools: Vec<Pool>,
    context: u32,
    /// The tokens that each sequence holds.
    lengths: Vec<u32>,
}

/// The entries of a page table that cover `positions`.
fn entries(positions: Range<u32>) -> Range<usize> {
    (positions.start / PAGE_TOKENS) as usize..positions.end.div_ceil(PAGE_TOKENS) as usize
}

impl Pages {
    /// `pools` gives each one's window and its number of pages.
    pub(crate) fn new(pools: impl Iterator<Item = (Option<u32>, u32)>, context: u32, sequences: u32) -> Self {
        let tables = vec![Vec::new(); sequences as usize];
        let pools = pools.map(|(window, pages)| Pool {
            window,
            free: (0..pages).rev().collect(),
            tables: tables.clone(),
        });
        Self { pools: pools.collect(), context, lengths: vec![0; sequences as usize] }
    }

    pub(crate) fn len(&self, sequence: u32) -> Option<u32> {
        self.lengths.get(sequence as usize).copied()
    }

    /// Gives each span, which starts at its sequence's end, the pages that it needs, and returns the step's page
    /// tables. If there is no room, no length changes.
    pub(crate) fn extend(&mut self, spans: &[Span]) -> Result<Vec<u32>> {
        let context = self.context;
        let mut ends = spans.iter().map(|span| span.position as usize + span.len as usize);
        if let Some(needed) = ends.find(|&end| end > context as usize) {
            return Err(Error::ContextFull { needed, context });
        }
        for Pool { window, free, tables } in &mut self.pools {
            let mut wanted = 0;
            for span in spans {
                let table = &mut tables[span.sequence as usize];
                wanted += span.table_len() - table.len();
                let passed = table.iter_mut().take(entries(span.visible(*window)).start).rev();
                free.extend(
                    passed.map(|page| std::mem::replace(page, NO_PAGE)).take_while(|&page| page != NO_PAGE),
                );
            }
            if free.len() < wanted {
                let needed = self
                    .lengths
                    .iter()
                    .chain(spans.iter().map(|span| &span.len))
                    .map(|&len| len as usize)
                    .sum();
                return Err(Error::ContextFull { needed, context });
            }
        }
        spans.iter().for_each(|span| self.lengths[span.sequence as usize] += span.len);
        let mut all = Vec::new();
        for Pool { free, tables, .. } in &mut self.pools {
            for span in spans {
                let table = &mut tables[span.sequence as usize];
                table.resize_with(span.table_len(), || free.pop().unwrap_or(NO_PAGE));
                all.extend_from_slice(table);
            }
        }
        Ok(all)
    }

    /// Shortens a sequence to at most `len` tokens, and returns its length. That is 0 if a window has already
    /// dropped positions that the next token would need.
    pub(crate) fn truncate(&mut self, sequence: u32, len: u32) -> u32 {
        let (index, len) = (sequence as usize, len.min(self.lengths[sequence as usize]));
        let whole = self.pools.iter().all(|pool| {
            let first = Span { sequence, position: len, len: 1 }.visible(pool.window).start;
            !pool.tables[index][entries(first..len)].contains(&NO_PAGE)
        });
        self.lengths[index] = if whole { len } else { 0 };
        for Pool { free, tables, .. } in &mut self.pools {
            let dropped = tables[index].split_off(entries(0..self.lengths[index]).end);
            free.extend(dropped.into_iter().rev().filter(|&page| page != NO_PAGE));
            tables[index].shrink_to_fit();
        }
        self.lengths[index]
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
        assert_eq!(pages.extend(&[span(&pages, 0, 33), span(&pages, 1, 64)]).unwrap(), [0, 1, 2, 3]);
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
                assert!(!pages.extend(&[span]).unwrap()[entries(span.visible(window))].contains(&NO_PAGE));
            }
            let mut held: Vec<u32> = pages.pools[0]
                .tables
                .iter()
                .flatten()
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

//! One step's batch: tokens from several sequences, laid end to end.

use std::ops::Range;

use abi_stable::StableAbi;

use crate::Result;
use crate::error::ensure;
use crate::graph::{Graph, Op, RowCount};

/// Positions in one page of a KV cache.
pub const PAGE_TOKENS: u32 = 32;

/// The entry of a page table for positions that are not held.
pub const NO_PAGE: u32 = u32::MAX;

/// The largest step that a lowered graph must run. Its sizes cover every smaller one, at any context.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, StableAbi)]
pub struct Limits {
    /// Tokens in a step.
    pub tokens: u32,
    /// Tokens in a step whose outputs are wanted.
    pub outputs: u32,
    /// Sequences that can exist at once.
    pub sequences: u32,
    /// Host threads that the device may be opened with.
    pub threads: u32,
}

impl Limits {
    /// The most tokens, outputs, sequences or threads that can be asked for.
    pub const MAX: u32 = 1 << 16;

    /// The most rows that a value of this kind can have.
    pub fn rows(&self, rows: RowCount) -> u32 {
        match rows {
            RowCount::Tokens => self.tokens,
            RowCount::Outputs => self.outputs,
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let all = [self.tokens, self.outputs, self.sequences, self.threads];
        ensure!(all.iter().all(|n| (1..=Self::MAX).contains(n)), "{self:?} must be from 1 to {}", Self::MAX);
        Ok(())
    }
}

/// Consecutive tokens of one sequence.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct Span {
    /// The sequence: its unit of recurrent state. It has at most one span in a step.
    pub sequence: u32,
    /// The position of the first token. At 0, recurrent state starts afresh.
    pub position: u32,
    /// How many tokens; at least one.
    pub len: u32,
}

impl Span {
    /// The entries in this span's page table.
    pub fn table_len(&self) -> usize {
        (self.position as usize + self.len as usize).div_ceil(PAGE_TOKENS as usize)
    }

    /// The positions that these tokens attend to, taken together.
    pub fn visible(&self, window: Option<u32>) -> Range<u32> {
        let start = window.map_or(0, |window| self.position.saturating_add(1).saturating_sub(window));
        start..self.position.saturating_add(self.len)
    }
}

/// What one run of a program works on.
#[derive(Clone, Copy, Debug)]
pub struct Step<'a> {
    /// The token ids, span after span.
    pub tokens: &'a [u32],
    /// Whose tokens they are.
    pub spans: &'a [Span],
    /// The indices in `tokens` of the rows that [`Op::Pick`] keeps.
    pub outputs: &'a [u32],
    /// Page tables: pool after pool, and in each, span after span. A span's table has an entry for each page of
    /// positions from 0 to its end.
    pub pages: &'a [u32],
}

impl<'a> Step<'a> {
    /// The number of rows that a value of this kind has in this step.
    pub fn rows(&self, rows: RowCount) -> usize {
        match rows {
            RowCount::Tokens => self.tokens.len(),
            RowCount::Outputs => self.outputs.len(),
        }
    }

    /// One sequence's page table in one pool; empty if the step has none.
    pub fn table(&self, pool: u32, sequence: u32) -> &'a [u32] {
        let earlier = self.spans.iter().take_while(|span| span.sequence != sequence);
        let len = self.spans.get(earlier.clone().count()).map_or(0, Span::table_len);
        let each_pool: usize = self.spans.iter().map(Span::table_len).sum();
        let start =
            each_pool.saturating_mul(pool as usize).saturating_add(earlier.map(Span::table_len).sum());
        self.pages.get(start..start.saturating_add(len)).unwrap_or_default()
    }

    /// Each span, with the index of its first token.
    pub fn placed_spans(&self) -> impl Iterator<Item = (usize, Span)> + use<'a> {
        self.spans.iter().scan(0, |row, span| Some((std::mem::replace(row, *row + span.len as usize), *span)))
    }

    /// Checks everything that a kernel indexes with, so that backends need not.
    pub(crate) fn check(&self, graph: &Graph, limits: &Limits, cache_units: &[u32]) -> Result<()> {
        let tokens = self.tokens.len();
        ensure!(tokens <= limits.tokens as usize, "{tokens} tokens are past the limit of {}", limits.tokens);
        ensure!(self.outputs.len() <= limits.outputs as usize, "more than {} outputs", limits.outputs);
        ensure!(self.outputs.iter().all(|&row| (row as usize) < tokens), "an output is not among the tokens");
        let covered: u64 = self.spans.iter().map(|span| u64::from(span.len)).sum();
        ensure!(covered == tokens as u64, "the spans cover {covered} tokens of {tokens}");
        for (index, span) in self.spans.iter().enumerate() {
            ensure!(span.len > 0 && span.position.checked_add(span.len).is_some(), "{span:?} is impossible");
            ensure!(span.sequence < limits.sequences, "{span:?} has no such sequence");
            let repeated = self.spans[..index].iter().any(|other| other.sequence == span.sequence);
            ensure!(!repeated, "sequence {} has two spans", span.sequence);
        }
        for op in graph.ops() {
            if let Op::Embed { table, .. } = *op {
                let known = graph[table].rows;
                ensure!(self.tokens.iter().all(|&id| id < known), "a token id is not below {known}");
            }
        }
        for &(cache, window) in graph.cache_uses() {
            let held = cache_units[cache.index()];
            match graph[cache].pool {
                Some(pool) => self.check_pages(pool, held, window)?,
                None => {
                    ensure!(self.spans.iter().all(|span| span.sequence < held), "a sequence has no state")
                }
            }
        }
        Ok(())
    }

    fn check_pages(&self, pool: u32, pages: u32, window: Option<u32>) -> Result<()> {
        for span in self.spans {
            let visible = span.visible(window);
            let entries = (visible.start / PAGE_TOKENS) as usize..visible.end.div_ceil(PAGE_TOKENS) as usize;
            let table = self.table(pool, span.sequence).get(entries);
            // Without a short cut, this loop is vectorized.
            let held = table.is_some_and(|table| table.iter().fold(0, |last, &page| last.max(page)) < pages);
            ensure!(held, "sequence {} lacks a page for positions {visible:?} in pool {pool}", span.sequence);
        }
        Ok(())
    }
}

//! The steps of a case, with their tokens and page tables.

use std::collections::HashMap;

use fastrand::Rng;
use plimsoll_backend_api::graph::{Graph, Op};
use plimsoll_backend_api::{Limits, NO_PAGE, PAGE_TOKENS, Span, Step};

/// The spans of each step.
pub(crate) type Spans = Vec<Vec<Span>>;

pub(crate) fn span(sequence: u32, position: u32, len: u32) -> Span {
    Span { sequence, position, len }
}

/// Each step lists how many tokens sequences 2, 1 and 0 go on by.
pub(crate) fn ragged(steps: &[[u32; 3]]) -> Spans {
    let mut positions = [0; 3];
    let step = |lens: &[u32; 3]| {
        let each = (0..3).rev().zip(*lens).zip(&mut positions).filter(|((_, len), _)| *len > 0);
        each.map(|((sequence, len), at)| span(sequence, std::mem::replace(at, *at + len), len)).collect()
    };
    steps.iter().map(step).collect()
}

/// Steps of one sequence.
pub(crate) fn batches(lens: &[u32]) -> Spans {
    ragged(&lens.iter().map(|&len| [0, 0, len]).collect::<Vec<_>>())
}

/// A step that owns its lists.
pub(crate) struct Batch {
    tokens: Vec<u32>,
    spans: Vec<Span>,
    outputs: Vec<u32>,
    pub(crate) pages: Vec<u32>,
}

impl Batch {
    pub(crate) fn step(&self) -> Step<'_> {
        Step { tokens: &self.tokens, spans: &self.spans, outputs: &self.outputs, pages: &self.pages }
    }

    /// Gives each sequence and each page the next number, and the last the first.
    pub(crate) fn renumber(&mut self, sequences: u32, pages: u32) {
        self.spans.iter_mut().for_each(|span| span.sequence = (span.sequence + 1) % sequences);
        self.pages.iter_mut().for_each(|page| *page = (*page + 1) % pages);
    }

    pub(crate) fn describe(&self) -> String {
        let each = |s: &Span| format!("{}..{} of sequence {}", s.position, s.position + s.len, s.sequence);
        self.spans.iter().map(each).collect::<Vec<_>>().join(", ")
    }
}

pub(crate) struct Script {
    pub(crate) batches: Vec<Batch>,
    /// No larger than the steps need, so that a size which is too small for them shows.
    pub(crate) limits: Limits,
    /// How many pages each pool has.
    pub(crate) pool_pages: Vec<u32>,
}

impl Script {
    pub(crate) fn new(graph: &Graph, steps: &Spans, threads: u32, rng: &mut Rng) -> Self {
        let table_rows =
            |op: &Op| if let Op::Embed { table, .. } = *op { Some(graph[table].rows) } else { None };
        let vocabulary = graph.ops().iter().filter_map(table_rows).min().unwrap_or(1);
        let mut batches = Vec::new();
        for (index, spans) in steps.iter().enumerate() {
            let count = spans.iter().map(|span| span.len).sum();
            let tokens = (0..count).map(|row| if row == 1 { vocabulary - 1 } else { rng.u32(..vocabulary) });
            // The first step wants no output, and the others want theirs out of order.
            let outputs = (0..count).rev().step_by(3).filter(|_| index > 0).collect();
            batches.push(Batch {
                tokens: tokens.collect(),
                spans: spans.clone(),
                outputs,
                pages: Vec::new(),
            });
        }

        let pools = graph.caches().iter().filter_map(|cache| Some(cache.pool? + 1)).max().unwrap_or(0);
        let mut pool_pages = Vec::new();
        for pool in 0..pools {
            let (tables, count) = tables(steps, window(graph, pool));
            let mut shuffled = Vec::from_iter(0..count);
            rng.shuffle(&mut shuffled);
            for (batch, table) in batches.iter_mut().zip(tables) {
                batch.pages.extend(table.iter().map(|&page| shuffled.get(page as usize).unwrap_or(&NO_PAGE)));
            }
            pool_pages.push(count);
        }

        let most = |count: fn(&Batch) -> usize| batches.iter().map(count).max().unwrap_or(0).max(1) as u32;
        let limits = Limits {
            tokens: most(|batch| batch.tokens.len()),
            outputs: most(|batch| batch.outputs.len()),
            sequences: steps.iter().flatten().map(|span| span.sequence + 1).max().unwrap_or(1),
            threads,
        };
        Self { batches, limits, pool_pages }
    }
}

/// The widest window of the ops that use `pool`.
fn window(graph: &Graph, pool: u32) -> Option<u32> {
    let windows = graph.ops().iter().flat_map(|op| {
        let pooled = op.caches().into_iter().filter(|&cache| graph[cache].pool == Some(pool));
        pooled.map(|cache| graph.window(op, cache))
    });
    windows.collect::<Option<Vec<u32>>>()?.into_iter().max()
}

/// One pool's tables for each step, and its number of pages. A page is used again as soon as it leaves its
/// window or its sequence is cut short.
fn tables(steps: &Spans, window: Option<u32>) -> (Vec<Vec<u32>>, u32) {
    let mut held = HashMap::<u32, Vec<u32>>::new();
    let mut free = Vec::new();
    let mut count = 0;
    let mut all = Vec::new();
    for spans in steps {
        for span in spans {
            let table = held.entry(span.sequence).or_default();
            let kept = span.visible(window).start / PAGE_TOKENS..span.position.div_ceil(PAGE_TOKENS);
            let released =
                (0..).zip(table).filter(|(entry, page)| !kept.contains(entry) && **page != NO_PAGE);
            free.extend(released.map(|(_, page)| std::mem::replace(page, NO_PAGE)));
        }
        let mut step = Vec::new();
        for span in spans {
            let table = held.entry(span.sequence).or_default();
            table.resize(span.table_len(), NO_PAGE);
            for page in
                table[(span.position / PAGE_TOKENS) as usize..].iter_mut().filter(|page| **page == NO_PAGE)
            {
                *page = free.pop().unwrap_or(count);
                count = count.max(*page + 1);
            }
            step.extend_from_slice(table);
        }
        all.push(step);
    }
    (all, count)
}

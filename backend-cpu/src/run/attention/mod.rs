//! Flash attention over the paged KV cache, in tiles with an online softmax, so that scratch does not grow with
//! the context.
//!
//! The query heads that share a KV head (GQA), for a few consecutive tokens, are the rows of one small matmul.
//! When such blocks are too few to occupy the threads, each one's context is cut into parts that are merged after.
//! [`reduce`] says why neither choice changes a bit of the result.

mod bias;
mod reduce;

use std::ops::Range;

use plimsoll_backend_api::graph::{Attending, Graph, Op, ValueId};
use plimsoll_backend_api::{Limits, Span};

use super::Frame;
use super::kv::{PAGE, Pages};
use crate::buffer::Pointer;
use crate::kernels::{Kernels, Running};
use crate::pool::Pool;
use reduce::{LEVELS, Partial, STRANDS, TILE};

/// The rows that a block aims for.
const BLOCK_ROWS: usize = 24;
/// Blocks are cut only while there are fewer than this many for each thread.
const TASKS_PER_THREAD: usize = 2;
/// Below this many tokens, storing their keys and values is not worth a loop of its own on the threads.
const FEW_TOKENS: usize = 8;

#[derive(Clone, Copy)]
pub(crate) struct AttentionShape {
    kv_heads: usize,
    /// Query heads for each KV head.
    group: usize,
    key_size: usize,
    value_size: usize,
    /// The tokens in a block.
    block_tokens: usize,
}

impl AttentionShape {
    pub(crate) fn of(graph: &Graph, value: ValueId) -> Self {
        let Attending { q, keys, value_size, .. } = graph.attending(graph.op(value)).expect("attention");
        let group = (graph[q].width / graph[keys].width / graph[keys].heads) as usize;
        let kv_heads = graph[keys].heads as usize;
        let key_size = graph[keys].width as usize;
        Self {
            kv_heads,
            group,
            key_size,
            value_size: value_size as usize,
            block_tokens: (BLOCK_ROWS / group).max(1),
        }
    }

    fn rows(&self) -> usize {
        self.block_tokens * self.group
    }

    /// A thread's queries, scores and decoded page, and a partial result for each level of merges.
    fn thread_floats(&self) -> usize {
        let spare = Pages::spare_floats(self.key_size.max(self.value_size));
        (self.rows() * (self.key_size + TILE) + spare).next_multiple_of(32) + LEVELS * self.partial_floats()
    }

    /// A block's sums and running softmax.
    fn partial_floats(&self) -> usize {
        (self.rows() * (self.value_size + 2)).next_multiple_of(32)
    }

    /// Each thread's own part, then the partial results: one for each thread, or for each task of a cut step.
    pub(crate) fn workspace_bytes(&self, limits: &Limits) -> u64 {
        let floats = self.thread_floats() + 2 * TASKS_PER_THREAD * self.partial_floats();
        floats as u64 * u64::from(limits.threads) * 4
    }
}

/// A few consecutive tokens of one sequence, for one KV head.
#[derive(Clone, Copy)]
struct Block {
    head: usize,
    /// The step's row of the first token.
    row: usize,
    span: Span,
    /// Where the sequence's whole span ends.
    end: u32,
}

struct Attention<'a> {
    frame: &'a Frame<'a>,
    shape: AttentionShape,
    op: &'a Op,
    queries: Pointer,
    /// The step's keys, and its values unless the cache is MLA's.
    fresh: &'a [ValueId],
    result: Pointer,
    keys: Pages,
    values: Pages,
    pool: u32,
    scale: f32,
    window: Option<u32>,
    ahead: Option<ValueId>,
}

impl Frame<'_> {
    pub(super) fn attend(&self, pool: &mut Pool, value: ValueId, workspace: Pointer) {
        let program = self.program;
        let graph = &self.program.plan.graph;
        let op = graph.op(value);
        let Attending { q, k, v, keys, values, scale, window, .. } = graph.attending(op).expect("attention");
        let key_pages = Pages::new(program.caches[keys.index()], &graph[keys], true);
        let attention = Attention {
            frame: self,
            shape: AttentionShape::of(graph, value),
            op,
            queries: self.place(q),
            fresh: &[k, v.unwrap_or(k)][..1 + usize::from(v.is_some())],
            result: self.place(value),
            keys: key_pages,
            values: values.map_or(key_pages, |id| Pages::new(program.caches[id.index()], &graph[id], false)),
            pool: graph[keys].pool.unwrap_or_default(),
            scale,
            window,
            ahead: if let Op::Attention { ahead, .. } = *op { ahead } else { None },
        };
        attention.run(pool, workspace);
    }

    /// The attention sink of a query head of the step's token `row`.
    pub(super) fn sink(&self, op: &Op, row: usize, head: usize) -> Option<f32> {
        match *op {
            Op::Attention { sinks, .. } | Op::CompressedAttention { sinks, .. } => {
                Some(self.floats(sinks?)[head])
            }
            Op::BiasedAttention { sinks, .. } => Some(self.row(sinks?, row)[head]),
            _ => None,
        }
    }
}

/// Divides a head's sums by its softmax's total, to which an attention sink adds.
pub(super) fn normalize(kernels: &Kernels, sums: &[f32], own: Running, sink: Option<f32>, out: &mut [f32]) {
    let sink = sink.map(|max| Running { max, total: 1.0 });
    let max = sink.map_or(own.max, |sink| sink.max.max(own.max));
    let share = |running: Running| if running.max == max { 1.0 } else { (running.max - max).exp() };
    let total = own.total * share(own) + sink.map_or(0.0, share);
    out.fill(0.0);
    if total != 0.0 {
        kernels.add_scaled(sums, share(own) / total, out);
    }
}

impl Attention<'_> {
    /// Writes one head of the keys (`which` is 0) or values of a span that starts at the step's row `first`.
    ///
    /// # Safety
    /// No other thread may be using that head of the pages that the span's tokens fall on.
    unsafe fn store(&self, which: usize, head: usize, first: usize, span: Span) {
        let Frame { step, kernels, .. } = *self.frame;
        let shape = self.shape;
        let (pages, size) = [(self.keys, shape.key_size), (self.values, shape.value_size)][which];
        let source = self.frame.place(self.fresh[which]);
        let table = step.table(self.pool, span.sequence);
        for (row, position) in (first..).zip(span.position as usize..).take(span.len as usize) {
            // SAFETY: the caller's promise; the operand is only read.
            unsafe {
                let values = source.slice((row * shape.kv_heads + head) * size, size);
                pages.store(kernels, table[position / PAGE], head, position % PAGE, values);
            }
        }
    }

    fn store_all(&self, pool: &mut Pool) {
        let step = self.frame.step;
        let heads = self.shape.kv_heads;
        let store = |task: usize, _| {
            for (first, span) in step.placed_spans() {
                // SAFETY: each task has its own head of one cache.
                unsafe { self.store(task / heads, task % heads, first, span) };
            }
        };
        let tasks = self.fresh.len() * heads;
        if step.tokens.len() < FEW_TOKENS {
            (0..tasks).for_each(|task| store(task, 0))
        } else {
            pool.run(tasks, &store)
        }
    }

    /// Whether no span has a page that another one writes.
    fn spans_are_apart(&self) -> bool {
        let step = self.frame.step;
        let spans = self.frame.step.spans;
        let table = |span: &Span| step.table(self.pool, span.sequence);
        spans.iter().all(|span| {
            let mut others = spans.iter().filter(|other| other.sequence != span.sequence).map(table);
            let written = &table(span)[span.position as usize / PAGE..];
            others.all(|other| written.iter().all(|page| !other.contains(page)))
        })
    }

    /// The blocks of one KV head.
    fn blocks_per_head(&self) -> usize {
        self.frame.step.spans.iter().map(|span| (span.len as usize).div_ceil(self.shape.block_tokens)).sum()
    }

    fn block(&self, head: usize, mut index: usize) -> Block {
        let size = self.shape.block_tokens;
        for (start, span) in self.frame.step.placed_spans() {
            let skipped = index * size;
            let len = span.len as usize;
            if skipped < len {
                let end = span.position + span.len;
                let span = Span {
                    position: span.position + skipped as u32,
                    len: size.min(len - skipped) as u32,
                    ..span
                };
                return Block { head, row: start + skipped, span, end };
            }
            index -= len.div_ceil(size);
        }
        unreachable!("the index is below the number of blocks")
    }

    /// The positions that one token of a block sees.
    fn seen_by(&self, block: &Block, token: usize) -> Range<u32> {
        let own =
            Span { position: block.span.position + token as u32, len: 1, ..block.span }.visible(self.window);
        let ahead = self.ahead.map_or(0, |ahead| self.frame.row(ahead, block.row + token)[0] as u32);
        own.start..own.end.saturating_add(ahead).min(block.end)
    }

    /// The positions that any of them sees.
    fn visible(&self, block: &Block) -> Range<u32> {
        let ends = (0..block.span.len as usize).map(|token| self.seen_by(block, token).end);
        self.seen_by(block, 0).start..ends.max().unwrap_or(0)
    }

    fn run(&self, pool: &mut Pool, workspace: Pointer) {
        let shape = self.shape;
        let threads = pool.threads();
        let per_head = self.blocks_per_head();
        let blocks = per_head * shape.kv_heads;
        let longest =
            self.frame.step.spans.iter().map(|span| span.visible(self.window).len()).max().unwrap_or(0);
        let parts = match blocks {
            0 => return,
            _ if blocks.is_multiple_of(threads) => 1,
            _ => {
                // No part is left without a tile.
                let most = 1 << longest.div_ceil(TILE).clamp(1, STRANDS).ilog2();
                (TASKS_PER_THREAD * threads).div_ceil(blocks).next_power_of_two().min(most)
            }
        };
        // A task that has a whole span's head can store it too, which spares a trip between the cores' caches.
        let step = self.frame.step;
        let store_late = step.tokens.len() < FEW_TOKENS
            && per_head == step.spans.len()
            && parts == 1
            && self.spans_are_apart();
        if !store_late {
            self.store_all(pool);
        }
        let partials = workspace.offset(threads * shape.thread_floats() * 4);
        let partial = |index: usize| partials.offset(index * shape.partial_floats() * 4);
        // Later blocks see more and take longer. They go first, so that the threads end close together.
        let block = |index: usize| self.block(index / per_head, per_head - 1 - index % per_head);

        pool.run(blocks * parts, &|task, thread| {
            let block = block(task / parts);
            let partial = partial(if parts == 1 { thread } else { task });
            for which in 0..if store_late { self.fresh.len() } else { 0 } {
                // SAFETY: no other task has this head of this span, and no other span has these pages.
                unsafe { self.store(which, block.head, block.row, block.span) };
            }
            // SAFETY: each thread has its own part of the workspace, and each running task its own partial.
            let own = unsafe { workspace.slice_mut(thread * shape.thread_floats(), shape.thread_floats()) };
            // SAFETY: as above.
            let mut partial = unsafe { self.partial(partial, &block) };
            self.reduce_part(&block, task % parts, parts, own, &mut partial);
            if parts == 1 {
                self.finish(&block, &partial);
            }
        });
        for index in 0..if parts > 1 { blocks } else { 0 } {
            let block = block(index);
            // SAFETY: the tasks that made the partials have ended, and none is borrowed twice at a time.
            let part = |part: usize| unsafe { self.partial(partial(index * parts + part), &block) };
            for half in (0..parts.ilog2()).rev().map(|level| 1 << level) {
                (0..half).for_each(|low| part(low).merge(self.frame.kernels, &part(low + half)));
            }
            self.finish(&block, &part(0));
        }
    }

    /// # Safety
    /// No other thread may be using the partial result at `start`.
    unsafe fn partial<'p>(&self, start: Pointer, block: &Block) -> Partial<'p> {
        // SAFETY: the caller's promise.
        let floats = unsafe { start.slice_mut(0, self.shape.partial_floats()) };
        Partial::new(floats, block.span.len as usize * self.shape.group, self.shape.value_size)
    }

    /// Writes a block's rows of the op's result.
    fn finish(&self, block: &Block, partial: &Partial<'_>) {
        let AttentionShape { kv_heads, group, value_size, .. } = self.shape;
        for (row, (sums, &own)) in partial.sums.chunks(value_size).zip(&*partial.running).enumerate() {
            let token = block.row + row / group;
            let head = block.head * group + row % group;
            // SAFETY: each block has its own heads of its own tokens.
            let out =
                unsafe { self.result.slice_mut((token * kv_heads * group + head) * value_size, value_size) };
            normalize(self.frame.kernels, sums, own, self.frame.sink(self.op, token, head), out);
        }
    }
}

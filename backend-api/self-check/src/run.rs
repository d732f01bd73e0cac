//! The steps of a trial, on the device and in the reference.

use fastrand::Rng;
use plimsoll_backend_api::graph::{Cache, Element, Graph, Op, ValueId};
use plimsoll_backend_api::host::{Device, Plugin};
use plimsoll_backend_api::{Limits, PAGE_TOKENS, Span, Step};
use plimsoll_reference::Interpreter;

use crate::compare::Comparison;
use crate::rig::Rig;
use crate::trial::Work;
use crate::{Fault, Trial, data};

/// The usual ubatch, for which a backend may choose larger tiles. Its few tokens crowd into a few experts, and fill
/// their tiles too.
const BATCH_TOKENS: u32 = 512;
const DISTINCT_TOKENS: u32 = 3;

/// A sequence's longest step is a whole tile of 128 tokens, and part of another.
const LIMITS: Limits = Limits { tokens: 130, outputs: 40, sequences: 2, threads: 1 };

/// The tokens in each step. Backends change kernels at about 1, 8, 16 and 32 of them, and the second step replays what
/// the first recorded. Together they fill whole pages.
const SHORT_PAST: [u32; 6] = [1, 1, 11, 19, 62, LIMITS.tokens];
const FILLED: u32 = 7;

/// After those steps, this many pages are named again. That past is long enough to be divided among a GPU's blocks.
const REPEATED: usize = 30;
const LONG_PAST: [u32; 3] = [1, 1, 3];

/// The pages that the first sequence stores in, out of order, and then the second sequence's one.
const PAGES: [u32; FILLED as usize + 2] = [2, 0, 7, 3, 1, 8, 5, 4, 6];

impl Trial {
    /// Runs it on a device that `plugin` opened with `profile` and `threads`. Returns the largest error, as a share of what is allowed.
    ///
    /// After a pass, the device has no more memory than it had. After a fault, it should be closed.
    pub fn run(
        &self,
        plugin: &Plugin,
        profile: &str,
        threads: u32,
        device: &mut Device,
    ) -> Result<f32, Fault> {
        let graph = &self.graph;
        let mut rng = Rng::with_seed(1);
        let weights = data::weights(graph, &mut rng)?;
        let limits = match self.work {
            Work::Sequence => Limits { threads, ..LIMITS },
            Work::Batch => Limits { tokens: BATCH_TOKENS, outputs: BATCH_TOKENS, threads, ..LIMITS },
        };
        let lowered = plugin.lower(profile, graph, &limits)?;
        let rig = Rig::new(device, graph, &lowered, &limits, &weights, PAGES.len() as u32)?;
        let patterns = Vec::from_iter(weights.iter().map(data::Seeded::pattern));
        let reference = Interpreter::repeating(graph.clone(), &patterns)?;
        let table = PAGES[..FILLED as usize].to_vec();
        let comparison = Comparison::new(graph);
        let mut run = Run { graph, device, rig, reference, comparison, rng, table, position: 0 };
        match self.work {
            Work::Sequence => run.sequence()?,
            Work::Batch => run.batch()?,
        }
        run.device.free(run.rig.buffer)?;
        run.comparison.verdict()
    }
}

struct Run<'a> {
    graph: &'a Graph,
    device: &'a mut Device,
    rig: Rig,
    reference: Interpreter,
    comparison: Comparison<'a>,
    rng: Rng,
    /// The first sequence's page table, and its length.
    table: Vec<u32>,
    position: u32,
}

impl Run<'_> {
    fn sequence(&mut self) -> Result<(), Fault> {
        SHORT_PAST.into_iter().try_for_each(|tokens| self.advance(tokens, false))?;
        // Recurrent state cannot skip ahead, and nor can entries that are longer than a page.
        let repeats =
            |cache: &Cache| cache.pool.is_some() && cache.stride.is_none_or(|stride| stride <= PAGE_TOKENS);
        if self.graph.caches().iter().all(repeats) {
            self.lengthen_past();
        }
        self.table.push(PAGES[FILLED as usize]);
        LONG_PAST.into_iter().try_for_each(|tokens| self.advance(tokens, false))?;
        self.advance(1, true)
    }

    fn batch(&mut self) -> Result<(), Fault> {
        let distinct = self.token_ids(DISTINCT_TOKENS);
        let all = repeated(&distinct, BATCH_TOKENS as usize);
        let outputs = Vec::from_iter(0..BATCH_TOKENS);
        let [whole, start] =
            [BATCH_TOKENS, DISTINCT_TOKENS].map(|len| [Span { sequence: 0, position: 0, len }]);
        let step = Step { tokens: &all, spans: &whole, outputs: &outputs, pages: &[] };
        self.step(
            &step,
            &Step { tokens: &distinct, spans: &start, outputs: &outputs[..distinct.len()], ..step },
        )
    }

    fn token_ids(&mut self, count: u32) -> Vec<u32> {
        (0..count).map(|_| self.rng.u32(..vocabulary(self.graph))).collect()
    }

    fn lengthen_past(&mut self) {
        let again = Vec::from_iter((0..REPEATED).map(|_| self.rng.u32(..FILLED)));
        self.reference.repeat_pages(0, &again);
        self.table.extend(again.iter().map(|&page| PAGES[page as usize]));
        self.position = self.table.len() as u32 * PAGE_TOKENS;
    }

    /// Adds tokens to the first sequence, and perhaps starts the second beside it.
    fn advance(&mut self, tokens: u32, with_second: bool) -> Result<(), Fault> {
        let mut spans = vec![Span { sequence: 0, position: self.position, len: tokens }];
        let mut table = self.table[..spans[0].table_len()].to_vec();
        if with_second {
            spans.push(Span { sequence: 1, position: 0, len: 1 });
            table.extend(PAGES.last());
        }
        self.position += tokens;
        let len: u32 = spans.iter().map(|span| span.len).sum();
        let ids = self.token_ids(len);
        let outputs = Vec::from_iter(len.saturating_sub(LIMITS.outputs)..len);
        let pools =
            self.graph.caches().iter().filter_map(|cache| cache.pool).max().map_or(0, |last| last + 1);
        let pages = table.repeat(pools as usize);
        let step = Step { tokens: &ids, spans: &spans, outputs: &outputs, pages: &pages };
        self.step(&step, &step)
    }

    /// The reference runs only the `start` of the step, whose rows the rest repeat.
    fn step(&mut self, step: &Step<'_>, start: &Step<'_>) -> Result<(), Fault> {
        let Self { graph, device, rig, rng, .. } = self;
        let floats =
            |step: &Step<'_>, id: ValueId| step.rows(graph[id].rows) * graph[id].row_bytes() as usize / 4;
        let inputs =
            Vec::from_iter(graph.inputs().map(|id| data::input(graph, id, start.rows(graph[id].rows), rng)));
        for ((id, &address), values) in graph.inputs().zip(&rig.bindings.inputs).zip(&inputs) {
            device.write(address, bytemuck::cast_slice(&repeated(values, floats(step, id))))?;
        }
        // What the device does not write stays NaN.
        let mut found = Vec::from_iter(graph.outputs().iter().map(|&id| vec![f32::NAN; floats(step, id)]));
        for (&address, values) in rig.bindings.outputs.iter().zip(&found) {
            device.write(address, bytemuck::cast_slice(values))?;
        }
        device.submit(&[rig.program], step)?;
        for (&address, values) in rig.bindings.outputs.iter().zip(&mut found) {
            device.read(address, bytemuck::cast_slice_mut(values))?;
        }
        self.comparison.screen(step, &found)?;
        let starts = graph.outputs().iter().zip(&found).map(|(&id, values)| &values[..floats(start, id)]);
        let expected = self.reference.run_beside(start, &inputs, &Vec::from_iter(starts))?;
        self.comparison.add(step, &found, &expected);

        let mut outputs = graph.outputs().iter().zip(&rig.bindings.outputs).zip(&found);
        if let Some(((&id, &address), values)) =
            outputs.rfind(|((id, _), _)| graph[**id].element == Element::Float)
        {
            let row = &values[..graph[id].width as usize];
            let best = device.argmax(address, graph[id].width)?;
            if !best.finite || row.iter().any(|&other| other > row[best.index as usize]) {
                return Err(Fault::wrong("argmax", "misses the largest value", step));
            }
        }
        Ok(())
    }
}

fn repeated<T: Copy>(start: &[T], len: usize) -> Vec<T> {
    start.iter().copied().cycle().take(len).collect()
}

/// The token ids that every embedding of `graph` has.
fn vocabulary(graph: &Graph) -> u32 {
    let rows = |op: &Op| if let Op::Embed { table, .. } = *op { Some(graph[table].rows) } else { None };
    graph.ops().iter().filter_map(rows).min().unwrap_or(1)
}

const _: () = {
    let [a, b, c, d, e, f] = SHORT_PAST;
    assert!(a + b + c + d + e + f == FILLED * PAGE_TOKENS);
};

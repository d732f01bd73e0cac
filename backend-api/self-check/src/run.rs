//! The steps of a trial, on the device and in the reference.

use fastrand::Rng;
use plimsoll_backend_api::graph::{Element, Graph, Op, ValueId};
use plimsoll_backend_api::host::{Device, Plugin};
use plimsoll_backend_api::{Limits, PAGE_TOKENS, Span, Step};
use plimsoll_reference::Interpreter;

use crate::compare::Comparison;
use crate::rig::Rig;
use crate::{Fault, Trial, data};

/// The longest step is a whole tile of 128 tokens, and part of another.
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
        let lowered = plugin.lower(profile, graph, &Limits { threads, ..LIMITS })?;
        let rig = Rig::new(device, graph, &lowered, &LIMITS, &weights, PAGES.len() as u32)?;
        let patterns = Vec::from_iter(weights.iter().map(data::Seeded::pattern));
        let reference = Interpreter::repeating(graph.clone(), &patterns)?;
        let table = PAGES[..FILLED as usize].to_vec();
        let comparison = Comparison::new(graph);
        let mut run = Run { graph, device, rig, reference, comparison, rng, table, position: 0 };

        SHORT_PAST.into_iter().try_for_each(|tokens| run.advance(tokens, false))?;
        // Recurrent state cannot skip ahead.
        if graph.caches().iter().all(|cache| cache.pool.is_some()) {
            run.lengthen_past();
        }
        run.table.push(PAGES[FILLED as usize]);
        LONG_PAST.into_iter().try_for_each(|tokens| run.advance(tokens, false))?;
        run.advance(1, true)?;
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
        let ids = Vec::from_iter((0..len).map(|_| self.rng.u32(..vocabulary(self.graph))));
        let outputs = Vec::from_iter(len.saturating_sub(LIMITS.outputs)..len);
        let pools =
            self.graph.caches().iter().filter_map(|cache| cache.pool).max().map_or(0, |last| last + 1);
        self.step(&Step {
            tokens: &ids,
            spans: &spans,
            outputs: &outputs,
            pages: &table.repeat(pools as usize),
        })
    }

    fn step(&mut self, step: &Step<'_>) -> Result<(), Fault> {
        let Self { graph, device, rig, rng, .. } = self;
        let inputs =
            Vec::from_iter(graph.inputs().map(|id| data::input(graph, id, step.rows(graph[id].rows), rng)));
        for (&address, values) in rig.bindings.inputs.iter().zip(&inputs) {
            device.write(address, bytemuck::cast_slice(values))?;
        }
        // What the device does not write stays NaN.
        let blank =
            |&id: &ValueId| vec![f32::NAN; step.rows(graph[id].rows) * graph[id].row_bytes() as usize / 4];
        let mut found = Vec::from_iter(graph.outputs().iter().map(blank));
        for (&address, values) in rig.bindings.outputs.iter().zip(&found) {
            device.write(address, bytemuck::cast_slice(values))?;
        }
        device.submit(&[rig.program], step)?;
        for (&address, values) in rig.bindings.outputs.iter().zip(&mut found) {
            device.read(address, bytemuck::cast_slice_mut(values))?;
        }
        self.comparison.screen(step, &found)?;
        let expected = self.reference.run_beside(step, &inputs, &found)?;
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

/// The token ids that every embedding of `graph` has.
fn vocabulary(graph: &Graph) -> u32 {
    let rows = |op: &Op| if let Op::Embed { table, .. } = *op { Some(graph[table].rows) } else { None };
    graph.ops().iter().filter_map(rows).min().unwrap_or(1)
}

const _: () = {
    let [a, b, c, d, e, f] = SHORT_PAST;
    assert!(a + b + c + d + e + f == FILLED * PAGE_TOKENS);
};

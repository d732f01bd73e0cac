//! A graph with seeded weights and inputs, and what the reference makes of it.

use fastrand::Rng;
use plimsoll_backend_api::Encoding;
use plimsoll_backend_api::graph::{
    Cache, CacheId, Element, Graph, Op, RowCount, Shape, ValueId, Weight, WeightId,
};
use plimsoll_reference::Interpreter;

use crate::compare::{Tolerance, compare, root_mean_square};
use crate::data::{self, Fill};
use crate::rig::Rig;
use crate::script::{Script, Spans};
use crate::subject::{Checked, Subject};

const VALID: &str = "the cases build valid graphs";

pub(crate) struct Sample {
    pub(crate) graph: Graph,
    /// Each weight as a file has it.
    pub(crate) weights: Vec<Vec<u8>>,
    pub(crate) rng: Rng,
    /// How many ops go in each program. The programs share their scratch and are submitted together.
    pub(crate) program_ops: usize,
    /// Whether weights arrive as shards of wider tensors, in pieces that are out of order.
    pub(crate) sharded: bool,
    /// Whether routed weights of one shape share their slots.
    pub(crate) shared_slots: bool,
    /// This many steps only fill the caches, through the first program.
    pub(crate) prefill: usize,
    /// Whether the second half of the first step has the same inputs as its first half.
    pub(crate) twins: bool,
    /// Whether nothing is read or waited for until the last step.
    pub(crate) queued: bool,
    fills: Vec<Box<dyn Fill>>,
    tolerances: Vec<Tolerance>,
}

impl Sample {
    pub(crate) fn new() -> Self {
        Self {
            graph: Graph::new(),
            weights: Vec::new(),
            rng: Rng::with_seed(7),
            program_ops: usize::MAX,
            sharded: false,
            shared_slots: false,
            prefill: 0,
            twins: false,
            queued: false,
            fills: Vec::new(),
            tolerances: Vec::new(),
        }
    }

    pub(crate) fn input_of(&mut self, shape: Shape, fill: impl Fill) -> ValueId {
        self.fills.push(Box::new(fill));
        self.graph.input(shape).expect(VALID)
    }

    pub(crate) fn input(&mut self, width: u32, fill: impl Fill) -> ValueId {
        self.input_of(Shape::floats(RowCount::Tokens, width), fill)
    }

    /// An input that chooses `count` of these experts for each token.
    pub(crate) fn choices(&mut self, count: u32, among: impl IntoIterator<Item = u32>) -> ValueId {
        let shape = Shape { rows: RowCount::Tokens, width: count, element: Element::Choice };
        self.input_of(shape, data::choices(among.into_iter().collect()))
    }

    /// An input that selects up to `count` of the first `among` entries or blocks for each token.
    pub(crate) fn selection(&mut self, [count, among]: [u32; 2]) -> ValueId {
        let shape = Shape { rows: RowCount::Tokens, width: count, element: Element::Index };
        self.input_of(shape, data::selection(among))
    }

    pub(crate) fn weight_from(
        &mut self,
        weight: Weight,
        bytes: impl FnOnce(&mut Rng, usize) -> Vec<u8>,
    ) -> WeightId {
        let count = weight.columns * weight.rows * weight.experts.max(1);
        self.weights.push(bytes(&mut self.rng, count as usize));
        self.graph.weight(weight).expect(VALID)
    }

    pub(crate) fn weight_of(&mut self, weight: Weight, fill: impl Fill) -> WeightId {
        self.weight_from(weight, |rng, count| data::encode(weight.encoding, &fill(rng, count)))
    }

    /// A matrix whose results are about as large as their inputs.
    pub(crate) fn weight(&mut self, weight: Weight) -> WeightId {
        self.weight_of(weight, data::uneven((4.0 / weight.columns as f32).sqrt()))
    }

    /// A weight in any encoding that can be read.
    pub(crate) fn arbitrary(&mut self, weight: Weight) -> WeightId {
        self.weight_from(weight, |rng, count| data::arbitrary(rng, weight.encoding, count))
    }

    /// One row of `f32`.
    pub(crate) fn vector(&mut self, len: u32, fill: impl Fill) -> WeightId {
        self.weight_of(Weight::table(Encoding::F32, len, 1), fill)
    }

    pub(crate) fn cache(&mut self, cache: Cache) -> CacheId {
        self.graph.cache(cache).expect(VALID)
    }

    pub(crate) fn op(&mut self, op: Op) -> ValueId {
        self.graph.push(op).expect(VALID)
    }

    pub(crate) fn output(&mut self, op: Op, tolerance: Tolerance) -> ValueId {
        let value = self.op(op);
        self.graph.output(value).expect(VALID);
        self.tolerances.push(tolerance);
        value
    }

    /// Sets the graph up on the device, and works out each step's results.
    pub(crate) fn start(mut self, subject: &mut Subject, steps: &Spans) -> Checked<Trial> {
        let script = Script::new(&self.graph, steps, subject.threads, &mut self.rng);
        let rig = Rig::new(subject, &self, &script)?;
        let weights: Vec<&[u8]> = self.weights.iter().map(Vec::as_slice).collect();
        let mut reference = Interpreter::new(self.graph.clone(), &weights)?;
        let mut inputs = Vec::new();
        let mut expected = Vec::new();
        for (index, batch) in script.batches.iter().enumerate() {
            let step = batch.step();
            let shapes = self.graph.inputs().map(|id| self.graph[id]);
            let filled = shapes.zip(&self.fills).map(|(shape, fill)| {
                (0..step.rows(shape.rows)).flat_map(|_| fill(&mut self.rng, shape.width as usize)).collect()
            });
            let mut filled: Vec<Vec<f32>> = filled.collect();
            for input in filled.iter_mut().filter(|_| self.twins && index == 0) {
                *input = input[..input.len() / 2].repeat(2);
            }
            expected.push(if index < self.prefill {
                reference.prefill(&step, &filled).map(|()| Vec::new())?
            } else {
                reference.run(&step, &filled)?
            });
            inputs.push(filled);
        }
        let size =
            |output: usize| root_mean_square(expected.iter().filter_map(|step| step.get(output)).flatten());
        let sizes = (0..self.tolerances.len()).map(size).collect();
        Ok(Trial { sample: self, script, rig, inputs, expected, sizes })
    }

    /// The whole of most cases.
    pub(crate) fn check(self, subject: &mut Subject, steps: &Spans) -> Checked {
        self.start(subject, steps)?.run(subject)
    }
}

/// A sample that is on the device.
pub(crate) struct Trial {
    pub(crate) sample: Sample,
    pub(crate) script: Script,
    pub(crate) rig: Rig,
    /// For each step, each input.
    pub(crate) inputs: Vec<Vec<Vec<f32>>>,
    expected: Vec<Vec<Vec<f32>>>,
    /// How large each output's values are.
    sizes: Vec<f64>,
}

impl Trial {
    /// Starts one step, and does not wait for it.
    pub(crate) fn submit(&mut self, subject: &mut Subject, index: usize) -> plimsoll_backend_api::Result<()> {
        let programs = if index < self.sample.prefill { 1 } else { usize::MAX };
        self.rig.submit(subject, &self.script.batches[index].step(), &self.inputs[index], programs)
    }

    /// Compares the outputs with those that step `index` should give.
    pub(crate) fn verify(&mut self, subject: &mut Subject, index: usize) -> Checked {
        let graph = &self.sample.graph;
        let batch = &self.script.batches[index];
        let place = |what: String| format!("step {index} ({}){what}", batch.describe());
        let found =
            self.rig.outputs(subject, &batch.step()).map_err(|stop| stop.within(place(String::new())))?;
        for (output, (found, expected)) in found.iter().zip(&self.expected[index]).enumerate() {
            let id = graph.outputs()[output];
            let share = self.sample.tolerances[output].share(subject.options.strict);
            compare(found, expected, graph[id], share, self.sizes[output])
                .map_err(|stop| stop.within(place(format!(", output {output} ({})", graph.op(id).name()))))?;
        }
        Ok(())
    }

    /// Runs and checks every step, and then that nothing else was written or allocated.
    pub(crate) fn run(&mut self, subject: &mut Subject) -> Checked {
        let last = self.inputs.len() - 1;
        for index in 0..=last {
            self.submit(subject, index)?;
            if index == last || (index >= self.sample.prefill && !self.sample.queued) {
                self.verify(subject, index)?;
            }
        }
        self.rig.inspect(subject)
    }
}

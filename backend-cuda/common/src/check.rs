//! The self-check: before a module's first use on a card, its kernels are compared with the scalar reference.
//!
//! The core is checked as the card is opened, and each encoding when a graph first needs it, so that only the
//! modules in use are compiled. It runs in the device's own memory, and so allocates nothing.

use std::collections::HashSet;
use std::sync::Arc;

use plimsoll_backend_api::graph::{Activation, Cache, Graph, Op, RowCount, Shape, ValueId, Weight, WeightId};
use plimsoll_backend_api::plugin::Device;
use plimsoll_backend_api::{
    ALIGNMENT, Bindings, Encoding, Error, ErrorKind, Limits, Result, Rows, Span, Step,
};
use plimsoll_gpu_kernels::Module;
use plimsoll_reference::Interpreter;

use crate::device::Gpu;
use crate::lower::lower;
use crate::run::Program;
use crate::step::AREA_BYTES;
use crate::{Stored, Traits};

const PASSED: &[u8] = b"passed";
const FAILED: &[u8] = b"failed";

/// The largest error, as a share of the result. Rounding explains about a third of it.
const TOLERANCE: f64 = 0.03;

/// The pages of the one sequence, out of order.
const PAGES: [u32; 9] = [2, 0, 3, 1, 8, 5, 4, 7, 6];

/// What is known of one card.
pub(crate) struct Checks {
    id: String,
    key: String,
    passed: HashSet<Module>,
    failure: Option<Error>,
}

impl Checks {
    pub(crate) fn new(id: &str, version: &str, traits: &Traits) -> Self {
        // A pass without graphs, overlap or some kernels says nothing about a run with them.
        let Traits { identity, captures, overlaps, matrices, .. } = traits;
        let key =
            format!("{identity} {captures} {overlaps} {matrices:?} {version} {}", env!("CARGO_PKG_VERSION"));
        Self { id: id.into(), key, passed: HashSet::new(), failure: None }
    }

    fn entry(&self, module: Module) -> Stored {
        Stored::about(module, &self.key, "check")
    }

    /// What must pass before the card opens: the core, and whatever failed in an earlier run.
    pub(crate) fn first_modules(&self) -> Vec<Module> {
        let failed = |module: Module| self.entry(module).read().is_some_and(|verdict| verdict == FAILED);
        Module::all().into_iter().filter(|&module| module == Module::Core || failed(module)).collect()
    }

    /// Fails for good once a check has.
    pub(crate) fn verdict(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }
}

impl Gpu {
    /// Loads a module, and checks it unless this card has passed before.
    pub(crate) fn require(&mut self, module: Module) -> Result<()> {
        self.checks.verdict()?;
        if self.checks.passed.contains(&module) {
            return Ok(());
        }
        self.queue.load(module)?;
        let entry = self.checks.entry(module);
        if entry.read().is_none_or(|verdict| verdict != PASSED) {
            // An earlier step's fault is not this check's.
            self.wait()?;
            let outcome = Trial::of(module).and_then(|trial| trial.run(self));
            entry.write(if outcome.is_ok() { PASSED } else { FAILED });
            if let Err(cause) = outcome {
                let id = &self.checks.id;
                let message = format!(
                    "{id} is disabled, because its {module} kernels failed their self-check ({cause}); \
                     another driver version or --backend vulkan may work"
                );
                self.checks.failure =
                    Some(Error::new(ErrorKind::DEVICE, message).with_native(cause.native()));
                return self.checks.verdict();
            }
        }
        self.checks.passed.insert(module);
        Ok(())
    }
}

/// A graph with seeded weights, and the tokens in each of its steps.
struct Trial {
    graph: Graph,
    weights: Vec<Vec<u8>>,
    steps: &'static [u32],
    rng: fastrand::Rng,
}

impl Trial {
    fn of(module: Module) -> Result<Self> {
        let mut trial =
            Self { graph: Graph::new(), weights: Vec::new(), steps: &[], rng: fastrand::Rng::with_seed(1) };
        match module {
            Module::Core => trial.core()?,
            Module::Encoding(encoding) => trial.products(encoding)?,
            Module::Heads(size) => trial.heads(size)?,
            _ => return Err(Error::unsupported("they have no check")),
        }
        Ok(trial)
    }

    fn noise(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| 2.0 * self.rng.f32() - 1.0).collect()
    }

    fn input(&mut self, width: u32) -> Result<ValueId> {
        self.graph.input(Shape::floats(RowCount::Tokens, width))
    }

    fn output(&mut self, op: Op) -> Result<ValueId> {
        let value = self.graph.push(op)?;
        self.graph.output(value).map(|()| value)
    }

    fn weight(&mut self, weight: Weight) -> Result<WeightId> {
        let (encoding, rows) = (weight.encoding, (weight.rows * weight.experts.max(1)) as usize);
        let mut bytes = vec![0; weight.row_bytes() * rows];
        if let Some(codec) = encoding.codec().filter(|_| encoding.block_values() == 1) {
            codec.encode(&self.noise(weight.columns as usize * rows), &mut bytes);
        } else if let Some(decoder) = encoding.decoder() {
            // Any bytes are a block. They are drawn until its values are of an ordinary size.
            let mut values = vec![0f32; encoding.block_values()];
            for block in bytes.chunks_mut(encoding.block_bytes()) {
                values.fill(0.0);
                while !(values.iter().all(|x| x.abs() < 8.0) && values.iter().any(|x| x.abs() > 0.25)) {
                    self.rng.fill(block);
                    decoder.decode(block, &mut values);
                }
            }
        }
        self.weights.push(bytes);
        self.graph.weight(weight)
    }

    fn vector(&mut self, len: u32) -> Result<WeightId> {
        self.weight(Weight::table(Encoding::F32, len, 1))
    }

    fn route(&mut self, experts: u32) -> Result<ValueId> {
        let (logits, bias, gains) = (self.input(experts)?, None, None);
        let (count, normalize, sigmoid, groups, groups_used) = (2, true, false, 1, 1);
        self.graph.push(Op::Route { logits, count, normalize, sigmoid, bias, gains, groups, groups_used })
    }

    /// Attention with one KV head, of keys in halves and values in bytes.
    fn attend(&mut self, [x, k, v]: [ValueId; 3], size: u32) -> Result<ValueId> {
        let frequencies = (0..16).map(|pair| 0.7f32.powi(pair)).collect();
        let (halves, factors, magnitude, positions) = (true, None, 1.0, None);
        let q = self.graph.push(Op::Rope {
            x,
            head_size: size,
            frequencies,
            halves,
            factors,
            magnitude,
            positions,
        })?;
        let keys = self.graph.cache(Cache::paged(0, Encoding::F16, 1, size))?;
        let values = Some(self.graph.cache(Cache::paged(0, Encoding::Q8_0, 1, size))?);
        let (v, scale, window, sinks, ahead) = (Some(v), 3.0 / (size as f32).sqrt(), None, None, None);
        self.output(Op::Attention { q, k, v, keys, values, value_size: size, scale, window, sinks, ahead })
    }

    /// Prompts take one kernel and short runs the other. The last past is long enough to be divided among blocks.
    fn heads(&mut self, size: u32) -> Result<()> {
        self.steps = &[3, 1, 129, 129, 1];
        let inputs = [self.input(size)?, self.input(size)?, self.input(size)?];
        self.attend(inputs, size).map(drop)
    }

    /// A lone token's past is long enough to be divided among blocks, and the second replays the first one's graph.
    fn core(&mut self) -> Result<()> {
        self.steps = &[66, 1, 1];
        let (x, new_k, new_v) = (self.input(64)?, self.input(32)?, self.input(32)?);
        let gains = Some(self.vector(32)?);
        let x = self.output(Op::RmsNorm { x, group: 32, gains, epsilon: 1e-5 })?;
        self.attend([x, new_k, new_v], 32)?;

        let choices = self.route(6)?;
        self.output(Op::Mix { x, choices })?;
        self.output(Op::Gate { gate: new_k, up: Some(new_v), activation: Activation::Gelu })?;
        let (qkv, decay, strength) = (self.input(24)?, self.input(1)?, self.input(1)?);
        let (taps, state) =
            (self.weight(Weight::table(Encoding::F32, 4, 24))?, self.graph.cache(Cache::state(3, 24))?);
        let qkv = self.output(Op::ShortConv { x: qkv, taps, state })?;
        let (rates, state) = (self.vector(1)?, self.graph.cache(Cache::state(1, 64))?);
        self.weights[rates.index()] = (-0.2f32).to_le_bytes().into();
        self.output(Op::DeltaRule { qkv, decay, strength, rates, state, key_heads: 1, epsilon: 1e-6 })
            .map(drop)
    }

    /// One step for each kernel that multiplies.
    fn products(&mut self, encoding: Encoding) -> Result<()> {
        self.steps = &[1, 3, 17];
        let (x, gains) = (self.input(512)?, Some(self.vector(512)?));
        let normed = self.graph.push(Op::RmsNorm { x, group: 512, gains, epsilon: 1e-5 })?;
        let weight = self.weight(Weight::matrix(encoding, 512, 40))?;
        self.output(Op::MatMul { x: normed, weight, scale: 0.5, bias: None })?;
        self.output(Op::Embed { table: weight, scale: 1.0 })?;
        // A gate and a residual are done inside a product.
        let mut product = || {
            let weight = self.weight(Weight::matrix(encoding, 512, 24))?;
            self.graph.push(Op::MatMul { x, weight, scale: 1.0, bias: None })
        };
        let (gate, up) = (product()?, Some(product()?));
        let b = self.graph.push(Op::Gate { gate, up, activation: Activation::Identity })?;
        let a = self.input(24)?;
        self.output(Op::Add { a, b, scale: 0.01 })?;
        let (choices, weight) = (self.route(3)?, self.weight(Weight::routed(encoding, 256, 16, 3))?);
        let x = self.graph.push(Op::ExpertMatMul { x, choices, weight, bias: None })?;
        self.output(Op::Mix { x, choices }).map(drop)
    }

    /// Lays the graph out in the device's own memory, after its steps.
    fn bind(&self, gpu: &mut Gpu, limits: &Limits) -> Result<(Program, Bindings<u64>)> {
        let ((plan, scratch), graph) = (lower(&self.graph, limits)?, &self.graph);
        let (mut next, end) = (gpu.area.start + AREA_BYTES / 8, gpu.area.start + AREA_BYTES);
        let mut take = |bytes: u64| {
            let start = next;
            next += bytes.next_multiple_of(ALIGNMENT);
            assert!(next <= end, "a trial fits the device's own memory");
            start
        };
        let mut bindings = Bindings::new(take(scratch));
        bindings.inputs = graph.inputs().map(|id| take(graph[id].bytes(limits))).collect();
        bindings.outputs = graph.outputs().iter().map(|&id| take(graph[id].bytes(limits))).collect();
        bindings.caches =
            plan.caches.iter().map(|cache| take(cache.unit_bytes() * PAGES.len() as u64)).collect();
        for ((weight, layout), bytes) in graph.weights().iter().zip(&plan.layouts).zip(&self.weights) {
            let slots = Vec::from_iter(0..weight.experts.max(1));
            let start = take(layout.matrix_bytes() * slots.len() as u64);
            for (&slot, bytes) in slots.iter().zip(bytes.chunks(bytes.len() / slots.len())) {
                gpu.put_rows(
                    weight,
                    start,
                    &Rows { slot, first: 0, count: weight.rows, stride: weight.row_bytes(), bytes },
                )?;
            }
            bindings.weights.push(start);
            if weight.experts > 0 {
                let table = take(4 * slots.len() as u64);
                gpu.staging.write(table, bytemuck::cast_slice(&slots))?;
                bindings.slot_tables.push(table);
                bindings.slot_counts.push(weight.experts);
            }
        }
        Ok((Program::new(Arc::new(plan), bindings.clone()), bindings))
    }

    fn run(mut self, gpu: &mut Gpu) -> Result<()> {
        let tokens = self.steps.iter().copied().max().unwrap_or(1);
        let (program, bindings) = self.bind(gpu, &Limits { tokens, outputs: 1, sequences: 1, threads: 1 })?;
        let graph = self.graph.clone();
        let mut reference =
            Interpreter::new(graph.clone(), &Vec::from_iter(self.weights.iter().map(Vec::as_slice)))?;
        let mut position = 0;
        for &len in self.steps {
            let (tokens, spans) =
                (Vec::from_iter((0..len).map(|_| self.rng.u32(..40))), [Span { sequence: 0, position, len }]);
            let step =
                Step { tokens: &tokens, spans: &spans, outputs: &[], pages: &PAGES[..spans[0].table_len()] };
            let inputs: Vec<_> =
                graph.inputs().map(|id| self.noise((graph[id].width * len) as usize)).collect();
            for (&to, values) in bindings.inputs.iter().zip(&inputs) {
                gpu.staging.write(to, bytemuck::cast_slice(values))?;
            }
            gpu.submit(&[&program], &step)?;
            for ((expected, &from), &id) in
                reference.run(&step, &inputs)?.iter().zip(&bindings.outputs).zip(graph.outputs())
            {
                let mut found = vec![0f32; expected.len()];
                gpu.staging.read(from, bytemuck::cast_slice_mut(&mut found))?;
                let size = |values: &mut dyn Iterator<Item = f32>| {
                    values.map(|x| f64::from(x).powi(2)).sum::<f64>().sqrt()
                };
                let error = size(&mut found.iter().zip(expected).map(|(a, b)| a - b))
                    / size(&mut expected.iter().copied());
                if error.is_nan() || error > TOLERANCE {
                    let op = graph.op(id).name();
                    return Err(Error::invalid(format!(
                        "{op} is off by {:.0}% in a step of {len}",
                        100.0 * error
                    )));
                }
                let best = gpu.search(from, found.len() as u32)?;
                if !best.finite
                    || found.get(best.index as usize).is_none_or(|top| found.iter().any(|x| x > top))
                {
                    return Err(Error::invalid("argmax misses the largest value"));
                }
            }
            position += len;
        }
        Ok(())
    }
}

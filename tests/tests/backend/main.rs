//! The CPU backend, through the ABI.

mod abi;
mod encodings;
mod ops;

use plimsoll_backend_api::graph::{Graph, Op, RowCount, Shape, ValueId, Weight, WeightId};
use plimsoll_backend_api::host::Plugin;
use plimsoll_backend_api::{Limits, Span, Step};
use plimsoll_reference::Interpreter;
use plimsoll_tests::{Rig, encode, noise, relative_error};

fn cpu() -> Plugin {
    Plugin::built_in(plimsoll_cpu::table())
}

/// The kernel sets that this processor runs.
fn profiles() -> Vec<String> {
    let mut profiles = cpu().profiles().unwrap();
    profiles.retain(|profile| {
        cpu().open("CPU", profile, 1).inspect_err(|error| eprintln!("skipped: {error}")).is_ok()
    });
    profiles
}

/// A graph with seeded weights.
struct Case {
    graph: Graph,
    weights: Vec<Vec<u8>>,
    rng: fastrand::Rng,
}

impl Case {
    fn new() -> Self {
        Self { graph: Graph::new(), weights: Vec::new(), rng: fastrand::Rng::with_seed(7) }
    }

    fn input(&mut self, width: u32) -> ValueId {
        self.graph.input(Shape::floats(RowCount::Tokens, width)).unwrap()
    }

    fn weight_of(&mut self, weight: Weight, values: &[f32]) -> WeightId {
        self.weights.push(encode(weight.encoding, values));
        self.graph.weight(weight).unwrap()
    }

    /// Its blocks differ in size and centre, so that a mixed-up scale or minimum shows.
    fn weight(&mut self, weight: Weight) -> WeightId {
        let mut values =
            noise(&mut self.rng, (weight.columns * weight.rows * weight.experts.max(1)) as usize, 0.2);
        for block in values.chunks_mut(16) {
            let (size, centre) = (0.2 + self.rng.f32(), 0.1 * self.rng.f32() - 0.05);
            block.iter_mut().for_each(|x| *x = *x * size + centre);
        }
        self.weight_of(weight, &values)
    }

    fn op(&mut self, op: Op) -> ValueId {
        self.graph.push(op).unwrap()
    }

    fn output(&mut self, op: Op) -> ValueId {
        let value = self.op(op);
        self.graph.output(value).unwrap();
        value
    }

    fn data(&self) -> Vec<&[u8]> {
        self.weights.iter().map(Vec::as_slice).collect()
    }

    fn rig(&self, profile: &str, tokens: u32, threads: u32) -> Rig {
        Rig::new(
            profile,
            &self.graph,
            &self.data(),
            Limits { tokens, outputs: tokens, sequences: 3, threads },
            20,
        )
        .unwrap()
    }

    /// Compares every kernel set with the reference. Each step lists the tokens of sequences 2, 1 and 0.
    fn check(&mut self, steps: &[[u32; 3]], tolerance: f64) {
        self.check_with(steps, tolerance, |rng, count| noise(rng, count, 1.0));
    }

    fn check_with(
        &mut self,
        steps: &[[u32; 3]],
        tolerance: f64,
        input: fn(&mut fastrand::Rng, usize) -> Vec<f32>,
    ) {
        let most = steps.iter().map(|step| step.iter().sum()).max().unwrap();
        let setups = profiles().into_iter().flat_map(|profile| [(profile.clone(), 1), (profile, 3)]);
        let mut rigs: Vec<_> = setups.map(|setup| (self.rig(&setup.0, most, setup.1), setup)).collect();
        let mut reference = Interpreter::new(self.graph.clone(), &self.data()).unwrap();
        let mut positions = [0; 3];
        for lens in steps {
            let mut spans = Vec::new();
            for ((sequence, &len), position) in (0..3).rev().zip(lens).zip(&mut positions) {
                spans.extend((len > 0).then_some(Span { sequence, position: *position, len }));
                *position += len;
            }
            let tokens: Vec<u32> = (0..lens.iter().sum()).map(|_| self.rng.u32(..13)).collect();
            let outputs: Vec<u32> = (0..tokens.len() as u32).rev().filter(|row| row % 3 == 1).collect();
            let step = Step { tokens: &tokens, spans: &spans, outputs: &outputs, pages: &[] };
            let sizes = self.graph.inputs().map(|id| self.graph[id].width as usize * tokens.len());
            let inputs: Vec<_> = sizes.map(|count| input(&mut self.rng, count)).collect();
            let expected = reference.run(&step, &inputs).unwrap();
            assert!(!expected.is_empty());
            for (rig, setup) in &mut rigs {
                for (index, (found, expected)) in
                    rig.run(&step, &inputs).unwrap().iter().zip(&expected).enumerate()
                {
                    let error = relative_error(found, expected);
                    assert!(
                        error <= tolerance,
                        "output {index} is off by {error} on {setup:?} at {spans:?}: {:?}",
                        self.graph
                    );
                }
            }
        }
    }
}

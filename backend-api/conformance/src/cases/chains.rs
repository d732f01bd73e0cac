//! Runs of ops as models have them, which a backend may fuse.

use fastrand::Rng;
use plimsoll_backend_api::Encoding::{self, BF16, F16, F32, Q4_0, Q4_K, Q5_0, Q6_K, Q8_0};
use plimsoll_backend_api::graph::{Activation, Cache, Op, ValueId, Weight};

use super::experts::top;
use super::matmul::matmul;
use super::recurrent::{self, convolution, delta_rule, mild};
use super::{Cases, usual_steps};
use crate::compare::Tolerance;
use crate::data::{around, noise, rounded, uneven, whole};
use crate::sample::Sample;

/// Builds a run of ops, and makes some of the values on the way outputs too.
pub(super) struct Chain<'a> {
    sample: &'a mut Sample,
    /// Every so many values are outputs; none if 0.
    exposed: usize,
    tolerance: Tolerance,
    /// The choices of experts, and how many there are to choose from.
    routing: Option<(ValueId, u32)>,
}

impl<'a> Chain<'a> {
    pub(super) fn new(sample: &'a mut Sample, exposed: usize, tolerance: Tolerance) -> Self {
        Self { sample, exposed, tolerance, routing: None }
    }

    fn then(&mut self, op: Op) -> ValueId {
        let exposed = self.exposed > 0 && self.sample.graph.ops().len().is_multiple_of(self.exposed);
        if exposed { self.end(op) } else { self.sample.op(op) }
    }

    fn end(&mut self, op: Op) -> ValueId {
        self.sample.output(op, self.tolerance)
    }

    fn norm(&mut self, x: ValueId, group: u32) -> ValueId {
        let gains = Some(self.sample.vector(group, around(1.0, 0.5)));
        self.then(Op::RmsNorm { x, group, gains, epsilon: 1e-5 })
    }

    fn project(
        &mut self,
        x: ValueId,
        encoding: Encoding,
        [columns, rows]: [u32; 2],
        biased: bool,
    ) -> ValueId {
        let experts = self.routing.map_or(0, |(_, experts)| experts);
        let weight = self.sample.weight(Weight::routed(encoding, columns, rows, experts));
        let bias =
            biased.then(|| self.sample.weight_of(Weight::table(F32, rows, experts.max(1)), noise(0.5)));
        self.then(match self.routing {
            Some((choices, _)) => Op::ExpertMatMul { x, choices, weight, bias },
            None => Op::MatMul { x, weight, scale: 1.0, bias },
        })
    }

    /// The router's matmul is exact in `f16` and in eight bits, so that rounding cannot change a choice.
    fn route(&mut self, x: ValueId, experts: u32) {
        let exact = |rng: &mut Rng, len| rounded(BF16, &noise(0.1)(rng, len));
        let weight = self.sample.weight_of(Weight::matrix(F32, self.sample.graph[x].width, experts), exact);
        let logits = self.then(matmul(x, weight));
        self.routing = Some((self.then(top(logits, 2)), experts));
    }

    fn feed_forward(
        &mut self,
        [gate, up, down]: [Encoding; 3],
        hidden: u32,
        experts: u32,
        activation: Activation,
    ) {
        let width = gate.block_values().max(64) as u32;
        let a = self.sample.input(width, whole(1.0 / 64.0));
        let x = self.norm(a, width);
        if experts > 0 {
            self.route(a, experts);
        }
        let biased = activation == Activation::ClampedSilu;
        let gate = self.project(x, gate, [width, hidden], biased);
        let up = self.project(x, up, [width, hidden], biased);
        let gated = self.then(Op::Gate { gate, up: Some(up), activation });
        let down = self.project(gated, down, [hidden, width], biased);
        let b = self.routing.map_or(down, |(choices, _)| self.then(Op::Mix { x: down, choices }));
        self.end(Op::Add { a, b, scale: 3.0 });
    }

    fn attention(&mut self, a: ValueId, encoding: Encoding, head_norms: bool) -> ValueId {
        let x = self.norm(a, 64);
        let [q, k, v] = [128, 64, 64].map(|rows| self.project(x, encoding, [64, rows], !head_norms));
        let [q, k] = [q, k].map(|x| {
            let x = if head_norms { self.norm(x, 32) } else { x };
            let frequencies = (0..16).map(|pair| 0.6f32.powi(pair)).collect();
            self.then(Op::Rope {
                x,
                head_size: 32,
                frequencies,
                halves: head_norms,
                factors: None,
                magnitude: 1.0,
                positions: None,
            })
        });
        let [keys, values] = [(); 2].map(|()| self.sample.cache(Cache::paged(0, F16, 2, 32)));
        let v = Some(v);
        let values = Some(values);
        let x = self.then(Op::Attention {
            q,
            k,
            v,
            keys,
            values,
            value_size: 32,
            scale: 0.15,
            window: None,
            sinks: None,
            ahead: None,
        });
        let b = self.project(x, encoding, [128, 64], false);
        self.then(Op::Add { a, b, scale: 1.5 })
    }

    /// From tokens to logits, with a tied table.
    pub(super) fn model(&mut self, encoding: Encoding, head_norms: bool) {
        let table = self.sample.weight(Weight::matrix(encoding, 64, 67));
        let x = self.then(Op::Embed { table, scale: 4.0 });
        let x = self.attention(x, encoding, head_norms);
        let x = self.then(Op::Pick { x });
        let x = self.norm(x, 64);
        let x = self.then(Op::MatMul { x, weight: table, scale: 2.0, bias: None });
        self.end(Op::SoftCap { x, cap: 5.0 });
    }

    fn recurrent(&mut self) {
        let x = self.sample.input(128, noise(1.0));
        let gate = self.sample.input(64, noise(2.0));
        let op = convolution(self.sample, x, 4, F32);
        let mixed = self.then(op);
        let qkv = self.then(Op::Gate { gate: mixed, up: None, activation: Activation::Silu });
        let op = delta_rule(self.sample, qkv, [1, 2], F32, mild);
        let x = self.then(op);
        let up = Some(self.norm(x, 32));
        self.end(Op::Gate { gate, up, activation: Activation::Silu });
    }

    /// Each head has a matrix of its own, as in MLA.
    fn heads(&mut self) {
        let x = self.sample.input(3 * 40, noise(1.0));
        let [a, b] = [(0, 32), (32, 8)].map(|(start, len)| self.then(Op::Slice { x, group: 40, start, len }));
        self.routing = Some((self.then(Op::Heads { count: 3 }), 3));
        let a = self.project(a, F16, [32, 24], false);
        self.end(Op::Join { a, b, groups: 3 });
    }

    /// Values with two readers, and sums whose matmul is on either side.
    fn residuals(&mut self) {
        let x = self.sample.input(64, uneven(1.0));
        let first = self.project(x, F32, [64, 64], true);
        let sum = self.then(Op::Add { a: first, b: x, scale: -0.5 });
        let normed = self.norm(sum, 64);
        let second = self.project(normed, F32, [64, 64], true);
        let twice = self.then(Op::Add { a: second, b: second, scale: 0.5 });
        let third = self.project(twice, F32, [64, 64], true);
        let last = self.then(Op::Add { a: sum, b: third, scale: 0.25 });
        self.end(Op::Add { a: last, b: normed, scale: 1.0 });
    }
}

pub(super) fn add(cases: &mut Cases) {
    use Activation::{ClampedSilu, Gelu, Silu};
    let blocks = [
        ([F32, F16, BF16], 45, Gelu, Tolerance::FLOAT_CHAIN),
        ([Q8_0, Q8_0, Q8_0], 96, Silu, Tolerance::BYTE_CHAIN),
        ([Q4_K, Q6_K, Q8_0], 32, Silu, Tolerance::BYTE_CHAIN),
        ([Q4_0, F16, Q5_0], 64, Gelu, Tolerance::BYTE_CHAIN),
        ([Q4_0, Q4_0, F32], 40, ClampedSilu, Tolerance::BYTE_CHAIN),
    ];
    for (exposed, suffix) in [(0, "fused"), (1, "every-value-wanted"), (2, "some-values-wanted")] {
        let mut add = |name: String, tolerance: Tolerance, build: Box<dyn Fn(&mut Chain<'_>)>| {
            let steps = if name == "recurrent" { recurrent::steps() } else { usual_steps() };
            cases.graph(format!("chain/{name}/{suffix}"), steps, move |sample| {
                build(&mut Chain::new(sample, exposed, tolerance));
            });
        };
        for (encodings @ [gate, up, down], hidden, activation, tolerance) in blocks {
            for (experts, kind) in [(0, "feed-forward"), (5, "experts")] {
                let build =
                    move |chain: &mut Chain<'_>| chain.feed_forward(encodings, hidden, experts, activation);
                add(format!("{kind}-{gate}-{up}-{down}"), tolerance, Box::new(build));
            }
        }
        for (encoding, head_norms) in [(F16, true), (Q8_0, false), (Q4_0, true)] {
            let tolerance = if encoding == F16 { Tolerance::BYTE } else { Tolerance::BYTE_CHAIN };
            add(
                format!("model-{encoding}"),
                tolerance,
                Box::new(move |chain| chain.model(encoding, head_norms)),
            );
        }
        add("recurrent".into(), Tolerance::FLOAT_CHAIN, Box::new(|chain| chain.recurrent()));
        add("a-matrix-for-each-head".into(), Tolerance::HALF, Box::new(|chain| chain.heads()));
        add("residuals".into(), Tolerance::FLOAT_CHAIN, Box::new(|chain| chain.residuals()));
    }
    cases.graph("chain/many-matmuls-of-one-input", usual_steps(), |sample| {
        let x = sample.input(64, whole(1.0 / 64.0));
        for (rows, encoding) in (30..).zip([Q8_0, F16, Q4_0, Q8_0, F32, Q5_0, Q8_0, Q4_0]) {
            let weight = sample.weight(Weight::matrix(encoding, 64, rows));
            sample.output(matmul(x, weight), Tolerance::HALF);
        }
    });
    cases.graph("programs/a-model-in-one-submit", usual_steps(), |sample| {
        sample.program_ops = 3;
        Chain::new(sample, 0, Tolerance::BYTE_CHAIN).model(Q8_0, true);
    });
    cases.graph("programs/residuals-in-one-submit", usual_steps(), |sample| {
        sample.program_ops = 2;
        Chain::new(sample, 0, Tolerance::FLOAT_CHAIN).residuals();
    });
}

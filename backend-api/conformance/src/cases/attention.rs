//! Attention over paged caches.

use fastrand::Rng;
use plimsoll_backend_api::Encoding::{self, BF16, F16, F32, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0};
use plimsoll_backend_api::graph::{Cache, Op, Weight};

use super::{Cases, FLOATS};
use crate::compare::Tolerance;
use crate::data::{around, clear_of_ties, noise, whole};
use crate::sample::Sample;
use crate::script::{Spans, batches, ragged, span};

pub(super) const CACHE_TYPES: [Encoding; 4] = [F32, F16, Q8_0, Q4_0];
/// A complete backend need not have these.
pub(super) const RARE_CACHE_TYPES: [Encoding; 4] = [BF16, Q4_1, Q5_0, Q5_1];

/// One layer's attention.
#[derive(Clone, Copy)]
pub(super) struct Layer {
    /// Query heads, KV heads, and the sizes of a key and of a value.
    shape: [u32; 4],
    keys: Encoding,
    /// `None` for MLA.
    values: Option<Encoding>,
    window: Option<u32>,
    sinks: Option<Encoding>,
    pool: u32,
}

impl Layer {
    pub(super) const PLAIN: Self =
        Self { shape: [2, 1, 32, 32], keys: F16, values: Some(F16), window: None, sinks: None, pool: 0 };

    /// The op, with inputs whose scores are neither flat nor decided by one key.
    pub(super) fn op(self, sample: &mut Sample) -> Op {
        let Self { shape: [heads, kv_heads, key_size, value_size], window, pool, .. } = self;
        let q = sample.input(heads * key_size, whole(1.0 / 32.0));
        let k = sample.input(kv_heads * key_size, clear_of_ties(self.keys));
        let v = self.values.map(|encoding| sample.input(kv_heads * value_size, clear_of_ties(encoding)));
        let keys = sample.cache(Cache::paged(pool, self.keys, kv_heads, key_size));
        let values =
            self.values.map(|encoding| sample.cache(Cache::paged(pool, encoding, kv_heads, value_size)));
        let sinks =
            self.sinks.map(|encoding| sample.weight_of(Weight::table(encoding, heads, 1), around(1.5, 2.0)));
        let scale = 2.5 / (key_size as f32).sqrt();
        Op::Attention { q, k, v, keys, values, value_size, scale, window, sinks, ahead: None }
    }

    /// The same as an [`Op::BiasedAttention`]. A position bias is given as its features and its distances.
    pub(super) fn biased(
        self,
        sample: &mut Sample,
        cap: Option<f32>,
        bias: Option<[u32; 2]>,
        sunk: bool,
    ) -> Op {
        let Op::Attention { q, k, v: Some(v), keys, values: Some(values), scale, window, .. } =
            self.op(sample)
        else {
            unreachable!("it is not MLA")
        };
        let heads = self.shape[0];
        let relative = bias.map(|[features, _]| sample.input(heads * features, noise(1.0)));
        let distances =
            bias.map(|[rows, columns]| sample.weight_of(Weight::table(F32, columns, rows), noise(1.0)));
        let sinks = sunk.then(|| sample.input(heads, around(1.5, 2.0)));
        Op::BiasedAttention { q, k, v, keys, values, scale, window, cap, relative, distances, sinks }
    }

    pub(super) fn build(self, sample: &mut Sample) {
        let op = self.op(sample);
        sample.output(op, Tolerance::HALF);
    }
}

/// A later layer that shares the caches of `op`, and stores the same rows there.
fn sharer(mut op: Op, wider: Option<u32>) -> Op {
    if let Op::Attention { scale, window, .. } = &mut op {
        *scale *= -0.75;
        *window = wider;
    }
    op
}

/// A prefill that crosses a page, lone tokens, and short runs.
pub(super) fn short() -> Spans {
    ragged(&[[1, 0, 0], [34, 2, 0], [1, 0, 0], [1, 1, 1], [3, 0, 5]])
}

/// Several tiles of queries and of keys, and steps that end on a page's edge.
fn long() -> Spans {
    ragged(&[[1, 0, 0], [31, 2, 1], [1, 1, 1], [95, 0, 33], [70, 0, 0], [1, 0, 0], [1, 0, 1], [3, 9, 0]])
}

/// 17 sequences, of three tokens each.
pub(super) fn crowd() -> Spans {
    let all = |position, len| (0..17).rev().map(|sequence| span(sequence, position, len)).collect();
    vec![all(0, 2), all(2, 1)]
}

/// Sequences that go back, or start again, over what they have stored.
pub(super) fn rewound() -> Spans {
    let steps = [
        [(0, 0, 40), (1, 0, 35)],
        [(0, 33, 1), (1, 0, 2)],
        [(2, 0, 33), (0, 20, 3)],
        [(1, 2, 1), (0, 23, 1)],
    ];
    steps.map(|step| step.map(|(sequence, position, len)| span(sequence, position, len)).to_vec()).to_vec()
}

/// `prefill` steps of 420 tokens and then a few short ones, with that number.
pub(super) fn long_past(prefill: usize) -> (Spans, usize) {
    (ragged(&[vec![[0, 0, 420]; prefill], vec![[0, 0, 1], [2, 0, 1], [0, 0, 9]]].concat()), prefill)
}

pub(super) fn add(cases: &mut Cases) {
    let plain = Layer::PLAIN;
    let mut add = |name: String, steps: Spans, layer: Layer, required: bool| {
        cases.graph(format!("Attention/{name}"), steps, move |sample| layer.build(sample)).required =
            required;
    };
    add("one-sequence".into(), batches(&[1, 1, 5, 30, 1]), plain, true);
    add("ragged".into(), long(), plain, true);
    let shapes = [
        [1, 1, 64, 64],
        [9, 3, 64, 64],
        [4, 2, 32, 40],
        [26, 1, 8, 8],
        [2, 2, 72, 72],
        [2, 2, 80, 80],
        [2, 1, 96, 96],
        [8, 1, 128, 128],
        [2, 2, 192, 128],
        [2, 1, 256, 256],
        [2, 1, 512, 512],
        [5, 1, 10, 13],
    ];
    for shape @ [heads, kv_heads, key_size, value_size] in shapes {
        let name = format!("heads-{heads}-on-{kv_heads}-size-{key_size}-{value_size}");
        add(name, short(), Layer { shape, ..plain }, value_size % 8 == 0);
    }
    // Backends often have kernels of their own for these sizes, one for prefill and one for decode.
    for (size, keys, values, window) in
        [(64, F16, F16, None), (64, Q4_0, BF16, Some(45)), (128, F16, Q8_0, Some(100)), (256, F16, F16, None)]
    {
        let layer = Layer {
            shape: [4, 2, size, size],
            keys,
            values: Some(values),
            window,
            sinks: window.and(Some(F32)),
            ..plain
        };
        let steps = ragged(&[[70, 0, 0], [1, 2, 0], [131, 0, 67], [65, 0, 0], [1, 1, 1], [5, 0, 1]]);
        add(format!("usual-heads-{size}-{keys}-{values}"), steps, layer, true);
    }
    let types = CACHE_TYPES;
    for (keys, values) in types
        .into_iter()
        .flat_map(|keys| types.map(|values| (keys, values)))
        .chain(RARE_CACHE_TYPES.map(|rare| (rare, rare)))
    {
        let layer = Layer { shape: [4, 2, 64, 64], keys, values: Some(values), ..plain };
        add(format!("keys-{keys}-values-{values}"), short(), layer, types.contains(&keys));
    }
    for keys in [Q8_0, Q4_0] {
        let layer = Layer { shape: [3, 3, 96, 32], keys, values: Some(keys), ..plain };
        add(format!("odd-blocks-{keys}"), short(), layer, true);
    }
    for window in [1, 7, 32, 45, 290] {
        add(format!("window-{window}"), long(), Layer { window: Some(window), pool: 1, ..plain }, true);
    }
    for sinks in FLOATS {
        let layer = Layer { shape: [4, 2, 32, 32], sinks: Some(sinks), ..plain };
        add(format!("sinks-{sinks}"), short(), layer, sinks == F32);
    }
    add("sinks-in-a-window".into(), long(), Layer { sinks: Some(F32), window: Some(40), ..plain }, true);
    for keys in types {
        add(
            format!("mla-{keys}"),
            short(),
            Layer { shape: [4, 2, 64, 48], keys, values: None, ..plain },
            true,
        );
    }
    add("mla-576-512".into(), short(), Layer { shape: [3, 1, 576, 512], values: None, ..plain }, true);
    add("17-sequences".into(), crowd(), plain, true);
    add("rewound-and-restarted".into(), rewound(), plain, true);
    biases(cases);
    several_ops(cases);
    looking_ahead(cases);
    cases.graph("Attention/scores-past-65504", short(), large_scores);
}

fn biases(cases: &mut Cases) {
    let plain = Layer { shape: [4, 2, 32, 40], ..Layer::PLAIN };
    let usual = |size: u32| Layer { shape: [4, 2, size, size], ..plain };
    // Enough queries for a kernel of prefill.
    let many = || ragged(&[[70, 0, 0], [1, 2, 0], [1, 0, 0]]);
    let quantized = Layer { shape: [3, 1, 32, 32], keys: Q8_0, values: Some(Q4_0), ..plain };
    let variants = [
        ("no-option", short(), plain, None, None, false),
        ("cap", short(), plain, Some(1.5), None, false),
        ("position-bias", long(), Layer::PLAIN, None, Some([3, 45]), false),
        ("sinks", short(), plain, None, None, true),
        ("all-in-a-window", short(), Layer { window: Some(9), ..quantized }, Some(2.0), Some([5, 7]), true),
        ("usual-heads-64-cap-and-sinks", many(), usual(64), Some(1.5), None, true),
        ("usual-heads-128-position-bias", many(), usual(128), None, Some([16, 512]), true),
        ("usual-heads-256-cap", many(), Layer { window: Some(40), ..usual(256) }, Some(50.0), None, false),
    ];
    for (name, steps, layer, cap, bias, sunk) in variants {
        cases.graph(format!("BiasedAttention/{name}"), steps, move |sample| {
            let op = layer.biased(sample, cap, bias, sunk);
            sample.output(op, Tolerance::HALF);
        });
    }
}

fn several_ops(cases: &mut Cases) {
    let plain = Layer::PLAIN;
    for (name, program_ops) in [("in-one-program", usize::MAX), ("between-programs", 1)] {
        cases.graph(format!("Attention/caches-shared-{name}"), short(), move |sample| {
            sample.program_ops = program_ops;
            let op = plain.op(sample);
            sample.output(op.clone(), Tolerance::HALF);
            sample.output(sharer(op, None), Tolerance::HALF);
        });
    }
    cases.graph("Attention/two-pools", long(), move |sample| {
        Layer { window: Some(20), pool: 1, ..plain }.build(sample);
        plain.build(sample);
    });
    cases.add("Attention/a-page-shared-by-two-sequences", move |subject| {
        let mut sample = Sample::new();
        sample.twins = true;
        plain.build(&mut sample);
        let mut trial = sample.start(subject, &ragged(&[[32, 32, 0], [1, 3, 0]]))?;
        // Each table has two entries.
        let pages = &mut trial.script.batches[1].pages;
        pages[2] = pages[0];
        trial.run(subject)
    });
    for (keys, size) in [(F16, 64), (Q8_0, 32)] {
        // A window of one stores the past cheaply. The sink must count once however the past is cut up.
        let (mut steps, prefill) = long_past(10);
        steps.push(vec![span(0, 1023, 1)]);
        cases.graph(format!("Attention/long-context-{keys}"), steps, move |sample| {
            sample.program_ops = 1;
            sample.prefill = prefill;
            let op = Layer {
                shape: [2, 1, size, size],
                keys,
                values: Some(keys),
                window: Some(1),
                sinks: Some(F32),
                ..plain
            }
            .op(sample);
            sample.output(op.clone(), Tolerance::HALF);
            sample.output(sharer(op.clone(), None), Tolerance::HALF);
            sample.output(sharer(op, Some(1000)), Tolerance::HALF);
        });
    }
}

/// An image's tokens see each other, and so do those of a diffusion model's block.
fn looking_ahead(cases: &mut Cases) {
    let plain = Layer::PLAIN;
    let odd: &[f32] = &[0.0, 1.0, 2.0, 5.0, 40.0, 1e12, f32::INFINITY, -3.0, f32::NAN];
    let variants = [
        ("to-the-end-of-the-span", Layer { shape: [2, 2, 72, 72], ..plain }, &[1000.0][..]),
        ("by-any-distance", plain, odd),
        ("in-a-window", Layer { window: Some(9), sinks: Some(F32), ..plain }, odd),
        ("usual-heads", Layer { shape: [4, 1, 64, 64], ..plain }, odd),
        ("Q8_0", Layer { keys: Q8_0, values: Some(Q8_0), ..plain }, odd),
    ];
    for (name, layer, distances) in variants {
        let steps = ragged(&[[1, 0, 0], [70, 3, 0], [1, 0, 1], [4, 0, 34]]);
        cases.graph(format!("Attention/ahead-{name}"), steps, move |sample| {
            let mut op = layer.op(sample);
            if let Op::Attention { ahead, .. } = &mut op {
                *ahead =
                    Some(sample.input(1, |rng: &mut Rng, _| vec![distances[rng.usize(..distances.len())]]));
            }
            sample.output(op, Tolerance::HALF);
        });
    }
}

/// Granite's dot products of queries and keys overflow `f16`, and the exponentials of these scores overflow `f32`.
fn large_scores(sample: &mut Sample) {
    let cancelling = |rng: &mut Rng, len| {
        (0..len).map(|i| if i % 16 == 0 { 63.5 } else { f32::from(rng.u8(64..127)) / 2.0 }).collect()
    };
    let q = sample.input(128, cancelling);
    let k = sample.input(64, around(40.0, 4.0));
    let v = sample.input(64, noise(1.0));
    let [keys, values] = [(); 2].map(|()| sample.cache(Cache::paged(0, F16, 1, 64)));
    let v = Some(v);
    let values = Some(values);
    let scale = 1.0 / 1024.0;
    let op = Op::Attention {
        q,
        k,
        v,
        keys,
        values,
        value_size: 64,
        scale,
        window: None,
        sinks: None,
        ahead: None,
    };
    sample.output(op, Tolerance::LARGE);
}

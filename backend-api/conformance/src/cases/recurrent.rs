//! The ops whose state follows a sequence from step to step.

use fastrand::Rng;
use plimsoll_backend_api::Encoding::{self, F32};
use plimsoll_backend_api::graph::{Cache, Op, ValueId, Weight};

use super::{Cases, FLOATS};
use crate::compare::Tolerance;
use crate::data::{Fill, noise, repeated};
use crate::sample::Sample;
use crate::script::{Spans, batches, ragged, span};

pub(super) fn convolution(sample: &mut Sample, x: ValueId, taps: u32, encoding: Encoding) -> Op {
    let width = sample.graph[x].width;
    let state = sample.cache(Cache::state(taps - 1, width));
    Op::ShortConv { x, taps: sample.weight_of(Weight::table(encoding, taps, width), noise(1.0)), state }
}

/// The heads range from one that hardly forgets to one that forgets at once.
fn spread_rates(_: &mut Rng, len: usize) -> Vec<f32> {
    [-0.02, -0.3, -1.0, -4.0].into_iter().cycle().take(len).collect()
}

pub(super) fn delta_rule(
    sample: &mut Sample,
    qkv: ValueId,
    [key_heads, heads]: [u32; 2],
    rates: Encoding,
    gates: impl Fill + Copy,
) -> Op {
    let size = sample.graph[qkv].width / (2 * key_heads + heads);
    let decay = sample.input(heads, gates);
    let strength = sample.input(heads, gates);
    let rates = sample.weight_of(Weight::table(rates, heads, 1), spread_rates);
    let state = sample.cache(Cache::state(heads, size * size));
    Op::DeltaRule { qkv, decay, strength, rates, state, key_heads, epsilon: 1e-6 }
}

pub(super) fn channel_delta_rule(
    sample: &mut Sample,
    [heads, size]: [u32; 2],
    floor: Option<f32>,
    gates: impl Fill + Copy,
) -> Op {
    let qkv = sample.input(3 * heads * size, noise(1.0));
    let decay = sample.input(heads * size, gates);
    let strength = sample.input(heads, gates);
    let rates = sample.vector(heads, spread_rates);
    let state = sample.cache(Cache::state(heads, size * size));
    Op::ChannelDeltaRule { qkv, decay, strength, rates, state, epsilon: 1e-6, floor }
}

pub(super) fn scan(
    sample: &mut Sample,
    [heads, groups, head_size, state_size]: [u32; 4],
    steps: impl Fill,
) -> Op {
    let xbc = sample.input(heads * head_size + 2 * groups * state_size, noise(1.0));
    let steps = sample.input(heads, steps);
    let rates = sample.vector(heads, spread_rates);
    let skips = sample.vector(heads, noise(2.0));
    let state = sample.cache(Cache::state(heads, head_size * state_size));
    Op::SelectiveScan { xbc, steps, rates, skips, state, groups, state_size }
}

/// Gates whose exponentials overflow, or leave nothing beside 1.
fn extreme(rng: &mut Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| [100.0, 30.0, 2.0, -8.0, -100.0][rng.usize(..5)]).collect()
}

pub(super) fn mild(rng: &mut Rng, len: usize) -> Vec<f32> {
    noise(2.0)(rng, len)
}

/// Spans that are shorter than the taps, and sequences that sit a step out.
pub(super) fn steps() -> Spans {
    ragged(&[[1, 0, 0], [1, 0, 1], [9, 2, 1], [0, 1, 0], [1, 1, 5]])
}

/// Sequence 1 starts afresh twice, over state that it has left.
pub(super) fn restarts() -> Spans {
    vec![
        vec![span(0, 0, 3), span(1, 0, 5)],
        vec![span(1, 0, 1), span(0, 3, 1)],
        vec![span(1, 1, 2)],
        vec![span(0, 4, 1), span(1, 0, 6)],
    ]
}

fn channel_delta_rules(cases: &mut Cases) {
    let mut add = |name: &str, steps: Spans, shape: [u32; 2], gates: fn(&mut Rng, usize) -> Vec<f32>| {
        cases.graph(format!("ChannelDeltaRule/{name}"), steps, move |sample| {
            for floor in [None, Some(-5.0)] {
                let op = channel_delta_rule(sample, shape, floor, gates);
                sample.output(op, Tolerance::HALF);
            }
        });
    };
    add("heads-4-size-32", steps(), [4, 32], mild);
    add("heads-2-size-128", batches(&[5, 1]), [2, 128], mild);
    add("restarts", restarts(), [2, 32], mild);
    add("long-prefill", batches(&[70, 1]), [2, 32], mild);
    add("large-gates", steps(), [2, 32], extreme);
}

fn scans(cases: &mut Cases) {
    let mut add = |name: &str, steps: Spans, shape: [u32; 4], gates: fn(&mut Rng, usize) -> Vec<f32>| {
        cases.graph(format!("SelectiveScan/{name}"), steps, move |sample| {
            let op = scan(sample, shape, gates);
            sample.output(op, Tolerance::FLOAT);
        });
    };
    add("heads-4-in-2-size-32-state-16", steps(), [4, 2, 32, 16], mild);
    add("heads-8-in-1-size-4-state-22", steps(), [8, 1, 4, 22], mild);
    add("heads-2-in-2-size-64-state-128", batches(&[5, 1]), [2, 2, 64, 128], mild);
    add("heads-4-in-2-size-80-state-128", batches(&[5, 1]), [4, 2, 80, 128], mild);
    add("heads-1-in-1-size-32-state-256", batches(&[5, 1]), [1, 1, 32, 256], mild);
    add("restarts", restarts(), [2, 1, 32, 16], mild);
    add("long-prefill", batches(&[70, 1]), [2, 1, 32, 16], mild);
    add("large-steps", steps(), [4, 1, 32, 16], extreme);
}

pub(super) fn add(cases: &mut Cases) {
    channel_delta_rules(cases);
    scans(cases);
    let mut add = |name: String, steps: Spans, taps: u32, width: u32, encoding: Encoding| {
        cases
            .graph(format!("ShortConv/{name}"), steps, move |sample| {
                let x = sample.input(width, noise(1.0));
                let op = convolution(sample, x, taps, encoding);
                sample.output(op, Tolerance::FLOAT);
            })
            .required = encoding == F32;
    };
    for (taps, width) in [(2, 21), (3, 64), (4, 300)] {
        add(format!("{taps}-taps"), steps(), taps, width, F32);
    }
    FLOATS[1..].iter().for_each(|&encoding| add(format!("taps-{encoding}"), steps(), 3, 21, encoding));
    add("restarts".into(), restarts(), 4, 21, F32);
    add("long-prefill".into(), batches(&[70, 1]), 4, 21, F32);

    let mut add = |name: String, steps: Spans, [key_heads, heads, size]: [u32; 3], rates: Encoding| {
        cases
            .graph(format!("DeltaRule/{name}"), steps, move |sample| {
                let qkv = sample.input((2 * key_heads + heads) * size, noise(1.0));
                let op = delta_rule(sample, qkv, [key_heads, heads], rates, mild);
                sample.output(op, Tolerance::HALF);
            })
            .required = rates == F32;
    };
    for shape @ [key_heads, heads, size] in [[2, 4, 32], [1, 1, 64], [1, 2, 128]] {
        add(format!("heads-{heads}-on-{key_heads}-size-{size}"), steps(), shape, F32);
    }
    FLOATS[1..].iter().for_each(|&rates| add(format!("rates-{rates}"), steps(), [1, 2, 32], rates));
    add("restarts".into(), restarts(), [1, 2, 32], F32);
    add("long-prefill".into(), batches(&[70, 1]), [1, 2, 32], F32);
    cases.graph("DeltaRule/zero-keys-and-large-gates", steps(), |sample| {
        let sometimes_zero = |rng: &mut Rng, len| {
            let mut row = noise(1.0)(rng, len);
            row[32..64].iter_mut().for_each(|key| *key *= f32::from(rng.clone().bool()));
            row
        };
        let qkv = sample.input(4 * 32, sometimes_zero);
        let op = delta_rule(sample, qkv, [1, 2], F32, |rng: &mut Rng, len| repeated([30.0, 2.0])(rng, len));
        sample.output(op, Tolerance::HALF);
    });
}

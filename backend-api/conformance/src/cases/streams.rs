//! The ops on several residual streams.

use plimsoll_backend_api::Encoding::F32;
use plimsoll_backend_api::graph::{Op, Weight};

use super::{Cases, usual_steps};
use crate::compare::Tolerance;
use crate::data::{around, noise};
use crate::sample::Sample;
use crate::script::batches;

pub(super) fn add(cases: &mut Cases) {
    cases.graph("Blend/read-write-and-mix", usual_steps(), |sample| {
        for width in [3, 75] {
            blends(sample, width, 3);
        }
        blends(sample, 5, 9);
    });
    cases.graph("Blend/4-streams-of-2560", batches(&[1, 2]), |sample| blends(sample, 2560, 4));
    cases.graph("HyperWeights/all-parts-or-the-first", usual_steps(), |sample| {
        for (streams, iterations, epsilon) in [(1, 2, 1e-6), (3, 1, 0.1), (4, 20, 1e-6), (8, 3, 0.01)] {
            hyper_weights(sample, streams, iterations, epsilon, 2.0);
        }
    });
    cases
        .graph("HyperWeights/large-logits", batches(&[5]), |sample| hyper_weights(sample, 4, 20, 1e-6, 70.0));
    cases.graph("StreamAttention/odd-sizes", batches(&[1, 6]), |sample| {
        for (streams, width, count) in [(1, 3, 1), (5, 75, 3), (64, 9, 2), (17, 300, 1)] {
            attention(sample, [streams, width, count], 3.0);
        }
    });
    cases.graph("StreamAttention/12-streams-of-6144", batches(&[2]), |sample| {
        attention(sample, [12, 6144, 2], 3.0)
    });
    // The exponentials of these scores overflow.
    cases.graph("StreamAttention/large-scores", batches(&[4]), |sample| {
        let x = sample.input(3 * 32, around(1.0, 0.02));
        let queries = sample.vector(32, around(1.0, 0.5));
        sample.output(Op::StreamAttention { x, queries, scale: 4.0 }, Tolerance::LARGE);
    });
}

/// Every use that hyper-connections have for it.
fn blends(sample: &mut Sample, width: u32, streams: u32) {
    let a = sample.input(streams * width, noise(1.0));
    let one = sample.input(width, noise(1.0));
    let given = Some(sample.input((2 + streams) * streams + 1, noise(1.0)));
    let uses = [
        (a, None, given, 0, 1, 1.0),
        (one, Some(a), given, streams, streams, 1.0),
        (a, Some(one), given, 1, 2, -0.5),
        (one, None, None, 0, streams, 1.0),
        (a, None, None, 0, 1, 0.25),
    ];
    for (a, b, weights, first, streams, scale) in uses {
        sample.output(Op::Blend { a, b, width, weights, first, streams, scale }, Tolerance::FLOAT);
    }
}

fn hyper_weights(sample: &mut Sample, streams: u32, iterations: u32, epsilon: f32, size: f32) {
    for (parts, width) in [(3, (2 + streams) * streams), (1, streams)] {
        let x = sample.input(width, noise(size));
        let scales = sample.vector(parts, around(1.0, 0.6));
        let biases = sample.vector(width, noise(1.0));
        sample.output(Op::HyperWeights { x, scales, biases, streams, iterations, epsilon }, Tolerance::FLOAT);
    }
}

fn attention(sample: &mut Sample, [streams, width, count]: [u32; 3], sharpness: f32) {
    let x = sample.input(streams * width, noise(1.0));
    let queries = sample.weight_of(Weight::table(F32, width, count), noise(1.0));
    let scale = sharpness / (width as f32).sqrt();
    sample.output(Op::StreamAttention { x, queries, scale }, Tolerance::FLOAT);
}

//! The convolution with options, and the compressor. Each combines a channel over its sequence's last few tokens.

use plimsoll_backend_api::Encoding::F32;
use plimsoll_backend_api::graph::{Cache, Op, Weight};

use super::Cases;
use super::recurrent::{restarts, steps};
use crate::compare::Tolerance;
use crate::data::{around, noise};
use crate::sample::Sample;
use crate::script::{Spans, batches, ragged};

#[derive(Clone, Copy)]
pub(super) struct Convolution {
    taps: u32,
    width: u32,
    dilation: u32,
    bias: bool,
    /// The groups of channels for which a token has taps of its own.
    dynamic: Option<u32>,
    residual: bool,
    scale: f32,
}

impl Convolution {
    pub(super) const PLAIN: Self =
        Self { taps: 4, width: 21, dilation: 1, bias: false, dynamic: None, residual: false, scale: 1.0 };

    pub(super) fn op(self, sample: &mut Sample) -> Op {
        let Self { width, dilation, residual, scale, .. } = self;
        let x = sample.input(width, noise(1.0));
        let taps = sample.weight_of(Weight::table(F32, self.taps, width), noise(1.0));
        let state = sample.cache(Cache::state((self.taps - 1) * dilation, width));
        let bias = self.bias.then(|| sample.vector(width, noise(1.0)));
        let dynamic = self.dynamic.map(|groups| sample.input(groups * self.taps, noise(1.0)));
        Op::Convolve { x, taps, state, dilation, bias, dynamic, residual, scale }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Compressor {
    width: u32,
    stride: u32,
    overlap: bool,
    /// The centre of the gates.
    gates: Option<f32>,
    biases: bool,
}

impl Compressor {
    pub(super) const PLAIN: Self =
        Self { width: 42, stride: 4, overlap: true, gates: Some(0.0), biases: true };

    pub(super) fn op(self, sample: &mut Sample) -> Op {
        let Self { width, stride, overlap, .. } = self;
        let x = sample.input(width, noise(1.0));
        let gates = self.gates.map(|centre| sample.input(width, around(centre, 2.0)));
        let biases = self.biases.then(|| sample.weight_of(Weight::table(F32, width, stride), noise(1.0)));
        let rows = stride << u32::from(overlap);
        let state = sample.cache(Cache::state(rows, width << u32::from(gates.is_some())));
        Op::Compress { x, gates, biases, state, stride, overlap }
    }
}

pub(super) fn add(cases: &mut Cases) {
    let plain = Convolution::PLAIN;
    let all = Convolution { dilation: 2, bias: true, dynamic: Some(3), residual: true, scale: -0.5, ..plain };
    let convolutions: [(&str, Spans, Convolution); 9] = [
        ("plain", steps(), plain),
        ("bias-and-scale", steps(), Convolution { taps: 2, bias: true, scale: 0.3, ..plain }),
        ("residual", steps(), Convolution { residual: true, ..plain }),
        ("dilation-3", steps(), Convolution { dilation: 3, ..plain }),
        ("dynamic-taps", steps(), Convolution { taps: 3, width: 600, dynamic: Some(6), ..plain }),
        ("every-option", steps(), all),
        ("restarts", restarts(), all),
        ("long-prefill", ragged(&[[3, 0, 70], [40, 0, 1], [1, 0, 1]]), Convolution { dilation: 7, ..all }),
        ("10240-channels", batches(&[4, 1]), Convolution { width: 10_240, dilation: 3, ..plain }),
    ];
    for (name, steps, convolution) in convolutions {
        cases.graph(format!("Convolve/{name}"), steps, move |sample| {
            let op = convolution.op(sample);
            sample.output(op, Tolerance::FLOAT);
        });
    }

    let plain = Compressor::PLAIN;
    let apart = Compressor { overlap: false, ..plain };
    let mean = Compressor { gates: None, biases: false, ..plain };
    let blocks = ragged(&[[127, 0, 3], [1, 0, 130], [131, 0, 1], [1, 0, 0]]);
    let compressors: [(&str, Spans, Compressor); 11] = [
        ("overlapping", steps(), plain),
        ("apart", steps(), Compressor { width: 75, ..apart }),
        ("stride-1", steps(), Compressor { stride: 1, ..plain }),
        ("stride-2-without-biases", steps(), Compressor { stride: 2, biases: false, ..apart }),
        ("mean", steps(), Compressor { overlap: false, stride: 3, ..mean }),
        ("overlapping-mean", steps(), mean),
        ("stride-128", blocks, Compressor { stride: 128, ..apart }),
        ("restarts", restarts(), Compressor { stride: 2, ..plain }),
        ("long-prefill", ragged(&[[3, 0, 70], [42, 0, 1], [3, 0, 1]]), plain),
        ("1024-channels", batches(&[7, 1]), Compressor { width: 1024, ..plain }),
        // The exponentials of these gates overflow.
        ("large-gates", steps(), Compressor { gates: Some(100.0), biases: false, ..plain }),
    ];
    for (name, steps, compressor) in compressors {
        cases.graph(format!("Compress/{name}"), steps, move |sample| {
            let op = compressor.op(sample);
            sample.output(op, Tolerance::FLOAT);
        });
    }
}

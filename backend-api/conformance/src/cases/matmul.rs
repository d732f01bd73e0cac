//! `MatMul` and `Embed`, in every encoding.

use plimsoll_backend_api::Encoding::{self, BF16, F8_E4M3, F16, F32, Q4_0, Q4_K, Q6_K, Q8_0};
use plimsoll_backend_api::graph::{Op, RowCount, Shape, ValueId, Weight, WeightId};

use super::{Cases, FLOATS, encodings, usual_steps};
use crate::compare::Tolerance;
use crate::data::{noise, repeated, uneven, whole};
use crate::sample::Sample;
use crate::script::batches;

/// The encodings that most often have kernels of their own.
const COMMON: [Encoding; 5] = [F16, Q8_0, Q4_0, Q4_K, Q6_K];

pub(super) fn matmul(x: ValueId, weight: WeightId) -> Op {
    Op::MatMul { x, weight, scale: 1.0, bias: None }
}

/// The least width of at least `columns` that is an odd number of blocks.
pub(super) fn odd_width(encoding: Encoding, columns: u32) -> u32 {
    let block = encoding.block_values() as u32;
    (columns.div_ceil(block) | 1) * block
}

/// What a matmul may lose on inputs of any value.
pub(super) fn rounding(encoding: Encoding) -> Tolerance {
    match encoding {
        F32 | F16 | F8_E4M3 => Tolerance::HALF,
        BF16 => Tolerance::COARSE,
        _ => Tolerance::BYTE,
    }
}

/// With inputs that eight bits hold exactly, an integer kernel has no excuse.
fn exact(sample: &mut Sample, encoding: Encoding, columns: u32, rows: u32) {
    let x = sample.input(columns, whole(1.0 / 64.0));
    let weight = sample.arbitrary(Weight::matrix(encoding, columns, rows));
    sample.output(matmul(x, weight), Tolerance::HALF);
}

pub(super) fn add(cases: &mut Cases) {
    encodings().for_each(|encoding| in_one_encoding(cases, encoding));
    for encoding in FLOATS.into_iter().chain([F8_E4M3]) {
        cases.graph(format!("MatMul/{encoding}/odd-shapes"), usual_steps(), move |sample| {
            for (columns, rows) in [(1, 3), (37, 1), (64, 32), (202, 7)] {
                exact(sample, encoding, columns, rows);
            }
        });
    }
    cases.graph("MatMul/F8_E4M3/every-value", batches(&[1, 4, 35]), every_fp8_value);
    for encoding in FLOATS {
        cases
            .graph(format!("MatMul/bias-{encoding}"), usual_steps(), move |sample| {
                let x = sample.input(64, whole(1.0 / 64.0));
                let weight = sample.weight(Weight::matrix(F32, 64, 37));
                let bias = Some(sample.weight_of(Weight::table(encoding, 37, 1), noise(1.0)));
                sample.output(Op::MatMul { x, weight, scale: -0.5, bias }, Tolerance::HALF);
            })
            .required = encoding == F32;
    }
    for encoding in COMMON {
        let block = encoding.block_values().max(32) as u32;
        let counts = batches(&[2, 3, 5, 6, 7, 8, 9, 16, 17, 32, 33, 64, 65, 130]);
        cases.graph(format!("MatMul/{encoding}/every-batch-size"), counts, move |sample| {
            exact(sample, encoding, block, 9);
        });
        cases.graph(format!("MatMul/{encoding}/whole-tiles"), batches(&[1, 64]), move |sample| {
            exact(sample, encoding, 256, 128);
        });
        cases.graph(format!("MatMul/{encoding}/long-rows"), batches(&[1, 4, 17]), move |sample| {
            exact(sample, encoding, odd_width(encoding, 14_336), 3);
        });
        cases.graph(format!("MatMul/{encoding}/wanted-rows-or-none"), usual_steps(), move |sample| {
            let x = sample.input_of(Shape::floats(RowCount::Outputs, block), whole(1.0 / 64.0));
            let weight = sample.arbitrary(Weight::matrix(encoding, block, 267));
            sample.output(matmul(x, weight), Tolerance::HALF);
        });
        // Real models have sums past the range of `f16`.
        cases.graph(format!("MatMul/{encoding}/sums-past-65504"), batches(&[1, 4, 35]), move |sample| {
            let x = sample.input(256, repeated([0.0, 1016.0]));
            let weight = sample.weight_of(Weight::matrix(encoding, 256, 8), repeated([0.5, 1.0]));
            sample.output(matmul(x, weight), Tolerance::HALF);
        });
    }
    // Enough tiles to fill a large GPU, whose backend may then choose larger ones.
    cases.graph("MatMul/Q8_0/tall-with-many-tokens", batches(&[3, 70]), |sample| {
        let x = sample.input(96, whole(1.0 / 64.0));
        let weight = sample.weight_of(Weight::matrix(Q8_0, 96, 12_301), noise(1.0));
        sample.output(matmul(x, weight), Tolerance::HALF);
    });
    // A backend may lay a large matrix of floats out in another way than a small one.
    cases.graph("MatMul/F16/over-8-MiB", batches(&[1, 7]), |sample| exact(sample, F16, 2056, 2050));
    // More rows than one dimension of a grid may have.
    cases.graph("MatMul/Q8_0/a-vocabulary-of-rows", batches(&[1]), |sample| {
        let x = sample.input(32, whole(1.0 / 64.0));
        let weight = sample.weight_of(Weight::matrix(Q8_0, 32, 66_001), noise(1.0));
        sample.output(matmul(x, weight), Tolerance::HALF);
    });
}

fn in_one_encoding(cases: &mut Cases, encoding: Encoding) {
    let block = encoding.block_values() as u32;
    let columns = odd_width(encoding, 288);
    for (tokens, name) in [(1, "one-token"), (4, "few-tokens"), (35, "many-tokens")] {
        cases.graph(format!("MatMul/{encoding}/{name}"), batches(&[tokens]), move |sample| {
            exact(sample, encoding, columns, 37);
        });
    }
    cases.graph(format!("MatMul/{encoding}/shard-in-pieces"), batches(&[1, 4]), move |sample| {
        sample.sharded = true;
        exact(sample, encoding, block.max(5), 133);
    });
    cases.graph(format!("MatMul/{encoding}/any-input-scale-and-bias"), batches(&[1, 4, 35]), move |sample| {
        let columns = (2 * block).max(128);
        let x = sample.input(columns, uneven(1.0));
        let weight = sample.arbitrary(Weight::matrix(encoding, columns, 13));
        let bias = Some(sample.vector(13, noise(1.0)));
        sample.output(Op::MatMul { x, weight, scale: 0.25, bias }, rounding(encoding));
    });
    if block > 1 {
        cases.graph(format!("MatMul/{encoding}/extremes"), batches(&[1, 35]), move |sample| {
            extremes(sample, encoding)
        });
    }
    cases.graph(format!("Embed/{encoding}/table"), usual_steps(), move |sample| {
        let table = sample.arbitrary(Weight::table(encoding, columns, 13));
        sample.output(Op::Embed { table, scale: 12.0 }, Tolerance::DECODED);
    });
    cases.graph(format!("Embed/{encoding}/tied"), batches(&[1, 4]), move |sample| {
        let columns = odd_width(encoding, 65);
        sample.sharded = true;
        sample.program_ops = 1;
        let table = sample.arbitrary(Weight::matrix(encoding, columns, 67));
        sample.output(Op::Embed { table, scale: 1.0 }, Tolerance::DECODED);
        let x = sample.input(columns, whole(1.0 / 64.0));
        sample.output(matmul(x, table), Tolerance::HALF);
    });
}

/// Each weight has a few exponents, so that large values hide no small ones. The first has only subnormals.
fn every_fp8_value(sample: &mut Sample) {
    for magnitudes in [0..8, 8..40, 40..72, 72..104, 104..0x7f] {
        let codes = Vec::from_iter(magnitudes.flat_map(|code: u8| [code, code | 0x80]));
        let weight = sample.weight_from(Weight::matrix(F8_E4M3, 96, 9), |rng, count| {
            let mut bytes = Vec::from_iter(codes.iter().copied().cycle().take(count));
            rng.shuffle(&mut bytes);
            bytes
        });
        let x = sample.input(96, whole(1.0 / 64.0));
        sample.output(matmul(x, weight), Tolerance::HALF);
    }
}

/// The largest activations against the largest weights saturate a narrow integer sum, and a block of zeros has
/// no scale to divide by.
fn extremes(sample: &mut Sample, encoding: Encoding) {
    let weight = sample.arbitrary(Weight::matrix(encoding, 256, 8));
    for pair in [[64.0, 63.0], [0.0, -127.0], [0.0, 0.0]] {
        let x = sample.input(256, repeated(pair));
        sample.output(matmul(x, weight), Tolerance::COARSE);
    }
    if encoding.codec().is_some() {
        let rows = [1.0, -1.0, -1.2].map(|first| [&[first][..], &[1.0; 31]].concat().repeat(8)).concat();
        let weight = sample.weight_of(Weight::matrix(encoding, 256, 3), move |_: &mut _, _| rows.clone());
        for value in [3.0, -3.0] {
            let x = sample.input(256, repeated([value; 2]));
            sample.output(matmul(x, weight), Tolerance::BYTE);
        }
    }
}

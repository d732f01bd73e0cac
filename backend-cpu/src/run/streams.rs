//! The ops on several residual streams, for one token.

use plimsoll_backend_api::graph::Op;

use super::{Frame, sigmoid};
use crate::kernels::Running;

/// The values of each stream that are summed at once, so that they stay in the first-level cache.
const CHUNK: usize = 512;

impl Frame<'_> {
    pub(super) fn mix_streams(&self, op: &Op, row: usize, out: &mut [f32]) {
        match *op {
            Op::Blend { a, b, width, weights, first, streams, scale } => {
                let weights = weights.map(|id| &self.row(id, row)[first as usize..]);
                let weight = |from: usize, to: usize| {
                    scale * weights.map_or(1.0, |all| all[from * streams as usize + to])
                };
                self.blend(
                    [self.row(a, row), b.map_or(&[], |b| self.row(b, row))],
                    width as usize,
                    weight,
                    out,
                );
            }
            Op::HyperWeights { x, scales, biases, streams, iterations, epsilon } => {
                let streams = streams as usize;
                for (at, ((out, x), bias)) in
                    out.iter_mut().zip(self.row(x, row)).zip(self.floats(biases)).enumerate()
                {
                    let part = (at / streams).min(2);
                    let logit = x * self.floats(scales)[part] + bias;
                    *out = match part {
                        0 => sigmoid(logit) + epsilon,
                        1 => 2.0 * sigmoid(logit),
                        _ => logit,
                    };
                }
                if let Some(matrix) = out.get_mut(2 * streams..) {
                    sinkhorn(matrix, streams, iterations, epsilon);
                }
            }
            Op::StreamAttention { x, queries, scale } => {
                let width = self.program.plan.graph[queries].columns as usize;
                let streams = self.row(x, row);
                for (query, out) in self.floats(queries).chunks(width).zip(out.chunks_mut(width)) {
                    let count = streams.len() / width;
                    let scores = &mut [0.0; 64][..count.next_multiple_of(16)];
                    for (stream, score) in streams.chunks(width).zip(scores.chunks_mut(1)) {
                        self.kernels.dots(stream, query, score);
                        score[0] *= scale;
                    }
                    let mut running = Running::EMPTY;
                    self.kernels.softmax(scores, 0..count, &mut running, &mut []);
                    self.blend([streams, &[]], width, |from, _| scores[from] / running.total, out);
                }
            }
            _ => unreachable!("{} is not lowered to rows", op.name()),
        }
    }

    /// `weight` is given the numbers of a source and of a stream of `out`.
    fn blend(
        &self,
        sources: [&[f32]; 2],
        width: usize,
        weight: impl Fn(usize, usize) -> f32,
        out: &mut [f32],
    ) {
        for columns in (0..width).step_by(CHUNK).map(|first| first..width.min(first + CHUNK)) {
            for (to, out) in out.chunks_mut(width).enumerate() {
                let out = &mut out[columns.clone()];
                out.fill(0.0);
                for (from, source) in sources.iter().flat_map(|streams| streams.chunks(width)).enumerate() {
                    self.kernels.add_scaled(&source[columns.clone()], weight(from, to), out);
                }
            }
        }
    }
}

/// Turns a square matrix of logits into one whose rows and columns each sum to nearly 1.
fn sinkhorn(matrix: &mut [f32], size: usize, iterations: u32, epsilon: f32) {
    for row in matrix.chunks_mut(size) {
        let max = row.iter().copied().fold(f32::MIN, f32::max);
        row.iter_mut().for_each(|x| *x = (*x - max).exp());
        let total: f32 = row.iter().sum();
        row.iter_mut().for_each(|x| *x = *x / total + epsilon);
    }
    for iteration in 0..iterations {
        let mut columns = [epsilon; 8];
        for row in matrix.chunks_mut(size) {
            let share = if iteration == 0 { 1.0 } else { 1.0 / (row.iter().sum::<f32>() + epsilon) };
            for (x, sum) in row.iter_mut().zip(&mut columns) {
                *x *= share;
                *sum += *x;
            }
        }
        let shares = columns.map(f32::recip);
        matrix.chunks_mut(size).for_each(|row| row.iter_mut().zip(shares).for_each(|(x, share)| *x *= share));
    }
}

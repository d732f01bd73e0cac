//! The ops that combine each channel over a sequence's last few tokens, which their state keeps.

use std::ops::Range;

use plimsoll_backend_api::graph::{Op, ValueId};

use super::Frame;
use crate::pool::Pool;

/// The channels of a convolution in one task.
const CHANNELS: usize = 256;
/// The tokens that go through all taps together, while their rows stay in the first-level cache.
const TOKENS: usize = 16;
/// The channels of a compressor in one task.
const POOLED: usize = 64;

fn part_of(width: usize, each: usize, part: usize) -> Range<usize> {
    part * each..width.min((part + 1) * each)
}

impl Frame<'_> {
    pub(super) fn convolve(&self, pool: &mut Pool, value: ValueId) {
        let graph = &self.program.plan.graph;
        let op = graph.op(value);
        let (Op::ShortConv { x, taps, state } | Op::Convolve { x, taps, state, .. }) = *op else {
            unreachable!()
        };
        let (bias, dynamic, residual, scale) = match *op {
            Op::Convolve { bias, dynamic, residual, scale, .. } => (bias, dynamic, residual, scale),
            _ => (None, None, false, 1.0),
        };
        let width = self.width(value);
        let count = graph[taps].columns as usize;
        let kept = graph[state].heads as usize;
        let dilation = kept / (count - 1);
        self.by_spans(pool, state, width.div_ceil(CHANNELS), &|part, rows, past| {
            let columns = part_of(width, CHANNELS, part);
            let len = columns.len();
            // A task's share of the state is its own channels, one input after another.
            let past = past.part(columns.start * kept..columns.end * kept);
            let fresh = |age: usize| &self.row(x, rows.start + age - kept)[columns.clone()];
            let input = |age: usize| if age < kept { &past[age * len..][..len] } else { fresh(age) };
            // SAFETY: each task has its own columns of its own span's rows.
            let out = |token: usize| unsafe { self.write::<f32>(value, rows.start + token, columns.clone()) };
            for tokens in (0..rows.len().div_ceil(TOKENS)).map(|run| part_of(rows.len(), TOKENS, run)) {
                for token in tokens.clone() {
                    out(token).fill(0.0);
                    bias.inspect(|&bias| {
                        self.kernels.add_scaled(&self.floats(bias)[columns.clone()], scale, out(token))
                    });
                }
                for tap in 0..count {
                    let mut weights = [0.0; CHANNELS];
                    let own = if residual && tap + 1 == count { 1.0 } else { 0.0 };
                    let all = self.floats(taps)[columns.start * count + tap..].iter().step_by(count);
                    weights.iter_mut().zip(all).for_each(|(to, from)| *to = (from + own) * scale);
                    for token in tokens.clone() {
                        let input = input(token + tap * dilation);
                        self.kernels.add_products(input, &weights, out(token));
                        let Some(added) = dynamic.map(|id| self.row(id, rows.start + token)) else {
                            continue;
                        };
                        let group = width * count / added.len();
                        for index in columns.start / group..columns.end.div_ceil(group) {
                            let [start, end] = [index, index + 1].map(|index| {
                                (index * group).clamp(columns.start, columns.end) - columns.start
                            });
                            let weight = added[(index + 1) * count - 1 - tap] * scale;
                            self.kernels.add_scaled(&input[start..end], weight, &mut out(token)[start..end]);
                        }
                    }
                }
            }
            for (index, age) in (rows.len()..).take(kept).enumerate() {
                if age < kept {
                    past.copy_within(age * len..(age + 1) * len, index * len);
                } else {
                    past[index * len..][..len].copy_from_slice(fresh(age));
                }
            }
        });
    }

    /// A task's share of the state is a ring with a place for each token. That has the task's channels of each half of
    /// the values, and then of the gates.
    pub(super) fn compress(&self, pool: &mut Pool, value: ValueId) {
        let graph = &self.program.plan.graph;
        let Op::Compress { x, gates, biases, state, stride, .. } = *graph.op(value) else { unreachable!() };
        let width = self.width(value);
        let stride = stride as usize;
        let places = graph[state].heads as usize;
        let halves = places / stride;
        let runs = graph[state].width as usize / width;
        self.by_spans(pool, state, width.div_ceil(POOLED), &|part, rows, ring| {
            let columns = part_of(width, POOLED, part);
            let len = columns.len();
            let ring = ring.part(columns.start * places * runs..columns.end * places * runs);
            let run = |position: usize, run: usize| (position % places * runs + run) * len;
            for (row, position) in rows.clone().zip(self.token(rows.start).1 as usize..) {
                for half in 0..halves {
                    let own = half * width + columns.start..half * width + columns.end;
                    ring[run(position, half)..][..len].copy_from_slice(&self.row(x, row)[own.clone()]);
                    let Some(gates) = gates else { continue };
                    let to = &mut ring[run(position, halves + half)..][..len];
                    to.copy_from_slice(&self.row(gates, row)[own.clone()]);
                    let biases = biases.map(|id| &self.floats(id)[position % stride * halves * width..][own]);
                    biases.inspect(|biases| self.kernels.add_scaled(biases, 1.0, to));
                }
                // SAFETY: each task has its own columns of its own span's rows.
                let out = unsafe { self.write::<f32>(value, row, columns.clone()) };
                out.fill(0.0);
                let end = position + 1;
                if end.is_multiple_of(stride) {
                    let members = (end.saturating_sub(places)..end).map(|member| {
                        let half = if member >= end - stride { halves - 1 } else { 0 };
                        (
                            &ring[run(member, half)..][..len],
                            gates.map(|_| &ring[run(member, halves + half)..][..len]),
                        )
                    });
                    self.pool(members, out);
                }
            }
        });
    }

    /// Adds each channel's values to `out`, by a softmax of their gates.
    fn pool<'m>(
        &self,
        members: impl Iterator<Item = (&'m [f32], Option<&'m [f32]>)> + Clone,
        out: &mut [f32],
    ) {
        let mut maxes = [f32::MIN; POOLED];
        for gates in members.clone().filter_map(|(_, gates)| gates) {
            maxes.iter_mut().zip(gates).for_each(|(max, gate)| *max = max.max(*gate));
        }
        let mut totals = [0.0; POOLED];
        for (values, gates) in members {
            let weights = &mut [1.0; POOLED][..out.len()];
            if let Some(gates) = gates {
                weights.iter_mut().zip(gates).zip(maxes).for_each(|((to, gate), max)| *to = gate - max);
                self.kernels.exp(weights);
            }
            self.kernels.add_scaled(weights, 1.0, &mut totals);
            self.kernels.add_products(weights, values, out);
        }
        out.iter_mut().zip(totals).for_each(|(sum, total)| *sum /= total);
    }
}

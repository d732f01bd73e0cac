//! The ops that carry a state from each token of a sequence to the next.

use std::ops::Range;

use plimsoll_backend_api::graph::{Activation, CacheId, Op, ValueId};

use super::{Frame, sigmoid, softplus};
use crate::buffer::Pointer;
use crate::kernels::{DELTA_STRIP, DeltaStep, ScanStep};
use crate::pool::Pool;

/// The largest head of the delta rule.
pub(crate) const MAX_DELTA: usize = 512;

impl Frame<'_> {
    pub(super) fn recur(&self, pool: &mut Pool, value: ValueId) {
        match *self.program.plan.graph.op(value) {
            Op::ShortConv { .. } | Op::Convolve { .. } => self.convolve(pool, value),
            Op::Compress { .. } => self.compress(pool, value),
            Op::SelectiveScan { .. } => self.scan(pool, value),
            _ => self.delta_rule(pool, value),
        }
    }

    fn delta_rule(&self, pool: &mut Pool, value: ValueId) {
        let op = self.program.plan.graph.op(value);
        let (Op::DeltaRule { qkv, decay, strength, rates, state, epsilon, .. }
        | Op::ChannelDeltaRule { qkv, decay, strength, rates, state, epsilon, .. }) = *op
        else {
            unreachable!("{} has no state", op.name())
        };
        let heads = self.width(strength);
        let size = self.width(value) / heads;
        let key_heads = (self.width(qkv) / size - heads) / 2;
        self.by_spans(pool, state, heads, &|head, rows, matrices| {
            let matrix = matrices.part(head * size * size..(head + 1) * size * size);
            let rate = self.floats(rates)[head];
            let decays = &mut [0.0; MAX_DELTA][..size];
            let decayed_key = &mut [0.0; MAX_DELTA][..size];
            for row in rows {
                match *op {
                    Op::ChannelDeltaRule { floor, .. } => {
                        let own = self.row(decay, row)[head * size..][..size].iter();
                        if let Some(floor) = floor {
                            let logits = &mut *decayed_key;
                            logits.iter_mut().zip(own).for_each(|(to, x)| *to = -rate * x);
                            decays.fill(floor);
                            self.kernels.gate(Activation::Sigmoid, logits, decays);
                        } else {
                            decays.iter_mut().zip(own).for_each(|(to, &x)| *to = rate * softplus(x));
                        }
                        self.kernels.exp(decays);
                    }
                    _ => decays.fill((rate * softplus(self.row(decay, row)[head])).exp()),
                }
                let part = |index: usize| &self.row(qkv, row)[index * size..][..size];
                let key = part(key_heads + head % key_heads);
                decayed_key
                    .iter_mut()
                    .zip(key)
                    .zip(&*decays)
                    .for_each(|((to, key), decay)| *to = key * decay);
                let step = DeltaStep {
                    query: part(head % key_heads),
                    key,
                    value: part(2 * key_heads + head),
                    decays,
                    decayed_key,
                    strength: sigmoid(self.row(strength, row)[head]),
                    epsilon,
                };
                // SAFETY: each task has its own columns of its own span's rows.
                self.kernels.delta_step(&step, matrix, unsafe {
                    self.write(value, row, head * size..(head + 1) * size)
                });
            }
        });
    }

    /// A task takes one strip of the state's columns through all of a span, while it stays in the first-level cache.
    fn scan(&self, pool: &mut Pool, value: ValueId) {
        let Op::SelectiveScan { xbc, steps, rates, skips, state, groups, state_size } =
            *self.program.plan.graph.op(value)
        else {
            unreachable!()
        };
        let inner = self.width(value);
        let head_size = inner / self.width(steps);
        let [groups, size] = [groups, state_size].map(|n| n as usize);
        self.by_spans(pool, state, inner / DELTA_STRIP, &|strip, rows, state| {
            let columns = strip * DELTA_STRIP..(strip + 1) * DELTA_STRIP;
            let strip = state.part(columns.start * size..columns.end * size);
            let group = columns.start / (inner / groups);
            let skip: [f32; DELTA_STRIP] =
                std::array::from_fn(|at| self.floats(skips)[(columns.start + at) / head_size]);
            let heads = columns.start / head_size..columns.end.div_ceil(head_size);
            for row in rows {
                let all = self.row(xbc, row);
                let [b, c] = [group, groups + group].map(|index| &all[inner + index * size..][..size]);
                let x = &all[columns.clone()];
                let mut step = ScanStep { b, c, inputs: [0.0; DELTA_STRIP], decays: [0.0; DELTA_STRIP] };
                for head in heads.clone() {
                    let delta = softplus(self.row(steps, row)[head]);
                    let [start, end] =
                        [head, head + 1].map(|head| (head * head_size).clamp(columns.start, columns.end));
                    let own = start - columns.start..end - columns.start;
                    step.decays[own.clone()].fill((self.floats(rates)[head] * delta).exp());
                    step.inputs[own.clone()].iter_mut().zip(&x[own]).for_each(|(to, x)| *to = x * delta);
                }
                // SAFETY: each task has its own columns of its own span's rows.
                let out = unsafe { self.write(value, row, columns.clone()) };
                self.kernels.scan_step(&step, strip, out);
                self.kernels.add_products(x, &skip, out);
            }
        });
    }

    /// Calls `work` for each of `parts` parts of each span, with the span's rows and its sequence's state.
    pub(super) fn by_spans(
        &self,
        pool: &mut Pool,
        cache: CacheId,
        parts: usize,
        work: &(dyn Fn(usize, Range<usize>, State) + Sync),
    ) {
        let shape = self.program.plan.graph[cache];
        let bytes = shape.heads as usize * shape.width as usize * 4;
        pool.run(self.step.spans.len() * parts, &|task, _| {
            let (row, span) = self.step.placed_spans().nth(task / parts).expect("a span for each task");
            let start = self.program.caches[cache.index()].offset(span.sequence as usize * bytes);
            work(task % parts, row..row + span.len as usize, State { start, fresh: span.position == 0 });
        });
    }
}

/// One sequence's state, of which a task takes one part.
pub(super) struct State {
    start: Pointer,
    fresh: bool,
}

impl State {
    pub(super) fn part<'a>(self, values: Range<usize>) -> &'a mut [f32] {
        // SAFETY: each span has its own sequence, and the tasks of a span take parts that do not overlap.
        let part = unsafe { self.start.slice_mut(values.start, values.len()) };
        if self.fresh {
            part.fill(0.0);
        }
        part
    }
}

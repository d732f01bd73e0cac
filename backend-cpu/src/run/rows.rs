//! The ops that cost little for each token.

use plimsoll_backend_api::graph::{Op, ValueId};

use super::{Choice, Frame};
use crate::kernels::BLOCK;
use crate::lower::Slot;
use crate::pool::Pool;

/// Below this many values, handing a task to another thread costs more than it saves.
const TASK_VALUES: usize = 8192;

impl Frame<'_> {
    /// Calls `work` once for each row of `value`.
    pub(super) fn by_rows(&self, pool: &mut Pool, value: ValueId, work: &(dyn Fn(usize) + Sync)) {
        let (rows, each) = (self.rows(value), TASK_VALUES.div_ceil(self.width(value)));
        pool.run(rows.div_ceil(each), &|task, _| (task * each..rows.min((task + 1) * each)).for_each(work));
    }

    pub(super) fn quantize_row(&self, value: ValueId, from: Slot, to: Slot, row: usize) {
        let (slots, width) = (&self.program.slots, self.width(value));
        // SAFETY: each task has its own rows.
        let (floats, blocks) = unsafe {
            (slots[from].slice(row * width, width), slots[to].slice_mut(row * width / BLOCK, width / BLOCK))
        };
        self.kernels.quantize(floats, blocks);
    }

    /// Makes one row of `value`.
    pub(super) fn row(&self, value: ValueId, operands: &[Slot], result: Slot, table: &[f64], row: usize) {
        let (program, kernels, width) = (self.program, self.kernels, self.width(value));
        // SAFETY: operands are only read.
        let operand = |index: usize, row: usize, width: usize| unsafe {
            program.slots[operands[index]].slice::<f32>(row * width, width)
        };
        let op = program.plan.graph.op(value);
        if let Op::Route { logits, normalize, .. } = *op {
            // SAFETY: each task has its own rows.
            let choices = unsafe { program.slots[result].slice_mut(row * width, width) };
            return route(operand(0, row, self.width(logits)), normalize, choices);
        }
        // SAFETY: each task has its own rows.
        let out = unsafe { program.slots[result].slice_mut::<f32>(row * width, width) };
        match *op {
            Op::Embed { table, scale } => {
                let layout = &program.plan.layouts[table.index()];
                // SAFETY: nothing writes a weight during a step.
                let matrix = unsafe { program.weights[table.index()].slice(0, layout.matrix_bytes()) };
                layout.decode_row(matrix, self.step.tokens[row] as usize, out);
                out.iter_mut().for_each(|x| *x *= scale);
            }
            Op::RmsNorm { gains, epsilon, .. } => {
                kernels.rms_norm(operand(0, row, width), self.floats(gains), epsilon, out);
            }
            Op::Rope { head_size, halves, factors, .. } => {
                let (start, span) =
                    self.step.placed_spans().take_while(|&(start, _)| start <= row).last().expect("a span");
                let position = f64::from(span.position) + (row - start) as f64;
                out.copy_from_slice(operand(0, row, width));
                kernels.rope(
                    out,
                    head_size as usize,
                    position,
                    table,
                    factors.map(|id| self.floats(id)),
                    halves,
                );
            }
            Op::SwiGlu { .. } => {
                out.copy_from_slice(operand(1, row, width));
                kernels.gate(operand(0, row, width), out);
            }
            Op::Add { scale, .. } => {
                out.copy_from_slice(operand(0, row, width));
                kernels.add_scaled(operand(1, row, width), scale, out);
            }
            Op::Sum { .. } => {
                out.copy_from_slice(operand(0, row, width));
                (1..operands.len()).for_each(|part| kernels.add_scaled(operand(part, row, width), 1.0, out));
            }
            Op::Mix { choices, .. } => {
                let count = self.width(choices);
                // SAFETY: operands are only read.
                let choices = unsafe { program.slots[operands[1]].slice::<Choice>(row * count, count) };
                out.fill(0.0);
                for (x, choice) in operand(0, row, width * count).chunks(width).zip(choices) {
                    kernels.add_scaled(x, choice.weight, out);
                }
            }
            Op::Pick { .. } => out.copy_from_slice(operand(0, self.step.outputs[row] as usize, width)),
            _ => unreachable!("{} is not lowered to rows", op.name()),
        }
    }

    pub(super) fn convolve(&self, pool: &mut Pool, value: ValueId, from: Slot, to: Slot) {
        let program = self.program;
        let Op::ShortConv { taps, state, .. } = *program.plan.graph.op(value) else { unreachable!() };
        let (width, kept) = (self.width(value), program.plan.graph[state].heads as usize);
        pool.run(self.step.spans.len(), &|index, _| {
            let (start, span) = self.step.placed_spans().nth(index).expect("a span for each task");
            let (start, len) = (start * width, span.len as usize * width);
            // SAFETY: each span has its own rows and its own sequence.
            let (x, out, past) = unsafe {
                let past = program.caches[state.index()]
                    .slice_mut(span.sequence as usize * kept * width, kept * width);
                (
                    program.slots[from].slice::<f32>(start, len),
                    program.slots[to].slice_mut::<f32>(start, len),
                    past,
                )
            };
            if span.position == 0 {
                past.fill(0.0);
            }
            for (x, out) in x.chunks(width).zip(out.chunks_mut(width)) {
                for (channel, taps) in self.floats(taps).chunks(kept + 1).enumerate() {
                    let history = past[channel..].iter().step_by(width).chain([&x[channel]]);
                    out[channel] = history.zip(taps).map(|(x, tap)| x * tap).sum();
                }
                past.copy_within(width.., 0);
                past[(kept - 1) * width..].copy_from_slice(x);
            }
        });
    }
}

/// The order is total, so the choices are distinct experts even among NaNs.
fn route(logits: &[f32], normalize: bool, choices: &mut [Choice]) {
    for (expert, &logit) in logits.iter().enumerate() {
        let held = expert.min(choices.len());
        let rank = choices[..held].partition_point(|choice| choice.weight.total_cmp(&logit).is_ge());
        if rank < choices.len() {
            choices.copy_within(rank..held.min(choices.len() - 1), rank + 1);
            choices[rank] = Choice { expert: expert as u32, weight: logit };
        }
    }
    let max = choices[0].weight;
    choices.iter_mut().for_each(|choice| choice.weight = (choice.weight - max).exp());
    let total: f32 = if normalize {
        choices.iter().map(|choice| choice.weight).sum()
    } else {
        logits.iter().map(|logit| (logit - max).exp()).sum()
    };
    choices.iter_mut().for_each(|choice| choice.weight /= total);
}

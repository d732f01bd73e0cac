//! Runs a plan's passes on one step.
//!
//! The unsafe code under here rests on three facts. Each slot, weight and cache is as large as lowering said,
//! for any step within the limits. What a pass writes overlaps nothing that it reads, by the arena and
//! by the rules of binding. The step's tokens, outputs and pages are in range. Each block adds only why its
//! own tasks do not race.

mod attention;
mod convolution;
mod entries;
mod gather;
mod index;
mod kv;
mod matmul;
mod recurrent;
mod route;
mod rows;
mod sort;
mod streams;

use std::ops::Range;

use plimsoll_backend_api::graph::{ValueId, WeightId};
use plimsoll_backend_api::{Bindings, Result, Step};

pub(crate) use attention::AttentionShape;
pub(crate) use gather::GatherShape;
pub(crate) use index::IndexShape;
pub(crate) use recurrent::MAX_DELTA;
pub(crate) use sort::groups_bytes;

use crate::buffer::Pointer;
use crate::kernels::Kernels;
use crate::lower::{Pass, Plan};
use crate::pool::Pool;

/// A plan with its addresses.
pub(crate) struct Program {
    plan: Plan,
    slots: Vec<Pointer>,
    weights: Vec<Pointer>,
    /// For each weight that has experts, its table and its number of slots.
    slot_tables: Vec<Option<(Pointer, u32)>>,
    caches: Vec<Pointer>,
}

impl Program {
    pub(crate) fn new(plan: &Plan, bindings: &Bindings<Pointer>) -> Self {
        let slots = plan.locations.iter().map(|location| {
            let (start, offset) = location.resolve(bindings);
            start.offset(offset as usize)
        });
        let mut tables = bindings.slot_tables.iter().copied().zip(bindings.slot_counts.iter().copied());
        let slot_tables =
            plan.graph.weights().iter().map(|weight| (weight.experts > 0).then(|| tables.next())?);
        Self {
            plan: plan.clone(),
            slots: slots.collect(),
            weights: bindings.weights.clone(),
            slot_tables: slot_tables.collect(),
            caches: bindings.caches.clone(),
        }
    }

    /// # Safety
    /// The bound buffers must still exist, and `step` must have been checked against the graph and its limits.
    pub(crate) unsafe fn run(&self, step: &Step<'_>, kernels: &Kernels, pool: &mut Pool) -> Result<()> {
        let frame = Frame { program: self, step, kernels };
        for pass in &self.plan.passes {
            match *pass {
                Pass::Rows { value, blocks, ref table } => {
                    frame.by_rows(pool, value, &|row| {
                        frame.make_row(value, table, row);
                        blocks.inspect(|&blocks| frame.quantize_row(value, blocks, row));
                    });
                }
                Pass::Quantize { value, to } => {
                    frame.by_rows(pool, value, &|row| frame.quantize_row(value, to, row))
                }
                Pass::Group { choices, experts, from, to } => frame.group(choices, experts, from, to)?,
                Pass::Multiply { input, narrowed, routing, ref targets } => {
                    frame.multiply(pool, input, narrowed, routing, targets)?;
                }
                Pass::Attend { value, workspace } => frame.attend(pool, value, self.slots[workspace]),
                Pass::Gather { value, workspace } => frame.gather(pool, value, self.slots[workspace]),
                Pass::Index { value, workspace } => frame.index(pool, value, self.slots[workspace]),
                Pass::Recur { value } => frame.recur(pool, value),
            }
        }
        Ok(())
    }
}

/// A program during a step that was checked against it.
#[derive(Clone, Copy)]
struct Frame<'a> {
    program: &'a Program,
    step: &'a Step<'a>,
    kernels: &'a Kernels,
}

impl Frame<'_> {
    fn rows(&self, value: ValueId) -> usize {
        self.step.rows(self.program.plan.graph[value].rows)
    }

    fn width(&self, value: ValueId) -> usize {
        self.program.plan.graph[value].width as usize
    }

    /// Where a value of the running pass starts.
    fn place(&self, value: ValueId) -> Pointer {
        self.program.slots[self.program.plan.values[value.index()].expect("the pass has it stored")]
    }

    /// One row of a value that the running pass only reads, as its elements.
    fn read<T>(&self, value: ValueId, row: usize) -> &[T] {
        assert!(row < self.rows(value));
        // SAFETY: the row exists, and no pass writes what it reads.
        unsafe { self.place(value).slice(row * self.width(value), self.width(value)) }
    }

    /// The same for a value of floats.
    fn row(&self, value: ValueId, row: usize) -> &[f32] {
        self.read(value, row)
    }

    /// Some columns of one row of the running pass's result.
    ///
    /// # Safety
    /// They must exist, and no other task may be using them.
    unsafe fn write<'b, T>(&self, value: ValueId, row: usize, columns: Range<usize>) -> &'b mut [T] {
        // SAFETY: the caller's promise.
        unsafe { self.place(value).slice_mut(row * self.width(value) + columns.start, columns.len()) }
    }

    /// A token's sequence, and its position there.
    fn token(&self, row: usize) -> (u32, u32) {
        let (start, span) =
            self.step.placed_spans().take_while(|&(start, _)| start <= row).last().expect("a span");
        (span.sequence, span.position + (row - start) as u32)
    }

    /// All of a weight that the backend accepts only in `f32`.
    fn floats(&self, id: WeightId) -> &[f32] {
        let weight = self.program.plan.graph[id];
        // SAFETY: nothing writes a weight during a step.
        unsafe { self.program.weights[id.index()].slice(0, weight.columns as usize * weight.rows as usize) }
    }
}

/// One chosen expert of one token.
#[repr(C)]
#[derive(Clone, Copy)]
struct Choice {
    expert: u32,
    weight: f32,
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}

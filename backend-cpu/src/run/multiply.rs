//! Matrix products, plain or routed, cut into tasks and then into tiles.
//!
//! A product maps input vectors to result vectors. There is one for each token, or one for each of a token's
//! choices when the weight has experts.

use std::ops::Range;

use plimsoll_backend_api::graph::WeightId;
use plimsoll_backend_api::{Error, Result};

use super::groups::Group;
use super::{Choice, Frame};
use crate::buffer::Pointer;
use crate::kernels::{BLOCK, Block, TILE_ROWS, TILE_VECTORS, Tile, TileRow};
use crate::lower::{Routing, Slot, Target};
use crate::pool::Pool;

/// The weights of one task: small enough to stay in the second-level cache while vectors pass by.
const BATCH_TASK_BYTES: usize = 128 << 10;
/// With few vectors nothing is reused, and smaller tasks let the threads end closer together.
const STREAM_TASK_BYTES: usize = 16 << 10;

/// One target's share of the parallel loop.
#[derive(Clone, Copy)]
struct Job<'a> {
    frame: &'a Frame<'a>,
    target: &'a Target,
    input: Pointer,
    /// `None` for a plain weight.
    experts: Option<Experts<'a>>,
    tokens: usize,
    rows: usize,
    task_rows: usize,
}

#[derive(Clone, Copy)]
struct Experts<'a> {
    groups: &'a [Group],
    sorted: &'a [u32],
    choices: &'a [Choice],
    per_token: usize,
    /// How many consecutive choices read the same input vector.
    per_input: usize,
}

impl Frame<'_> {
    pub(super) fn multiply(
        &self,
        pool: &mut Pool,
        input: Slot,
        routing: Option<Routing>,
        targets: &[Target],
    ) -> Result<()> {
        const JOBS: usize = 4;
        for targets in targets.chunks(JOBS) {
            let mut jobs: [Option<(Job<'_>, Range<usize>)>; JOBS] = Default::default();
            let mut count = 0;
            for (entry, target) in jobs.iter_mut().zip(targets) {
                let job = Job::new(self, target, input, routing, pool.threads())?;
                *entry = Some((job, count..count + job.tasks()));
                count += job.tasks();
            }
            pool.run(count, &|task, _| {
                let (job, tasks) = jobs.iter().flatten().find(|(_, tasks)| task < tasks.end).expect("a job");
                job.run(task - tasks.start);
            });
        }
        Ok(())
    }

    /// The matrix of one expert, or of a plain weight.
    fn matrix(&self, weight: WeightId, expert: u32) -> Result<Pointer> {
        let (program, layout) = (self.program, &self.program.plan.layouts[weight.index()]);
        // SAFETY: grouping checked the expert's number against the length of the table.
        let entry =
            |(table, slots): (Pointer, u32)| (unsafe { *table.element::<u32>(expert as usize) }, slots);
        let (slot, slots) = program.slot_tables[weight.index()].map_or((0, 1), entry);
        if slot >= slots {
            return Err(Error::invalid(format!("expert {expert} was chosen, and is in no slot")));
        }
        Ok(program.weights[weight.index()].offset(slot as usize * layout.matrix_bytes()))
    }
}

impl<'a> Job<'a> {
    fn new(
        frame: &'a Frame<'a>,
        target: &'a Target,
        input: Slot,
        routing: Option<Routing>,
        threads: usize,
    ) -> Result<Self> {
        let (product, slots) = (&target.product, &frame.program.slots);
        let (weight, tokens) = (frame.program.plan.graph[product.weight], frame.rows(product.x));
        let experts = product.choices.zip(routing).map(|(choices, routing)| {
            let (groups, sorted) = frame.groups(choices, weight.experts, routing.groups);
            let per_token = frame.width(choices);
            let per_input = if frame.width(product.x) == weight.columns as usize { per_token } else { 1 };
            // SAFETY: the choices are only read.
            let choices = unsafe { slots[routing.choices].slice(0, sorted.len()) };
            Experts { groups, sorted, choices, per_token, per_input }
        });
        for group in experts.iter().flat_map(|experts| experts.groups) {
            frame.matrix(product.weight, group.expert)?;
            product.gate.map(|(gate, _)| frame.matrix(gate, group.expert)).transpose()?;
        }

        let rows = weight.rows as usize;
        let bytes = if tokens > TILE_VECTORS { BATCH_TASK_BYTES } else { STREAM_TASK_BYTES };
        let mut task_rows = bytes / (weight.row_bytes() * (1 + usize::from(product.gate.is_some())));
        if product.mixed {
            task_rows = task_rows.min(rows / (8 * threads));
        }
        let task_rows = task_rows.max(1).next_multiple_of(TILE_ROWS);
        Ok(Self { frame, target, input: slots[input], experts, tokens, rows, task_rows })
    }

    /// The number of tasks that share each stretch of rows.
    fn parts(&self) -> usize {
        match self.experts {
            // One task visits every expert, so that no two add to the same result.
            Some(_) if self.target.product.mixed => self.tokens.min(1),
            Some(experts) => experts.groups.len(),
            None => self.tokens.div_ceil(TILE_VECTORS),
        }
    }

    fn tasks(&self) -> usize {
        self.parts() * self.rows.div_ceil(self.task_rows)
    }

    /// Neighbouring tasks read the same weights, or the next ones in memory.
    fn run(&self, task: usize) {
        let (parts, stretches) = (self.parts(), self.rows.div_ceil(self.task_rows));
        let rows = |stretch: usize| stretch * self.task_rows..self.rows.min((stretch + 1) * self.task_rows);
        let Some(experts) = self.experts else {
            let tokens = even_part(self.tokens, parts, task % parts);
            let vectors: [u32; TILE_VECTORS] = std::array::from_fn(|index| (tokens.start + index) as u32);
            return self.tiles(0, &vectors[..tokens.len()], rows(task / parts));
        };
        let (rows, part) = (rows(task % stretches), task / stretches);
        let groups = if self.target.product.mixed {
            (0..self.tokens).for_each(|token| self.begin(token, rows.clone()));
            experts.groups
        } else {
            &experts.groups[part..=part]
        };
        for group in groups {
            let vectors = &experts.sorted[group.start as usize..][..group.len as usize];
            let parts = vectors.len().div_ceil(TILE_VECTORS);
            for part in 0..parts {
                self.tiles(group.expert, &vectors[even_part(vectors.len(), parts, part)], rows.clone());
            }
        }
    }

    /// Some rows of a result vector.
    #[allow(clippy::mut_from_ref, reason = "the memory is the device's, and tasks divide it")]
    fn result(&self, vector: usize, rows: Range<usize>) -> &mut [f32] {
        // SAFETY: these rows of this vector belong to this task alone, which holds one such slice at a time.
        unsafe {
            self.frame.program.slots[self.target.result]
                .slice_mut(vector * self.rows + rows.start, rows.len())
        }
    }

    /// Sets part of a result to what the product is added to.
    fn begin(&self, vector: usize, rows: Range<usize>) {
        let (frame, out) = (self.frame, self.result(vector, rows.clone()));
        match (self.target.residual, self.target.product.bias) {
            // SAFETY: the residual is only read, and has the result's shape.
            (Some(slot), _) => out.copy_from_slice(unsafe {
                frame.program.slots[slot].slice(vector * self.rows + rows.start, rows.len())
            }),
            (None, Some(bias)) => {
                let expert = self.experts.map_or(0, |experts| experts.choices[vector].expert as usize);
                out.copy_from_slice(&frame.floats(bias)[expert * self.rows..][rows]);
            }
            (None, None) => out.fill(0.0),
        }
    }

    fn tiles(&self, expert: u32, vectors: &[u32], rows: Range<usize>) {
        let (frame, product) = (self.frame, &self.target.product);
        let layouts = &frame.program.plan.layouts;
        let layout = &layouts[product.weight.index()];
        let columns = layout.weight.columns as usize;
        let vector_bytes =
            if layout.is_interleaved() { columns / BLOCK * size_of::<Block>() } else { columns * 4 };
        let per_input = self.experts.map_or(1, |experts| experts.per_input as u32);
        let mut inputs = [std::ptr::null(); TILE_VECTORS];
        for (input, vector) in inputs.iter_mut().zip(vectors) {
            *input = self.input.element::<u8>((vector / per_input) as usize * vector_bytes).cast_const();
        }

        let multiply = |id: WeightId, rows: &Range<usize>, sums: &mut [TileRow]| {
            let weight = &layouts[id.index()].weight;
            let matrix = frame.matrix(id, expert).expect("the job checked its experts");
            let weights = matrix.element(rows.start * weight.row_bytes());
            let tile = Tile {
                encoding: weight.encoding,
                weights,
                columns,
                rows: rows.len(),
                inputs: &inputs[..sums.len()],
            };
            // SAFETY: the rows start on a group and are inside the matrix, and each input is a whole vector.
            unsafe { frame.kernels.multiply(&tile, sums) };
        };
        let (mut sums, mut gates) = (TileRow::buffer(), TileRow::buffer());
        let sums = TileRow::zeroed(&mut sums, vectors.len());
        let gates = TileRow::zeroed(&mut gates, if product.gate.is_some() { vectors.len() } else { 0 });
        for start in rows.clone().step_by(TILE_ROWS) {
            let rows = start..rows.end.min(start + TILE_ROWS);
            multiply(product.weight, &rows, sums);
            if let Some((gate, activation)) = product.gate {
                multiply(gate, &rows, gates);
                frame.kernels.gate(activation, TileRow::flatten(gates), TileRow::flatten(sums));
            }
            vectors
                .iter()
                .zip(&*sums)
                .for_each(|(&vector, sums)| self.store(vector as usize, rows.clone(), sums));
        }
    }

    fn store(&self, vector: usize, rows: Range<usize>, sums: &TileRow) {
        let (frame, product) = (self.frame, &self.target.product);
        if self.target.quantized {
            let index = (vector * self.rows + rows.start) / BLOCK;
            // SAFETY: this block of this vector belongs to this task alone.
            return frame
                .kernels
                .quantize(&sums.0, unsafe { frame.program.slots[self.target.result].slice_mut(index, 1) });
        }
        let (vector, scale) = match self.experts {
            Some(experts) if product.mixed => {
                (vector / experts.per_token, product.scale * experts.choices[vector].weight)
            }
            _ => {
                self.begin(vector, rows.clone());
                (vector, product.scale)
            }
        };
        frame.kernels.add_scaled(&sums.0[..rows.len()], scale, self.result(vector, rows));
    }
}

/// Part `index` of `0..len`, cut into `parts` that differ by at most one.
pub(super) fn even_part(len: usize, parts: usize, index: usize) -> Range<usize> {
    len * index / parts..len * (index + 1) / parts
}

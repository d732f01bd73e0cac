//! One graph on a device, in one buffer.

use plimsoll_backend_api::graph::{Graph, Weight};
use plimsoll_backend_api::host::{Device, Lowered};
use plimsoll_backend_api::{
    ALIGNMENT, Address, Bindings, BufferId, Limits, ProgramId, ROW_GROUP, Result, Rows,
};

use crate::data::Seeded;

/// The rows that are loaded at a time.
const PIECE_ROWS: u32 = 4 * ROW_GROUP;

pub(crate) struct Rig {
    /// Freeing it ends the program.
    pub(crate) buffer: BufferId,
    /// Its size, as a plan would count it.
    pub(crate) bytes: u64,
    pub(crate) bindings: Bindings<Address>,
    pub(crate) program: ProgramId,
}

impl Rig {
    /// Allocates, binds and loads. Each paged cache gets `pages` pages, and experts that repeat share a slot.
    pub(crate) fn new(
        device: &mut Device,
        graph: &Graph,
        lowered: &Lowered,
        limits: &Limits,
        weights: &[Seeded],
        pages: u32,
    ) -> Result<Self> {
        let mut end = 0;
        let mut take = |bytes: u64| {
            let start = end;
            end += bytes.max(1).next_multiple_of(ALIGNMENT);
            start
        };
        let mut offsets = Bindings::new(take(lowered.scratch_bytes()));
        offsets.inputs = graph.inputs().map(|id| take(graph[id].bytes(limits))).collect();
        offsets.outputs = graph.outputs().iter().map(|&id| take(graph[id].bytes(limits))).collect();
        for ((weight, layout), seeded) in graph.weights().iter().zip(lowered.weights()).zip(weights) {
            offsets.weights.push(take(layout.matrix_bytes * u64::from(seeded.matrices)));
            if weight.experts > 0 {
                offsets.slot_tables.push(take(4 * u64::from(weight.experts)));
                offsets.slot_counts.push(seeded.matrices);
            }
        }
        for (cache, unit) in graph.caches().iter().zip(lowered.cache_unit_bytes()) {
            let units = cache.pool.map_or(limits.sequences, |_| pages);
            offsets.caches.push(take(unit * u64::from(units)));
            offsets.cache_units.push(units);
        }

        let bytes = end.next_multiple_of(lowered.granule());
        let buffer = device.alloc(bytes)?;
        let bindings = offsets.map(|&offset| buffer.at(offset));
        let program = device.bind(lowered, &bindings)?;
        let mut tables = bindings.slot_tables.iter();
        for ((weight, seeded), &address) in graph.weights().iter().zip(weights).zip(&bindings.weights) {
            load(device, weight, seeded, address)?;
            if let Some(&table) = (weight.experts > 0).then(|| tables.next()).flatten() {
                let slots = Vec::from_iter((0..weight.experts).map(|expert| expert % seeded.matrices));
                device.write(table, bytemuck::cast_slice(&slots))?;
            }
        }
        Ok(Self { buffer, bytes, bindings, program })
    }
}

fn load(device: &mut Device, weight: &Weight, seeded: &Seeded, address: Address) -> Result<()> {
    let stride = weight.row_bytes();
    for (slot, matrix) in (0..).zip(seeded.bytes.chunks(seeded.rows as usize * stride)) {
        // A piece can start at any row of the first copy.
        let copies = if seeded.rows == weight.rows { 1 } else { PIECE_ROWS.div_ceil(seeded.rows) + 1 };
        let repeated = matrix.repeat(copies as usize);
        for first in (0..weight.rows).step_by(PIECE_ROWS as usize) {
            let count = PIECE_ROWS.min(weight.rows - first);
            let bytes = &repeated[(first % seeded.rows) as usize * stride..][..count as usize * stride];
            device.load_weight(weight, address, &Rows { slot, first, count, stride, bytes })?;
        }
    }
    Ok(())
}

//! One graph on one device, set up to show what a backend might get away with elsewhere.
//!
//! Every buffer starts full of NaN and ends in guard bytes. Pages are shuffled, and experts lie in their slots
//! in reverse.

use plimsoll_backend_api::graph::{Graph, ValueId};
use plimsoll_backend_api::host::{Device, Lowered, Plugin};
use plimsoll_backend_api::{Address, Bindings, Limits, ProgramId, Result, Rows, Span, Step};

const POISON: u8 = 0xff;
const GUARD_BYTES: usize = 256;

/// A graph that is lowered, loaded, bound and sealed.
pub struct Rig {
    /// The open device.
    pub device: Device,
    /// The graph's sizes and kernels.
    pub lowered: Lowered,
    /// Where everything is.
    pub bindings: Bindings<Address>,
    /// The bound graph.
    pub program: ProgramId,
    graph: Graph,
    limits: Limits,
    pages: Vec<u32>,
    table_len: u32,
    guards: Vec<Address>,
}

impl Rig {
    /// Sets `graph` up on the CPU backend with the file's bytes of each weight, and `pages` for each sequence.
    pub fn new(profile: &str, graph: &Graph, weights: &[&[u8]], limits: Limits, pages: u32) -> Result<Self> {
        let plugin = Plugin::built_in(plimsoll_cpu::table());
        let (lowered, mut device) =
            (plugin.lower(profile, graph, &limits)?, plugin.open("CPU", profile, limits.threads)?);
        let mut guards = Vec::new();
        let mut alloc = |device: &mut Device, bytes: u64| {
            let buffer = device.alloc(bytes + GUARD_BYTES as u64)?;
            guards.push(buffer.at(bytes));
            device.write(buffer.at(0), &vec![POISON; bytes as usize + GUARD_BYTES]).map(|()| buffer.at(0))
        };

        let mut bindings = Bindings::new(alloc(&mut device, lowered.scratch_bytes())?);
        bindings.inputs =
            graph.inputs().map(|id| alloc(&mut device, graph[id].bytes(&limits))).collect::<Result<_>>()?;
        bindings.outputs = graph
            .outputs()
            .iter()
            .map(|&id| alloc(&mut device, graph[id].bytes(&limits)))
            .collect::<Result<_>>()?;
        for ((weight, layout), bytes) in graph.weights().iter().zip(lowered.weights()).zip(weights) {
            let slots: Vec<u32> = (0..weight.experts.max(1)).rev().collect();
            let address = alloc(&mut device, layout.matrix_bytes * slots.len() as u64)?;
            for (&slot, bytes) in slots.iter().zip(bytes.chunks(bytes.len() / slots.len())) {
                device.load_weight(
                    weight,
                    address,
                    &Rows { slot, first: 0, count: weight.rows, stride: weight.row_bytes(), bytes },
                )?;
            }
            bindings.weights.push(address);
            if weight.experts > 0 {
                let table = alloc(&mut device, slots.len() as u64 * 4)?;
                device.write(table, bytemuck::cast_slice(&slots))?;
                bindings.slot_tables.push(table);
                bindings.slot_counts.push(weight.experts);
            }
        }
        for (cache, &unit) in graph.caches().iter().zip(lowered.cache_unit_bytes()) {
            let units = limits.sequences * cache.pool.map_or(1, |_| pages);
            bindings.caches.push(alloc(&mut device, unit * u64::from(units))?);
            bindings.cache_units.push(units);
        }
        let program = device.bind(&lowered, &bindings)?;
        device.seal()?;

        let pools = graph.caches().iter().filter_map(|cache| cache.pool).max().unwrap_or(0) + 1;
        let shuffled = |pool: u32| {
            let mut table = Vec::from_iter(0..limits.sequences * pages);
            fastrand::Rng::with_seed(pool.into()).shuffle(&mut table);
            table
        };
        let (table_len, pages) = (pages, (0..pools).flat_map(shuffled).collect());
        Ok(Self {
            device,
            lowered,
            bindings,
            program,
            graph: graph.clone(),
            limits,
            pages,
            table_len,
            guards,
        })
    }

    /// Writes the graph's inputs.
    pub fn set_inputs(&mut self, inputs: &[Vec<f32>]) -> Result<()> {
        self.bindings
            .inputs
            .iter()
            .zip(inputs)
            .try_for_each(|(&at, values)| self.device.write(at, bytemuck::cast_slice(values)))
    }

    /// Runs one step.
    pub fn submit(&mut self, tokens: &[u32], spans: &[Span], outputs: &[u32]) -> Result<()> {
        let (sequences, table_len) = (self.limits.sequences as usize, self.table_len as usize);
        let mut pages = Vec::new();
        for (pool, span) in self
            .pages
            .chunks(sequences * table_len)
            .flat_map(|pool| spans.iter().map(move |span| (pool, span)))
        {
            pages.extend(
                pool.iter().skip(span.sequence as usize * table_len).take(span.table_len().min(table_len)),
            );
        }
        self.device.submit(&[self.program], &Step { tokens, spans, outputs, pages: &pages })
    }

    /// Runs `step` with this rig's own pages, and returns the graph's outputs.
    ///
    /// # Panics
    /// If the backend wrote past the end of anything.
    pub fn run(&mut self, step: &Step<'_>, inputs: &[Vec<f32>]) -> Result<Vec<Vec<f32>>> {
        self.set_inputs(inputs)?;
        self.submit(step.tokens, step.spans, step.outputs)?;
        for &guard in &self.guards {
            let mut bytes = [0; GUARD_BYTES];
            self.device.read(guard, &mut bytes)?;
            assert_eq!(bytes, [POISON; GUARD_BYTES], "{guard:?} was overwritten");
        }
        let read = |(&id, &address): (&ValueId, &Address)| {
            let shape = self.graph[id];
            let mut values = vec![0.0; step.rows(shape.rows) * shape.row_bytes() as usize / 4];
            self.device.read(address, bytemuck::cast_slice_mut(&mut values)).map(|()| values)
        };
        self.graph.outputs().iter().zip(&self.bindings.outputs).map(read).collect()
    }
}

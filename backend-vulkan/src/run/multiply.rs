//! Products: by teams of lanes for a few vectors, and in tiles for many.

use plimsoll_backend_api::graph::{Graph, ValueId, Weight, WeightId};
use plimsoll_backend_api::{Encoding, Result};

use super::expression::gate_function;
use super::{Launch, Run, THREADS};
use crate::fuse::Product;
use crate::layout::{LOAD_BYTES, Layout, form};
use crate::lower::Item;
use crate::repack::UNIT;

/// A matrix with this many rows has enough tiles to fill a GPU when they are only one deep.
const TALL_ROWS: u32 = 8192;

/// The items in a tile of one expert, and in the smaller tile of a plain matrix.
const SHORT_TILE: u32 = 32;

/// The size of a product in a step with some number of rows.
pub(crate) struct Batch {
    x: ValueId,
    choices: Option<ValueId>,
    weight: Weight,
    /// The vectors in the input.
    vectors: u64,
    /// The vectors in the result.
    items: u64,
}

impl Batch {
    pub(crate) fn of(graph: &Graph, product: &Product, rows: u32) -> Self {
        let (&Product { x, choices, .. }, weight) = (product, graph[product.term.weight]);
        let vectors = u64::from(rows) * u64::from(graph[x].width / weight.columns);
        let items = u64::from(rows) * u64::from(choices.map_or(1, |choices| graph[choices].width));
        Self { x, choices, weight, vectors, items }
    }

    fn is_tiled(&self) -> bool {
        let most_untiled = match self.weight {
            Weight { experts: 0, rows: TALL_ROWS.., .. } => 8,
            Weight { experts: 0, .. } => SHORT_TILE,
            Weight { experts, .. } => 4 * experts,
        };
        self.items > most_untiled.into()
    }

    fn units(&self) -> u32 {
        self.weight.columns.div_ceil(UNIT as u32)
    }

    /// Room for the larger of what `prepare.wgsl` can make. Weights with the range of `f32` take floats.
    pub(crate) fn prepared(&self) -> Option<(Item, u64)> {
        let narrows = self.is_tiled() && !matches!(self.weight.encoding, Encoding::F32 | Encoding::BF16);
        let bytes = self.vectors * (4 * u64::from(self.units()) + 1) * LOAD_BYTES;
        narrows.then_some((Item::Prepared(self.x, self.weight.columns), bytes))
    }

    /// Each expert may have one tile that is not full.
    fn expert_tiles(&self) -> u64 {
        self.items / u64::from(SHORT_TILE) + u64::from(self.weight.experts)
    }

    /// Room for what `groups.wgsl` makes.
    pub(crate) fn groups(&self) -> Option<(Item, u64)> {
        let choices = self.choices.filter(|_| self.is_tiled())?;
        Some((Item::Groups(choices, self.weight.experts), self.expert_tiles() * LOAD_BYTES + 4 * self.items))
    }
}

/// For `columns.wgsl`.
fn grain(columns: u32) -> u32 {
    [UNIT as u32, 4].into_iter().find(|&grain| columns.is_multiple_of(grain)).unwrap_or(1)
}

impl Run<'_> {
    /// Gives the kernel `unpack/mod.wgsl`, for weights that are alike.
    pub(super) fn with_matrices(
        &self,
        launch: &mut Launch,
        weights: &[(&'static str, WeightId)],
    ) -> Result<()> {
        let weight = self.graph[weights[0].1];
        let (Weight { encoding, columns, .. }, layout) = (weight, Layout::of(&weight)?);
        let (minimums, halves) = form(encoding);
        launch.set("weights", weights.iter().map(|(name, _)| *name).collect::<Vec<_>>());
        launch
            .set("encoding", encoding.name())
            .set("family", layout.family)
            .set("planes", layout.planes.len());
        launch.set("minimums", minimums).set("halves", halves).set("grain", grain(columns));
        launch.number("columns", columns).number("units", columns.div_ceil(UNIT as u32));
        launch.number("matrix", (layout.matrix_bytes / LOAD_BYTES) as u32);
        for (index, (_, offset, _)) in layout.planes.iter().enumerate() {
            launch.number(&format!("plane{index}"), (offset / LOAD_BYTES) as u32);
        }
        if let Some(grid) = self.bound.grids.get(&encoding) {
            launch.read("grid", grid);
        } else if let Some(book) = encoding.codebook() {
            launch.set("levels", book.levels.map(i8::cast_unsigned).to_vec());
        }
        for &(name, id) in weights {
            launch.read(name, self.weight(id));
        }
        Ok(())
    }

    pub(super) fn multiply(&mut self, value: ValueId, product: &Product) -> Result<()> {
        let batch = Batch::of(self.graph, product, self.row_count(value));
        self.allow_turns(9 * u64::from(batch.units()), "multiply rows this long")?;
        let gate = product.gate.map(|(term, _)| ("gate", "gate_biased", term));
        let terms: Vec<_> = [("weight", "weight_biased", product.term)].into_iter().chain(gate).collect();
        let lines = batch.weight.rows * terms.len() as u32;
        let mut launch =
            if batch.is_tiled() { self.tiled(&batch, lines) } else { self.untiled(&batch, lines) };

        self.with_matrices(
            &mut launch,
            &Vec::from_iter(terms.iter().map(|&(name, _, term)| (name, term.weight))),
        )?;
        for (name, biased, term) in terms {
            launch.float(&format!("{name}_scale"), term.scale);
            self.optional(&mut launch, biased, &format!("{name}_bias"), term.bias);
            if let Some((table, slots)) = &self.bound.slots[term.weight.index()] {
                launch.read(&format!("{name}_slots"), table).number(&format!("{name}_slots"), *slots);
            }
        }
        launch.set("routed", product.choices.is_some()).set("gated", product.gate.is_some());
        if product.choices.is_some() {
            launch
                .number("experts", batch.weight.experts)
                .number("sharing", (batch.items / batch.vectors) as u32);
            launch.write("fault", &self.bound.fault);
        }
        if let Some((_, activation)) = product.gate {
            launch.set("activation", gate_function(activation));
        }
        launch.set("residual", product.residual.is_some());
        if let Some((residual, scale)) = product.residual {
            launch.read("residual", self.value(residual)).float("added_scale", scale);
        }
        launch.number("rows", batch.weight.rows).number("items", batch.items as u32);
        launch.write("result", self.value(value));
        self.launches.push(launch);
        Ok(())
    }

    fn untiled(&self, batch: &Batch, all_lines: u32) -> Launch {
        let items = if batch.items == 1 || batch.choices.is_some() { 1 } else { 4 };
        let (threads, lanes, lines) = if self.profile.software == 1 {
            // Loads cost the most there, and coalescing them gains nothing.
            (self.profile.subgroup.max(8), 1, if items == 1 { 8 } else { 4 })
        } else {
            // Enough lanes to fill a GPU even where there are few rows, and few enough for each to have work.
            let most = if all_lines <= 1024 { THREADS } else { 32 };
            (
                THREADS,
                [THREADS, 32].into_iter().find(|&lanes| lanes <= most.min(batch.units())).unwrap_or(8),
                4,
            )
        };
        let grid = [(batch.items as u32).div_ceil(items), all_lines.div_ceil(threads / lanes * lines), 1];
        let mut launch = Launch::new("matvec.wgsl", grid);
        launch.set("threads", threads).teams(lanes, self.profile).set("lines", lines).set("items", items);
        launch.read("x", self.value(batch.x));
        if let Some(choices) = batch.choices {
            launch.read("choices", self.value(choices));
        }
        launch
    }

    fn tiled(&mut self, batch: &Batch, all_lines: u32) -> Launch {
        let long = batch.choices.is_none() && batch.items > SHORT_TILE.into();
        let items = if long { 2 * SHORT_TILE } else { SHORT_TILE };
        let tiles =
            if batch.choices.is_some() { batch.expert_tiles() } else { batch.items.div_ceil(items.into()) };
        let quantized = batch.weight.encoding.block_values() > 1;
        let cooperative = self.profile.matrix > 0 && batch.prepared().is_some();
        let integers = self.profile.dot == 1 && quantized && !cooperative;

        let template = if cooperative { "cooperative.wgsl" } else { "matmul.wgsl" };
        let mut launch = Launch::new(template, [all_lines.div_ceil(THREADS), tiles as u32, 1]);
        launch.set("items", items).set("integers", integers);
        if cooperative {
            launch.set("side", self.profile.matrix).set("subgroup", self.profile.subgroup);
        }
        match batch.prepared().filter(|_| cooperative || integers) {
            Some((prepared, _)) => {
                self.prepare(batch, prepared, integers);
                launch.read("x", self.item(prepared))
            }
            None => launch.read("x", self.value(batch.x)),
        };
        if let Some((choices, (groups, _))) = batch.choices.zip(batch.groups()) {
            self.group(batch, choices, groups);
            launch.read("groups", self.item(groups)).number("order_at", 4 * tiles as u32);
        }
        launch
    }

    fn prepare(&mut self, batch: &Batch, prepared: Item, integers: bool) {
        if !self.made.insert(prepared) {
            return;
        }
        let (vectors, columns) = (batch.vectors as u32, batch.weight.columns);
        let groups = if integers { (vectors * batch.units()).div_ceil(THREADS) } else { vectors };
        let mut launch = Launch::new("prepare.wgsl", [groups, 1, 1]);
        if !integers {
            launch.teams(THREADS, self.profile);
        }
        launch.set("integers", integers).set("grain", grain(columns));
        launch.number("vectors", vectors).number("units", batch.units()).number("columns", columns);
        launch.read("x", self.value(batch.x)).write("result", self.item(prepared));
        self.launches.push(launch);
    }

    fn group(&mut self, batch: &Batch, choices: ValueId, groups: Item) {
        if !self.made.insert(groups) {
            return;
        }
        let mut launch = Launch::new("groups.wgsl", [1, 1, 1]);
        launch.set("experts", batch.weight.experts).set("items", SHORT_TILE);
        launch.number("items", batch.items as u32).number("order_at", 4 * batch.expert_tiles() as u32);
        launch.read("choices", self.value(choices)).write("fault", &self.bound.fault);
        launch.write("result", self.item(groups));
        self.launches.push(launch);
    }
}

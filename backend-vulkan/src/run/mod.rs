//! Chooses the kernels that run a bound plan on a step of some shape. Nothing here calls the driver.

mod attention;
mod expression;
mod launch;
mod multiply;
mod recurrent;
mod route;
mod rows;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub(crate) use attention::{partials_bytes, query_quads};
pub(crate) use expression::rope_turns;
pub(crate) use launch::{Launch, THREADS};
pub(crate) use multiply::Batch;
use plimsoll_backend_api::graph::{Graph, Op, ValueId, WeightId};
use plimsoll_backend_api::{Encoding, Result};
pub(crate) use recurrent::MOST_DELTA_SIZE;

use crate::driver::Region;
use crate::fuse::Making;
use crate::lower::{Item, Plan};
use crate::profile::Profile;
use crate::step::Shape;

/// A plan with all of its memory.
pub(crate) struct Bound {
    pub(crate) plan: Arc<Plan>,
    pub(crate) items: BTreeMap<Item, Region>,
    pub(crate) weights: Vec<Region>,
    /// For each weight with experts, its slot table and its number of slots.
    pub(crate) slots: Vec<Option<(Region, u32)>>,
    pub(crate) caches: Vec<Region>,
    /// The frequencies of each rope.
    pub(crate) turns: BTreeMap<ValueId, Region>,
    pub(crate) grids: BTreeMap<Encoding, Region>,
    /// The step's words.
    pub(crate) step: Region,
    /// Where a kernel leaves the number, plus one, of an expert that it could not find.
    pub(crate) fault: Region,
}

impl Bound {
    /// What to run, in order.
    pub(crate) fn launches(&self, profile: &Profile, shape: Shape) -> Result<Vec<Launch>> {
        let (graph, launches, made) = (&self.plan.graph, Vec::new(), BTreeSet::new());
        let mut run = Run { bound: self, graph, profile, shape, launches, made };
        for (value, op) in graph.nodes().filter(|(value, _)| shape.rows(graph[*value].rows) > 0) {
            match (&self.plan.makings[value.index()], op) {
                (Making::Elsewhere | Making::Inlined, _) => {}
                (Making::Product(product), _) => run.multiply(value, product)?,
                (_, &Op::Embed { table, scale }) => run.embed(value, table, scale)?,
                (_, Op::Attention { .. }) => run.attend(value)?,
                (_, Op::ShortConv { .. } | Op::DeltaRule { .. }) => run.recur(value),
                (_, Op::Route { .. }) => run.route(value),
                _ => run.rows(value),
            }
        }
        Ok(run.launches)
    }
}

struct Run<'a> {
    bound: &'a Bound,
    graph: &'a Graph,
    profile: &'a Profile,
    shape: Shape,
    launches: Vec<Launch>,
    /// The workspaces that earlier products have filled.
    made: BTreeSet<Item>,
}

impl<'a> Run<'a> {
    fn item(&self, item: Item) -> &'a Region {
        &self.bound.items[&item]
    }

    fn value(&self, value: ValueId) -> &'a Region {
        self.item(Item::Value(value))
    }

    fn weight(&self, weight: WeightId) -> &'a Region {
        &self.bound.weights[weight.index()]
    }

    fn row_count(&self, value: ValueId) -> u32 {
        self.shape.rows(self.graph[value].rows)
    }

    /// Binds a weight as `name` if there is one, and tells the template by `flag`.
    fn optional(&self, launch: &mut Launch, flag: &'static str, name: &str, weight: Option<WeightId>) {
        launch.set(flag, weight.is_some());
        if let Some(weight) = weight {
            launch.read(name, self.weight(weight));
        }
    }

    /// Gives the kernel `step.wgsl`.
    fn with_step(&self, launch: &mut Launch) {
        if !launch.is_set("stepped") {
            launch.set("stepped", true).read("batch", &self.bound.step);
            for (name, offset) in self.shape.offsets() {
                launch.number(name, offset);
            }
        }
    }
}

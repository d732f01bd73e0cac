//! Turns a graph into the values that kernels store, and their lifetimes into one block of scratch.

use std::collections::BTreeMap;
use std::sync::Arc;

use plimsoll_backend_api::arena::{Arena, Lifetime};
use plimsoll_backend_api::graph::{Graph, Op, ValueId, WeightId};
use plimsoll_backend_api::{Limits, Result};

use crate::fuse::{Making, Product, fuse};
use crate::layout::Layout;
use crate::profile::Profile;
use crate::run::{Batch, partials_bytes};

/// Something that kernels read or write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Item {
    /// A value as the graph defines it.
    Value(ValueId),
    /// A value narrowed for tiled products, as vectors of this many columns.
    Prepared(ValueId, u32),
    /// Choices sorted by expert, among this many.
    Groups(ValueId, u32),
    /// The results of each split of the attention that makes this value.
    Partials(ValueId),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Home {
    Input(usize),
    Output(usize),
    Scratch(u64),
}

/// Which kernel runs depends on the size of a step, so a plan has room for all that any of them needs.
#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) graph: Graph,
    pub(crate) limits: Limits,
    /// One for each value.
    pub(crate) makings: Vec<Making>,
    /// Each item's place and size.
    pub(crate) homes: BTreeMap<Item, (Home, u64)>,
}

/// The size of a weight with a slot for each expert.
pub(crate) fn weight_bytes(graph: &Graph, weight: WeightId) -> Result<u64> {
    Ok(Layout::of(&graph[weight])?.matrix_bytes * u64::from(graph[weight].experts.max(1)))
}

pub(crate) fn lower(profile: &Profile, graph: &Graph, limits: &Limits) -> (Arc<Plan>, u64) {
    let makings =
        fuse(graph, |weight| weight_bytes(graph, weight).is_ok_and(|bytes| profile.can_bind(2, bytes)));
    let mut lifetimes: BTreeMap<Item, Lifetime> = BTreeMap::new();
    for (value, op) in graph.nodes() {
        let (mut values, workspaces) = match &makings[value.index()] {
            Making::Elsewhere | Making::Inlined => continue,
            Making::Product(product) => {
                let residual = product.residual.or(product.mixed.and_then(|mixed| mixed.residual));
                let others =
                    [product.choices, residual.map(|(id, _)| id), product.mixed.map(|mixed| mixed.value)];
                let mut values = stored(graph, &makings, product.x);
                values.extend(others.into_iter().flatten());
                (values, product_workspaces(graph, product, limits))
            }
            Making::Alone | Making::Folded => {
                let attends = matches!(op, Op::Attention { .. });
                let partials = attends.then(|| (Item::Partials(value), partials_bytes(graph, value)));
                (
                    op.values().into_iter().flat_map(|id| stored(graph, &makings, id)).collect(),
                    Vec::from_iter(partials),
                )
            }
        };
        values.push(value);
        let values = values.into_iter().map(|id| (Item::Value(id), graph[id].bytes(limits)));
        for (item, bytes) in values.chain(workspaces) {
            let first = lifetimes.get(&item).map_or(value.index(), |earlier| *earlier.used.start());
            lifetimes.insert(item, Lifetime { bytes, used: first..=value.index() });
        }
    }

    let outside = |item: Item| {
        let input = graph.inputs().position(|id| Item::Value(id) == item).map(Home::Input);
        input.or(graph.outputs().iter().position(|&id| Item::Value(id) == item).map(Home::Output))
    };
    let inside = lifetimes.iter().filter(|(item, _)| outside(**item).is_none());
    let arena = Arena::pack(&inside.map(|(_, lifetime)| lifetime.clone()).collect::<Vec<_>>());
    let mut offsets = arena.offsets.into_iter().map(Home::Scratch);
    let homes = lifetimes.into_iter().filter_map(|(item, lifetime)| {
        Some((item, (outside(item).or_else(|| offsets.next())?, lifetime.bytes)))
    });
    (Arc::new(Plan { graph: graph.clone(), limits: *limits, makings, homes: homes.collect() }), arena.bytes)
}

/// What a kernel may read from memory to get `value`.
fn stored(graph: &Graph, makings: &[Making], value: ValueId) -> Vec<ValueId> {
    let operands = || graph.op(value).values().into_iter().flat_map(|id| stored(graph, makings, id));
    match makings[value.index()] {
        Making::Inlined => operands().collect(),
        Making::Folded => operands().chain([value]).collect(),
        _ => vec![value],
    }
}

fn product_workspaces(graph: &Graph, product: &Product, limits: &Limits) -> Vec<(Item, u64)> {
    let batch = Batch::of(graph, product, limits.rows(graph[product.x].rows));
    [batch.prepared(), batch.groups()].into_iter().flatten().collect()
}

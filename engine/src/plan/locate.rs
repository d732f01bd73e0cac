//! Which device each op of a stage goes to, in one placing.

use std::collections::HashMap;

use plimsoll_backend_api::graph::{CacheId, Op, ValueId};
use plimsoll_model::{Pool, Source, Stage};
use plimsoll_placement::{self as placement, Placing};

pub(crate) struct Locator<'a> {
    request: &'a placement::Request,
    /// The tensors that an override sends somewhere.
    pins: HashMap<&'a str, usize>,
    /// The stage's expert tensors, last first: what stays on the GPU is then still one piece.
    pub(crate) experts: Vec<String>,
}

impl<'a> Locator<'a> {
    pub(crate) fn new(request: &'a placement::Request, stages: impl IntoIterator<Item = &'a Stage>) -> Self {
        let sources = stages.into_iter().flat_map(|stage| &stage.sources);
        let sources: Vec<&Source> = sources.filter(|source| source.adapter.is_none()).collect();
        let names = sources.iter().map(|source| source.tensor.name());
        let routed = sources.iter().filter(|source| source.routed);
        let mut experts: Vec<String> = routed.rev().map(|source| source.tensor.name().into()).collect();
        // A fused tensor is two weights.
        experts.dedup();
        Self {
            request,
            pins: names.filter_map(|name| Some((name, request.pinned(name)?))).collect(),
            experts,
        }
    }

    /// The device of each op. An op goes where its weights or its cache go, or else with the matmul before it.
    /// An adapter's ops go with the op that they update, which comes just before them.
    pub(crate) fn devices(&self, stage: &Stage, placing: Placing, pools: &[Pool]) -> Vec<usize> {
        let lasts = |id: &CacheId| stage.graph[*id].pool.is_none_or(|pool| !pools[pool as usize].transient);
        let mut devices: Vec<usize> = Vec::new();
        for (op, &rank) in stage.graph.ops().iter().zip(&stage.ranks) {
            devices.push(match *op {
                _ if op.caches().iter().any(lasts) => self.request.cache_device(placing, rank),
                _ if is_adapters(stage, op) => devices[devices.len() - 1],
                Op::Add { b, .. } if is_adapters(stage, stage.graph.op(b)) => devices[b.index()],
                Op::Gate { up: Some(x), .. } | Op::BoundedGate { up: x, .. } => devices[x.index()],
                Op::Mix { x, .. } | Op::Scale { x, choices: Some(_), .. } => devices[x.index()],
                Op::Gate { gate, .. } if is_experts(stage, gate) => devices[gate.index()],
                _ => {
                    let tensors: Vec<&str> =
                        op.weights().iter().map(|id| stage.sources[id.index()].tensor.name()).collect();
                    let pinned = tensors.iter().find_map(|name| self.pins.get(name).copied());
                    let spill_order = self.experts.iter().position(|name| tensors.contains(&name.as_str()));
                    self.request.tensor_device(placing, rank, pinned, spill_order)
                }
            });
        }
        devices
    }
}

/// Whether `op` reads an adapter's weight.
pub(crate) fn is_adapters(stage: &Stage, op: &Op) -> bool {
    matches!(*op, Op::MatMul { weight, .. } | Op::ExpertMatMul { weight, .. } | Op::Embed { table: weight, .. }
        if stage.sources[weight.index()].adapter.is_some())
}

/// Whether `value` is what experts gave, perhaps with a scale or an adapter's update.
fn is_experts(stage: &Stage, value: ValueId) -> bool {
    match *stage.graph.op(value) {
        Op::Scale { x, .. } | Op::Add { a: x, .. } => is_experts(stage, x),
        ref op => matches!(op, Op::ExpertMatMul { .. }),
    }
}

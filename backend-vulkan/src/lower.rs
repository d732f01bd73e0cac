//! Gives each fused instruction its workspaces, and each stored value its location.

use std::sync::Arc;

use plimsoll_backend_api::graph::{Graph, Op, ValueId, WeightId};
use plimsoll_backend_api::{Limits, Result};
use plimsoll_lowering::{Allocated, Allocation, Fusion, Instruction, Liveness};

use crate::layout::Layout;
use crate::profile::Profile;
use crate::run::{Batch, partials_bytes, ranks_bytes};

/// Names a buffer that kernels read or write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum BufferKey {
    /// A value as the graph defines it.
    Value(ValueId),
    /// A value converted to int8 or f16 for tiled matmuls, as vectors of this many columns.
    Narrowed(ValueId, u32),
    /// Choices sorted by expert, among this many.
    Groups(ValueId, u32),
    /// The results of each split of the attention that makes this value.
    Partials(ValueId),
    /// One of the two sets of lists of the indexer that makes this value.
    Ranks(ValueId, usize),
}

impl From<ValueId> for BufferKey {
    fn from(value: ValueId) -> Self {
        Self::Value(value)
    }
}

/// Which kernel runs depends on the size of a step, so a plan has room for all that any of them needs.
#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) graph: Graph,
    pub(crate) limits: Limits,
    pub(crate) fusion: Fusion,
    pub(crate) buffers: Vec<Allocated<BufferKey>>,
}

/// The size of a weight with a slot for each expert.
pub(crate) fn weight_bytes(graph: &Graph, weight: WeightId) -> Result<u64> {
    Ok(Layout::of(&graph[weight])?.matrix_bytes * u64::from(graph[weight].experts.max(1)))
}

pub(crate) fn lower(profile: &Profile, graph: &Graph, limits: &Limits) -> (Arc<Plan>, u64) {
    let fusion = Fusion::new(graph, profile);
    let mut liveness = Liveness::new(graph, limits);
    for instruction in fusion.instructions() {
        liveness.touch_values(&fusion, instruction);
        for (key, bytes) in workspaces(graph, instruction, limits) {
            liveness.touch(key, bytes);
        }
        liveness.advance();
    }
    let Allocation { buffers, scratch_bytes } = liveness.allocate();
    (Arc::new(Plan { graph: graph.clone(), limits: *limits, fusion, buffers }), scratch_bytes)
}

fn workspaces(graph: &Graph, instruction: &Instruction, limits: &Limits) -> Vec<(BufferKey, u64)> {
    match *instruction {
        Instruction::MatMuls(ref matmuls) => {
            let batches =
                matmuls.iter().map(|matmul| Batch::of(graph, matmul, limits.rows(graph[matmul.x].rows)));
            batches.flat_map(|batch| [batch.narrowed(), batch.groups()]).flatten().collect()
        }
        Instruction::Op(value) if graph.attending(graph.op(value)).is_some() => {
            vec![(BufferKey::Partials(value), partials_bytes(graph, value))]
        }
        Instruction::Op(value) if matches!(graph.op(value), Op::Index { .. }) => {
            let sizes = ranks_bytes(graph[value].width, limits).into_iter().enumerate();
            sizes.map(|(set, bytes)| (BufferKey::Ranks(value, set), bytes)).collect()
        }
        Instruction::Op(_) => Vec::new(),
    }
}

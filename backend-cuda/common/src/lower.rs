//! Gives each fused instruction its workspace, and each stored value its location.

use std::collections::{BTreeMap, BTreeSet};

use plimsoll_backend_api::graph::{Graph, Op, ValueId};
use plimsoll_backend_api::{ALIGNMENT, Limits, Result};
use plimsoll_gpu_kernels::Module;
use plimsoll_lowering::{Fusion, Instruction, Liveness, Location};

use crate::Traits;
use crate::capabilities::GpuCapabilities;
use crate::layout::{CacheLayout, Layout};
use crate::run::{AttentionShape, IndexShape, MatMulShape};

/// Names a buffer that kernels read or write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum BufferKey {
    Value(ValueId),
    /// The workspace of the instruction with this index.
    Workspace(usize),
}

impl From<ValueId> for BufferKey {
    fn from(value: ValueId) -> Self {
        Self::Value(value)
    }
}

/// The parts of an instruction's workspace, as sizes, offsets or addresses. Its shape says what they hold.
pub(crate) type Workspace = [u64; 6];

#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) graph: Graph,
    pub(crate) layouts: Vec<Layout>,
    pub(crate) caches: Vec<CacheLayout>,
    pub(crate) fusion: Fusion,
    /// For each instruction, where each part starts in its workspace.
    pub(crate) workspaces: Vec<Workspace>,
    pub(crate) locations: BTreeMap<BufferKey, Location>,
}

impl Plan {
    /// The modules that it needs on such a card.
    pub(crate) fn modules(&self, traits: &Traits) -> BTreeSet<Module> {
        let read = self.graph.ops().iter().flat_map(Op::weights).map(|id| &self.layouts[id.index()]);
        let encodings =
            read.filter(|layout| layout.is_tiled()).map(|layout| Module::Encoding(layout.weight.encoding));
        let attending = self.graph.ops().iter().filter(|op| self.graph.attending(op).is_some());
        let heads = attending.filter_map(|op| AttentionShape::of(&self.graph, op).own_size(traits));
        encodings.chain(heads.map(Module::Heads)).chain([Module::Core]).collect()
    }
}

pub(crate) fn lower(graph: &Graph, limits: &Limits) -> Result<(Plan, u64)> {
    let layouts = graph.weights().iter().map(Layout::of).collect::<Result<Vec<_>>>()?;
    let caches = graph.caches().iter().map(CacheLayout::of).collect::<Result<_>>()?;
    let fusion = Fusion::new(graph, &GpuCapabilities);
    let mut liveness = Liveness::new(graph, limits);
    let mut workspaces = Vec::new();
    for (index, instruction) in fusion.instructions().iter().enumerate() {
        let sizes = match instruction {
            Instruction::MatMuls(matmuls) => MatMulShape::of(graph, &layouts, matmuls).workspace(limits),
            Instruction::Op(value) => match graph.op(*value) {
                op @ Op::Index { .. } => IndexShape::of(graph, op).workspace(limits),
                op => graph.attending(op).map_or_else(Workspace::default, |own| {
                    AttentionShape::of(graph, op).workspace(fusion.prologue(graph, own.q), limits)
                }),
            },
        };
        let mut bytes = 0;
        workspaces.push(sizes.map(|size| {
            let offset = bytes;
            bytes += size.next_multiple_of(ALIGNMENT);
            offset
        }));
        liveness.touch_values(&fusion, instruction);
        liveness.touch(BufferKey::Workspace(index), bytes);
        liveness.advance();
    }

    let allocation = liveness.allocate();
    let locations = allocation.buffers.iter().map(|buffer| (buffer.key, buffer.location)).collect();
    Ok((
        Plan { graph: graph.clone(), layouts, caches, fusion, workspaces, locations },
        allocation.scratch_bytes,
    ))
}

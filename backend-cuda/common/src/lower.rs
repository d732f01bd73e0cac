//! Turns a graph into instructions, and their lifetimes into one block of scratch.

use std::collections::BTreeSet;

use plimsoll_backend_api::arena::{Arena, Lifetime};
use plimsoll_backend_api::graph::{Graph, Op};
use plimsoll_backend_api::{ALIGNMENT, Limits, Result};
use plimsoll_gpu_kernels::Module;

use crate::Traits;
use crate::fuse::{Instruction, fuse};
use crate::layout::{CacheLayout, Layout};
use crate::run::{AttentionShape, ProductShape};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Home {
    Input(usize),
    Output(usize),
    Scratch(u64),
}

/// The offsets in the scratch of the parts of an instruction's working memory. Its shape says what they are.
pub(crate) type Workspace = [u64; 6];

#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) graph: Graph,
    pub(crate) layouts: Vec<Layout>,
    pub(crate) caches: Vec<CacheLayout>,
    pub(crate) instructions: Vec<(Instruction, Workspace)>,
    /// One for each value. That of a value which is never stored has no room.
    pub(crate) homes: Vec<Home>,
}

impl Plan {
    /// The modules that it needs on such a card.
    pub(crate) fn modules(&self, traits: &Traits) -> BTreeSet<Module> {
        let read = self.graph.ops().iter().flat_map(Op::weights).map(|id| &self.layouts[id.index()]);
        let encodings =
            read.filter(|layout| layout.is_tiled()).map(|layout| Module::Encoding(layout.weight.encoding));
        let attending = self.graph.ops().iter().filter(|op| matches!(op, Op::Attention { .. }));
        let heads = attending.filter_map(|op| AttentionShape::of(&self.graph, op).own_size(traits));
        encodings.chain(heads.map(Module::Heads)).chain([Module::Core]).collect()
    }
}

pub(crate) fn lower(graph: &Graph, limits: &Limits) -> Result<(Plan, u64)> {
    let layouts = graph.weights().iter().map(Layout::of).collect::<Result<Vec<_>>>()?;
    let caches = graph.caches().iter().map(CacheLayout::of).collect::<Result<_>>()?;
    let instructions = fuse(graph);

    // First one for each value, and then one for each instruction.
    let mut lifetimes = vec![Lifetime { bytes: 0, used: 0..=0 }; graph.ops().len()];
    let mut workspaces = Vec::new();
    for (index, instruction) in instructions.iter().enumerate() {
        for value in instruction.writes().into_iter().filter(|value| !graph.outputs().contains(value)) {
            lifetimes[value.index()] = Lifetime { bytes: graph[value].bytes(limits), used: index..=index };
        }
        for value in instruction.reads(graph) {
            let used = &mut lifetimes[value.index()].used;
            *used = *used.start()..=index;
        }
        let sizes = match instruction {
            Instruction::Multiply(products) => ProductShape::of(graph, &layouts, products).workspace(limits),
            Instruction::Attend { inputs, result } => {
                AttentionShape::of(graph, graph.op(*result)).workspace(inputs[0], limits)
            }
            Instruction::Single(_) | Instruction::Norm { .. } => Workspace::default(),
        };
        let mut bytes = 0;
        workspaces.push(sizes.map(|size| {
            let offset = bytes;
            bytes += size.next_multiple_of(ALIGNMENT);
            offset
        }));
        lifetimes.push(Lifetime { bytes, used: index..=index });
    }

    let arena = Arena::pack(&lifetimes);
    let (values, working) = arena.offsets.split_at(graph.ops().len());
    let mut homes: Vec<Home> = values.iter().copied().map(Home::Scratch).collect();
    graph.inputs().enumerate().for_each(|(index, value)| homes[value.index()] = Home::Input(index));
    graph.outputs().iter().enumerate().for_each(|(index, value)| homes[value.index()] = Home::Output(index));
    let workspaces = workspaces.into_iter().zip(working).map(|(parts, start)| parts.map(|part| start + part));
    let instructions = instructions.into_iter().zip(workspaces).collect();
    Ok((Plan { graph: graph.clone(), layouts, caches, instructions, homes }, arena.bytes))
}

//! Turns fused instructions into the CPU's parallel loops, with the passes and the workspaces that those need.

use std::f64::consts::TAU;

use plimsoll_backend_api::graph::{Graph, Op, ValueId};
use plimsoll_backend_api::{Encoding, Limits, Result};
use plimsoll_lowering::{Fusion, Instruction, Liveness, Location, MatMul, Quantization, Slot};

use crate::capabilities::CpuCapabilities;
use crate::kernels::{BLOCK, Block, Scales};
use crate::layout::Layout;
use crate::run::{AttentionShape, GatherShape, IndexShape, groups_bytes};

/// Names a buffer: a value, and what the buffer holds of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct BufferKey(ValueId, Contents);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Contents {
    /// The value as the graph defines it.
    Value,
    /// The value quantized for integer kernels.
    Blocks(Scales),
    /// The value rounded to `bf16`, for the sets that multiply BF16 weights by that.
    Narrowed,
    /// The router's choices sorted by expert, among this many.
    Groups(u32),
    /// The workspace of the attention or the indexer that makes the value.
    Workspace,
}

impl From<ValueId> for BufferKey {
    fn from(value: ValueId) -> Self {
        Self(value, Contents::Value)
    }
}

/// One sweep of the threads over a step.
#[derive(Clone, Debug)]
pub(crate) enum Pass {
    /// An op whose rows are independent. With `blocks`, each row is also quantized as soon as it is made.
    Rows {
        value: ValueId,
        blocks: Option<(Slot, Scales)>,
        table: Vec<f64>,
    },
    Quantize {
        value: ValueId,
        to: (Slot, Scales),
    },
    Group {
        choices: ValueId,
        experts: u32,
        from: Slot,
        to: Slot,
    },
    /// Matmuls that share an input, as one parallel loop.
    Multiply {
        input: Slot,
        /// Room for the input in `bf16`, if a weight is.
        narrowed: Option<Slot>,
        routing: Option<Routing>,
        targets: Vec<Target>,
    },
    /// Attention over consecutive positions.
    Attend {
        value: ValueId,
        workspace: Slot,
    },
    /// Attention over entries that differ from token to token.
    Gather {
        value: ValueId,
        workspace: Slot,
    },
    Index {
        value: ValueId,
        workspace: Slot,
    },
    /// An op that goes through each sequence's tokens in order, with its state.
    Recur {
        value: ValueId,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Routing {
    pub(crate) choices: Slot,
    pub(crate) groups: Slot,
}

#[derive(Clone, Debug)]
pub(crate) struct Target {
    pub(crate) matmul: MatMul,
    /// The matmul's scale times the residual's.
    pub(crate) scale: f32,
    pub(crate) residual: Option<Slot>,
    pub(crate) result: Slot,
    /// The scales of the result, if it is stored only as blocks.
    pub(crate) quantized: Option<Scales>,
}

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub(crate) graph: Graph,
    pub(crate) layouts: Vec<Layout>,
    pub(crate) passes: Vec<Pass>,
    /// One for each slot.
    pub(crate) locations: Vec<Location>,
    /// For each value, its slot, if it is stored as the graph defines it.
    pub(crate) values: Vec<Option<Slot>>,
}

pub(crate) fn lower(graph: &Graph, limits: &Limits) -> Result<(Plan, u64)> {
    let layouts = graph.weights().iter().map(Layout::of).collect::<Result<Vec<_>>>()?;
    let fusion = Fusion::new(graph, &CpuCapabilities(&layouts));
    let liveness = Liveness::new(graph, limits);
    let mut lowering =
        Lowering { graph, limits, layouts: &layouts, fusion: &fusion, liveness, passes: Vec::new() };
    for instruction in fusion.instructions() {
        match instruction {
            Instruction::Op(value) => lowering.op(*value),
            Instruction::MatMuls(matmuls) => lowering.matmuls(matmuls),
        }
    }
    let Lowering { liveness, passes, .. } = lowering;
    let allocation = liveness.allocate();
    let locations = allocation.buffers.iter().map(|buffer| buffer.location).collect();
    let mut values = vec![None; graph.ops().len()];
    for (slot, buffer) in allocation.buffers.iter().enumerate() {
        if let BufferKey(value, Contents::Value) = buffer.key {
            values[value.index()] = Some(slot);
        }
    }
    Ok((Plan { graph: graph.clone(), layouts, passes, locations, values }, allocation.scratch_bytes))
}

struct Lowering<'a> {
    graph: &'a Graph,
    limits: &'a Limits,
    layouts: &'a [Layout],
    fusion: &'a Fusion,
    liveness: Liveness<'a, BufferKey>,
    passes: Vec<Pass>,
}

impl Lowering<'_> {
    /// The slot of a buffer that the next pass uses.
    fn slot(&mut self, value: ValueId, contents: Contents) -> Slot {
        let shape = self.graph[value];
        let elements = u64::from(self.limits.rows(shape.rows)) * u64::from(shape.width);
        let bytes = match contents {
            Contents::Value => shape.bytes(self.limits),
            Contents::Blocks(_) => elements / BLOCK as u64 * size_of::<Block>() as u64,
            Contents::Narrowed => elements * 2,
            Contents::Groups(experts) => groups_bytes(experts, elements),
            Contents::Workspace => match self.graph.op(value) {
                Op::Attention { .. } | Op::BiasedAttention { .. } => {
                    AttentionShape::of(self.graph, value).workspace_bytes(self.limits)
                }
                Op::Index { .. } => IndexShape::of(self.graph, value).workspace_bytes(self.limits),
                _ => GatherShape::of(self.graph, value).workspace_bytes(self.limits),
            },
        };
        self.liveness.touch(BufferKey(value, contents), bytes)
    }

    /// The scales of the blocks that go with `value`, if it is stored in that way.
    fn stored_scales(&self, value: ValueId, way: Quantization) -> Option<Scales> {
        let first = CpuCapabilities(self.layouts).scales_read(self.graph, value).next();
        (self.fusion.quantization(value) == way).then(|| first.unwrap_or(Scales::Any))
    }

    fn push(&mut self, pass: Pass) {
        self.passes.push(pass);
        self.liveness.advance();
    }

    fn op(&mut self, value: ValueId) {
        let op = self.graph.op(value);
        for id in op.values().into_iter().chain([value]) {
            self.liveness.touch_value(id);
        }
        let mut workspace = || self.slot(value, Contents::Workspace);
        let pass = match *op {
            Op::Attention { .. } | Op::BiasedAttention { .. } => {
                Pass::Attend { value, workspace: workspace() }
            }
            Op::SparseAttention { .. } | Op::CompressedAttention { .. } => {
                Pass::Gather { value, workspace: workspace() }
            }
            Op::Index { .. } => Pass::Index { value, workspace: workspace() },
            _ if !op.caches().is_empty() => Pass::Recur { value },
            _ => {
                let scales = self.stored_scales(value, Quantization::Copy);
                let blocks = scales.map(|scales| (self.slot(value, Contents::Blocks(scales)), scales));
                Pass::Rows { value, blocks, table: rope_revolutions(op) }
            }
        };
        self.push(pass);
    }

    /// The input is quantized, and the choices are sorted, unless an earlier pass has done so.
    fn matmuls(&mut self, matmuls: &[MatMul]) {
        let MatMul { x, choices, projection, .. } = matmuls[0];
        let layout = self.layouts[projection.weight.index()];
        let form = if layout.is_quantized() { Contents::Blocks(layout.scales()) } else { Contents::Value };
        if layout.is_quantized() && !self.liveness.contains(BufferKey(x, form)) {
            self.liveness.touch_value(x);
            let to = (self.slot(x, form), layout.scales());
            self.push(Pass::Quantize { value: x, to });
        }
        let experts = layout.weight.experts;
        let groups = Contents::Groups(experts);
        if let Some(choices) = choices.filter(|&choices| !self.liveness.contains(BufferKey(choices, groups)))
        {
            let from = self.liveness.touch_value(choices);
            let to = self.slot(choices, groups);
            self.push(Pass::Group { choices, experts, from, to });
        }

        let input = self.slot(x, form);
        let weights = |matmul: &MatMul| [Some(matmul.projection), matmul.gate.map(|(gate, _)| gate)];
        let has_bf16 = matmuls
            .iter()
            .flat_map(weights)
            .flatten()
            .any(|own| self.graph[own.weight].encoding == Encoding::BF16);
        let narrowed = has_bf16.then(|| self.slot(x, Contents::Narrowed));
        let routing = choices.map(|choices| Routing {
            choices: self.liveness.touch_value(choices),
            groups: self.slot(choices, groups),
        });
        let targets = matmuls.iter().map(|matmul| self.target(*matmul)).collect();
        self.push(Pass::Multiply { input, narrowed, routing, targets });
    }

    fn target(&mut self, matmul: MatMul) -> Target {
        let quantized = self.stored_scales(matmul.result, Quantization::Only);
        Target {
            matmul,
            scale: matmul.projection.scale * matmul.residual.map_or(1.0, |residual| residual.scale),
            result: self.slot(matmul.result, quantized.map_or(Contents::Value, Contents::Blocks)),
            residual: matmul.residual.map(|residual| self.liveness.touch_value(residual.value)),
            quantized,
        }
    }
}

/// For RoPE, the revolutions that each pair makes from one position to the next.
fn rope_revolutions(op: &Op) -> Vec<f64> {
    let Op::Rope { frequencies, .. } = op else { return Vec::new() };
    frequencies.iter().map(|&frequency| f64::from(frequency) / TAU).collect()
}

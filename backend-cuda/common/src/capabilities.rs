//! The fusions that the CUDA and HIP kernels can make.

use plimsoll_backend_api::Encoding;
use plimsoll_backend_api::graph::{Graph, Op, ValueId};
use plimsoll_gpu_kernels::records::DEPTH;
use plimsoll_lowering::{Capabilities, Inlining, MatMul, NormReader, Support};

pub(crate) struct GpuCapabilities;

impl Capabilities for GpuCapabilities {
    fn fuses_gate(&self, graph: &Graph, gate: &MatMul, up: &MatMul) -> bool {
        graph[gate.projection.weight] == graph[up.projection.weight] && gate.projection.scale == 1.0
    }

    /// The experts' inputs are read as one vector, so each must be its own and have no padding.
    fn fuses_mix(&self, graph: &Graph, matmul: &MatMul) -> Support {
        let columns = graph[matmul.projection.weight].columns;
        Support::Always.only_if(matmul.has_input_per_expert(graph) && columns.is_multiple_of(DEPTH))
    }

    fn fuses_residual(&self, _: &Graph, _: &MatMul) -> bool {
        true
    }

    /// A group shares one converted copy of its input, which F32 weights do not use.
    fn groups(&self, graph: &Graph, first: &MatMul, next: &MatMul) -> bool {
        let form = |matmul: &MatMul| {
            let weight = graph[matmul.projection.weight];
            (weight.columns, weight.encoding == Encoding::F32)
        };
        !first.mixed && !next.mixed && form(first) == form(next)
    }

    /// The norm kernel can add a residual, and attention applies one RoPE to whichever of Q, K and V need it.
    fn inlines(&self, graph: &Graph, &Inlining { reader, operand, siblings, .. }: &Inlining<'_>) -> bool {
        match (graph.op(reader), graph.op(operand)) {
            (&Op::Add { b, .. }, Op::RmsNorm { .. }) => operand == b,
            (reader, rope @ &Op::Rope { head_size, .. }) => graph.attending(reader).is_some_and(|own| {
                [Some(own.q), Some(own.k), own.v].contains(&Some(operand))
                    && head_size
                        == if own.v == Some(operand) { own.value_size } else { graph[own.keys].width }
                    && siblings.iter().all(|&sibling| is_same_rope(rope, graph.op(sibling)))
            }),
            _ => false,
        }
    }

    /// A matmul normalizes only whole rows.
    fn fuses_norm(&self, graph: &Graph, norm: ValueId, reader: NormReader) -> Support {
        let whole_rows = matches!(*graph.op(norm), Op::RmsNorm { group, .. } if group == graph[norm].width);
        Support::Always.only_if(reader != NormReader::MatMuls || whole_rows)
    }
}

/// Whether two RoPE ops differ only in their input.
fn is_same_rope(a: &Op, b: &Op) -> bool {
    let mut a = a.clone();
    if let (Op::Rope { x, .. }, Op::Rope { x: other, .. }) = (&mut a, b) {
        *x = *other;
    }
    a == *b
}

//! The fusions that the CPU's kernels can make, each on a tile or a row that is still in the cache.

use plimsoll_backend_api::graph::{Graph, Op, ValueId, WeightId};
use plimsoll_lowering::{Capabilities, MatMul, Quantization, Support};

use crate::kernels::{BLOCK, Scales};
use crate::layout::Layout;

/// The capabilities for a graph whose weights have these layouts.
pub(crate) struct CpuCapabilities<'a>(pub(crate) &'a [Layout]);

impl CpuCapabilities<'_> {
    /// Matmuls in one loop must read their input in the same form: as floats, or as blocks with the same scales.
    fn read_alike(&self, a: &MatMul, b: &MatMul) -> bool {
        self.form(a.projection.weight) == self.form(b.projection.weight)
    }

    fn form(&self, weight: WeightId) -> Option<Scales> {
        Some(self.0[weight.index()]).filter(Layout::is_quantized).map(|layout| layout.scales())
    }

    /// The scales of each matmul that reads `value` as blocks.
    pub(crate) fn scales_read(&self, graph: &Graph, value: ValueId) -> impl Iterator<Item = Scales> {
        graph.readers(value).filter_map(|reader| match *graph.op(reader) {
            Op::MatMul { weight, .. } | Op::ExpertMatMul { weight, .. } => self.form(weight),
            _ => None,
        })
    }
}

fn has_no_scale_or_bias(matmul: &MatMul) -> bool {
    matmul.projection.scale == 1.0 && matmul.projection.bias.is_none()
}

impl Capabilities for CpuCapabilities<'_> {
    fn fuses_gate(&self, _: &Graph, gate: &MatMul, up: &MatMul) -> bool {
        has_no_scale_or_bias(gate) && has_no_scale_or_bias(up) && self.read_alike(gate, up)
    }

    fn fuses_mix(&self, _: &Graph, matmul: &MatMul) -> Support {
        Support::Always.only_if(has_no_scale_or_bias(matmul))
    }

    /// The epilogue adds one vector, which is either the bias or the residual.
    fn fuses_residual(&self, _: &Graph, matmul: &MatMul) -> bool {
        matmul.gate.is_none() && matmul.projection.bias.is_none()
    }

    fn groups(&self, _: &Graph, first: &MatMul, next: &MatMul) -> bool {
        self.read_alike(first, next)
    }

    fn reads_quantized(&self, _: &Graph, weight: WeightId) -> bool {
        self.0[weight.index()].is_quantized()
    }

    fn quantizes(&self, graph: &Graph, value: ValueId, matmul: Option<&MatMul>) -> Quantization {
        let whole_blocks =
            |matmul: &MatMul| (graph[matmul.projection.weight].rows as usize).is_multiple_of(BLOCK);
        let one_form = || self.scales_read(graph, value).min() == self.scales_read(graph, value).max();
        match (matmul, graph.op(value)) {
            (Some(matmul), _) if matmul.gate.is_some() && whole_blocks(matmul) && one_form() => {
                Quantization::Only
            }
            (None, op) if op.caches().is_empty() => Quantization::Copy,
            _ => Quantization::None,
        }
    }
}

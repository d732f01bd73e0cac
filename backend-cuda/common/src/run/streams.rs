//! The launches of hyper-connections' weights, and of attention residuals.

use plimsoll_backend_api::graph::{Op, ValueId};
use plimsoll_gpu_kernels::Kernel;
use plimsoll_gpu_kernels::records::{self, MAX_ATTENDED, MAX_STREAMS, THREADS};

use super::Frame;
use super::rows::WARP_SUMS;

/// The fewest columns that a block of attention residuals sums. Each block scores the streams for itself.
const LEAST_SHARE: u32 = 2 * THREADS;

impl Frame<'_> {
    pub(super) fn weigh_streams(&mut self, result: ValueId) {
        let rows = self.rows(result);
        let out = self.value(result);
        match *self.graph.op(result) {
            Op::HyperWeights { x, scales, biases, streams, iterations, epsilon } => {
                let record = records::HyperWeights {
                    x: self.value(x),
                    scales: self.weight(scales),
                    biases: self.weight(biases),
                    out,
                    rows,
                    width: self.width(x),
                    streams,
                    iterations,
                    epsilon,
                };
                self.launch(Kernel::HyperWeights, [rows.div_ceil(THREADS / MAX_STREAMS), 1, 1], 0, &record);
            }
            Op::StreamAttention { x, queries, scale } => {
                let width = self.graph[queries].columns;
                let count = self.graph[queries].rows;
                let parts = (self.traits.multiprocessors / rows.saturating_mul(count)).max(1);
                let share = width.div_ceil(parts).max(LEAST_SHARE);
                let streams = self.width(x) / width;
                let x = self.value(x);
                let record = records::AttendStreams {
                    x,
                    queries: self.weight(queries),
                    out,
                    width,
                    streams,
                    share,
                    scale,
                };
                let bytes = 4 * MAX_ATTENDED * (THREADS / 32 + 1) + WARP_SUMS;
                self.launch(Kernel::AttendStreams, [rows, count, width.div_ceil(share)], bytes, &record);
            }
            ref other => unreachable!("{} does not weigh streams", other.name()),
        }
    }
}

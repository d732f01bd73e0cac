//! The weights of hyper-connections, and attention residuals.

use plimsoll_backend_api::graph::{Op, ValueId};

use super::{Frame, Launch, THREADS};

/// The columns of attention residuals are divided until there are this many workgroups, on a GPU and on processor cores.
const WANTED_GROUPS: [u32; 2] = [64, 4];

impl Frame<'_> {
    pub(super) fn weigh_streams(&mut self, value: ValueId) {
        let rows = self.row_count(value);
        let mut launch = match *self.graph.op(value) {
            Op::HyperWeights { x, scales, biases, streams, iterations, epsilon } => {
                let width = self.graph[x].width;
                let mut launch = Launch::new("hyper_weights.wgsl", [rows.div_ceil(THREADS), 1, 1]);
                launch.set("streams", streams).set("mixing", width > streams);
                launch.number("rows", rows).number("width", width);
                launch.number("iterations", iterations).float("epsilon", epsilon);
                launch.read("scales", self.weight(scales)).read("biases", self.weight(biases));
                self.input(&mut launch, x);
                launch
            }
            Op::StreamAttention { x, queries, scale } => {
                let width = self.graph[queries].columns;
                let count = self.graph[queries].rows;
                let parts =
                    WANTED_GROUPS[self.profile.software as usize].div_ceil(rows.saturating_mul(count));
                let share = width.div_ceil(parts).next_multiple_of(2 * THREADS);
                let mut launch = Launch::new("attend_streams.wgsl", [width.div_ceil(share), count, rows]);
                launch.teams(THREADS, self.profile).set("unroll", self.unroll(8));
                launch.number("width", width).number("streams", self.graph[x].width / width);
                launch.number("count", count).number("share", share).float("scale", scale);
                launch.read("x", self.value(x)).read("queries", self.weight(queries));
                launch
            }
            _ => return,
        };
        launch.write("result", self.value(value));
        self.launches.push(launch);
    }
}

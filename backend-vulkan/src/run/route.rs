//! The MoE router's top-k.

use plimsoll_backend_api::graph::{Op, ValueId};

use super::{Frame, Launch, THREADS};

impl Frame<'_> {
    pub(super) fn route(&mut self, value: ValueId) {
        let op = self.graph.op(value);
        let (Op::Route { logits, count, normalize, bias, .. }
        | Op::SoftplusRoute { logits, count, normalize, bias, .. }) = *op
        else {
            return;
        };
        let (rule, gains, [groups, groups_used]) = match *op {
            Op::Route { sigmoid, gains, groups, groups_used, .. } => {
                (if sigmoid { "sigmoid" } else { "softmax" }, gains, [groups, groups_used])
            }
            _ => ("softplus", None, [1, 1]),
        };
        let offsets = if let Op::SoftplusRoute { offsets, .. } = *op { offsets } else { None };
        let mut launch = Launch::new("route.wgsl", [self.row_count(value), 1, 1]);
        launch.teams(THREADS, self.profile).set("experts", self.graph[logits].width).set("count", count);
        launch.set("groups", groups).set("groups_used", groups_used);
        launch.set("rule", rule).set("normalized", normalize).write("result", self.value(value));
        self.optional(&mut launch, "biased", "bias", bias);
        self.optional(&mut launch, "gained", "gains", gains);
        self.optional_input(&mut launch, "offset", "offsets", offsets);
        self.input(&mut launch, logits);
        self.launches.push(launch);
    }
}

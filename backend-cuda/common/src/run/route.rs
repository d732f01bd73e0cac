//! The arguments of the MoE router's top-k.

use plimsoll_backend_api::graph::{Op, ValueId};
use plimsoll_gpu_kernels::records::{self, BY_SIGMOID, BY_SOFTMAX, BY_SOFTPLUS, MAX_GROUPS};

use super::{Frame, shared_bytes};

pub(super) fn route_shared_bytes(route: &records::Route) -> u32 {
    shared_bytes([96, 4 * MAX_GROUPS, 4 * route.experts, 4 * route.count])
}

impl Frame<'_> {
    /// The arguments for `result`, if it is a routing.
    pub(super) fn route(&self, result: ValueId) -> Option<records::Route> {
        let op = self.graph.op(result);
        let (Op::Route { logits, count, normalize, bias, .. }
        | Op::SoftplusRoute { logits, count, normalize, bias, .. }) = *op
        else {
            return None;
        };
        let common = records::Route {
            logits: self.value(logits),
            bias: self.weight(bias),
            choices: self.value(result),
            experts: self.width(logits),
            count,
            normalize: normalize.into(),
            ..Default::default()
        };
        match *op {
            Op::Route { sigmoid, gains, groups, groups_used, .. } => {
                let rule = if sigmoid { BY_SIGMOID } else { BY_SOFTMAX };
                Some(records::Route { gains: self.weight(gains), groups, groups_used, rule, ..common })
            }
            Op::SoftplusRoute { offsets, .. } => Some(records::Route {
                offsets: self.value(offsets),
                groups: 1,
                groups_used: 1,
                rule: BY_SOFTPLUS,
                ..common
            }),
            _ => None,
        }
    }
}

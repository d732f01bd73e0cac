//! Gated feed-forward networks, dense or routed. Tensor parallelism divides their hidden columns.

use plimsoll_backend_api::graph::{MAX_DIMENSION, Op, ValueId};

use crate::Result;
use crate::builder::{Builder, Parts};
use crate::matrix::Matrix;
use crate::params::Params;

pub(crate) fn dense(b: &mut Builder<'_>, x: ValueId) -> Result<Parts> {
    let (width, hidden) = (b.params.width, b.count("feed_forward_length", None, 1..=MAX_DIMENSION)?);
    // Without a gate of its own, `ffn_up` is both.
    let [gate, up] = b.matrices("ffn_up", [("ffn_gate", hidden), ("ffn_up", hidden)], width, 0)?;
    gated(b, x, [gate, up, b.matrix("ffn_down", hidden, width, 0)?], None)
}

/// The experts that the router's `logits` choose.
pub(crate) fn route(b: &mut Builder<'_>, logits: ValueId) -> Result<ValueId> {
    let Params {
        experts, experts_used: count, sigmoid_routing: sigmoid, normalized_routing: normalize, ..
    } = *b.params;
    let groups = b.params.keys.get("expert_group_count", Some(1), 0..=64)?.max(1);
    let groups_used = b.params.keys.get("expert_group_used_count", Some(groups), 0..=groups)?.max(1);
    let factors = b.router_applies("ffn_down_exps").then(|| b.name("ffn_down_exps", "scale"));
    let gains = factors.map_or(Ok(None), |name| b.optional_vector(&name, experts, 0..experts))?;
    let bias = b.optional_vector(&b.name("exp_probs_b", "bias"), experts, 0..experts)?;
    b.op(Op::Route { logits, count, normalize, sigmoid, bias, gains, groups, groups_used })
}

/// The weighted sum of the chosen experts.
pub(crate) fn experts(b: &mut Builder<'_>, x: ValueId, choices: ValueId) -> Result<Parts> {
    let (width, experts, hidden) = (b.params.width, b.params.experts, expert_hidden(b)?);
    let [gate, up] =
        b.matrices("ffn_gate_up_exps", [("ffn_gate_exps", hidden), ("ffn_up_exps", hidden)], width, experts)?;
    gated(b, x, [gate, up, b.matrix("ffn_down_exps", hidden, width, experts)?], Some(choices))
}

/// The expert that every token uses, if there is one.
pub(crate) fn shared_expert(b: &mut Builder<'_>, x: ValueId) -> Result<Option<Parts>> {
    let (keys, width) = (b.params.keys, b.params.width);
    let by_count =
        expert_hidden(b)?.saturating_mul(keys.get("expert_shared_count", Some(0), 0..=u32::MAX)?);
    let hidden = keys.get("expert_shared_feed_forward_length", Some(by_count), 0..=MAX_DIMENSION)?;
    if hidden == 0 {
        return Ok(None);
    }
    let (gate, up) =
        (b.matrix("ffn_gate_shexp", width, hidden, 0)?, b.matrix("ffn_up_shexp", width, hidden, 0)?);
    gated(b, x, [gate, up, b.matrix("ffn_down_shexp", hidden, width, 0)?], None).map(Some)
}

/// The logit of the shared expert's weight, if it has one.
pub(crate) fn shared_gate(b: &mut Builder<'_>, x: ValueId) -> Result<Option<ValueId>> {
    let present = b.has(&b.name("ffn_gate_inp_shexp", "weight"));
    present.then(|| b.project(x, b.matrix("ffn_gate_inp_shexp", b.params.width, 1, 0)?, None)).transpose()
}

fn expert_hidden(b: &Builder<'_>) -> Result<u32> {
    match b.params.keys.get("expert_feed_forward_length", Some(0), 0..=MAX_DIMENSION)? {
        0 => b.count("feed_forward_length", None, 1..=MAX_DIMENSION),
        stated => Ok(stated),
    }
}

fn gated(
    b: &mut Builder<'_>,
    x: ValueId,
    [gate, up, down]: [Matrix; 3],
    choices: Option<ValueId>,
) -> Result<Parts> {
    b.divided(gate.height(), down.column_step(1), |b, own| {
        let (gate, up) = (b.project(x, gate.rows(own, 1), choices)?, b.project(x, up.rows(own, 1), choices)?);
        let hidden = b.op(Op::Gate { gate, up: Some(up), activation: b.params.activation })?;
        let x = b.project(hidden, down.columns(own, 1), choices)?;
        choices.map_or(Ok(x), |choices| b.op(Op::Mix { x, choices }))
    })
}

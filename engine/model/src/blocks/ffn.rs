//! FFNs: plain or gated (SwiGLU and GeGLU), dense or MoE. Tensor parallelism splits their hidden dimension.

use plimsoll_backend_api::graph::{Activation, MAX_DIMENSION, Op, ValueId};
use plimsoll_gguf::{Encoding, Value};

use super::{narrow_if_last, residual, rms_norm};
use crate::builder::{Builder, Parts};
use crate::matrix::Matrix;
use crate::params::{Glu, Params};
use crate::{Derived, Error, Result, Side};

const EXPERTS_DOWN: &str = "ffn_down_exps";

/// What an FFN adds to the residual stream. At least one part is there.
struct Change {
    /// That of a dense FFN, or of the shared expert.
    dense: Option<ValueId>,
    /// That of the routed experts, and its scale.
    routed: Option<(ValueId, f32)>,
}

/// `x + FFN(RMSNorm(x))`, with a dense FFN, or with routed experts and perhaps a shared one.
pub(crate) fn ffn_sublayer(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let normed = rms_norm(b, x, b.params.ffn_norm)?;
    let Change { dense, routed } = change(b, normed)?;
    let x = dense.map_or(Ok(x), |dense| residual(b, x, dense))?;
    routed.map_or(Ok(x), |(routed, scale)| {
        b.op(Op::Add { a: x, b: routed, scale: b.params.residual_scale * scale })
    })
}

/// `FFN(x)` alone.
pub(crate) fn ffn(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    match change(b, x)? {
        Change { dense: Some(a), routed: Some((routed, scale)) } => b.op(Op::Add { a, b: routed, scale }),
        Change { routed: Some((a, scale)), .. } if scale != 1.0 => {
            b.op(Op::Blend { a, b: None, width: b.params.width, weights: None, first: 0, streams: 1, scale })
        }
        Change { dense, routed } => Ok(dense.or(routed.map(|(routed, _)| routed)).expect("it has a part")),
    }
}

fn change(b: &mut Builder<'_>, x: ValueId) -> Result<Change> {
    let keys = b.params.keys;
    let leading = keys.get("leading_dense_block_count", Some(0), 0..=u32::MAX)?;
    if b.params.experts == 0 || b.layer.is_some_and(|layer| layer < leading) {
        let parts = dense_ffn(b, x)?;
        return Ok(Change { dense: Some(b.sum(parts)?), routed: None });
    }
    // The router comes first, so that a GPU can run the shared expert while the host runs the others.
    let logits = b.project(x, router_weights(b)?, None)?;
    let choices = top_k(b, logits)?;
    let latent = keys.get("moe_latent_size", Some(0), 0..=MAX_DIMENSION)?;
    let for_experts = if latent > 0 { b.linear(x, "ffn_latent_down", latent)? } else { x };
    let gate = shared_expert_gate(b, x)?;
    let shared = shared_expert(b, x)?;
    let routed = experts(b, for_experts, choices)?;
    let mut dense = shared.map(|parts| b.sum(parts)).transpose()?;
    if let Some(gate) = gate.filter(|_| dense.is_some()) {
        dense = Some(b.op(Op::Gate { gate, up: dense, activation: Activation::Sigmoid })?);
    }
    let mut routed = b.sum(routed)?;
    if latent > 0 {
        routed = b.linear(routed, "ffn_latent_up", b.params.width)?;
    }
    Ok(Change { dense, routed: Some((routed, keys.factor("expert_weights_scale")?.unwrap_or(1.0))) })
}

pub(crate) fn dense_ffn(b: &mut Builder<'_>, x: ValueId) -> Result<Parts> {
    if !b.params.gated_ffn {
        return plain_ffn(b, x);
    }
    let width = b.params.width;
    let hidden = b.count("feed_forward_length", None, 1..=MAX_DIMENSION)?;
    // In a file with no `ffn_gate`, `ffn_up` is the fused gate and up projection.
    let [gate, up] = b.matrices("ffn_up", [("ffn_gate", hidden), ("ffn_up", hidden)], width, 0)?;
    two_layers(b, x, Some(gate), [up, b.matrix("ffn_down", hidden, width, 0)?], None)
}

/// `down(activation(up(x)))`, with no gate.
pub(crate) fn plain_ffn(b: &mut Builder<'_>, x: ValueId) -> Result<Parts> {
    let width = b.params.width;
    let hidden = b.count("feed_forward_length", None, 1..=MAX_DIMENSION)?;
    two_layers(
        b,
        x,
        None,
        [b.matrix("ffn_up", width, hidden, 0)?, b.matrix("ffn_down", hidden, width, 0)?],
        None,
    )
}

/// The MoE router's weights. No quantizer gives them a `.scale`, so a tensor of that name is something else.
pub(crate) fn router_weights(b: &Builder<'_>) -> Result<Matrix> {
    b.unscaled_matrix("ffn_gate_inp", b.params.width, b.params.experts, 0)
}

/// The experts that the router's `logits` choose, with their weights.
pub(crate) fn top_k(b: &mut Builder<'_>, logits: ValueId) -> Result<ValueId> {
    let Params { keys, experts, .. } = *b.params;
    let count = b.count("expert_used_count", None, 1..=experts)?;
    let Params { sigmoid_routing: sigmoid, normalized_routing: normalize, .. } = *b.params;
    let groups = keys.get("expert_group_count", Some(1), 0..=64)?.max(1);
    let groups_used = keys.get("expert_group_used_count", Some(groups), 0..=groups)?.max(1);
    let bias = b.optional_vector(&b.name("exp_probs_b", "bias"), experts, 0..experts)?;
    if b.params.softplus_routing {
        if groups_used < groups {
            return Err(Error::Feature("routing by softplus among groups of experts".into()));
        }
        let offsets = hashed_experts(b, count)?;
        return b.op(Op::SoftplusRoute { logits, count, normalize, bias, offsets });
    }
    let scales = router_scales_experts(b).then(|| b.name(EXPERTS_DOWN, "scale"));
    let gains = scales.map_or(Ok(None), |name| b.optional_vector(&name, experts, 0..experts))?;
    b.op(Op::Route { logits, count, normalize, sigmoid, bias, gains, groups, groups_used })
}

/// In the first few blocks of a model with hash routing, a table gives each token id its `count` experts.
fn hashed_experts(b: &mut Builder<'_>, count: u32) -> Result<Option<ValueId>> {
    let layer = b.layer.unwrap_or(0);
    if layer >= b.params.keys.get("hash_layer_count", Some(0), 0..=b.params.blocks)? {
        return Ok(None);
    }
    let table = b.tensor(&b.name("ffn_gate_tid2eid", "weight"), &[count, b.params.vocabulary])?;
    if table.encoding() != Encoding::I32 {
        return Err(Error::Feature(format!("the tensor {:?} in {}", table.name(), table.encoding())));
    }
    let offsets = b.derived(Side::HashedExperts(layer), b.params.experts, Derived::HashedExperts(table))?;
    narrow_if_last(b, offsets).map(Some)
}

/// The scale of an expert's down projection is folded into its routing weight, unless a bias or an adapter's update
/// follows that scale. Beside a router with a scale of its own it is the router's, and so scales an update too.
fn router_scales_experts(b: &Builder<'_>) -> bool {
    let is_routers = b.has(&b.name("ffn_gate_inp", "scale"));
    !b.params.softplus_routing
        && !b.has(&b.name(EXPERTS_DOWN, "bias"))
        && (is_routers || !b.is_adapted(EXPERTS_DOWN))
}

/// The weighted sum of the chosen experts.
pub(crate) fn experts(b: &mut Builder<'_>, x: ValueId, choices: ValueId) -> Result<Parts> {
    let experts = b.params.experts;
    let width = b.shape(x).width;
    let hidden = expert_hidden(b)?;
    let (gate, up) = if b.params.gated_ffn {
        let parts = [("ffn_gate_exps", hidden), ("ffn_up_exps", hidden)];
        let [gate, up] = b.matrices("ffn_gate_up_exps", parts, width, experts)?;
        (Some(gate), up)
    } else {
        (None, b.matrix("ffn_up_exps", width, hidden, experts)?)
    };
    let down = match router_scales_experts(b) {
        true => b.unscaled_matrix(EXPERTS_DOWN, hidden, width, experts)?,
        false => b.matrix(EXPERTS_DOWN, hidden, width, experts)?,
    };
    two_layers(b, x, gate, [up, down], Some(choices))
}

/// The expert that every token uses, if there is one.
fn shared_expert(b: &mut Builder<'_>, x: ValueId) -> Result<Option<Parts>> {
    let Params { keys, width, .. } = *b.params;
    let by_count =
        expert_hidden(b)?.saturating_mul(keys.get("expert_shared_count", Some(0), 0..=u32::MAX)?);
    let hidden = keys.get("expert_shared_feed_forward_length", Some(by_count), 0..=MAX_DIMENSION)?;
    if hidden == 0 {
        return Ok(None);
    }
    let gate = b.params.gated_ffn.then(|| b.matrix("ffn_gate_shexp", width, hidden, 0)).transpose()?;
    let up = b.matrix("ffn_up_shexp", width, hidden, 0)?;
    two_layers(b, x, gate, [up, b.matrix("ffn_down_shexp", hidden, width, 0)?], None).map(Some)
}

/// The logit of the shared expert's weight, if it has one.
fn shared_expert_gate(b: &mut Builder<'_>, x: ValueId) -> Result<Option<ValueId>> {
    let present = b.has(&b.name("ffn_gate_inp_shexp", "weight"));
    present.then(|| b.linear(x, "ffn_gate_inp_shexp", 1)).transpose()
}

fn expert_hidden(b: &Builder<'_>) -> Result<u32> {
    match b.count("expert_feed_forward_length", Some(0), 0..=MAX_DIMENSION)? {
        0 => b.count("feed_forward_length", None, 1..=MAX_DIMENSION),
        stated => Ok(stated),
    }
}

/// `down(activation(gate(x)) · up(x))`: SwiGLU with SiLU, and GeGLU with GELU. Without a gate, it is
/// `down(activation(up(x)))`.
fn two_layers(
    b: &mut Builder<'_>,
    x: ValueId,
    gate: Option<Matrix>,
    [up, down]: [Matrix; 2],
    choices: Option<ValueId>,
) -> Result<Parts> {
    let Params { activation, glu, .. } = *b.params;
    let bounds = bounds(b, choices.is_some())?;
    b.sharded(up.height(), down.column_step(1), |b, own| {
        let gate = gate.as_ref().map(|gate| b.project(x, gate.rows(own, 1), choices)).transpose()?;
        let up = b.project(x, up.rows(own, 1), choices)?;
        let hidden = b.op(match (gate, bounds) {
            (None, _) => Op::Gate { gate: up, up: None, activation },
            (Some(gate), None) => Op::Gate { gate, up: Some(up), activation },
            (Some(gate), Some([gate_bound, up_bound])) => {
                Op::BoundedGate { gate, up, gate_bound, up_bound, soft: glu != Glu::Clamped }
            }
        })?;
        let x = b.project(hidden, down.columns(own, 1), choices)?;
        choices.map_or(Ok(x), |choices| b.op(Op::Mix { x, choices }))
    })
}

/// Those of the gate and of the up projection. A dense FFN has the shared expert's, and that the routed ones' unless
/// it has its own.
fn bounds(b: &Builder<'_>, is_routed: bool) -> Result<Option<[f32; 2]>> {
    const SHARED: &str = "swiglu_clamp_shexp";
    let keys = b.params.keys;
    Ok(match b.params.glu {
        Glu::Plain => None,
        Glu::Soft(caps) => Some(caps),
        Glu::Clamped => {
            let has_own = keys.find::<Value<'_>>(SHARED)?.is_some() && !is_routed;
            let key = if has_own { SHARED } else { "swiglu_clamp_exp" };
            keys.factor_of_layer(key, b.layer.unwrap_or(0))?.map(|bound| [bound; 2])
        }
    })
}

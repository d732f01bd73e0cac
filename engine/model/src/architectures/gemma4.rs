//! Gemma 4: Gemma 3 with two head sizes, normed values, a factor on each block, and perhaps experts beside the
//! dense network. The small models also give each block its own embedding, and their later blocks keep no KV.

use plimsoll_backend_api::graph::{Activation, Op, ValueId};

use super::gemma3::{attend, normed_network};
use crate::blocks::{dense, experts, narrow_if_last, norm, residual, route};
use crate::builder::Builder;
use crate::params::{MOST_HEADS, Params};
use crate::rope::Rope;
use crate::{Result, Side};

pub(super) fn tune(params: &mut Params<'_>) -> Result<()> {
    let keys = params.keys;
    // A windowed block and a full one must come before those that borrow.
    params.first_borrower = params.blocks
        - keys.get("attention.shared_kv_layers", Some(0), 0..=params.blocks.saturating_sub(2))?;
    params.layer_input = keys.get("embedding_length_per_layer_input", Some(0), 0..=MOST_HEADS)?;
    params.activation = Activation::Gelu;
    params.embedding_scale = (params.width as f32).sqrt();
    params.attention_scale = 1.0;
    params.normed_values = true;
    let head_size = keys.get("attention.key_length_swa", None, 2..=MOST_HEADS)?;
    let rotated = keys.get("rope.dimension_count_swa", Some(head_size), 2..=head_size)?;
    params.read_window(
        6,
        Some(head_size),
        Some(Rope::plain(rotated, keys.factor("rope.freq_base_swa")?.unwrap_or(10_000.0))),
    )
}

pub(super) fn block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let x = unscaled(b, x)?;
    let factor = b.optional_vector(&b.name("layer_output_scale", "weight"), 1, 0..1)?;
    factor.map_or(Ok(x), |factor| b.op(Op::Scale { x, factor, choices: None, bias: None }))
}

/// A block without the factor at its end.
pub(super) fn unscaled(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let x = attend(b, x)?;
    let change =
        if b.has(&b.name("ffn_gate_inp", "weight")) { both_networks(b, x)? } else { normed_network(b, x)? };
    let x = residual(b, x, change)?;
    b.take(Side::LayerInputs)?.map_or(Ok(x), |all| add_layer_input(b, x, all))
}

fn add_layer_input(b: &mut Builder<'_>, x: ValueId, all: ValueId) -> Result<ValueId> {
    let (width, len) = (b.params.width, b.params.layer_input);
    let own =
        b.op(Op::Slice { x: all, group: b.shape(all).width, start: b.layer.unwrap_or(0) * len, len })?;
    let up = Some(narrow_if_last(b, own)?);
    let gate = b.project(x, b.matrix("inp_gate", width, len, 0)?, None)?;
    let gated = b.op(Op::Gate { gate, up, activation: Activation::Gelu })?;
    let change = b.project(gated, b.matrix("proj", len, width, 0)?, None)?;
    let change = norm(b, change, "post_norm")?;
    residual(b, x, change)
}

/// The router has a norm of its own, and sees the block's input and not the experts'.
fn both_networks(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let Params { width, epsilon, experts: count, .. } = *b.params;
    let gains = Some(b.table(&b.name("ffn_gate_inp", "scale"), &[width], false)?);
    let seen = b.op(Op::RmsNorm { x, group: width, gains, epsilon })?;
    let logits = b.multiply(seen, b.matrix("ffn_gate_inp", width, count, 0)?, 1.0 / (width as f32).sqrt())?;
    let choices = route(b, logits)?;
    let (for_dense, for_experts) = (norm(b, x, "ffn_norm")?, norm(b, x, "pre_ffw_norm_2")?);
    let (dense, routed) = (dense(b, for_dense)?, experts(b, for_experts, choices)?);
    let dense = b.sum(dense).and_then(|sum| norm(b, sum, "post_ffw_norm_1"))?;
    let routed = b.sum(routed).and_then(|sum| norm(b, sum, "post_ffw_norm_2"))?;
    let sum = b.op(Op::Add { a: dense, b: routed, scale: 1.0 })?;
    norm(b, sum, "post_ffw_norm")
}

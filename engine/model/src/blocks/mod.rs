//! The pieces that architectures are made of. Each finds its optional tensors by whether the file has them.

mod attention;
mod feed_forward;
mod recurrent;

use std::f32::consts::FRAC_1_SQRT_2;

use plimsoll_backend_api::graph::{Activation, Op, RowCount, Shape, ValueId};

pub(crate) use attention::{attention, rotate};
pub(crate) use feed_forward::{dense, experts, route};
use feed_forward::{shared_expert, shared_gate};
pub(crate) use recurrent::{delta_rule, gated_convolution};

use crate::builder::Builder;
use crate::params::Params;
use crate::unread::in_block;
use crate::{Block, Result, Side};

pub(crate) const EMBEDDING: &str = "token_embd.weight";
const OUTPUT: &str = "output.weight";

pub(crate) fn embed(b: &mut Builder<'_>) -> Result<ValueId> {
    let table = b.table(EMBEDDING, &[b.params.width, b.params.vocabulary], !b.has(OUTPUT))?;
    b.op(Op::Embed { table, scale: b.params.embedding_scale })
}

/// Each block's own embedding of a token, side by side: a row of a table, plus a projection of the main embedding.
pub(crate) fn layer_inputs(b: &mut Builder<'_>, embedded: ValueId) -> Result<()> {
    let Params { width, vocabulary, blocks, layer_input, .. } = *b.params;
    if layer_input == 0 {
        return Ok(());
    }
    let table = b.table("per_layer_token_embd.weight", &[layer_input * blocks, vocabulary], false)?;
    let rows = b.op(Op::Embed { table, scale: (layer_input as f32).sqrt() * FRAC_1_SQRT_2 })?;
    let projected = b.multiply(
        embedded,
        b.matrix("per_layer_model_proj", width, layer_input * blocks, 0)?,
        1.0 / (width as f32).sqrt(),
    )?;
    let projected = norm_groups(b, projected, "per_layer_proj_norm", layer_input)?;
    let all = b.op(Op::Add { a: rows, b: projected, scale: FRAC_1_SQRT_2 })?;
    b.give(Side::LayerInputs, all);
    Ok(())
}

/// The logits, by the matrix `own` or else the model's.
pub(crate) fn head(b: &mut Builder<'_>, x: ValueId, own: Option<&str>) -> Result<ValueId> {
    let matrix = b.matrix(
        own.unwrap_or(if b.has(OUTPUT) { "output" } else { "token_embd" }),
        b.params.width,
        b.params.vocabulary,
        0,
    )?;
    let x = b.multiply(x, matrix, b.params.logit_scale)?;
    b.params.keys.factor("final_logit_softcapping")?.map_or(Ok(x), |cap| b.op(Op::SoftCap { x, cap }))
}

pub(crate) fn norm(b: &mut Builder<'_>, x: ValueId, stem: &str) -> Result<ValueId> {
    norm_groups(b, x, stem, b.params.width)
}

pub(crate) fn norm_groups(b: &mut Builder<'_>, x: ValueId, stem: &str, group: u32) -> Result<ValueId> {
    let name = b.name(stem, "weight");
    let Params { epsilon, blocks, zero_centered_mtp, .. } = *b.params;
    let gains = Some(b.table(&name, &[group], false)?);
    let scaled = b.op(Op::RmsNorm { x, group, gains, epsilon })?;
    if !zero_centered_mtp || in_block(&name).is_none_or(|(block, _)| block < blocks) {
        return Ok(scaled);
    }
    let plain = b.op(Op::RmsNorm { x, group, gains: None, epsilon })?;
    b.op(Op::Add { a: scaled, b: plain, scale: 1.0 })
}

pub(crate) fn residual(b: &mut Builder<'_>, x: ValueId, change: ValueId) -> Result<ValueId> {
    b.op(Op::Add { a: x, b: change, scale: b.params.residual_scale })
}

/// The first half of a block: `x + mix(norm(x))`, where `mix` is what lets tokens see each other.
pub(crate) fn mix_tokens(b: &mut Builder<'_>, x: ValueId, mix: Block) -> Result<ValueId> {
    let normed = norm(b, x, "attn_norm")?;
    let change = mix(b, normed)?;
    let x = residual(b, x, change)?;
    narrow_if_last(b, x)
}

/// After the last block has mixed its tokens none needs another, so only the rows whose logits are wanted go on.
pub(crate) fn narrow_if_last(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    if b.narrows { b.op(Op::Pick { x }) } else { Ok(x) }
}

/// Adds what a projector has for this block, which is zeros for text.
pub(crate) fn add_features(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let Some(layer) = b.layer.filter(|&layer| layer < b.options.images.taps) else { return Ok(x) };
    let features = b.fed(Side::Features(layer), Shape::floats(RowCount::Tokens, b.params.width))?;
    let features = narrow_if_last(b, features)?;
    b.op(Op::Add { a: x, b: features, scale: 1.0 })
}

/// The second half: `x + network(norm(x))`, with a dense network, or experts and perhaps a shared one.
pub(crate) fn feed_forward(b: &mut Builder<'_>, mut x: ValueId) -> Result<ValueId> {
    let normed = norm(b, x, b.params.ffn_norm)?;
    let leading = b.params.keys.get("leading_dense_block_count", Some(0), 0..=u32::MAX)?;
    if b.params.experts == 0 || b.layer.is_some_and(|layer| layer < leading) {
        let change = dense(b, normed).and_then(|parts| b.sum(parts))?;
        return residual(b, x, change);
    }
    // The router comes first, so that a GPU can run the shared expert while the host runs the others.
    let logits = b.project(normed, b.matrix("ffn_gate_inp", b.params.width, b.params.experts, 0)?, None)?;
    let choices = route(b, logits)?;
    let (gate, shared) = (shared_gate(b, normed)?, shared_expert(b, normed)?);
    let routed = experts(b, normed, choices)?;
    if let Some(parts) = shared {
        let change = b.sum(parts)?;
        let gated = |gate: ValueId| Op::Gate { gate, up: Some(change), activation: Activation::Sigmoid };
        let change = gate.map_or(Ok(change), |gate| b.op(gated(gate)))?;
        x = residual(b, x, change)?;
    }
    let scale = b.params.residual_scale * b.params.keys.factor("expert_weights_scale")?.unwrap_or(1.0);
    let routed = b.sum(routed)?;
    b.op(Op::Add { a: x, b: routed, scale })
}

/// The usual block: attention, then a feed-forward network.
pub(crate) fn transformer(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let x = mix_tokens(b, x, attention)?;
    feed_forward(b, x)
}

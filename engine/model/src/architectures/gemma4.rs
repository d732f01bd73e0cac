//! Gemma 4: Gemma 3 with two head sizes, normed values, a factor on each block, and perhaps experts beside the
//! dense network.

use plimsoll_backend_api::graph::{Activation, Op, ValueId};

use super::gemma3::{attend, normed_network};
use crate::blocks::{experts, norm, residual};
use crate::builder::Builder;
use crate::params::{MOST_HEADS, Params};
use crate::rope::Rope;
use crate::{Error, Result};

pub(super) fn tune(params: &mut Params<'_>) -> Result<()> {
    let keys = params.keys;
    for (key, what) in [
        ("embedding_length_per_layer_input", "per-layer embeddings"),
        ("attention.shared_kv_layers", "shared KV layers"),
    ] {
        if keys.get(key, Some(0), 0..=u32::MAX)? > 0 {
            return Err(Error::Feature(format!("Gemma 4 with {what}")));
        }
    }
    params.activation = Activation::Gelu;
    params.embedding_scale = (params.width as f32).sqrt();
    params.attention_scale = 1.0;
    params.normed_values = true;
    let head_size = keys.get("attention.key_length_swa", None, 2..=MOST_HEADS)?;
    let rotated = keys.get("rope.dimension_count_swa", Some(head_size), 2..=head_size)?;
    params.read_window(
        6,
        Some(head_size),
        Rope::plain(rotated, keys.factor("rope.freq_base_swa")?.unwrap_or(10_000.0)),
    )
}

pub(super) fn block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let x = attend(b, x)?;
    let change = if b.has(&b.name("ffn_gate_inp", "weight")) {
        both_networks(b, x)?
    } else {
        normed_network(b, x, "post_ffw_norm")?
    };
    let x = residual(b, x, change)?;
    let factor = b.optional_vector(&b.name("layer_output_scale", "weight"), 1, 0..1)?;
    factor.map_or(Ok(x), |factor| b.op(Op::Scale { x, factor }))
}

/// The router has a norm of its own, and sees the block's input and not the experts'.
fn both_networks(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let Params { width, epsilon, experts: count, .. } = *b.params;
    let dense = normed_network(b, x, "post_ffw_norm_1")?;
    let gains = Some(b.table(&b.name("ffn_gate_inp", "scale"), &[width], false)?);
    let seen = b.op(Op::RmsNorm { x, group: width, gains, epsilon })?;
    let logits = b.multiply(seen, b.matrix("ffn_gate_inp", width, count, 0)?, 1.0 / (width as f32).sqrt())?;
    let normed = norm(b, x, "pre_ffw_norm_2")?;
    let routed = experts(b, normed, logits)?;
    let routed = norm(b, routed, "post_ffw_norm_2")?;
    let sum = b.op(Op::Add { a: dense, b: routed, scale: 1.0 })?;
    norm(b, sum, "post_ffw_norm")
}

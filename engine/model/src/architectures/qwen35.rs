//! Qwen 3.5, dense or MoE: three Gated DeltaNet layers to each layer of gated attention.
//!
//! Its M-RoPE has sections for the axes of an image. For text they all hold the same position, which is plain RoPE.

use plimsoll_backend_api::graph::{Activation, Op, ValueId};

use super::{Architecture, DECODER};
use crate::Result;
use crate::blocks::{Gqa, attention_sublayer, ffn_sublayer, gated_delta_net};
use crate::builder::Builder;
use crate::params::Params;

pub(super) const QWEN35: Architecture =
    Architecture { configure, block, mtp_block: Some(attention_block), ..DECODER };

fn configure(params: &mut Params<'_>) -> Result<()> {
    params.ffn_norm = "post_attention_norm";
    Ok(())
}

/// Whether this block has Gated DeltaNet, and not attention.
pub(super) fn is_recurrent(b: &Builder<'_>) -> Result<bool> {
    let interval = b.params.keys.get("full_attention_interval", Some(4), 1..=u32::MAX)?;
    let layer = b.layer.unwrap_or(0);
    let stated = b.params.keys.flag_of_layer("attention.recurrent_layers", layer)?;
    Ok(stated.unwrap_or(!(layer + 1).is_multiple_of(interval)))
}

fn block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let x = attention_sublayer(b, x, if is_recurrent(b)? { gated_delta_net } else { gated_attention })?;
    ffn_sublayer(b, x)
}

pub(super) fn attention_block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let x = attention_sublayer(b, x, gated_attention)?;
    ffn_sublayer(b, x)
}

fn gated_attention(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    gated_heads(b, x, &Gqa::read(b)?)
}

/// The query projection gives each head a query, and then a sigmoid gate on that head's output.
pub(super) fn gated_heads(b: &mut Builder<'_>, x: ValueId, gqa: &Gqa<'_>) -> Result<ValueId> {
    let Gqa { key_size, value_size, .. } = *gqa;
    let group = key_size + value_size;
    let weights = gqa.qkv_weights(b, group)?;
    gqa.each_shard(b, |b, shard| {
        let [q_and_gate, k, v] = shard.project_all(b, x, &weights)?;
        let q = b.op(Op::Slice { x: q_and_gate, group, start: 0, len: key_size })?;
        let q = shard.norm_and_rope(b, q, "attn_q_norm")?;
        let k = shard.norm_and_rope(b, k, "attn_k_norm")?;
        let heads = shard.attend(b, [q, k, v])?;
        let gate = b.op(Op::Slice { x: q_and_gate, group, start: key_size, len: value_size })?;
        b.op(Op::Gate { gate, up: Some(heads), activation: Activation::Sigmoid })
    })
}

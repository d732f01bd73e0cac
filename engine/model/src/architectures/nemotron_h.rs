//! Nemotron-H, dense or MoE. A block is a single sublayer: Mamba-2, attention without positions, or an FFN with a
//! squared ReLU and no gate.

use plimsoll_backend_api::graph::{Activation, MAX_DIMENSION, ValueId};

use super::{Architecture, DECODER};
use crate::Result;
use crate::blocks::{
    attention, attention_sublayer, ffn, ffn_sublayer, mamba2, narrow_if_last, residual, rms_norm,
};
use crate::builder::Builder;
use crate::params::{MOST_HEADS, Params};

pub(super) const NEMOTRON_H: Architecture =
    Architecture { configure, block, mtp_block: Some(mtp_block), ..DECODER };

fn configure(params: &mut Params<'_>) -> Result<()> {
    params.rope = None;
    params.ffn_norm = "attn_norm";
    params.activation = Activation::SquaredRelu;
    params.gated_ffn = false;
    params.sigmoid_routing = true;
    params.normalized_routing = false;
    Ok(())
}

fn block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    if b.count("feed_forward_length", None, 0..=MAX_DIMENSION)? > 0 {
        let x = narrow_if_last(b, x)?;
        return ffn_sublayer(b, x);
    }
    let attends = b.count("attention.head_count_kv", None, 0..=MOST_HEADS)? > 0;
    attention_sublayer(b, x, if attends { attention } else { mamba2 })
}

/// Files keep its two sublayers in one block.
fn mtp_block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let x = attention_sublayer(b, x, attention)?;
    let normed = rms_norm(b, x, "post_attention_norm")?;
    let change = ffn(b, normed)?;
    residual(b, x, change)
}

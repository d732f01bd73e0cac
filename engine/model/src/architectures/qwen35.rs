//! Qwen 3.5, dense or with experts: three gated delta layers to each layer of gated attention.
//!
//! Its rope has sections for the axes of an image. For text they all hold the same position, which is plain rope.

use plimsoll_backend_api::graph::ValueId;

use crate::Result;
use crate::blocks::{attention, delta_rule, feed_forward, mix_tokens};
use crate::builder::Builder;
use crate::params::Params;

pub(super) fn tune(params: &mut Params<'_>) -> Result<()> {
    params.ffn_norm = "post_attention_norm";
    params.gated_attention = true;
    Ok(())
}

pub(super) fn block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let interval = b.params.keys.get("full_attention_interval", Some(4), 1..=u32::MAX)?;
    let layer = b.layer.unwrap_or(0);
    let recurs = b.params.keys.flag_of_layer("attention.recurrent_layers", layer)?;
    let attends = recurs.map_or((layer + 1).is_multiple_of(interval), |recurs| !recurs);
    let x = mix_tokens(b, x, if attends { attention } else { delta_rule })?;
    feed_forward(b, x)
}

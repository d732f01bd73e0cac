//! Llama and its kin, with a dense feed-forward network or Mixtral's experts.

use plimsoll_backend_api::graph::ValueId;

use crate::Result;
use crate::blocks::{attention, experts, feed_forward, narrow_if_last, norm, residual};
use crate::builder::Builder;

pub(crate) fn block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let x = attend(b, x)?;
    let normed = norm(b, x, "ffn_norm")?;
    let change = if b.params.experts > 0 {
        experts(b, normed)?
    } else {
        feed_forward(b, normed, "", b.params.hidden)?
    };
    residual(b, x, change)
}

/// The first half of a block.
pub(crate) fn attend(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let normed = norm(b, x, "attn_norm")?;
    let change = attention(b, normed)?;
    let x = residual(b, x, change)?;
    narrow_if_last(b, x)
}

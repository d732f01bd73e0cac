//! Granite's mixtures of experts: Llama's attention, routed experts, and sometimes one that every token uses.
//!
//! Its multipliers on embeddings, attention, residuals and logits are metadata that the shared blocks apply.

use plimsoll_backend_api::graph::ValueId;

use crate::blocks::{experts, feed_forward, norm, residual};
use crate::builder::Builder;
use crate::{Result, llama};

pub(crate) fn block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let mut x = llama::attend(b, x)?;
    let normed = norm(b, x, "ffn_norm")?;
    if b.params.shared_hidden > 0 {
        let shared = feed_forward(b, normed, "_shexp", b.params.shared_hidden)?;
        x = residual(b, x, shared)?;
    }
    let routed = experts(b, normed)?;
    residual(b, x, routed)
}

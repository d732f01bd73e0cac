//! LFM2: a layer with no KV heads has a gated convolution in place of attention.

use plimsoll_backend_api::graph::ValueId;

use crate::Result;
use crate::blocks::{attention, feed_forward, gated_convolution, mix_tokens};
use crate::builder::Builder;
use crate::params::{MOST_HEADS, Params};

pub(super) fn tune(params: &mut Params<'_>) -> Result<()> {
    params.output_norm = "token_embd_norm";
    params.read_uniform_window()
}

pub(super) fn block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let attends = b.count("attention.head_count_kv", None, 0..=MOST_HEADS)? > 0;
    let x = mix_tokens(b, x, if attends { attention } else { gated_convolution })?;
    feed_forward(b, x)
}

//! LFM2, dense or MoE: a layer with no KV heads has a gated short convolution in place of attention.

use plimsoll_backend_api::graph::ValueId;

use super::{Architecture, DECODER};
use crate::Result;
use crate::blocks::{attention, attention_sublayer, ffn_sublayer, gated_short_conv};
use crate::builder::Builder;
use crate::params::{MOST_HEADS, Params};

pub(super) const LFM2: Architecture = Architecture { configure, block, ..DECODER };

fn configure(params: &mut Params<'_>) -> Result<()> {
    params.output_norm = "token_embd_norm";
    params.sigmoid_routing = true;
    params.read_uniform_swa()
}

fn block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let attends = b.count("attention.head_count_kv", None, 0..=MOST_HEADS)? > 0;
    let x = attention_sublayer(b, x, if attends { attention } else { gated_short_conv })?;
    ffn_sublayer(b, x)
}

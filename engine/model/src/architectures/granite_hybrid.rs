//! Granite 4.0 H: Granite, where a layer with no KV heads has Mamba-2 in place of attention.

use plimsoll_backend_api::graph::ValueId;

use super::{Architecture, llama};
use crate::Result;
use crate::blocks::{attention, attention_sublayer, ffn_sublayer, mamba2};
use crate::builder::Builder;
use crate::params::MOST_HEADS;

pub(super) const GRANITE_HYBRID: Architecture = Architecture { block, ..llama::GRANITE };

fn block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let attends = b.count("attention.head_count_kv", None, 0..=MOST_HEADS)? > 0;
    let x = attention_sublayer(b, x, if attends { attention } else { mamba2 })?;
    ffn_sublayer(b, x)
}

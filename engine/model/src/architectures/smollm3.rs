//! SmolLM3: Llama, with no RoPE in every fourth layer (NoPE).

use plimsoll_backend_api::graph::ValueId;

use super::{Architecture, DECODER, llama};
use crate::Result;
use crate::blocks::{Gqa, attention_sublayer, ffn_sublayer};
use crate::builder::Builder;

pub(super) const SMOLLM3: Architecture = Architecture { configure: llama::configure, block, ..DECODER };

const NOPE_PERIOD: u32 = 4;

fn block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let x = attention_sublayer(b, x, |b, x| {
        let has_rope = b.layer.is_none_or(|layer| !(layer + 1).is_multiple_of(NOPE_PERIOD));
        Gqa::read(b)?.with_rope_pattern(b, has_rope)?.attention(b, x)
    })?;
    ffn_sublayer(b, x)
}

//! Gemma 3: five windowed layers to each full one, GELU, and a norm after each half of a block as well as before.

use plimsoll_backend_api::graph::{Activation, ValueId};

use crate::Result;
use crate::blocks::{attention, dense, mix_tokens, norm, residual};
use crate::builder::Builder;
use crate::params::{MOST_HEADS, Params};
use crate::rope::Rope;

/// The 27B model, which no key tells from the others, scales its scores by another head size.
const BLOCKS_OF_27B: u32 = 62;

pub(super) fn tune(params: &mut Params<'_>) -> Result<()> {
    params.activation = Activation::Gelu;
    params.embedding_scale = (params.width as f32).sqrt();
    if params.blocks == BLOCKS_OF_27B {
        let heads = params.keys.of_layer("attention.head_count", 0, None, 1..=MOST_HEADS)?;
        params.attention_scale = (heads as f32 / params.width as f32).sqrt();
    }
    let base = params.keys.factor("rope.freq_base_swa")?.unwrap_or(10_000.0);
    params.read_window(6, None, Some(Rope::plain(params.key_size, base)))
}

pub(super) fn block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let x = attend(b, x)?;
    let change = normed_network(b, x)?;
    residual(b, x, change)
}

/// The first half of a block.
pub(super) fn attend(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    mix_tokens(b, x, |b, x| attention(b, x).and_then(|change| norm(b, change, "post_attention_norm")))
}

/// The dense network between its norms.
pub(super) fn normed_network(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let normed = norm(b, x, "ffn_norm")?;
    let change = dense(b, normed).and_then(|parts| b.sum(parts))?;
    norm(b, change, "post_ffw_norm")
}

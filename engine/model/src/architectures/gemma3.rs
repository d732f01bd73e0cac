//! Gemma 3: five SWA layers to each full one, GeGLU, and an RMSNorm after each sublayer as well as before it.
//!
//! EmbeddingGemma is the same with no causal mask.

use plimsoll_backend_api::graph::{Activation, ValueId};

use super::{Architecture, DECODER};
use crate::blocks::{attention, attention_sublayer, dense_ffn, residual, rms_norm};
use crate::builder::Builder;
use crate::params::{MOST_HEADS, Params};
use crate::rope::Rope;
use crate::{Result, Task};

pub(super) const GEMMA3: Architecture = Architecture { configure, block, ..DECODER };
pub(super) const GEMMA_EMBEDDING: Architecture = Architecture { task: Task::Encoder, ..GEMMA3 };

/// The 27B model, which no key tells from the others, scales its scores by another head size.
const BLOCKS_OF_27B: u32 = 62;

fn configure(params: &mut Params<'_>) -> Result<()> {
    configure_scales(params, BLOCKS_OF_27B)?;
    let base = params.keys.factor("rope.freq_base_swa")?.unwrap_or(10_000.0);
    params.read_swa(6, None, Some(Rope::plain(params.key_size, base)))
}

/// GeGLU, and the scales of the embeddings and of the scores.
pub(super) fn configure_scales(params: &mut Params<'_>, blocks_of_27b: u32) -> Result<()> {
    params.activation = Activation::Gelu;
    params.embedding_scale = (params.width as f32).sqrt();
    if params.blocks == blocks_of_27b {
        let heads = params.keys.of_layer("attention.head_count", 0, None, 1..=MOST_HEADS)?;
        params.attention_scale = (heads as f32 / params.width as f32).sqrt();
    }
    Ok(())
}

fn block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let x = attention_sublayer(b, x, |b, x| {
        let change = attention(b, x)?;
        rms_norm(b, change, "post_attention_norm")
    })?;
    let change = normed_ffn(b, x)?;
    residual(b, x, change)
}

/// The dense FFN between its pre-norm and its post-norm.
pub(super) fn normed_ffn(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let normed = rms_norm(b, x, "ffn_norm")?;
    let change = dense_ffn(b, normed).and_then(|parts| b.sum(parts))?;
    rms_norm(b, change, "post_ffw_norm")
}

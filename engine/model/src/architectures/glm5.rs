//! GLM 5: MLA over the positions that an indexer chooses (DeepSeek sparse attention). A block may use the choice of an
//! earlier one.
//!
//! GLM 5.3 Flash has that in one block of a few, without RoPE and by blocks of positions. The others have Kimi delta
//! attention, and all lie between hyper-connections.

use plimsoll_backend_api::PAGE_TOKENS;
use plimsoll_backend_api::graph::{Op, ValueId};

use super::{Architecture, DECODER, Outputs, deepseek2};
use crate::blocks::{
    Compressor, Indexer, Selection, apply_rope, attention_sublayer, decoder_head, ffn_sublayer,
    kimi_delta_attention, mla, streams,
};
use crate::builder::Builder;
use crate::params::{Glu, MOST_HEADS, Params};
use crate::{Error, Result, Side, unread};

pub(super) const GLM_DSA: Architecture =
    Architecture { configure, block: plain_block, mtp_block: Some(plain_block), is_spare, ..DECODER };

pub(super) const GLM5_NEXT: Architecture = Architecture { configure: configure_next, block, head, ..GLM_DSA };

fn configure(params: &mut Params<'_>) -> Result<()> {
    deepseek2::configure(params)?;
    params.sigmoid_routing = true;
    Ok(())
}

fn configure_next(params: &mut Params<'_>) -> Result<()> {
    params.glu = Glu::Clamped;
    configure(params)
}

fn is_spare(params: &Params<'_>, name: &str) -> bool {
    match unread::in_block(name) {
        Some((layer, stem))
            if stem.starts_with("indexer") && has_indexer(params, layer).is_ok_and(|own| !own) =>
        {
            true
        }
        _ => deepseek2::is_spare(params, name),
    }
}

/// Whether a block chooses its own positions.
fn has_indexer(params: &Params<'_>, layer: u32) -> Result<bool> {
    // GLM 5.2's first files do not state its pattern. It is the first with a context of a million tokens.
    let is_unstated = params.keys.architecture == "glm-dsa" && params.trained_context >= 1 << 20;
    let usual = !is_unstated || layer < 2 || layer % 4 == 2;
    if layer >= params.blocks {
        return Ok(block_size(params)? == 1);
    }
    Ok(params.keys.flag_of_layer("attention.indexer.types", layer)?.unwrap_or(usual))
}

/// The positions that an indexer chooses together.
fn block_size(params: &Params<'_>) -> Result<u32> {
    const KEY: &str = "attention.indexer.kpool";
    Indexer::stride(params, KEY, params.keys.get(KEY, Some(1), 1..=PAGE_TOKENS)?)
}

fn plain_block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let x = attention_sublayer(b, x, sparse_mla)?;
    ffn_sublayer(b, x)
}

fn block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let attends = b.count("attention.head_count_kv", None, 0..=MOST_HEADS)? > 0;
    streams::mhc_block(b, x, if attends { sparse_mla } else { kimi_delta_attention })
}

fn head(b: &mut Builder<'_>, x: ValueId) -> Result<Outputs> {
    let x = streams::mean(b, x)?;
    decoder_head(b, x)
}

fn sparse_mla(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let params = b.params;
    let layer = b.layer.unwrap_or(0);
    let block = block_size(params)?;
    let tail = params.keys.find("attention.indexer.kpool_select_tail")?.unwrap_or(true);
    mla(b, x, |b, low| {
        let blocks = if has_indexer(params, layer)? {
            let own = select(b, x, low, block)?;
            if (layer..params.blocks).any(|later| has_indexer(params, later).is_ok_and(|own| !own)) {
                b.give(Side::Selection, own);
            }
            own
        } else if layer >= params.blocks {
            // The MTP block goes back a few positions at every step, which pooled keys cannot. It reads them all.
            return Ok(None);
        } else {
            let no_source =
                || Error::Feature(format!("block {layer}, which has no earlier indexer to follow,"));
            b.take(Side::Selection)?.ok_or_else(no_source)?
        };
        Ok(Some(Selection { blocks, block, tail }))
    })
}

/// The reference rotates queries and keys by a Hadamard matrix before it quantizes them, which changes no score.
fn select(b: &mut Builder<'_>, x: ValueId, low: ValueId, stride: u32) -> Result<ValueId> {
    let indexer @ Indexer { size, .. } = Indexer::read(b, stride)?;
    let rope = b.params.rope.as_ref();
    let (q, weights) = indexer.queries(b, x, low)?;
    let q = apply_rope(b, q, size, rope, None)?;
    let k = b.linear(x, "indexer.attn_k", size)?;
    let gains = b.floats(&b.name("indexer.k_norm", "weight"), [size, 1])?;
    let bias = Some(b.floats(&b.name("indexer.k_norm", "bias"), [size, 1])?);
    let epsilon = b.params.keys.get("attention.layer_norm_epsilon", Some(1e-6), 0.0..=1.0)?;
    let k = b.op(Op::LayerNorm { x: k, gains, bias, epsilon })?;
    let mut k = apply_rope(b, k, size, rope, None)?;
    if stride > 1 {
        let gates = b.linear(x, "indexer_compressor_gate", size)?;
        k = Compressor { stride, overlap: false }.pool(b, k, Some(gates), Some("indexer_compressor_ape"))?;
    }
    let keys = indexer.cache(b, stride, None)?;
    b.op(indexer.op((q, weights), k, keys))
}

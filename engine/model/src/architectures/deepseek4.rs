//! DeepSeek V4: hyper-connections around compressed attention and experts. A block attends to a window, and perhaps
//! to an indexer's choice of entries for 4 tokens each, or to all entries for 128.

use plimsoll_backend_api::graph::ValueId;

use super::{Architecture, DECODER, Outputs};
use crate::blocks::{CompressedAttention, Compressor, Indexer, decoder_head, streams};
use crate::builder::Builder;
use crate::params::{Glu, Params, Swa};
use crate::{Error, Result, unread};

pub(super) const DEEPSEEK4: Architecture = Architecture { configure, block, head, is_spare, ..DECODER };

pub(super) fn configure(params: &mut Params<'_>) -> Result<()> {
    let keys = params.keys;
    // A file without its MTP block still states it, and does not count it among the blocks.
    if !params.has_mtp_tensors {
        params.blocks += keys.get("nextn_predict_layers", Some(0), 0..=u32::MAX)?;
    }
    params.rope_neox = false;
    params.takes_images = false;
    params.glu = Glu::Clamped;
    params.softplus_routing = true;
    let window = keys.get("attention.sliding_window", None, 1..=u32::MAX)?;
    params.swa =
        Some(Swa { window, layers: vec![true; params.blocks as usize], head_size: None, rope: None });
    Ok(())
}

/// A second routing bias is for the tokens of images.
pub(super) fn is_spare(params: &Params<'_>, name: &str) -> bool {
    matches!(unread::in_block(name), Some((_, "exp_probs_b_vl")))
        || (!unread::is_rope_factors(name) && unread::is_spare(params, name))
}

fn block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    streams::mhc_block(b, x, attention)
}

fn head(b: &mut Builder<'_>, x: ValueId) -> Result<Outputs> {
    let weights = streams::mhc_weights(b, x, "output_hc", false)?;
    let x = streams::blend(b, x, Some(weights), 1, 1.0)?;
    decoder_head(b, x)
}

fn attention(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let indexer = Indexer::read(b, 1)?;
    let attention = CompressedAttention::start(b, x, true)?;
    let compressor = match attention.stride {
        0 => return attention.finish(b, None, None, None),
        stride @ (4 | 128) => Compressor { stride, overlap: stride == 4 },
        other => return Err(Error::Feature(format!("a compression ratio of {other}"))),
    };
    let entries = compressor.entries(b, x, "attn_compressor", b.params.key_size)?;
    let entries = attention.rotate_entries(b, entries)?;
    let mut selection = None;
    if compressor.overlap {
        let k = compressor.entries(b, x, "indexer_compressor", indexer.size)?;
        let k = attention.rotate_entries(b, k)?;
        let (q, weights) = indexer.queries(b, x, attention.low)?;
        let q = attention.rotate(b, q, indexer.size)?;
        let keys = indexer.cache(b, compressor.stride, None)?;
        selection = Some(b.op(indexer.op((q, weights), k, keys))?);
    }
    attention.finish(b, Some(entries), selection, None)
}

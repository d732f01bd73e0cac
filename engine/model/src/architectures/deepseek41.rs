//! DeepSeek V4.1: V4, where a few blocks make the compressed entries and the selections for all that follow them. Some
//! add n-gram embeddings (Engram), and each sublayer reads its streams by the weights that the one before it made.

use plimsoll_backend_api::graph::{MAX_SELECTED, Op, ValueId};

use super::{Architecture, deepseek4};
use crate::blocks::{
    CompressedAttention, Compressor, Indexer, decoder_head, ffn, grouped_rms_norm, narrow_if_last, ngrams,
    rms_norm, rms_norm_groups, streams,
};
use crate::builder::Builder;
use crate::params::{MOST_HEADS, Params};
use crate::{Error, Result, Side};

pub(super) const DEEPSEEK41: Architecture =
    Architecture { configure, block, head: decoder_head, ..deepseek4::DEEPSEEK4 };

/// The blocks that make entries, each of which takes two ids of shared caches.
const MOST_SOURCES: usize = 15;

fn configure(params: &mut Params<'_>) -> Result<()> {
    let keys = params.keys;
    keys.get("hash_layer_count", Some(0), 0..=0u32)?;
    if keys.find("hyper_connection.single_pass")? == Some(false) {
        return Err(keys.wrong("hyper_connection.single_pass", false, "true".into()));
    }
    deepseek4::configure(params)
}

fn block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let layer = b.layer.unwrap_or(0);
    let mut x = streams::widen(b, x)?;
    if let Some(embeddings) = ngrams::embeddings(b)? {
        x = add_engram(b, x, embeddings)?;
    }
    let earlier = b.take(Side::ReadWeights(layer % 2))?;
    let weights = streams::mhc_weights(b, x, "hc_attn", true)?;
    let read = match earlier {
        Some(_) => streams::blend(b, x, earlier, 1, 1.0)?,
        None => b.columns(x, 0..b.params.width)?,
    };
    let normed = rms_norm(b, read, "attn_norm")?;
    let change = attention(b, normed)?;
    let x = streams::mhc_write(b, x, change, weights)?;

    let x = narrow_if_last(b, x)?;
    let earlier = narrow_if_last(b, weights)?;
    let weights = streams::mhc_weights(b, x, "hc_ffn", true)?;
    let read = streams::blend(b, x, Some(earlier), 1, 1.0)?;
    let normed = rms_norm(b, read, "ffn_norm")?;
    let change = ffn(b, normed)?;
    let x = streams::mhc_write(b, x, change, weights)?;
    if layer + 1 == b.params.blocks {
        return streams::blend(b, x, Some(weights), 1, 1.0);
    }
    b.give(Side::ReadWeights((layer + 1) % 2), weights);
    Ok(x)
}

fn add_engram(b: &mut Builder<'_>, x: ValueId, embeddings: ValueId) -> Result<ValueId> {
    let Params { width, epsilon, .. } = *b.params;
    let all = b.shape(x).width;
    let weights = b.matrix("engram_kv", b.shape(embeddings).width, all + width, 0)?;
    let key = b.project(embeddings, weights.rows(&(0..all), 1), None)?;
    let value = b.project(embeddings, weights.rows(&(all..all + width), 1), None)?;
    let key = b.op(Op::RmsNorm { x: key, group: width, gains: None, epsilon })?;
    let query = grouped_rms_norm(b, x, "engram_gate", width)?;
    let change = ngrams::gated(b, [query, key, value])?;
    b.op(Op::Add { a: x, b: change, scale: 1.0 })
}

/// The blocks that `key` lists, up to this one.
fn sources(b: &Builder<'_>, key: &str) -> Result<Vec<u32>> {
    let mut sources: Vec<u32> = b.params.keys.list(key)?;
    sources.retain(|&source| Some(source) <= b.layer);
    sources.sort_unstable();
    Ok(sources)
}

fn attention(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let layer = b.layer.unwrap_or(0);
    let indexer = Indexer::read(b, 1)?;
    let attention @ CompressedAttention { stride, .. } = CompressedAttention::start(b, x, false)?;
    let of_entries = sources(b, "attention.kv_source_layers")?;
    let of_selections = sources(b, "attention.indexer.source_layers")?;
    if stride == 0 {
        return attention.finish(b, None, None, None);
    }
    let no_source = || {
        Error::Feature(format!("block {layer}, which has no source of entries and selections of its ratio,"))
    };
    let (Some(&source), Some(&selector)) = (of_entries.last(), of_selections.last()) else {
        return Err(no_source());
    };
    if selector < source
        || CompressedAttention::stride(b.params, source)? != stride
        || of_entries.len() > MOST_SOURCES
    {
        return Err(no_source());
    }
    let shared = 2 * of_entries.len() as u8;

    let mut own_keys = None;
    let entries = if source == layer {
        let latent =
            Compressor { stride, overlap: false }.entries(b, x, "attn_compressor", b.params.key_size)?;
        let k = b.linear(latent, "indexer.attn_k", indexer.size)?;
        let k = rms_norm_groups(b, k, "indexer.k_norm", indexer.size)?;
        let k = attention.rotate_entries(b, k)?;
        let entries = attention.rotate_entries(b, latent)?;
        b.give(Side::IndexKeys, k);
        b.give(Side::Entries, entries);
        own_keys = Some(k);
        entries
    } else {
        b.take(Side::Entries)?.ok_or_else(no_source)?
    };
    let selection = if selector == layer {
        let k = own_keys.map_or_else(|| b.take(Side::IndexKeys)?.ok_or_else(no_source), Ok)?;
        let (q, weights) = indexer.queries(b, x, attention.low)?;
        let q = attention.rotate(b, q, indexer.size)?;
        let keys = indexer.cache(b, stride, Some(shared + 1))?;
        let op = with_candidates(b, indexer.op((q, weights), k, keys), stride)?;
        b.op(op).inspect(|&selection| b.give(Side::Selection, selection))?
    } else {
        b.take(Side::Selection)?.ok_or_else(no_source)?
    };
    attention.finish(b, Some(entries), Some(selection), Some(shared))
}

/// One indexer also chooses the best blocks of entries, and the later ones look only in those.
fn with_candidates(b: &mut Builder<'_>, mut op: Op, stride: u32) -> Result<Op> {
    const SOURCE: &str = "attention.indexer.candidate_source_layer";
    let keys = b.params.keys;
    let layer = b.layer.unwrap_or(0);
    let source = keys.get(SOURCE, Some(-1), -1..=b.params.blocks as i32 - 1)?;
    let size =
        keys.get("attention.indexer.candidate_block_size", Some(0), u32::from(source >= 0)..=MOST_HEADS)?;
    let chosen =
        keys.get("attention.indexer.candidate_top_k_blocks", Some(0), u32::from(source >= 0)..=MAX_SELECTED)?;
    let Some(source) = u32::try_from(source).ok().filter(|&source| source <= layer) else { return Ok(op) };
    if source == layer {
        let mut of_blocks = op.clone();
        if let Op::Index { count, block, .. } = &mut of_blocks {
            *count = chosen;
            *block = Some(size);
        }
        b.op(of_blocks).map(|blocks| b.give(Side::Candidates, blocks))?;
    } else if let Op::Index { candidates, candidate_block, .. } = &mut op {
        let is_alike = CompressedAttention::stride(b.params, source)? == stride;
        let expected =
            || keys.wrong(SOURCE, source, format!("a block with an indexer of the ratio {stride}"));
        *candidates = Some(b.take(Side::Candidates)?.filter(|_| is_alike).ok_or_else(expected)?);
        *candidate_block = size;
    }
    Ok(op)
}

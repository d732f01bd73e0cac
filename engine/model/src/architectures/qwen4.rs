//! Qwen 3.8 Flash Next: Qwen 3.5's layers between gated hyper-connections. Its attention is sparse, by blocks of a few
//! positions, and one block adds n-gram embeddings.

use plimsoll_backend_api::PAGE_TOKENS;
use plimsoll_backend_api::graph::{Activation, Op, ValueId};

use super::qwen35::{gated_heads, is_recurrent};
use super::{Architecture, DECODER, Outputs};
use crate::blocks::{
    Compressor, Convolution, Gqa, Indexer, Selection, apply_rope, at_block_start, delta_net, ffn,
    grouped_rms_norm, narrow_if_last, ngrams, normed_head, rms_norm_groups, streams,
};
use crate::builder::Builder;
use crate::{Result, unread};

pub(super) const QWEN4: Architecture = Architecture { block, head, is_spare, ..DECODER };

/// A block with dense attention may have an indexer's weights too.
fn is_spare(params: &crate::params::Params<'_>, name: &str) -> bool {
    let is_dense = |layer| params.keys.of_layer(RATIOS, layer, Some(0), 0..=0).is_ok();
    matches!(unread::in_block(name), Some((layer, "indexer")) if is_dense(layer))
        || unread::is_spare(params, name)
}

const RATIOS: &str = "attention.compress_ratios";

fn block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let mut x = streams::widen(b, x)?;
    if let Some(embeddings) = ngrams::embeddings(b)? {
        x = add_ngrams(b, x, embeddings)?;
    }
    let mixer = if is_recurrent(b)? {
        |b: &mut Builder<'_>, x| delta_net(b, x, Activation::Sigmoid)
    } else {
        attention
    };
    let x = streams::gated_sublayer(b, x, "hc_attn", mixer)?;
    let x = narrow_if_last(b, x)?;
    streams::gated_sublayer(b, x, "hc_ffn", ffn)
}

/// The last reading of the streams stands for the final norm.
fn head(b: &mut Builder<'_>, x: ValueId) -> Result<Outputs> {
    let (normed, _) = streams::gated_read(b, x, "output_hc", false)?;
    normed_head(b, normed)
}

/// The gated embeddings are added, and so is a dilated convolution of them.
fn add_ngrams(b: &mut Builder<'_>, x: ValueId, embeddings: ValueId) -> Result<ValueId> {
    let width = b.params.width;
    let all = b.shape(x).width;
    let key = b.linear(embeddings, "ple_key", all)?;
    let value = b.linear(embeddings, "ple_value", width)?;
    let key = grouped_rms_norm(b, key, "ple_norm_key", width)?;
    let query = grouped_rms_norm(b, x, "ple_norm_query", width)?;
    let gated = ngrams::gated(b, [query, key, value])?;
    let normed = grouped_rms_norm(b, gated, "ple_norm_conv", width)?;
    let mut convolution = Convolution::read(b, "ple_conv1d", "ple.conv_kernel", all)?;
    convolution.dilation = ngrams::longest(b.params)?;
    let convolved = convolution.activated(b, normed, 0)?;
    let change = b.op(Op::Add { a: gated, b: convolved, scale: 1.0 })?;
    b.op(Op::Add { a: x, b: change, scale: 1.0 })
}

fn attention(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let mut gqa = Gqa::read(b)?;
    let block = Indexer::stride(b.params, RATIOS, b.count(RATIOS, Some(0), 0..=PAGE_TOKENS)?)?;
    let indexer = Indexer::read(b, block.max(1))?;
    if block > 0 {
        gqa.selection = Some(Selection { blocks: select(b, x, indexer, block)?, block, tail: true });
    }
    gated_heads(b, x, &gqa)
}

/// A block's key is the mean of its tokens' keys, normed, and rotated to its first position.
fn select(b: &mut Builder<'_>, x: ValueId, indexer: Indexer, stride: u32) -> Result<ValueId> {
    let Indexer { heads, size, .. } = indexer;
    let rope = b.params.rope.as_ref();
    let q = b.linear(x, "indexer.q_proj", heads * size)?;
    let k = b.linear(x, "indexer.k_proj", size)?;
    let q = rms_norm_groups(b, q, "indexer.q_norm", size)?;
    let q = apply_rope(b, q, size, rope, None)?;
    let k = Compressor { stride, overlap: false }.pool(b, k, None, None)?;
    let k = rms_norm_groups(b, k, "indexer.k_norm", size)?;
    let k = rope.map_or(Ok(k), |rope| at_block_start(b, k, rope, stride))?;
    let keys = indexer.cache(b, stride, None)?;
    b.op(indexer.op((q, None), k, keys))
}

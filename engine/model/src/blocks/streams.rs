//! Hyper-connections: the residual stream is several streams side by side. A sublayer reads a weighted sum of them, and
//! writes its result to each with a weight.

use plimsoll_backend_api::graph::{Activation, Op, ValueId};

use super::{grouped_rms_norm, narrow_if_last, rms_norm};
use crate::Result;
use crate::builder::Builder;

pub(crate) fn count(b: &Builder<'_>) -> Result<u32> {
    b.params.keys.get("hyper_connection.count", None, 2..=8)
}

/// `scale` times the sums of the streams of `a`, by `weights` or else all alike, into `streams` streams.
pub(crate) fn blend(
    b: &mut Builder<'_>,
    a: ValueId,
    weights: Option<ValueId>,
    streams: u32,
    scale: f32,
) -> Result<ValueId> {
    b.op(Op::Blend { a, b: None, width: b.params.width, weights, first: 0, streams, scale })
}

/// The first block makes each stream a copy of the embedding. So an image's embeddings can take that one's place.
pub(crate) fn widen(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    if b.shape(x).width == b.params.width { blend(b, x, None, count(b)?, 1.0) } else { Ok(x) }
}

pub(crate) fn mean(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    blend(b, x, None, 1, 1.0 / count(b)? as f32)
}

/// The weights of manifold-constrained hyper-connections (mHC), by the tensors whose names start with `stem`. Unless it
/// `writes`, they are only those to read by.
pub(crate) fn mhc_weights(b: &mut Builder<'_>, x: ValueId, stem: &str, writes: bool) -> Result<ValueId> {
    let keys = b.params.keys;
    let streams = count(b)?;
    let (parts, width) = if writes { (3, (2 + streams) * streams) } else { (1, streams) };
    let normed = b.op(Op::RmsNorm { x, group: b.shape(x).width, gains: None, epsilon: b.params.epsilon })?;
    let x = b.linear(normed, &format!("{stem}_fn"), width)?;
    let scales = b.floats(&b.name(&format!("{stem}_scale"), "weight"), [parts, 1])?;
    let biases = b.floats(&b.name(&format!("{stem}_base"), "weight"), [width, 1])?;
    let iterations = keys.get("hyper_connection.sinkhorn_iterations", None, 1..=256)?;
    let epsilon = keys.get("hyper_connection.epsilon", None, 0.0..=1.0)?;
    b.op(Op::HyperWeights { x, scales, biases, streams, iterations, epsilon })
}

/// Mixes the streams of `x`, and adds `change` to them, by [`mhc_weights`].
pub(crate) fn mhc_write(
    b: &mut Builder<'_>,
    x: ValueId,
    change: ValueId,
    weights: ValueId,
) -> Result<ValueId> {
    let streams = count(b)?;
    let width = b.params.width;
    b.op(Op::Blend {
        a: change,
        b: Some(x),
        width,
        weights: Some(weights),
        first: streams,
        streams,
        scale: 1.0,
    })
}

/// A block of mHC: `mixer` and then the FFN, each after its norm.
pub(crate) fn mhc_block(b: &mut Builder<'_>, x: ValueId, mixer: crate::Block) -> Result<ValueId> {
    let sublayer = |b: &mut Builder<'_>, x: ValueId, [stem, norm]: [&str; 2], body: crate::Block| {
        let weights = mhc_weights(b, x, stem, true)?;
        let read = blend(b, x, Some(weights), 1, 1.0)?;
        let normed = rms_norm(b, read, norm)?;
        let change = body(b, normed)?;
        mhc_write(b, x, change, weights)
    };
    let x = widen(b, x)?;
    let x = sublayer(b, x, ["hc_attn", "attn_norm"], mixer)?;
    let x = narrow_if_last(b, x)?;
    sublayer(b, x, ["hc_ffn", "ffn_norm"], super::ffn)
}

/// Gated hyper-connections read the mean of the normed streams, each value through a low-rank gate. With `writes`, this
/// also gives the logits of the weights to write by.
pub(crate) fn gated_read(
    b: &mut Builder<'_>,
    x: ValueId,
    stem: &str,
    writes: bool,
) -> Result<(ValueId, Option<ValueId>)> {
    let streams = count(b)?;
    let all = b.shape(x).width;
    let scale = 1.0 / streams as f32;
    let rank = b.params.keys.get("hyper_connection.low_rank", None, 1..=all)?;
    let [down, inject, fused] = ["down", "inject", "down_inject"].map(|part| format!("{stem}_{part}"));
    let normed = grouped_rms_norm(b, x, &format!("{stem}_norm"), b.params.width)?;
    let (down, inject) = if writes {
        let [down, inject] = b.matrices(&fused, [(&down, rank), (&inject, streams)], all, 0)?;
        (down, Some(inject))
    } else {
        (b.matrix(&down, all, rank, 0)?, None)
    };
    let gate = b.project_scaled(normed, down, scale)?;
    let logits = inject.map(|inject| b.project_scaled(normed, inject, scale)).transpose()?;
    let low = b.op(Op::Gate { gate, up: None, activation: Activation::Silu })?;
    let gate = b.linear(low, &format!("{stem}_up"), all)?;
    let gated = b.op(Op::Gate { gate, up: Some(normed), activation: Activation::Sigmoid })?;
    Ok((mean(b, gated)?, logits))
}

/// A sublayer between gated hyper-connections. It needs no norm of its own.
pub(crate) fn gated_sublayer(
    b: &mut Builder<'_>,
    x: ValueId,
    stem: &str,
    body: crate::Block,
) -> Result<ValueId> {
    let (read, logits) = gated_read(b, x, stem, true)?;
    let change = body(b, read)?;
    let weights =
        logits.map(|gate| b.op(Op::Gate { gate, up: None, activation: Activation::Sigmoid })).transpose()?;
    let spread = blend(b, change, weights, count(b)?, 2.0)?;
    b.op(Op::Add { a: x, b: spread, scale: 1.0 })
}

//! Inkling 2: attention with a learned relative position bias in place of RoPE, and short convolutions on its keys, its
//! values and each sublayer's result. Tensor parallelism splits only its experts.
//!
//! It has attention residuals. Every few blocks the residual stream is set aside and starts afresh, and each sublayer
//! attends to those and to the present one. So a block is given the present stream, and after it the others, normed.

use plimsoll_backend_api::graph::{Activation, Cache, Op, ValueId};

use super::{Architecture, DECODER, Outputs};
use crate::blocks::{Convolution, Gqa, decoder_head, ffn, narrow_if_last, rms_norm, token_embeddings};
use crate::builder::Builder;
use crate::params::{Glu, MOST_HEADS, Params};
use crate::{Derived, Result, Side, Source};

pub(super) const INKLING2: Architecture = Architecture { configure, input, block, head, ..DECODER };

fn configure(params: &mut Params<'_>) -> Result<()> {
    let keys = params.keys;
    let unpadded = keys.get("vocab_size_unpadded", None, 1..=params.vocabulary)?;
    params.padding = params.vocabulary - unpadded;
    params.vocabulary = unpadded;
    params.rope = None;
    params.takes_images = false;
    params.sigmoid_routing = true;
    params.glu =
        Glu::Soft([bound(params, "activation.situ_beta")?, bound(params, "activation.situ_linear_beta")?]);
    let head_size = keys.get("attention.key_length_swa", Some(params.key_size), 2..=MOST_HEADS)?;
    params.read_swa(0, Some(head_size), None)
}

fn bound(params: &Params<'_>, key: &str) -> Result<f32> {
    params.keys.get(key, None, 1e-6..=1e12)
}

fn input(b: &mut Builder<'_>) -> Result<ValueId> {
    let x = token_embeddings(b)?;
    rms_norm(b, x, "token_embd_norm")
}

/// The present stream, and those that were set aside.
fn unpack(b: &mut Builder<'_>, x: ValueId) -> Result<(ValueId, Option<ValueId>)> {
    let [width, all] = [b.params.width, b.shape(x).width];
    if all == width { Ok((x, None)) } else { Ok((b.columns(x, 0..width)?, Some(b.columns(x, width..all)?))) }
}

/// The present stream, normed, before those that were set aside.
fn all_streams(b: &mut Builder<'_>, x: ValueId, aside: Option<ValueId>) -> Result<ValueId> {
    let normed = b.op(Op::RmsNorm { x, group: b.params.width, gains: None, epsilon: 1e-6 })?;
    aside.map_or(Ok(normed), |aside| b.op(Op::Join { a: normed, b: aside, groups: 1 }))
}

/// What `count` queries make of all the streams.
fn read(b: &mut Builder<'_>, x: ValueId, stem: &str, count: u32) -> Result<ValueId> {
    let width = b.params.width;
    let queries = b.floats(&b.name(stem, "weight"), [width, count])?;
    b.op(Op::StreamAttention { x, queries, scale: 1.0 / (width as f32).sqrt() })
}

fn block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let width = b.params.width;
    let layer = b.layer.unwrap_or(0);
    let (x, aside) = unpack(b, x)?;
    let all = all_streams(b, x, aside)?;
    // Full attention reads the streams apart for its queries, its keys and its values.
    let is_swa = b.params.swa_of(layer).is_some();
    let norms: &[&str] =
        if is_swa { &["attn_norm"] } else { &["attn_q_inp_norm", "attn_k_inp_norm", "attn_v_inp_norm"] };
    let mixed = (layer > 0).then(|| read(b, all, "attn_res_query", norms.len() as u32)).transpose()?;
    let mut inputs = Vec::new();
    for (index, norm) in (0..).zip(norms) {
        let own = mixed.map_or(Ok(x), |mixed| b.columns(mixed, index * width..(index + 1) * width))?;
        inputs.push(rms_norm(b, own, norm)?);
    }
    let change = attention(b, [0, 1, 2].map(|index| inputs[index % inputs.len()]))?;
    let change = convolve(b, change, "attn_post_conv", None)?;
    let restarts = layer.is_multiple_of(b.params.keys.get("attn_res.block_size", None, 1..=u32::MAX)?);
    let (x, aside) = if restarts {
        (change, all)
    } else {
        (b.op(Op::Add { a: x, b: change, scale: 1.0 })?, aside.unwrap_or(all))
    };

    let all = all_streams(b, x, Some(aside))?;
    let mixed = read(b, all, "ffn_res_query", 1)?;
    let normed = rms_norm(b, mixed, "ffn_norm")?;
    let change = ffn(b, normed)?;
    let change = convolve(b, change, "ffn_post_conv", None)?;
    let x = b.op(Op::Add { a: x, b: change, scale: 1.0 })?;
    let x = b.op(Op::Join { a: x, b: aside, groups: 1 })?;
    narrow_if_last(b, x)
}

fn head(b: &mut Builder<'_>, x: ValueId) -> Result<Outputs> {
    let (x, aside) = unpack(b, x)?;
    let all = all_streams(b, x, aside)?;
    let x = read(b, all, "output_res_query", 1)?;
    decoder_head(b, x)
}

/// Adds a convolution of `x` to it, and scales the sum by its number of terms. `dynamic` gives each token taps of its
/// own: it is what they are projected from, and their number of groups.
fn convolve(b: &mut Builder<'_>, x: ValueId, stem: &str, dynamic: Option<(ValueId, u32)>) -> Result<ValueId> {
    let mut convolution = Convolution::read(b, stem, "shortconv.l_cache", b.shape(x).width)?;
    let taps = convolution.taps;
    let own = dynamic.map(|(from, groups)| b.linear(from, &format!("{stem}_proj"), taps * groups));
    convolution.dynamic = own.transpose()?;
    let terms = 1 + taps * (1 + u32::from(dynamic.is_some()));
    convolution.residual = Some(1.0 / (terms as f32).sqrt());
    convolution.apply(b, x, 0)
}

/// Bounds the length of each head, after the gains `stem` if there are any.
fn clip(b: &mut Builder<'_>, x: ValueId, group: u32, stem: Option<&str>, key: &str) -> Result<ValueId> {
    let gains = stem.map(|stem| b.floats(&b.name(stem, "weight"), [b.shape(x).width, 1])).transpose()?;
    b.op(Op::ClipNorm { x, group, gains, bound: bound(b.params, key)? })
}

fn attention(b: &mut Builder<'_>, [for_q, for_k, for_v]: [ValueId; 3]) -> Result<ValueId> {
    let Params { keys: stated, width, epsilon, .. } = *b.params;
    let gqa @ Gqa { heads, kv_heads, key_size: size, .. } = Gqa::read(b)?;
    let window = b.params.swa_of(b.layer.unwrap_or(0)).map(|swa| swa.window);
    let features = stated.get("attention.relative_length", None, 1..=MOST_HEADS)?;
    let extent = window.unwrap_or(stated.get("attention.relative_extent", None, 1..=u32::MAX)?);
    let growth = stated.get("attention.log_scale_alpha", None, 0.0..=1e12)?;
    let floor = stated.get("attention.log_scale_floor", None, 1..=u32::MAX)?;

    let q = b.linear(for_q, "attn_q", heads * size)?;
    let relative = b.linear(for_q, "attn_rel", heads * features)?;
    let sinks = Some(b.linear(for_q, "attn_sink_proj", heads)?);
    let gate = b.linear(for_q, "attn_gate", heads * size)?;
    let k = b.linear(for_k, "attn_k", kv_heads * size)?;
    let v = b.linear(for_v, "attn_v", kv_heads * size)?;
    let k = convolve(b, k, "attn_k_conv", window.is_none().then_some((for_k, kv_heads)))?;
    let v = convolve(b, v, "attn_v_conv", window.is_none().then_some((for_v, kv_heads)))?;
    let k = clip(b, k, size, None, "attention.qk_clip")?;
    let v = b.op(Op::RmsNorm { x: v, group: size, gains: None, epsilon })?;
    let mut q = clip(b, q, size, Some("attn_q_clip"), "attention.qk_clip")?;
    let mut relative = clip(b, relative, features, Some("attn_rel_clip"), "attention.relative_clip")?;
    if window.is_none() {
        let gate = b.derived(Side::QueryScale, 1, Derived::QueryScale { growth, floor })?;
        for scaled in [&mut q, &mut relative] {
            *scaled = b.op(Op::Gate { gate, up: Some(*scaled), activation: Activation::Identity })?;
        }
    }

    let table = b.tensor(&b.name("attn_rel_bias", "weight"), &[features, extent])?;
    let distances =
        Some(b.declare_floats(Source { transposed: true, ..Source::new(table, 0..features, 0..extent) })?);
    let keys = b.paged_cache(Cache::paged(gqa.pool(), b.options.keys, kv_heads, size), None)?;
    let values = b.paged_cache(Cache::paged(gqa.pool(), b.options.values, kv_heads, size), None)?;
    let scale = 1.0 / (size as f32).sqrt();
    let relative = Some(relative);
    let up = b.op(Op::BiasedAttention {
        q,
        k,
        v,
        keys,
        values,
        scale,
        window,
        cap: None,
        relative,
        distances,
        sinks,
    })?;
    let gated = b.op(Op::Gate { gate, up: Some(up), activation: Activation::Sigmoid })?;
    b.linear(gated, "attn_output", width)
}

//! Gemma 4: Gemma 3 with two head sizes, normed values, a scale on each block's output, and perhaps experts beside
//! the dense FFN. The small models also have per-layer embeddings, and their last blocks are shared KV layers.

use std::f32::consts::FRAC_1_SQRT_2;

use plimsoll_backend_api::graph::{Activation, Op, RowCount, Shape, ValueId};

use super::gemma3::normed_ffn;
use super::{Architecture, DECODER};
use crate::blocks::{
    Gqa, attention_sublayer, dense_ffn, experts, narrow_if_last, residual, rms_norm, rms_norm_groups,
    router_weights, token_embeddings, top_k,
};
use crate::builder::Builder;
use crate::params::{MOST_HEADS, Params};
use crate::rope::Rope;
use crate::{Error, Result, Side, unread};

pub(super) const GEMMA4: Architecture = Architecture { configure, input, block, is_spare, ..DECODER };

pub(super) fn configure(params: &mut Params<'_>) -> Result<()> {
    let keys = params.keys;
    // A count that is out of range explains more than the shapes that then disagree.
    first_shared_kv_layer(params)?;
    params.activation = Activation::Gelu;
    params.embedding_scale = (params.width as f32).sqrt();
    params.attention_scale = 1.0;
    let head_size = keys.get("attention.key_length_swa", None, 2..=MOST_HEADS)?;
    let rotary = keys.get("rope.dimension_count_swa", Some(head_size), 2..=head_size)?;
    let base = keys.factor("rope.freq_base_swa")?.unwrap_or(10_000.0);
    params.read_swa(6, Some(head_size), Some(Rope::plain(rotary, base)))
}

/// The width of each block's own embedding of a token; 0 if there is none.
fn per_layer_width(params: &Params<'_>) -> Result<u32> {
    params.keys.get("embedding_length_per_layer_input", Some(0), 0..=MOST_HEADS)
}

/// The blocks from this one on compute no keys or values. An SWA block and a full one must come before them.
pub(super) fn first_shared_kv_layer(params: &Params<'_>) -> Result<u32> {
    let most = params.blocks.saturating_sub(2);
    Ok(params.blocks - params.keys.get("attention.shared_kv_layers", Some(0), 0..=most)?)
}

/// A checkpoint has key and value weights even for the shared KV layers.
fn is_spare(params: &Params<'_>, name: &str) -> bool {
    match unread::in_block(name) {
        Some((block, "attn_k" | "attn_v" | "attn_k_norm")) => {
            first_shared_kv_layer(params).is_ok_and(|first| block >= first)
        }
        _ => unread::is_spare(params, name),
    }
}

/// Every block's per-layer embedding is a row of a table, plus a projection of the token's embedding.
fn input(b: &mut Builder<'_>) -> Result<ValueId> {
    let Params { width, vocabulary, blocks, .. } = *b.params;
    let mut embedded = token_embeddings(b)?;
    let each = per_layer_width(b.params)?;
    if each > 0 && b.options.images.has_projector {
        // An image's tokens have the table's row for padding, and the projection of their own embeddings.
        let gate = b.fed(Side::IsText, Shape::floats(RowCount::Tokens, 1))?;
        let images = b.fed(Side::ImageEmbeddings, b.shape(embedded))?;
        let text = b.op(Op::Gate { gate, up: Some(embedded), activation: Activation::Identity })?;
        embedded = b.op(Op::Add { a: text, b: images, scale: 1.0 })?;
    }
    if each > 0 {
        let table = b.table("per_layer_token_embd.weight", &[each * blocks, vocabulary], false)?;
        let rows = b.look_up(table, (each as f32).sqrt() * FRAC_1_SQRT_2)?;
        let weights = b.matrix("per_layer_model_proj", width, each * blocks, 0)?;
        let projected = b.project_scaled(embedded, weights, 1.0 / (width as f32).sqrt())?;
        let projected = rms_norm_groups(b, projected, "per_layer_proj_norm", each)?;
        let all = b.op(Op::Add { a: rows, b: projected, scale: FRAC_1_SQRT_2 })?;
        b.give(Side::PerLayerEmbeddings, all);
    }
    Ok(embedded)
}

fn block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let x = unscaled_block(b, x)?;
    let factor = b.optional_vector(&b.name("layer_output_scale", "weight"), 1, 0..1)?;
    factor.map_or(Ok(x), |factor| b.op(Op::Scale { x, factor, choices: None, bias: None }))
}

/// A block without the scale at its end.
pub(super) fn unscaled_block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let x = attention_sublayer(b, x, |b, x| {
        let change = attention(b, x)?;
        rms_norm(b, change, "post_attention_norm")
    })?;
    let is_moe = b.has(&b.name("ffn_gate_inp", "weight"));
    let change = if is_moe { ffn_beside_experts(b, x)? } else { normed_ffn(b, x)? };
    let x = residual(b, x, change)?;
    b.take(Side::PerLayerEmbeddings)?.map_or(Ok(x), |all| add_per_layer_embedding(b, x, all))
}

/// A shared KV layer attends over the keys and values of the last block of its kind, SWA or full, that has its own.
fn attention(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let params = b.params;
    let layer = b.layer.unwrap_or(0);
    let first_shared = first_shared_kv_layer(params)?;
    let is_alike = |other: &u32| params.swa_of(*other).is_some() == params.swa_of(layer).is_some();
    let source = (0..first_shared).rfind(is_alike);
    let mut gqa = Gqa::read(b)?;
    if layer >= first_shared {
        gqa.shares_cache = true;
        return attend_over_shared_kv(b, x, &gqa, source);
    }
    let has_readers = (first_shared..params.blocks).any(|other| is_alike(&other))
        || b.options.features.contains(&Side::Keys(gqa.pool()));
    gqa.shares_cache = source == Some(layer) && has_readers;
    attend_over_own_kv(b, x, &gqa)
}

/// The values get an RMSNorm with no gains. In a block with no weights for them, they are the unnormed keys.
fn attend_over_own_kv(b: &mut Builder<'_>, x: ValueId, gqa: &Gqa<'_>) -> Result<ValueId> {
    let Params { width, epsilon, .. } = *b.params;
    let (q_weights, k_weights, v_weights) = if b.has(&b.name("attn_v", "weight")) {
        let [q, k, v] = gqa.qkv_weights(b, gqa.key_size)?;
        (q, k, Some(v))
    } else {
        let parts = [("attn_q", gqa.heads * gqa.key_size), ("attn_k", gqa.kv_heads * gqa.key_size)];
        let [q, k] = b.matrices("attn_qkv", parts, width, 0)?;
        (q, k, None)
    };
    gqa.each_shard(b, |b, shard| {
        let q = shard.project(b, x, &q_weights)?;
        let k = shard.project(b, x, &k_weights)?;
        let v = v_weights.as_ref().map_or(Ok(k), |weights| shard.project(b, x, weights))?;
        let v = b.op(Op::RmsNorm { x: v, group: gqa.value_size, gains: None, epsilon })?;
        let q = shard.norm_and_rope(b, q, "attn_q_norm")?;
        let k = shard.norm_and_rope(b, k, "attn_k_norm")?;
        if gqa.shares_cache {
            b.give(Side::Keys(gqa.pool()), k);
            b.give(Side::Values(gqa.pool()), v);
        }
        shard.attend(b, [q, k, v])
    })
}

fn attend_over_shared_kv(
    b: &mut Builder<'_>,
    x: ValueId,
    gqa: &Gqa<'_>,
    source: Option<u32>,
) -> Result<ValueId> {
    let Params { keys, width, .. } = *b.params;
    let block = b.layer.unwrap_or(0);
    let no_source =
        || Error::Feature(format!("block {block}, which has no earlier one of its kind to share KV with,"));
    let source = source.ok_or_else(no_source)?;
    if keys.of_layer("attention.head_count_kv", source, Some(gqa.heads), 0..=MOST_HEADS)? != gqa.kv_heads {
        return Err(no_source());
    }
    let q_weights = b.matrix("attn_q", width, gqa.heads * gqa.key_size, 0)?;
    gqa.each_shard(b, |b, shard| {
        let q = shard.project(b, x, &q_weights)?;
        let q = shard.norm_and_rope(b, q, "attn_q_norm")?;
        let k = b.take(Side::Keys(gqa.pool()))?.ok_or_else(no_source)?;
        let v = b.take(Side::Values(gqa.pool()))?.ok_or_else(no_source)?;
        shard.attend(b, [q, k, v])
    })
}

/// The router has a norm of its own, and sees the sublayer's input and not the experts'.
fn ffn_beside_experts(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let Params { width, epsilon, .. } = *b.params;
    let gains = Some(b.table(&b.name("ffn_gate_inp", "scale"), &[width], false)?);
    let for_router = b.op(Op::RmsNorm { x, group: width, gains, epsilon })?;
    let logits = b.project_scaled(for_router, router_weights(b)?, 1.0 / (width as f32).sqrt())?;
    let choices = top_k(b, logits)?;
    let for_dense = rms_norm(b, x, "ffn_norm")?;
    let for_experts = rms_norm(b, x, "pre_ffw_norm_2")?;
    let dense = dense_ffn(b, for_dense)?;
    let routed = experts(b, for_experts, choices)?;
    let dense = b.sum(dense).and_then(|sum| rms_norm(b, sum, "post_ffw_norm_1"))?;
    let routed = b.sum(routed).and_then(|sum| rms_norm(b, sum, "post_ffw_norm_2"))?;
    let sum = b.op(Op::Add { a: dense, b: routed, scale: 1.0 })?;
    rms_norm(b, sum, "post_ffw_norm")
}

fn add_per_layer_embedding(b: &mut Builder<'_>, x: ValueId, all: ValueId) -> Result<ValueId> {
    let width = b.params.width;
    let len = per_layer_width(b.params)?;
    let start = b.layer.unwrap_or(0) * len;
    let own = b.op(Op::Slice { x: all, group: b.shape(all).width, start, len })?;
    let up = Some(narrow_if_last(b, own)?);
    let gate = b.linear(x, "inp_gate", len)?;
    let gated = b.op(Op::Gate { gate, up, activation: Activation::Gelu })?;
    let change = b.linear(gated, "proj", width)?;
    let change = rms_norm(b, change, "post_norm")?;
    residual(b, x, change)
}

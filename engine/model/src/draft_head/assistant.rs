//! Gemma 4's assistant: a few of Gemma 4's layers that make no keys or values. Each attends over those of the target's
//! last layer of its kind, SWA or full.
//!
//! It takes a token and the hidden state from which that was predicted, and every token of a draft has the position of
//! the first. Attention must store a row, so a draft step runs at the target's last position and stores that row again.
//! Its own position is fed.

use plimsoll_backend_api::graph::{MAX_DIMENSION, Op, RowCount, Shape, ValueId};
use plimsoll_gguf::Gguf;

use super::layer::{Attention, after_attention};
use super::stages::{Owner, Stages};
use super::{DraftHead, HeadKind, Target};
use crate::blocks::{EMBEDDING, rms_norm};
use crate::builder::Builder;
use crate::keys::{Keys, Reads};
use crate::{Error, Model, Options, Result, Side, architectures};

pub(super) const NAME: &str = "gemma4-assistant";
const TARGET: &str = "gemma4";

pub(super) fn describe(file: &Gguf, target: Target<'_>, options: &Options) -> Result<(Model, DraftHead)> {
    let is_gemma = target.model.architecture == TARGET;
    let Some((_, gemma4)) = architectures::find(TARGET).filter(|_| is_gemma) else {
        let name = &target.model.architecture;
        return Err(Error::Mismatch(format!("it drafts for Gemma 4, and the model is a {name}")));
    };
    // These count all of its layers, which no whole model's may.
    let counts = ["nextn_predict_layers", "attention.shared_kv_layers"].map(|key| format!("{NAME}.{key}"));
    let file = &file.with_overrides(&counts.each_ref().map(|key| (key.as_str(), None)));
    let reads = Reads::default();
    let keys = Keys { header: file.header(), architecture: NAME, reads: &reads };
    let target_width = keys.get("embedding_length_out", None, 1..=MAX_DIMENSION)?;
    target.check_width(target_width)?;
    keys.get("attention.sliding_window", None, 2..=u32::MAX)?;
    let mut stages = Stages::new((file, keys), gemma4, (target, Owner::Target), options)?;
    stages.params.embedding_scale = (target_width as f32).sqrt();
    let layers = 0..stages.params.blocks;

    for is_swa in [false, true] {
        if let Some(layer) = layers.clone().find(|&layer| stages.params.swa_of(layer).is_some() == is_swa) {
            stages.add(Some(layer), |b| {
                let (attention, kv) = targets_kv(b)?;
                attention.store(b, kv).map(Some)
            })?;
        }
    }
    stages.end_fill();

    stages.add_input(target_width)?;
    stages.add_next(None, |b, token| {
        let state = b.fed(Side::HiddenStates, b.shape(token))?;
        let both = b.op(Op::Join { a: token, b: state, groups: 1 })?;
        b.linear(both, "nextn.pre_projection", b.params.width)
    })?;
    layers.into_iter().try_for_each(|layer| stages.add_next(Some(layer), block))?;
    stages.add_output(EMBEDDING, |b, [_, normed]| {
        b.linear(normed, "nextn.post_projection", target_width).map(Some)
    })?;
    // The small models' centroids only shorten the search of the LM head, which is done in full here.
    stages.finish(HeadKind::Gemma4Assistant, Some("masked_embd_"))
}

/// The layer's attention, and the keys and values that the target made for the step's positions.
fn targets_kv(b: &mut Builder<'_>) -> Result<(Attention, [ValueId; 2])> {
    let mut attention = Attention::read(b)?;
    attention.cache = attention.pool;
    let shape = Shape::floats(RowCount::Tokens, attention.kv_width());
    let k = b.fed(Side::Keys(attention.pool), shape)?;
    let v = b.fed(Side::Values(attention.pool), shape)?;
    Ok((attention, [k, v]))
}

fn block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let (mut attention, [k, v]) = targets_kv(b)?;
    // The window ends at the token's own position, which is one past the step's.
    attention.window = attention.window.map(|window| window - 1);
    let swa_head_size = b.params.swa.as_ref().and_then(|swa| swa.head_size);
    let most_pairs = b.params.key_size.max(swa_head_size.unwrap_or(0)) / 2;
    let positions = b.fed(Side::Positions, Shape::floats(RowCount::Tokens, most_pairs))?;
    let normed = rms_norm(b, x, "attn_norm")?;
    let q = attention.queries(b, normed, Some(positions))?;
    let change = attention.attend(b, [q, k, v], None)?;
    after_attention(b, x, change)
}

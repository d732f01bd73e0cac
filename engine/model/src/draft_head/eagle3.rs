//! EAGLE-3: one Llama layer. At each position it takes a fusion of three of the target's hidden states, and the token
//! that comes next. Within a draft, its own output stands in for that fusion.

use plimsoll_backend_api::graph::{MAX_DIMENSION, Op, RowCount, Shape, ValueId};
use plimsoll_gguf::Gguf;

use super::layer::{Attention, after_attention};
use super::stages::{Owner, Stages};
use super::{DraftHead, HeadKind, Target, joined_layer_inputs};
use crate::architectures::{Architecture, DECODER};
use crate::blocks::{EMBEDDING, LM_HEAD, rms_norm, rms_norm_groups};
use crate::builder::Builder;
use crate::keys::{Keys, Reads};
use crate::params::Params;
use crate::{Model, Options, Result, Side};

pub(super) const NAME: &str = "eagle3";
const EAGLE3: Architecture = Architecture { configure, ..DECODER };

fn configure(params: &mut Params<'_>) -> Result<()> {
    params.rope_neox = false;
    params.keys.get("block_count", None, 1..=1u32).map(drop)
}

pub(super) fn describe(file: &Gguf, target: Target<'_>, options: &Options) -> Result<(Model, DraftHead)> {
    let reads = Reads::default();
    let keys = Keys { header: file.header(), architecture: NAME, reads: &reads };
    let target_width = keys.get("target_hidden_size", None, 1..=MAX_DIMENSION)?;
    target.check_width(target_width)?;
    let mut stages = Stages::new((file, keys), &EAGLE3, (target, Owner::of(file, EMBEDDING)), options)?;
    let width = stages.params.width;

    stages.add_input(width)?;
    stages.add_next(None, |b, token| {
        let state = fuse(b, target_width)?;
        b.give(Side::HiddenStates, state);
        b.layer = Some(0);
        let [_, both] = normed_inputs(b, token, state)?;
        let attention = Attention::read(b)?;
        let kv = attention.keys_and_values(b, both)?;
        attention.store(b, kv)
    })?;
    stages.end_fill();

    stages.add_input(width)?;
    stages.add_next(Some(0), block)?;
    stages.add_output(LM_HEAD, |_, [picked, _]| Ok(Some(picked)))?;
    stages.finish(HeadKind::Eagle3, None)
}

fn fuse(b: &mut Builder<'_>, target_width: u32) -> Result<ValueId> {
    let mut features = joined_layer_inputs(b, target_width)?;
    if b.params.keys.find("norm_before_fc")?.unwrap_or(false) {
        features = rms_norm_groups(b, features, "enc.output_norm", b.shape(features).width)?;
    }
    b.linear(features, "fc", b.params.width)
}

/// The normed state, and the normed token with that beside it.
fn normed_inputs(b: &mut Builder<'_>, token: ValueId, state: ValueId) -> Result<[ValueId; 2]> {
    let token = rms_norm(b, token, "attn_norm")?;
    let state = rms_norm(b, state, "attn_norm_2")?;
    Ok([state, b.op(Op::Join { a: token, b: state, groups: 1 })?])
}

fn block(b: &mut Builder<'_>, token: ValueId) -> Result<ValueId> {
    let state = b.fed(Side::HiddenStates, Shape::floats(RowCount::Tokens, b.params.width))?;
    let [normed, both] = normed_inputs(b, token, state)?;
    let attention = Attention::read(b)?;
    let q = attention.queries(b, both, None)?;
    let [k, v] = attention.keys_and_values(b, both)?;
    let change = attention.attend(b, [q, k, v], None)?;
    let norms_first = b.params.keys.find("norm_before_residual")?.unwrap_or(false);
    after_attention(b, if norms_first { normed } else { state }, change)
}

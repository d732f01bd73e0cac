//! The pieces that architectures are made of. Each finds its optional tensors by whether the file has them.

mod attention;
mod feed_forward;
mod recurrent;

use plimsoll_backend_api::graph::{Op, ValueId};

pub(crate) use attention::{attention, rotate};
use feed_forward::shared_expert;
pub(crate) use feed_forward::{dense, experts};
pub(crate) use recurrent::{delta_rule, gated_convolution};

use crate::builder::Builder;
use crate::{Block, Result};

pub(crate) const EMBEDDING: &str = "token_embd.weight";
const OUTPUT: &str = "output.weight";

pub(crate) fn embed(b: &mut Builder<'_>) -> Result<ValueId> {
    let table = b.table(EMBEDDING, &[b.params.width, b.params.vocabulary], !b.has(OUTPUT))?;
    b.op(Op::Embed { table, scale: b.params.embedding_scale })
}

pub(crate) fn logits(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let x = norm(b, x, b.params.output_norm)?;
    let matrix = b.matrix(
        if b.has(OUTPUT) { "output" } else { "token_embd" },
        b.params.width,
        b.params.vocabulary,
        0,
    )?;
    let x = b.multiply(x, matrix, b.params.logit_scale)?;
    b.params.keys.factor("final_logit_softcapping")?.map_or(Ok(x), |cap| b.op(Op::SoftCap { x, cap }))
}

pub(crate) fn norm(b: &mut Builder<'_>, x: ValueId, stem: &str) -> Result<ValueId> {
    norm_groups(b, x, stem, b.params.width)
}

pub(crate) fn norm_groups(b: &mut Builder<'_>, x: ValueId, stem: &str, group: u32) -> Result<ValueId> {
    let gains = Some(b.table(&b.name(stem, "weight"), &[group], false)?);
    b.op(Op::RmsNorm { x, group, gains, epsilon: b.params.epsilon })
}

pub(crate) fn residual(b: &mut Builder<'_>, x: ValueId, change: ValueId) -> Result<ValueId> {
    b.op(Op::Add { a: x, b: change, scale: b.params.residual_scale })
}

/// The first half of a block: `x + mix(norm(x))`, where `mix` is what lets tokens see each other.
///
/// After the last block's, no token needs another, so only the rows whose logits are wanted go on.
pub(crate) fn mix_tokens(b: &mut Builder<'_>, x: ValueId, mix: Block) -> Result<ValueId> {
    let normed = norm(b, x, "attn_norm")?;
    let change = mix(b, normed)?;
    let x = residual(b, x, change)?;
    if b.layer == Some(b.params.blocks - 1) { b.op(Op::Pick { x }) } else { Ok(x) }
}

/// The second half: `x + network(norm(x))`, with a dense network, or experts and perhaps a shared one.
pub(crate) fn feed_forward(b: &mut Builder<'_>, mut x: ValueId) -> Result<ValueId> {
    let normed = norm(b, x, b.params.ffn_norm)?;
    let leading = b.params.keys.get("leading_dense_block_count", Some(0), 0..=u32::MAX)?;
    if b.params.experts == 0 || b.layer.is_some_and(|layer| layer < leading) {
        let change = dense(b, normed)?;
        return residual(b, x, change);
    }
    if let Some(shared) = shared_expert(b, normed)? {
        x = residual(b, x, shared)?;
    }
    let scale = b.params.residual_scale * b.params.keys.factor("expert_weights_scale")?.unwrap_or(1.0);
    let logits = b.project(normed, b.matrix("ffn_gate_inp", b.params.width, b.params.experts, 0)?, None)?;
    let routed = experts(b, normed, logits)?;
    b.op(Op::Add { a: x, b: routed, scale })
}

/// The usual block: attention, then a feed-forward network.
pub(crate) fn transformer(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let x = mix_tokens(b, x, attention)?;
    feed_forward(b, x)
}

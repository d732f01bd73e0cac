//! The pieces that architectures are made of. None knows which architecture it is in: each goes by the
//! hyperparameters, and finds its optional tensors by whether the file has them.

mod attention;
mod compressed;
mod ffn;
mod indexer;
mod mamba;
mod mla;
pub(crate) mod ngrams;
mod norm;
mod recurrent;
pub(crate) mod streams;

use plimsoll_backend_api::graph::{Op, RowCount, Shape, ValueId};

pub(crate) use attention::{Gqa, apply_rope, attention};
pub(crate) use compressed::{CompressedAttention, Compressor};
pub(crate) use ffn::{dense_ffn, experts, ffn, ffn_sublayer, plain_ffn, router_weights, top_k};
pub(crate) use indexer::{Indexer, Selection, at_block_start};
pub(crate) use mamba::mamba2;
pub(crate) use mla::{low_rank_queries, mla};
pub(crate) use norm::{grouped_rms_norm, layer_norm, rms_norm, rms_norm_groups};
pub(crate) use recurrent::{
    Convolution, DeltaRule, delta_net, gated_delta_net, gated_short_conv, kimi_delta_attention,
};

use crate::architectures::Outputs;
use crate::builder::Builder;
use crate::{Block, Output, Result, Side, Task, pooling};

pub(crate) const EMBEDDING: &str = "token_embd.weight";
pub(crate) const LM_HEAD: &str = "output.weight";

/// The usual input. The table is tied to the LM head, unless that has weights of its own or an encoder has none.
pub(crate) fn token_embeddings(b: &mut Builder<'_>) -> Result<ValueId> {
    embed(b, EMBEDDING, !b.has(LM_HEAD) && b.params.task != Task::Encoder)
}

/// Looks the tokens up in the table `name`. `tied` says that the LM head multiplies by it too.
pub(crate) fn embed(b: &mut Builder<'_>, name: &str, tied: bool) -> Result<ValueId> {
    let table = b.table(name, &[b.params.width, b.params.vocabulary + b.params.padding], tied)?;
    b.look_up(table, b.params.embedding_scale)
}

/// A decoder's block: attention, then an FFN, each with a pre-norm and a residual connection.
pub(crate) fn decoder_block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let x = attention_sublayer(b, x, attention)?;
    ffn_sublayer(b, x)
}

/// A decoder's head: the final RMSNorm and the LM head.
pub(crate) fn decoder_head(b: &mut Builder<'_>, x: ValueId) -> Result<Outputs> {
    let normed = rms_norm(b, x, b.params.output_norm)?;
    normed_head(b, normed)
}

/// A decoder's head, from the final hidden states on.
pub(crate) fn normed_head(b: &mut Builder<'_>, normed: ValueId) -> Result<Outputs> {
    let all_states = b.options.all_states;
    if b.params.task == Task::Encoder {
        return pooling::encoder_head(b, normed, |_, x| Ok(x));
    }
    let states = if all_states { b.op(Op::Pick { x: normed })? } else { normed };
    let mut outputs = vec![(Output::Logits, lm_head(b, states, None)?), (Output::States, states)];
    outputs.extend(all_states.then_some((Output::AllStates, normed)));
    if b.params.is_reranker {
        outputs.push((Output::Scores, pooling::classifier(b, states)?));
    }
    Ok(outputs)
}

/// The logits, by the weights `own` or else the model's.
pub(crate) fn lm_head(b: &mut Builder<'_>, x: ValueId, own: Option<&str>) -> Result<ValueId> {
    let stem = own.unwrap_or(if b.has(LM_HEAD) { "output" } else { "token_embd" });
    let weights = b.matrix(stem, b.params.width, b.params.vocabulary + b.params.padding, 0)?;
    let weights = weights.rows(&(0..b.params.vocabulary), 1);
    let x = b.project_scaled(x, weights, b.params.logit_scale)?;
    let cap = b.params.keys.factor("final_logit_softcapping")?.or(b.params.usual_logit_cap);
    cap.map_or(Ok(x), |cap| b.op(Op::SoftCap { x, cap }))
}

pub(crate) fn residual(b: &mut Builder<'_>, x: ValueId, change: ValueId) -> Result<ValueId> {
    b.op(Op::Add { a: x, b: change, scale: b.params.residual_scale })
}

/// `x + mixer(RMSNorm(x))`, where `mixer` is attention, or the recurrent layer that takes its place.
pub(crate) fn attention_sublayer(b: &mut Builder<'_>, x: ValueId, mixer: Block) -> Result<ValueId> {
    let normed = rms_norm(b, x, "attn_norm")?;
    let change = mixer(b, normed)?;
    let x = residual(b, x, change)?;
    narrow_if_last(b, x)
}

/// After the last block's attention no token needs another, so only the rows whose logits are wanted go on.
pub(crate) fn narrow_if_last(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    if b.narrows { b.op(Op::Pick { x }) } else { Ok(x) }
}

/// Adds the projector's DeepStack features for this block, which are zeros for text.
pub(crate) fn add_deepstack(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let Some(layer) = b.layer.filter(|&layer| layer < b.options.images.deepstack_layers) else {
        return Ok(x);
    };
    let features = b.fed(Side::Features(layer), Shape::floats(RowCount::Tokens, b.params.width))?;
    let features = narrow_if_last(b, features)?;
    b.op(Op::Add { a: x, b: features, scale: 1.0 })
}

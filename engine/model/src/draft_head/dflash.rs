//! DFlash: a few Qwen 3 layers that fill in a block of mask tokens in one step. Every layer makes the keys and values
//! of the text from the same fusion of the target's hidden states.

use plimsoll_backend_api::graph::{Activation, RowCount, Shape, ValueId};
use plimsoll_gguf::Gguf;

use super::layer::{Attention, after_attention};
use super::stages::{Owner, Stages};
use super::{DraftHead, HeadKind, Target, joined_layer_inputs};
use crate::architectures::{Architecture, DECODER};
use crate::blocks::{EMBEDDING, LM_HEAD, rms_norm};
use crate::builder::Builder;
use crate::keys::{Keys, Reads};
use crate::params::Params;
use crate::{Error, Model, Options, Result, Side, Task};

pub(super) const NAME: &str = "dflash";
const DFLASH: Architecture = Architecture { configure, ..DECODER };

/// Each layer takes two of a load's few ids for shared caches.
const MOST_LAYERS: u32 = 16;
const USUAL_BLOCK: u32 = 16;

/// Other drafters that have this architecture's name, each with a word that only its keys or tensors have.
const VARIANTS: [(&str, &str); 5] = [
    ("markov_w1", "a DSpark draft head"),
    ("selector_hidden", "a DFlash 2 draft head"),
    ("lilicorr", "a LiLiCorr draft head"),
    ("hyper_connection", "a DFlash draft head with hyper-connections"),
    ("kv_lora_rank", "a DFlash draft head with MLA"),
];

fn configure(params: &mut Params<'_>) -> Result<()> {
    let keys = params.keys;
    // Whatever `attention.causal` says of a block, the text before it is kept in a KV cache.
    params.task = Task::Causal;
    keys.get("block_count", None, 1..=MOST_LAYERS)?;
    params.activation = match keys.find::<&str>("hidden_activation")? {
        None | Some("silu") => Activation::Silu,
        Some("gelu" | "gelu_pytorch_tanh") => Activation::Gelu,
        Some(other) => return Err(Error::Feature(format!("the activation {other:.64?} in a draft head"))),
    };
    params.read_swa(0, None, None)
}

fn check_variant(file: &Gguf) -> Result<()> {
    let has = |word: &str| {
        let keys = file.header().metadata().map(|(key, _)| key).filter(|key| key.starts_with(NAME));
        keys.chain(file.tensors().iter().map(|tensor| tensor.name())).any(|name| name.contains(word))
    };
    VARIANTS.iter().find(|(word, _)| has(word)).map_or(Ok(()), |&(_, name)| Err(Error::Feature(name.into())))
}

pub(super) fn describe(file: &Gguf, target: Target<'_>, options: &Options) -> Result<(Model, DraftHead)> {
    check_variant(file)?;
    let reads = Reads::default();
    let keys = Keys { header: file.header(), architecture: NAME, reads: &reads };
    let mut stages = Stages::new((file, keys), &DFLASH, (target, Owner::of(file, EMBEDDING)), options)?;
    let Params { width, blocks, vocabulary, .. } = stages.params;
    target.check_width(width)?;
    let mask = keys.under("tokenizer.ggml").get("mask_token_id", None, 0..=vocabulary - 1)?;
    // A block starts with the last token that is known.
    let most = keys.get("block_size", Some(USUAL_BLOCK), 2..=1 << 10)? - 1;

    stages.add(None, |b| {
        let features = joined_layer_inputs(b, width)?;
        let fused = b.linear(features, "fc", width)?;
        let fused = rms_norm(b, fused, "enc.output_norm")?;
        b.give(Side::HiddenStates, fused);
        Ok(None)
    })?;
    for layer in 0..blocks {
        stages.add(Some(layer), |b| {
            let fused = b.fed(Side::HiddenStates, Shape::floats(RowCount::Tokens, width))?;
            let attention = Attention::read(b)?;
            let kv = attention.keys_and_values(b, fused)?;
            attention.store(b, kv).map(Some)
        })?;
    }
    stages.end_fill();

    stages.add_input(width)?;
    (0..blocks).try_for_each(|layer| stages.add_next(Some(layer), block))?;
    stages.add_output(LM_HEAD, |_, _| Ok(None))?;
    stages.finish(HeadKind::DFlash { mask, most }, None)
}

fn block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let is_causal = b.params.keys.find("attention.causal")?.unwrap_or(false);
    let ahead =
        (!is_causal).then(|| b.fed(Side::Lookahead, Shape::floats(RowCount::Tokens, 1))).transpose()?;
    let attention = Attention::read(b)?;
    let normed = rms_norm(b, x, "attn_norm")?;
    let q = attention.queries(b, normed, None)?;
    let [k, v] = attention.keys_and_values(b, normed)?;
    let change = attention.attend(b, [q, k, v], ahead)?;
    after_attention(b, x, change)
}

//! Multi-token prediction (MTP): the block that predicts the token after next, as a small model of its own.
//!
//! At each position it takes a token, and the final hidden state from which that token was predicted.

use plimsoll_backend_api::graph::{Op, RowCount, Shape};
use plimsoll_gguf::Gguf;
use plimsoll_placement::Role;

use crate::blocks::{embed, lm_head, rms_norm};
use crate::builder::{Builder, Shared};
use crate::keys::Reads;
use crate::{Error, Model, Options, Output, Result, Side, read, unread};

/// Describes the first MTP block of `file`. It is fed [`Side::HiddenStates`], and its own can be fed back.
pub fn describe_mtp(file: &Gguf, options: &Options) -> Result<Model> {
    let reads = Reads::default();
    let (params, architecture) = read(file, &reads)?;
    if params.keys.get("nextn_predict_layers", Some(0), 0..=u32::MAX)? == 0 {
        return Err(Error::NoMtp);
    }
    let unknown = || Error::Feature(format!("the MTP block of {}", params.keys.architecture));
    let mtp_block = architecture.mtp_block.ok_or_else(unknown)?;
    let layer = params.blocks;
    // The block may bring its own embedding, norm and LM head.
    let own = |stem: &str| {
        Some(format!("blk.{layer}.nextn.{stem}"))
            .filter(|stem| file.tensor(&format!("{stem}.weight")).is_some())
    };
    let shape = Shape::floats(RowCount::Tokens, params.width);
    let mut shared = Shared::default();

    let mut b = Builder::new(file, &params, options, None, &mut shared);
    let embedded = match own("embed_tokens") {
        Some(stem) => embed(&mut b, &format!("{stem}.weight"), false)?,
        None => (architecture.input)(&mut b)?,
    };
    let input = b.finish(Role::Input, [embedded])?;

    let mut b = Builder::new(file, &params, options, Some(layer), &mut shared);
    b.narrows = true;
    b.zero_centered_norms = params.zero_centered_mtp;
    let token = b.input(shape)?;
    let state = b.fed(Side::HiddenStates, shape)?;
    let token = rms_norm(&mut b, token, "nextn.enorm")?;
    let state = rms_norm(&mut b, state, "nextn.hnorm")?;
    let both = b.op(Op::Join { a: token, b: state, groups: 1 })?;
    let x = b.linear(both, "nextn.eh_proj", params.width)?;
    let x = mtp_block(&mut b, x)?;
    let narrowed = b.shape(x);
    let block = b.finish(Role::Block, [x])?;

    let mut b = Builder::new(file, &params, options, None, &mut shared);
    let norm = own("shared_head_norm");
    b.zero_centered_norms = params.zero_centered_mtp && norm.is_some();
    let x = b.input(narrowed)?;
    let states = rms_norm(&mut b, x, norm.as_deref().unwrap_or(params.output_norm))?;
    let logits = lm_head(&mut b, states, own("shared_head_head").as_deref())?;
    let head = b.finish_head(vec![(Output::Logits, logits), (Output::States, states)])?;

    let model = Model::of(&params, shared, vec![input, block, head]);
    // The block may do without its indexer.
    let is_elsewhere = |name: &str| {
        unread::in_block(name).is_none_or(|(block, stem)| block != layer || stem.starts_with("indexer"))
    };
    unread::check_tensors(file, [&model], is_elsewhere)?;
    Ok(model)
}

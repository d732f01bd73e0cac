//! The block with which a model predicts the token after next, as a small model of its own.
//!
//! At each position it takes a token, and the final state from which that token was predicted.

use plimsoll_backend_api::graph::{Op, RowCount, Shape};
use plimsoll_gguf::Gguf;
use plimsoll_placement::Role;

use crate::blocks::{embed, head, norm, transformer};
use crate::builder::Builder;
use crate::keys::Reads;
use crate::{Error, Model, Options, Result, Side, read, unread};

/// The architectures whose block is known.
const KNOWN: [&str; 3] = ["glm4moe", "qwen35", "qwen35moe"];

/// Describes the first such block of `file`. It is fed [`Side::States`], and its own final state can be fed back.
pub fn describe_mtp(file: &Gguf, options: &Options) -> Result<Model> {
    let reads = Reads::default();
    let (params, _) = read(file, &reads)?;
    let (architecture, layer, width) = (params.keys.architecture, params.blocks, params.width);
    if params.keys.get("nextn_predict_layers", Some(0), 0..=u32::MAX)? == 0 {
        return Err(Error::NoMtp);
    }
    if !KNOWN.contains(&architecture) {
        return Err(Error::Feature(format!("the MTP block of {architecture}")));
    }
    // The block may bring its own embedding, norm and output matrix.
    let own = |stem: &str| {
        Some(format!("blk.{layer}.nextn.{stem}"))
            .filter(|stem| file.tensor(&format!("{stem}.weight")).is_some())
    };
    let (shape, mut sides) = (Shape::floats(RowCount::Tokens, width), Vec::new());

    let mut b = Builder::new(file, &params, options, None, &mut sides);
    let embedded = match own("embed_tokens") {
        Some(stem) => {
            let table = b.table(&format!("{stem}.weight"), &[width, params.vocabulary], false)?;
            b.op(Op::Embed { table, scale: params.embedding_scale })?
        }
        None => embed(&mut b)?,
    };
    let input = b.finish(Role::Input, [embedded])?;

    let mut b = Builder::new(file, &params, options, Some(layer), &mut sides);
    b.narrows = true;
    let (token, state) = (b.input(shape)?, b.fed(Side::States, shape)?);
    let (token, state) = (norm(&mut b, token, "nextn.enorm")?, norm(&mut b, state, "nextn.hnorm")?);
    let both = b.op(Op::Join { a: token, b: state, groups: 1 })?;
    let x = b.project(both, b.matrix("nextn.eh_proj", 2 * width, width, 0)?, None)?;
    let x = transformer(&mut b, x)?;
    let (narrowed, block) = (b.shape(x), b.finish(Role::Block, [x])?);

    let mut b = Builder::new(file, &params, options, None, &mut sides);
    let x = b.input(narrowed)?;
    let state = norm(&mut b, x, own("shared_head_norm").as_deref().unwrap_or(params.output_norm))?;
    let logits = head(&mut b, state, own("shared_head_head").as_deref())?;
    let output = b.finish(Role::Output, [logits, state])?;
    let model = Model::of(&params, sides, vec![input, block, output]);
    let is_elsewhere = |name: &str| unread::in_block(name).is_none_or(|(block, _)| block != layer);
    unread::check_tensors(file, &model.stages, is_elsewhere)?;
    Ok(model)
}

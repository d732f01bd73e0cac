//! From a header to a model: the input, each block as its architecture builds it, and the output.

use plimsoll_backend_api::graph::Op;
use plimsoll_gguf::Gguf;
use plimsoll_placement::Role;

use crate::architectures::ARCHITECTURES;
use crate::builder::Builder;
use crate::keys::{Keys, Reads};
use crate::params::Params;
use crate::{Block, Error, Model, Options, Reading, Result, blocks, unread};

/// The values of `general.architecture` that can be described.
pub fn architectures() -> impl Iterator<Item = &'static str> {
    ARCHITECTURES.iter().map(|(name, ..)| *name)
}

/// The hyperparameters of the model in `file`, and what builds its blocks.
pub(crate) fn read<'a>(file: &'a Gguf, reads: &'a Reads) -> Result<(Params<'a>, Block)> {
    file.header().check_is_model()?;
    let name: &str = file.header().require("general.architecture")?;
    let known = ARCHITECTURES.iter().find(|(known, ..)| *known == name);
    let &(architecture, tune, block) = known.ok_or_else(|| Error::Architecture(name.into()))?;
    let mut params = Params::read(file, Keys { header: file.header(), architecture, reads })?;
    tune(&mut params)?;
    params.read_stated()?;
    Ok((params, block))
}

/// Whether the model in `file` is an [encoder](Model::is_encoder).
pub fn is_encoder(file: &Gguf) -> bool {
    read(file, &Reads::default()).is_ok_and(|(params, _)| params.is_encoder)
}

/// Describes the model in `file`, from its header alone. A key or a tensor that would change its results, and that
/// the graphs do not take into account, is an error.
pub fn describe(file: &Gguf, options: &Options) -> Result<Model> {
    let reads = Reads::default();
    let (mut params, block) = read(file, &reads)?;
    let options = &Options { all_states: options.all_states || params.is_encoder, ..options.clone() };
    params.read_long_rope(file, options)?;
    let mut sides = Vec::new();
    let mut input = Builder::new(file, &params, options, None, &mut sides);
    let embedded = blocks::embed(&mut input)?;
    let mut shape = input.shape(embedded);
    blocks::layer_inputs(&mut input, embedded)?;
    let mut stages = vec![input.finish(Role::Input, [embedded])?];
    for layer in 0..params.blocks {
        let mut builder = Builder::new(file, &params, options, Some(layer), &mut sides);
        builder.narrows = layer + 1 == params.blocks && !options.all_states;
        let x = builder.input(shape)?;
        let result = block(&mut builder, x)?;
        let result = blocks::add_features(&mut builder, result)?;
        shape = builder.shape(result);
        stages.push(builder.finish(Role::Block, [result])?);
    }
    let mut output = Builder::new(file, &params, options, None, &mut sides);
    let x = output.input(shape)?;
    let normed = blocks::norm(&mut output, x, params.output_norm)?;
    let state = if options.all_states { output.op(Op::Pick { x: normed })? } else { normed };
    let logits = blocks::head(&mut output, state, None)?;
    stages.push(
        output
            .finish(Role::Output, [logits, state].into_iter().chain(options.all_states.then_some(normed)))?,
    );
    let model = Model::of(&params, sides, stages);
    if params.is_encoder {
        check_encoder(&model, options)?;
    }
    unread::check_model_keys(&params, &model.stages)?;
    unread::check_tensors(file, &model.stages, |name| unread::is_spare(&params, name))?;
    Ok(model)
}

/// Only plain attention can look ahead as far as it looks back.
fn check_encoder(model: &Model, options: &Options) -> Result<()> {
    let ops = model.stages.iter().flat_map(|stage| stage.graph.ops());
    let looks_back = |op: &&Op| match op {
        Op::Attention { window, ahead, .. } => window.is_some() || ahead.is_none(),
        _ => matches!(op, Op::ShortConv { .. } | Op::DeltaRule { .. }),
    };
    let with = match ops.filter(looks_back).count() {
        0 if options.images == Reading::default() => return Ok(()),
        0 => "a projector",
        _ => "windowed, recurrent or MLA layers",
    };
    Err(Error::Feature(format!("{}.attention.causal = false with {with}", model.architecture)))
}

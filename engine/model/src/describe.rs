//! From a header to a model: the input, each block and the head, as its architecture builds them.

use plimsoll_backend_api::graph::Op;
use plimsoll_gguf::Gguf;
use plimsoll_placement::Role;

use crate::architectures::{self, ARCHITECTURES, Architecture};
use crate::builder::{Builder, Shared};
use crate::draft_head::give_layer_input;
use crate::keys::{Keys, Reads};
use crate::params::Params;
use crate::{Error, ImageOptions, Model, Options, Pooling, Result, Side, Task, blocks, unread};

/// The values of `general.architecture` that can be described.
pub fn architectures() -> impl Iterator<Item = &'static str> {
    ARCHITECTURES.iter().map(|(name, _)| *name)
}

/// The hyperparameters of the model in `file`, and its architecture.
pub(crate) fn read<'a>(file: &'a Gguf, reads: &'a Reads) -> Result<(Params<'a>, &'static Architecture)> {
    file.header().check_is_model()?;
    let name: &str = file.header().require("general.architecture")?;
    let (name, architecture) = architectures::find(name).ok_or_else(|| Error::Architecture(name.into()))?;
    let keys = Keys { header: file.header(), architecture: name, reads };
    Ok((Params::read(file, keys, architecture)?, architecture))
}

/// Describes the model in `file`, from its header alone. A key or a tensor that would change its results, and that
/// the graphs do not take into account, is an error.
pub fn describe(file: &Gguf, options: &Options) -> Result<Model> {
    let reads = Reads::default();
    let (params, architecture) = read(file, &reads)?;
    build(file, params, architecture, options)
}

fn build(
    file: &Gguf,
    mut params: Params<'_>,
    architecture: &Architecture,
    options: &Options,
) -> Result<Model> {
    if params.task == Task::Diffusion && params.diffusion.is_none() {
        let name = params.keys.architecture;
        return Err(Error::Feature(format!("a diffusion model of the architecture {name:?}")));
    }
    let is_encoder = params.task == Task::Encoder;
    let all_states = options.all_states || options.features.contains(&Side::LayerInput(params.blocks));
    let all_states = if is_encoder { params.pooling == Pooling::Mean } else { all_states };
    let options = &Options { all_states, ..options.clone() };
    params.read_long_rope(file, options)?;
    let mut shared = Shared::default();

    let mut b = Builder::new(file, &params, options, None, &mut shared);
    let x = (architecture.input)(&mut b)?;
    let mut shape = b.shape(x);
    let mut stages = vec![b.finish(Role::Input, [x])?];

    for layer in 0..params.blocks {
        let mut b = Builder::new(file, &params, options, Some(layer), &mut shared);
        b.narrows = layer + 1 == params.blocks && !options.all_states;
        let x = b.input(shape)?;
        give_layer_input(&mut b, x, layer)?;
        let x = (architecture.block)(&mut b, x)?;
        let x = blocks::add_deepstack(&mut b, x)?;
        shape = b.shape(x);
        stages.push(b.finish(Role::Block, [x])?);
    }

    let mut b = Builder::new(file, &params, options, None, &mut shared);
    let x = b.input(shape)?;
    give_layer_input(&mut b, x, params.blocks)?;
    let outputs = (architecture.head)(&mut b, x)?;
    stages.push(b.finish_head(outputs)?);

    let model = Model::of(&params, shared, stages);
    if is_encoder {
        check_encoder(&model, architecture, options)?;
    }
    crate::adapter::check_all_used(file, &model, &options.adapters)?;
    unread::check_model_keys(&params, &model.stages)?;
    unread::check_tensors(file, [&model], |name| (architecture.is_spare)(&params, name))?;
    Ok(model)
}

/// Of a decoder's layers, only full GQA can be made bidirectional.
fn check_encoder(model: &Model, architecture: &Architecture, options: &Options) -> Result<()> {
    let mut ops = model.stages.iter().flat_map(|stage| stage.graph.ops());
    let is_causal = |op: &Op| match op {
        Op::Attention { window, ahead, .. } => window.is_some() || ahead.is_none(),
        _ => !op.caches().is_empty(),
    };
    let with = match architecture.task == Task::Causal && ops.any(is_causal) {
        true => "SWA, recurrent or MLA layers",
        false if options.images == ImageOptions::default() => return Ok(()),
        false => "a projector",
    };
    Err(Error::Feature(format!("{}.attention.causal = false with {with}", model.architecture)))
}

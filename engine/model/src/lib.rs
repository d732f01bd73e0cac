#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod architectures;
mod blocks;
mod builder;
mod error;
mod keys;
mod matrix;
mod mtp;
mod params;
mod projector;
mod rope;

use std::ops::Range;

use plimsoll_backend_api::graph::{Graph, Op, RowCount, Shape, ValueId};
use plimsoll_gguf::{Encoding, Gguf, Tensor};
use plimsoll_placement::Role;

pub use architectures::{Canvas, Diffusion};
pub use error::Error;
pub use mtp::describe_mtp;
pub use projector::{PROJECTOR_TYPES, Projector, describe_projector};

use architectures::ARCHITECTURES;
use builder::Builder;
use params::Params;

type Result<T> = std::result::Result<T, Error>;

/// Adds a block, or a part of one, to the builder: from its input to its output.
type Block = fn(&mut Builder<'_>, ValueId) -> Result<ValueId>;

/// The values of `general.architecture` that can be described.
pub fn architectures() -> impl Iterator<Item = &'static str> {
    ARCHITECTURES.iter().map(|(name, ..)| *name)
}

/// The choices that change a model's graphs.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Options {
    /// How keys are stored.
    pub keys: Encoding,
    /// How values are stored.
    pub values: Encoding,
    /// For tensor parallelism, each lane's share of the heads and of the feed-forward columns. They sum to 1.
    pub lanes: Option<Vec<f64>>,
    /// The longest context that will be used, if that is less than the trained one. Long rope depends on it.
    pub context: Option<u32>,
    /// Whether the output stage also gives every token's final state, as its third output.
    pub all_states: bool,
    /// How it reads images.
    pub images: Reading,
}

/// What a language model does for a projector's tokens, beside taking their embeddings. The default is nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reading {
    /// For each pair of rope, whether it turns by time (0), by the row (1) or by the column (2). Unless there are
    /// none, the model is fed [`Side::Positions`].
    pub axes: Vec<usize>,
    /// Whether an image's tokens all see one another. The model is then fed [`Side::Ahead`].
    pub looks_ahead: bool,
    /// How many of its first blocks are fed [`Side::Features`].
    pub taps: u32,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            keys: Encoding::F16,
            values: Encoding::F16,
            lanes: None,
            context: None,
            all_states: false,
            images: Reading::default(),
        }
    }
}

/// The part of a tensor that a weight is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Source {
    /// The tensor.
    pub tensor: Tensor,
    /// The rows of each of its matrices.
    pub rows: Range<u32>,
    /// The columns, in whole blocks.
    pub columns: Range<u32>,
    /// Whether it holds experts, of which a token uses only some.
    pub routed: bool,
    /// Whether those rows are the tensor's columns. It is then the whole tensor, in an encoding without blocks.
    pub transposed: bool,
}

/// A value that one stage makes for several later ones, or that the engine feeds to a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Side {
    /// Each block's own embedding of the tokens.
    LayerInputs,
    /// The step's keys, for the blocks that share a cache in this pool.
    Keys(u32),
    /// The step's values, likewise.
    Values(u32),
    /// Fed: for each token, the final state from which it was predicted.
    States,
    /// Fed: for each token, a position for each pair of rope.
    Positions,
    /// Fed: for each token, how many later ones it sees.
    Ahead,
    /// Fed: the values of each patch of an image.
    Pixels,
    /// Fed: the embedding of each patch's position.
    Places,
    /// What one stage of a projector has seen, on its way to the next part that takes it.
    Features(u32),
    /// Fed: 1 for a token of the canvas, and 0 for one of the prompt.
    Canvas,
    /// Fed: for each token of the canvas, the embedding that the step before expected there.
    Signal,
}

/// How the final states of a text's tokens become one embedding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// Their mean.
    Mean,
    /// The first token's.
    First,
    /// The last token's, which alone has seen them all. It is the choice unless the file states another.
    Last,
}

/// The input, a block or the output. Its first input is the first output of the stage before it. The output
/// stage gives the logits, and then the final state that they were made from.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stage {
    /// Which of them it is.
    pub role: Role,
    /// Its ops.
    pub graph: Graph,
    /// One for each of the graph's weights.
    pub sources: Vec<Source>,
    /// For each op, the lane that it belongs to if it works on shards.
    pub lanes: Vec<Option<usize>>,
    /// For each of the graph's caches, an id if several stages use it. Each of them stores the same rows there,
    /// so every device that runs any of them can have a copy of its own.
    pub shared_caches: Vec<Option<u8>>,
    /// The inputs and outputs that are sides.
    pub sides: Vec<(ValueId, Side)>,
}

/// Caches that share page tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pool {
    /// How many positions their layers look back over; all of them if `None`.
    pub window: Option<u32>,
    /// Whether they last for one layer of one step only, and so are part of the scratch.
    pub transient: bool,
}

/// A model as graphs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Model {
    /// The value of `general.architecture`.
    pub architecture: String,
    /// The context that it was trained for.
    pub trained_context: u32,
    /// The number of token ids, and of logits.
    pub vocabulary: u32,
    /// The largest value that passes from one stage to the next.
    pub carried: Shape,
    /// The values that a stage makes for several later ones. Those that no stage makes are fed.
    pub sides: Vec<(Side, Shape)>,
    /// How embeddings are made.
    pub pooling: Pooling,
    /// How it makes text, unless that is one token after another. It is then fed [`Side::Ahead`], and its pools
    /// are transient.
    pub diffusion: Option<Diffusion>,
    /// The pools that its caches name.
    pub pools: Vec<Pool>,
    /// The input, the blocks and the output.
    pub stages: Vec<Stage>,
}

impl Model {
    fn of(params: &Params<'_>, sides: Vec<(Side, Shape)>, stages: Vec<Stage>) -> Result<Self> {
        let windows = [None].into_iter().chain(params.window.as_ref().map(|window| Some(window.positions)));
        Ok(Self {
            architecture: params.keys.architecture.into(),
            trained_context: params.trained_context,
            vocabulary: params.vocabulary,
            carried: Shape::floats(RowCount::Tokens, params.width),
            sides,
            pooling: match params.keys.find::<u32>("pooling_type")? {
                Some(1) => Pooling::Mean,
                Some(2) => Pooling::First,
                _ => Pooling::Last,
            },
            pools: windows.map(|window| Pool { window, transient: params.diffusion.is_some() }).collect(),
            diffusion: params.diffusion.clone(),
            stages,
        })
    }
}

/// The hyperparameters of the model in `file`, and what builds its blocks.
fn read(file: &Gguf) -> Result<(Params<'_>, Block)> {
    let name: &str = file.header().require("general.architecture")?;
    if let Some(kind) = file.header().get::<&str>("general.type")?.filter(|&kind| kind != "model") {
        return Err(Error::NotAModel(kind.into()));
    }
    let known = ARCHITECTURES.iter().find(|(known, ..)| *known == name);
    let &(architecture, tune, block) = known.ok_or_else(|| Error::Architecture(name.into()))?;
    let mut params = Params::read(file, architecture)?;
    tune(&mut params)?;
    Ok((params, block))
}

/// Describes the model in `file`, from its header alone.
pub fn describe(file: &Gguf, options: &Options) -> Result<Model> {
    let (params, block) = read(file)?;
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
    Model::of(&params, sides, stages)
}

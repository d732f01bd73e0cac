//! Draft heads: small networks in files of their own, which draft tokens from the features of a target model.
//!
//! A head has two lists of stages over one KV cache. The fill stages store the keys and values of tokens that the
//! target has just read, and compute nothing else. The others draft.

mod assistant;
mod dflash;
mod eagle3;
mod layer;
mod stages;

use plimsoll_backend_api::graph::{Op, RowCount, Shape, ValueId};
use plimsoll_gguf::{Array, Gguf, Tensor};
use plimsoll_placement::Table;

use crate::blocks::EMBEDDING;
use crate::builder::Builder;
use crate::keys::{Keys, Reads};
use crate::{Error, Model, Options, Result, Side, Task};

/// The most layers of its target that a head may read.
const MOST_FEATURES: usize = 32;

/// How a head drafts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadKind {
    /// Gemma 4's assistant: a token at a time, from the target's final hidden state and its last layers' KV.
    Gemma4Assistant,
    /// EAGLE-3: a token at a time, from the hidden states at three of the target's layers.
    Eagle3,
    /// DFlash: a block of mask tokens at once, over keys and values that it makes of the target's hidden states.
    DFlash {
        /// The mask token.
        mask: u32,
        /// The most tokens that it was trained to draft at once.
        most: u32,
    },
}

/// What the engine needs to know of a head, beside its graphs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DraftHead {
    /// How it drafts.
    pub kind: HeadKind,
    /// How many of its first stages only fill its KV cache. A step runs either those or the others.
    pub fill_stages: usize,
    /// If it drafts from a part of the vocabulary, the token id of each of its logits, in `I64`.
    pub token_map: Option<Tensor>,
}

/// The model that a head drafts for.
#[derive(Clone, Copy)]
struct Target<'a> {
    file: &'a Gguf,
    model: &'a Model,
}

impl Target<'_> {
    /// Fails unless its hidden states have the `width` that the head was made for.
    fn check_width(&self, width: u32) -> Result<()> {
        let own = self.file.tensor(EMBEDDING).map_or(0, |table| table.shape()[0]);
        if own == u64::from(width) {
            return Ok(());
        }
        Err(Error::Mismatch(format!("it takes hidden states of {width} values, and the model's have {own}")))
    }

    fn check_gives(&self, side: Side, shape: Shape) -> Result<()> {
        match side {
            _ if !side.is_feature() || self.model.sides.contains(&(side, shape)) => Ok(()),
            Side::LayerInput(layer) => {
                let layers = self.model.stages.len() - 2;
                Err(Error::Mismatch(format!("it reads layer {layer}, and the model has {layers}")))
            }
            _ => Err(Error::Mismatch("its KV heads are not those of the model's last layers".into())),
        }
    }

    /// Whether a sequence of it can go back only where a cache with this sliding window can too.
    fn is_bound_by(&self, window: Option<u32>) -> bool {
        let mut caches = self.model.stages.iter().flat_map(|stage| stage.graph.caches());
        caches.any(|cache| cache.pool.is_none_or(|pool| self.model.pools[pool as usize].window == window))
    }
}

impl Side {
    /// Whether a target gives it and a draft head is fed it.
    pub fn is_feature(self) -> bool {
        matches!(self, Self::LayerInput(_) | Self::Keys(_) | Self::Values(_))
    }
}

/// Whether `file` is the kind of head that llama.cpp runs as its target's MTP module.
pub fn is_mtp_head(file: &Gguf) -> bool {
    architecture(file).is_ok_and(|name| name == assistant::NAME)
}

fn architecture(file: &Gguf) -> Result<&str> {
    Ok(file.header().require("general.architecture")?)
}

fn unknown(name: &str) -> Error {
    Error::Feature(format!("a draft head of the architecture {name:.64?}"))
}

/// What the head in `file` reads of its target, for that one's [`Options::features`].
pub fn head_features(file: &Gguf) -> Result<Vec<Side>> {
    match architecture(file)? {
        assistant::NAME => Ok([0, 1].map(|pool| [Side::Keys(pool), Side::Values(pool)]).concat()),
        name @ (eagle3::NAME | dflash::NAME) => {
            layer_inputs(Keys { header: file.header(), architecture: name, reads: &Reads::default() })
        }
        name => Err(unknown(name)),
    }
}

/// Describes the head in `file`. `target` must have been described from `target_file` with the [`head_features`].
pub fn describe_head(
    file: &Gguf,
    (target_file, target): (&Gguf, &Model),
    options: &Options,
) -> Result<(Model, DraftHead)> {
    if target.task != Task::Causal {
        return Err(Error::Mismatch("the model is not a causal one".into()));
    }
    let target = Target { file: target_file, model: target };
    let (mut model, head) = match architecture(file)? {
        assistant::NAME => assistant::describe(file, target, options)?,
        eagle3::NAME => eagle3::describe(file, target, options)?,
        dflash::NAME => dflash::describe(file, target, options)?,
        name => return Err(unknown(name)),
    };
    model.sides.iter().try_for_each(|&(side, shape)| target.check_gives(side, shape))?;
    // A head cannot compute its cache again, so it must keep every position that its target can go back to.
    for pool in &mut model.pools {
        pool.window = pool.window.filter(|_| target.is_bound_by(pool.window));
    }
    Ok((model, head))
}

/// The layers whose inputs a head reads, in its own order.
fn layer_inputs(keys: Keys<'_>) -> Result<Vec<Side>> {
    const KEY: &str = "target_layers";
    let count = keys.require::<Array<'_>>(KEY)?.len();
    if !(1..=MOST_FEATURES).contains(&count) {
        return Err(keys.wrong(KEY, format!("{count} layers"), format!("from 1 to {MOST_FEATURES}")));
    }
    let layer = |index: u32| keys.of_layer(KEY, index, None, 0..=Table::MOST_BLOCKS as u32);
    (0..count as u32).map(|index| layer(index).map(Side::LayerInput)).collect()
}

/// Those inputs side by side, each of `width` values.
fn joined_layer_inputs(b: &mut Builder<'_>, width: u32) -> Result<ValueId> {
    let sides = layer_inputs(b.params.keys)?;
    let shape = Shape::floats(RowCount::Tokens, width);
    let first = b.fed(sides[0], shape)?;
    sides[1..].iter().try_fold(first, |all, &side| {
        let next = b.fed(side, shape)?;
        b.op(Op::Join { a: all, b: next, groups: 1 })
    })
}

/// In a target, gives the input `x` of `layer` if a head reads it. Of several residual streams, it gives their mean.
pub(crate) fn give_layer_input(b: &mut Builder<'_>, x: ValueId, layer: u32) -> Result<()> {
    let side = Side::LayerInput(layer);
    if !b.options.features.contains(&side) {
        return Ok(());
    }
    let width = b.params.width;
    let value = match b.shape(x).width / width {
        1 => b.copy(x)?,
        streams => {
            let scale = 1.0 / streams as f32;
            b.op(Op::Blend { a: x, b: None, width, weights: None, first: 0, streams: 1, scale })?
        }
    };
    b.give(side, value);
    Ok(())
}

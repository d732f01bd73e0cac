//! From the patches of each token, side by side, to its embedding.

use plimsoll_backend_api::graph::{Activation, Op, ValueId};
use plimsoll_placement::Role;

use super::tower::{layer_norm, linear};
use super::{Sizes, floats};
use crate::builder::Builder;
use crate::{Model, Result, Side};

pub(super) fn describe(sizes: &Sizes<'_>) -> Result<Model> {
    let (width, mut sides) = (sizes.params.width, Vec::new());
    let merged = floats(width * sizes.merge * sizes.merge);
    let mut b = sizes.builder(&mut sides);
    let x = b.fed(Side::Features(0), merged)?;
    let x = if sizes.is_qwen { hidden(&mut b, x, "mm.0")? } else { pool(&mut b, x)? };
    let (carried, input) = (b.shape(x), b.finish(Role::Input, [x])?);

    let mut b = sizes.builder(&mut sides);
    let x = b.input(carried)?;
    let mut results = vec![match sizes.is_qwen {
        true => linear(&mut b, x, "mm.2", sizes.output)?,
        false => b.project(x, b.transposed("mm.input_projection.weight", width, sizes.output)?, None)?,
    }];
    for (result, block) in (1..).zip(&sizes.taps) {
        let name = |stem: &str| format!("v.deepstack.{block}.{stem}");
        let x = b.fed(Side::Features(result), merged)?;
        let x = layer_norm(&mut b, x, &name("norm"))?;
        let x = hidden(&mut b, x, &name("fc1"))?;
        results.push(linear(&mut b, x, &name("fc2"), sizes.output)?);
    }
    let output = b.finish(Role::Output, results)?;
    Ok(sizes.model(carried, sides, vec![input, output]))
}

fn hidden(b: &mut Builder<'_>, x: ValueId, stem: &str) -> Result<ValueId> {
    let gate = linear(b, x, stem, b.shape(x).width)?;
    b.op(Op::Gate { gate, up: None, activation: Activation::Gelu })
}

/// The normed mean of the patches. The norm of their sum is the same, with an epsilon to match.
fn pool(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let (len, group) = (b.params.width, b.shape(x).width);
    let patches = (0..group / len).map(|patch| b.op(Op::Slice { x, group, start: patch * len, len }));
    let parts = patches.collect::<Result<Vec<_>>>()?;
    let epsilon = b.params.epsilon * (parts.len() as f32).powi(2);
    let (x, gains) = (b.op(Op::Sum { parts })?, Some(b.table("mm.soft_emb_norm.weight", &[len], false)?));
    b.op(Op::RmsNorm { x, group: len, gains, epsilon })
}

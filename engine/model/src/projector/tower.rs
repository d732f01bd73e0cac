//! A vision transformer, in which every patch sees every other.

use plimsoll_backend_api::graph::{Cache, MAX_DIMENSION, Op, ValueId};
use plimsoll_gguf::Encoding;
use plimsoll_placement::Role;

use super::{Sizes, floats};
use crate::builder::Builder;
use crate::rope::Rope;
use crate::{Model, Result, Side};

const PATCH: &str = "v.patch_embd";
const ROPE_BASE: f32 = 10_000.0;

pub(super) fn describe(sizes: &Sizes<'_>) -> Result<Model> {
    let (shape, mut sides) = (floats(sizes.params.width), Vec::new());
    let mut b = sizes.builder(&mut sides);
    let x = embed(&mut b, sizes)?;
    let mut stages = vec![b.finish(Role::Input, [x])?];

    for number in 0..sizes.params.blocks {
        let mut b = sizes.builder(&mut sides);
        let x = b.input(shape)?;
        let x = block(&mut b, sizes, &format!("v.blk.{number}"), x)?;
        if sizes.taps.contains(&number) {
            let kept = copy(&mut b, x)?;
            b.give(Side::Features(number), kept);
        }
        stages.push(b.finish(Role::Block, [x])?);
    }

    let mut b = sizes.builder(&mut sides);
    let x = b.input(shape)?;
    let mut results = vec![layer_norm(&mut b, x, "v.post_ln")?];
    for &number in &sizes.taps {
        let kept = b.take(Side::Features(number))?;
        results.extend(kept.map(|kept| copy(&mut b, kept)).transpose()?);
    }
    stages.push(b.finish(Role::Output, results)?);
    Ok(sizes.model(shape, sides, stages))
}

/// A value can leave a stage by one way only.
fn copy(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let width = b.shape(x).width;
    b.op(Op::Slice { x, group: width, start: 0, len: width })
}

/// Qwen's convolution spans two frames, and an image is both of them.
fn embed(b: &mut Builder<'_>, sizes: &Sizes<'_>) -> Result<ValueId> {
    let (width, patch) = (b.params.width, sizes.patch);
    let mut parts = vec![b.fed(Side::Places, floats(width))?];
    let pixels = b.fed(Side::Pixels, floats(3 * patch * patch))?;
    let bias = b.tensor(&format!("{PATCH}.bias"), &[width])?;
    // One tensor may have both frames, one after the other within each channel.
    if let Ok(matrix) = b.flattened(&format!("{PATCH}.weight"), [patch, patch, 2, 3 * width], width) {
        let frames = b.op(Op::Join { a: pixels, b: pixels, groups: 3 })?;
        parts.push(b.project(frames, matrix.with_bias(bias), None)?);
        return b.op(Op::Sum { parts });
    }
    for (suffix, biased) in [("", true), (".1", false)].into_iter().take(1 + usize::from(sizes.is_qwen)) {
        let mut matrix = b.flattened(&format!("{PATCH}.weight{suffix}"), [patch, patch, 3, width], width)?;
        if biased {
            matrix = matrix.with_bias(bias.clone());
        }
        parts.push(b.project(pixels, matrix, None)?);
    }
    b.op(Op::Sum { parts })
}

pub(super) fn layer_norm(b: &mut Builder<'_>, x: ValueId, stem: &str) -> Result<ValueId> {
    let width = b.shape(x).width;
    let gains = b.table(&b.name(stem, "weight"), &[width], false)?;
    let bias = b.optional_vector(&b.name(stem, "bias"), width, 0..width)?;
    b.op(Op::LayerNorm { x, gains, bias, epsilon: b.params.epsilon })
}

/// The product with a matrix of `rows` rows.
pub(super) fn linear(b: &mut Builder<'_>, x: ValueId, stem: &str, rows: u32) -> Result<ValueId> {
    b.project(x, b.matrix(stem, b.shape(x).width, rows, 0)?, None)
}

fn block(b: &mut Builder<'_>, sizes: &Sizes<'_>, prefix: &str, x: ValueId) -> Result<ValueId> {
    let (width, name) = (b.params.width, |stem: &str| format!("{prefix}.{stem}"));
    let normed = layer_norm(b, x, &name("ln1"))?;
    let mixed = attention(b, sizes, prefix, normed)?;
    let change = linear(b, mixed, &name("attn_out"), width)?;
    let x = b.op(Op::Add { a: x, b: change, scale: 1.0 })?;

    let hidden = b.params.keys.get("feed_forward_length", None, 1..=MAX_DIMENSION)?;
    // In the first files for Gemma 3, the two have each other's names.
    let swapped = hidden != width && b.tensor(&name("ffn_down.weight"), &[width, hidden]).is_ok();
    let [up, down] = if swapped { ["ffn_down", "ffn_up"] } else { ["ffn_up", "ffn_down"] };
    let normed = layer_norm(b, x, &name("ln2"))?;
    let gate = linear(b, normed, &name(up), hidden)?;
    let active = b.op(Op::Gate { gate, up: None, activation: b.params.activation })?;
    let change = linear(b, active, &name(down), width)?;
    b.op(Op::Add { a: x, b: change, scale: 1.0 })
}

fn attention(b: &mut Builder<'_>, sizes: &Sizes<'_>, prefix: &str, x: ValueId) -> Result<ValueId> {
    let (width, heads) = (b.params.width, sizes.heads);
    let (head_size, stems) = (width / heads, ["q", "k", "v"].map(|part| format!("{prefix}.attn_{part}")));
    let parts = stems.each_ref().map(|stem| (stem.as_str(), width));
    let [q, k, v] = b.matrices(&format!("{prefix}.attn_qkv"), parts, width, 0)?;
    let (mut q, mut k, v) = (b.project(x, q, None)?, b.project(x, k, None)?, b.project(x, v, None)?);
    if sizes.is_qwen {
        // Half of the pairs turn by the patch's row, and half by its column.
        let positions = Some(b.fed(Side::Positions, floats(head_size / 2))?);
        let base = b.params.keys.factor("rope.freq_base")?.unwrap_or(ROPE_BASE);
        for x in [&mut q, &mut k] {
            let frequencies = Rope::plain(head_size / 2, base).frequencies.repeat(2);
            let (halves, factors, magnitude) = (true, None, 1.0);
            *x = b.op(Op::Rope { x: *x, head_size, frequencies, halves, factors, magnitude, positions })?;
        }
    }
    let cache = Cache::paged(0, Encoding::F16, heads, head_size);
    let (keys, values) = (b.paged_cache(cache, None)?, Some(b.paged_cache(cache, None)?));
    let (ahead, scale) = (Some(b.fed(Side::Ahead, floats(1))?), 1.0 / (head_size as f32).sqrt());
    let (v, window, sinks) = (Some(v), None, None);
    b.op(Op::Attention { q, k, v, keys, values, value_size: head_size, scale, window, sinks, ahead })
}

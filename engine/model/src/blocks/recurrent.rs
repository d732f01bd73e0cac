//! Layers that keep a state of fixed size in place of a KV cache. Tensor parallelism does not divide them.

use plimsoll_backend_api::graph::{Activation, Op, ValueId};

use super::norm_groups;
use crate::Result;
use crate::builder::Builder;
use crate::params::MOST_HEADS;

/// Convolves each channel of `x` with the tensor `stem`, whose number of taps is under `key`.
fn convolve(b: &mut Builder<'_>, x: ValueId, stem: &str, key: &str) -> Result<ValueId> {
    let (count, channels) = (b.params.keys.get(key, None, 2..=64)?, b.shape(x).width);
    let (taps, state) =
        (b.table(&b.name(stem, "weight"), &[count, channels], false)?, b.state(count - 1, channels)?);
    b.op(Op::ShortConv { x, taps, state })
}

/// A gated delta network: a short convolution, the delta rule, and a normed and gated result.
pub(crate) fn delta_rule(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let (keys, width) = (b.params.keys, b.params.width);
    let count = |key: &str| keys.get(key, None, 1..=MOST_HEADS);
    let (size, key_heads, heads) =
        (count("ssm.state_size")?, count("ssm.group_count")?, count("ssm.time_step_rank")?);

    let qkv = b.project(x, b.matrix("attn_qkv", width, (2 * key_heads + heads) * size, 0)?, None)?;
    let gate = b.project(x, b.matrix("attn_gate", width, heads * size, 0)?, None)?;
    let decay = b.project(
        x,
        b.matrix("ssm_alpha", width, heads, 0)?.with_bias(b.tensor(&b.name("ssm_dt", "bias"), &[heads])?),
        None,
    )?;
    let strength = b.project(x, b.matrix("ssm_beta", width, heads, 0)?, None)?;
    let qkv = convolve(b, qkv, "ssm_conv1d", "ssm.conv_kernel")?;
    let qkv = b.op(Op::Gate { gate: qkv, up: None, activation: Activation::Silu })?;

    let rates = b.table(b.name("ssm_a", "").trim_end_matches('.'), &[heads], false)?;
    let state = b.state(heads, size * size)?;
    let mixed =
        b.op(Op::DeltaRule { qkv, decay, strength, rates, state, key_heads, epsilon: b.params.epsilon })?;
    let up = Some(norm_groups(b, mixed, "ssm_norm", size)?);
    let gated = b.op(Op::Gate { gate, up, activation: Activation::Silu })?;
    b.project(gated, b.matrix("ssm_out", heads * size, width, 0)?, None)
}

/// A short convolution between two gates.
pub(crate) fn gated_convolution(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let (width, activation) = (b.params.width, Activation::Identity);
    let all = b.matrix("shortconv.in_proj", width, 3 * width, 0)?;
    let mut third = |index: u32| b.project(x, all.rows(&(index..index + 1), width), None);
    let (before, after, signal) = (third(0)?, third(1)?, third(2)?);
    let signal = b.op(Op::Gate { gate: before, up: Some(signal), activation })?;
    let up = Some(convolve(b, signal, "shortconv.conv", "shortconv.l_cache")?);
    let gated = b.op(Op::Gate { gate: after, up, activation })?;
    b.project(gated, b.matrix("shortconv.out_proj", width, width, 0)?, None)
}

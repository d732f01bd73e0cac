//! Layers that keep a state of fixed size in place of a KV cache. Tensor parallelism splits their key heads, or
//! their channels.

use std::ops::Range;

use plimsoll_backend_api::graph::{Activation, Op, ValueId};
use plimsoll_gguf::Tensor;

use super::rms_norm_groups;
use crate::builder::Builder;
use crate::matrix::Matrix;
use crate::params::MOST_HEADS;
use crate::{Result, Source};

/// A causal depthwise convolution of each channel over the last few tokens, with its bias if the file has one.
pub(crate) struct Convolution {
    weights: Tensor,
    bias: Option<Tensor>,
    pub(crate) taps: u32,
    /// The tokens from one tap to the next.
    pub(crate) dilation: u32,
    /// Each token's own additions to the taps.
    pub(crate) dynamic: Option<ValueId>,
    /// If the input is added to the result, the scale of that sum.
    pub(crate) residual: Option<f32>,
}

impl Convolution {
    /// The tensor `stem`, whose number of taps is under `key`.
    pub(crate) fn read(b: &Builder<'_>, stem: &str, key: &str, channels: u32) -> Result<Self> {
        let taps = b.params.keys.get(key, None, 2..=64)?;
        let weights = b.reshaped(&b.name(stem, "weight"), &[taps, channels])?;
        let bias = Some(b.name(stem, "bias")).filter(|name| b.has(name));
        let bias = bias.map(|name| b.tensor(&name, &[channels])).transpose()?;
        Ok(Self { weights, bias, taps, dilation: 1, dynamic: None, residual: None })
    }

    /// `x` has the channels from `first` on.
    pub(crate) fn apply(&self, b: &mut Builder<'_>, x: ValueId, first: u32) -> Result<ValueId> {
        let Self { dilation, dynamic, residual, .. } = *self;
        let width = b.shape(x).width;
        let channels = first..first + width;
        let taps = b.declare_floats(Source::new(self.weights.clone(), channels.clone(), 0..self.taps))?;
        let bias =
            self.bias.clone().map(|bias| b.declare_floats(Source::new(bias, 0..1, channels))).transpose()?;
        let state = b.state((self.taps - 1) * dilation, width)?;
        b.op(match (bias, dilation, dynamic, residual) {
            (None, 1, None, None) => Op::ShortConv { x, taps, state },
            _ => {
                let scale = residual.unwrap_or(1.0);
                Op::Convolve { x, taps, state, dilation, bias, dynamic, residual: residual.is_some(), scale }
            }
        })
    }

    /// The same, and then SiLU.
    pub(crate) fn activated(&self, b: &mut Builder<'_>, x: ValueId, first: u32) -> Result<ValueId> {
        let gate = self.apply(b, x, first)?;
        b.op(Op::Gate { gate, up: None, activation: Activation::Silu })
    }
}

/// Gated DeltaNet: a short convolution, the gated delta rule, and a normed and gated output.
pub(crate) fn gated_delta_net(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    delta_net(b, x, Activation::Silu)
}

/// The same with any activation of the output's gate.
pub(crate) fn delta_net(b: &mut Builder<'_>, x: ValueId, activation: Activation) -> Result<ValueId> {
    let layer = DeltaNet::read(b, activation)?;
    let DeltaRule { size, key_heads, heads, .. } = layer.rule;
    let step = layer.rule.output.column_step(size);
    if b.options.tensor_split.is_none() || !key_heads.is_multiple_of(step) || !heads.is_multiple_of(key_heads)
    {
        let qkv = layer.convolved(b, x, &(0..2 * key_heads + heads))?;
        return layer.mix(b, x, qkv, &(0..heads), key_heads);
    }
    // A key head serves every `key_heads`th value head, so a rank's value heads lie in several runs.
    let parts = b.sharded(key_heads, step, |b, own| {
        let after = |runs: u32| own.start + runs * key_heads..own.end + runs * key_heads;
        let q = layer.convolved(b, x, own)?;
        let k = layer.convolved(b, x, &after(1))?;
        let qk = b.op(Op::Join { a: q, b: k, groups: 1 })?;
        let run = |b: &mut Builder<'_>, index: u32| {
            let v = layer.convolved(b, x, &after(2 + index))?;
            let qkv = b.op(Op::Join { a: qk, b: v, groups: 1 })?;
            layer.mix(b, x, qkv, &after(index), own.len() as u32)
        };
        (1..heads / key_heads).try_fold(run(b, 0)?, |sum, index| {
            let next = run(b, index)?;
            b.op(Op::Add { a: sum, b: next, scale: 1.0 })
        })
    })?;
    b.sum(parts)
}

/// The part of Gated DeltaNet that does not depend on how its input projections are stored.
pub(crate) struct DeltaRule {
    pub(crate) size: u32,
    pub(crate) key_heads: u32,
    pub(crate) heads: u32,
    pub(crate) convolution: Convolution,
    pub(crate) output: Matrix,
    activation: Activation,
}

impl DeltaRule {
    /// `activation` is that of the output's gate.
    pub(crate) fn read(b: &Builder<'_>, activation: Activation) -> Result<Self> {
        let count = |key: &str| b.params.keys.get(key, None, 1..=MOST_HEADS);
        let size = count("ssm.state_size")?;
        let key_heads = count("ssm.group_count")?;
        let heads = count("ssm.time_step_rank")?;
        let convolution =
            Convolution::read(b, "ssm_conv1d", "ssm.conv_kernel", (2 * key_heads + heads) * size)?;
        let output = b.matrix("ssm_out", heads * size, b.params.width, 0)?;
        Ok(Self { size, key_heads, heads, convolution, output, activation })
    }

    /// What the value heads `own` add to the result. `qkv` has them, after `key_heads` queries and keys.
    pub(crate) fn apply(
        &self,
        b: &mut Builder<'_>,
        [qkv, gate, decay, strength]: [ValueId; 4],
        own: &Range<u32>,
        key_heads: u32,
    ) -> Result<ValueId> {
        let rates = b.vector(b.name("ssm_a", "").trim_end_matches('.'), self.heads, own.clone())?;
        let state = b.state(own.len() as u32, self.size * self.size)?;
        let epsilon = b.params.epsilon;
        let mixed = b.op(Op::DeltaRule { qkv, decay, strength, rates, state, key_heads, epsilon })?;
        let up = Some(rms_norm_groups(b, mixed, "ssm_norm", self.size)?);
        let gated = b.op(Op::Gate { gate, up, activation: self.activation })?;
        b.project(gated, self.output.columns(own, self.size), None)
    }
}

struct DeltaNet {
    rule: DeltaRule,
    to_qkv: Matrix,
    to_gate: Matrix,
    to_decay: Matrix,
    to_strength: Matrix,
}

impl DeltaNet {
    fn read(b: &Builder<'_>, activation: Activation) -> Result<Self> {
        let width = b.params.width;
        let rule @ DeltaRule { size, key_heads, heads, .. } = DeltaRule::read(b, activation)?;
        let channels = (2 * key_heads + heads) * size;
        let bias = b.tensor(&b.name("ssm_dt", "bias"), &[heads])?;
        let [to_qkv, to_gate] =
            b.matrices("attn_qkv_gate", [("attn_qkv", channels), ("attn_gate", heads * size)], width, 0)?;
        let [to_strength, to_decay] =
            b.matrices("ssm_beta_alpha", [("ssm_beta", heads), ("ssm_alpha", heads)], width, 0)?;
        Ok(Self { rule, to_qkv, to_gate, to_decay: to_decay.with_bias(bias), to_strength })
    }

    /// Some of the heads, where those of the queries, the keys and the values are numbered in that order.
    fn convolved(&self, b: &mut Builder<'_>, x: ValueId, heads: &Range<u32>) -> Result<ValueId> {
        let raw = b.project(x, self.to_qkv.rows(heads, self.rule.size), None)?;
        self.rule.convolution.activated(b, raw, heads.start * self.rule.size)
    }

    /// As [`DeltaRule::apply`], with the other projections.
    fn mix(
        &self,
        b: &mut Builder<'_>,
        x: ValueId,
        qkv: ValueId,
        own: &Range<u32>,
        key_heads: u32,
    ) -> Result<ValueId> {
        let gate = b.project(x, self.to_gate.rows(own, self.rule.size), None)?;
        let decay = b.project(x, self.to_decay.rows(own, 1), None)?;
        let strength = b.project(x, self.to_strength.rows(own, 1), None)?;
        self.rule.apply(b, [qkv, gate, decay, strength], own, key_heads)
    }
}

/// Kimi delta attention (KDA): a delta rule with a decay for each channel. That and the output's gate have low rank.
pub(crate) fn kimi_delta_attention(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let width = b.params.width;
    let size = b.params.keys.get("kda.head_dim", None, 1..=MOST_HEADS)?;
    let floor =
        b.params.keys.get("kda.gate_lower_bound", Some(f32::NEG_INFINITY), f32::NEG_INFINITY..=0.0)?;
    let floor = floor.is_finite().then_some(floor);
    let heads = b.count("attention.head_count", None, 1..=MOST_HEADS)?;
    let inner = heads * size;
    let to_qkv =
        b.matrices("attn_qkv", ["attn_q", "attn_k", "attn_v"].map(|stem| (stem, inner)), width, 0)?;
    let to_decay =
        b.matrix("ssm_f_b", size, inner, 0)?.with_bias(b.tensor(&b.name("ssm_dt", "bias"), &[inner])?);
    let to_gate = b.matrix("ssm_g_b", size, inner, 0)?;
    let to_strength = b.matrix("ssm_beta", width, heads, 0)?;
    let output = b.matrix("attn_output", inner, width, 0)?;
    let low_decay = b.linear(x, "ssm_f_a", size)?;
    let low_gate = b.linear(x, "ssm_g_a", size)?;
    let parts = b.sharded(heads, output.column_step(size), |b, own| {
        let strength = b.project(x, to_strength.rows(own, 1), None)?;
        let mut qkv = None;
        for (weights, stem) in to_qkv.iter().zip(["ssm_conv1d_q", "ssm_conv1d_k", "ssm_conv1d_v"]) {
            let raw = b.project(x, weights.rows(own, size), None)?;
            let next =
                Convolution::read(b, stem, "ssm.conv_kernel", inner)?.activated(b, raw, own.start * size)?;
            qkv = Some(qkv.map_or(Ok(next), |a| b.op(Op::Join { a, b: next, groups: 1 }))?);
        }
        let qkv = qkv.expect("it has three parts");
        let decay = b.project(low_decay, to_decay.rows(own, size), None)?;
        let rates = b.vector(b.name("ssm_a", "").trim_end_matches('.'), heads, own.clone())?;
        let state = b.state(own.len() as u32, size * size)?;
        let mixed =
            b.op(Op::ChannelDeltaRule { qkv, decay, strength, rates, state, epsilon: 1e-6, floor })?;
        let up = Some(rms_norm_groups(b, mixed, "ssm_norm", size)?);
        let gate = b.project(low_gate, to_gate.rows(own, size), None)?;
        let gated = b.op(Op::Gate { gate, up, activation: Activation::Sigmoid })?;
        b.project(gated, output.columns(own, size), None)
    })?;
    b.sum(parts)
}

/// A short convolution between two gates.
pub(crate) fn gated_short_conv(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let width = b.params.width;
    let activation = Activation::Identity;
    let all = b.matrix("shortconv.in_proj", width, 3 * width, 0)?;
    let output = b.matrix("shortconv.out_proj", width, width, 0)?;
    let convolution = Convolution::read(b, "shortconv.conv", "shortconv.l_cache", width)?;
    let parts = b.sharded(width, output.column_step(1), |b, own| {
        let mut third = |index: u32| b.project(x, all.rows(&(index..index + 1), width).rows(own, 1), None);
        let before = third(0)?;
        let after = third(1)?;
        let signal = third(2)?;
        let signal = b.op(Op::Gate { gate: before, up: Some(signal), activation })?;
        let up = Some(convolution.apply(b, signal, own.start)?);
        let gated = b.op(Op::Gate { gate: after, up, activation })?;
        b.project(gated, output.columns(own, 1), None)
    })?;
    b.sum(parts)
}

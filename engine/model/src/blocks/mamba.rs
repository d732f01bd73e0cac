//! Mamba-2: a short convolution, the selective scan, and a gated and normed output.
//!
//! Tensor parallelism splits its groups of heads. The norm spans a group, so a layer with one group stays whole.

use std::ops::Range;

use plimsoll_backend_api::graph::{Activation, MAX_DIMENSION, Op, ValueId, WeightId};

use super::Convolution;
use crate::builder::Builder;
use crate::matrix::Matrix;
use crate::params::MOST_HEADS;
use crate::{Error, Result, Source};

pub(crate) fn mamba2(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let layer = Mamba::read(b)?;
    let Mamba { inner, groups, state_size, .. } = layer;
    let step = layer.output.column_step(inner / groups);
    if b.options.tensor_split.is_none() || groups <= step {
        let xbc = layer.convolved(b, x, 0, &(0..1), layer.to_xbc.height())?;
        return layer.scan(b, x, xbc, &(0..groups));
    }
    let parts = b.sharded(groups, step, |b, own| {
        let mut xbc = layer.convolved(b, x, 0, own, inner / groups)?;
        for first in [inner, inner + groups * state_size] {
            let next = layer.convolved(b, x, first, own, state_size)?;
            xbc = b.op(Op::Join { a: xbc, b: next, groups: 1 })?;
        }
        layer.scan(b, x, xbc, own)
    })?;
    b.sum(parts)
}

struct Mamba {
    /// The values of all heads.
    inner: u32,
    heads: u32,
    groups: u32,
    state_size: u32,
    convolution: Convolution,
    to_gate: Matrix,
    to_xbc: Matrix,
    to_steps: Matrix,
    output: Matrix,
}

impl Mamba {
    fn read(b: &Builder<'_>) -> Result<Self> {
        let keys = b.params.keys;
        let width = b.params.width;
        let inner = keys.get("ssm.inner_size", None, 1..=MAX_DIMENSION)?;
        let heads = keys.get("ssm.time_step_rank", None, 1..=MOST_HEADS)?;
        let groups = keys.get("ssm.group_count", None, 1..=heads)?;
        let state_size = keys.get("ssm.state_size", None, 1..=MOST_HEADS)?;
        if !inner.is_multiple_of(heads) || !heads.is_multiple_of(groups) {
            let expected =
                format!("a divisor of the inner size, {inner}, and a multiple of the groups, {groups}");
            return Err(keys.wrong("ssm.time_step_rank", heads, expected));
        }
        // The steps have a bias of their own, and a matmul takes only one.
        if let Some(name) = Some(b.name("ssm_in", "bias")).filter(|name| b.has(name)) {
            return Err(Error::UnknownTensor(name));
        }
        let channels = inner + 2 * groups * state_size;
        let input = b.matrix("ssm_in", width, inner + channels + heads, 0)?;
        let bias = b.tensor(&b.name("ssm_dt", "bias"), &[heads])?;
        Ok(Self {
            inner,
            heads,
            groups,
            state_size,
            convolution: Convolution::read(b, "ssm_conv1d", "ssm.conv_kernel", channels)?,
            to_gate: input.rows(&(0..inner), 1),
            to_xbc: input.rows(&(inner..inner + channels), 1),
            to_steps: input.rows(&(inner + channels..input.height()), 1).with_bias(bias),
            output: b.matrix("ssm_out", inner, width, 0)?,
        })
    }

    /// The `units` of `unit` channels each, counted from the channel `first`.
    fn convolved(
        &self,
        b: &mut Builder<'_>,
        x: ValueId,
        first: u32,
        units: &Range<u32>,
        unit: u32,
    ) -> Result<ValueId> {
        let channels = first + units.start * unit..first + units.end * unit;
        let raw = b.project(x, self.to_xbc.rows(&channels, 1), None)?;
        self.convolution.activated(b, raw, channels.start)
    }

    /// What the groups `own` add to the result. `xbc` has their channels.
    fn scan(&self, b: &mut Builder<'_>, x: ValueId, xbc: ValueId, own: &Range<u32>) -> Result<ValueId> {
        let Self { inner, heads, groups, state_size, .. } = *self;
        let group = inner / groups;
        let gate = b.project(x, self.to_gate.rows(own, group), None)?;
        let steps = b.project(x, self.to_steps.rows(own, heads / groups), None)?;
        let rates = self.own_part(b, "ssm_a", heads, own)?;
        let skips = self.own_part(b, "ssm_d", heads, own)?;
        let state = b.state(b.shape(steps).width, (inner / heads).saturating_mul(state_size))?;
        let groups = own.len() as u32;
        let up = Some(b.op(Op::SelectiveScan { xbc, steps, rates, skips, state, groups, state_size })?);
        let gated = b.op(Op::Gate { gate, up, activation: Activation::Silu })?;
        let gains = self.own_part(b, "ssm_norm.weight", inner, own)?;
        let normed = b.op(Op::GroupedRmsNorm { x: gated, group, gains, epsilon: b.params.epsilon })?;
        b.project(normed, self.output.columns(own, group), None)
    }

    /// The share of the groups `own` in this block's tensor `name`, which has `len` values.
    fn own_part(&self, b: &mut Builder<'_>, name: &str, len: u32, own: &Range<u32>) -> Result<WeightId> {
        let tensor = b.reshaped(b.name(name, "").trim_end_matches('.'), &[len])?;
        let unit = len / self.groups;
        b.declare_floats(Source::new(tensor, 0..1, own.start * unit..own.end * unit))
    }
}

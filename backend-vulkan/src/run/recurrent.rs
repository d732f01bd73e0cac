//! Ops that go through each sequence's tokens in order, with its state.

use plimsoll_backend_api::Result;
use plimsoll_backend_api::graph::{Op, ValueId};

use super::{Frame, Launch, THREADS};

/// The largest head whose state the delta rule keeps in registers.
pub(crate) const MAX_DELTA_SIZE: u32 = 512;

/// The largest state size for which the selective scan's operands fit in workgroup memory.
pub(crate) const MAX_SCAN_SIZE: u32 = 256;

/// The least tokens that one thread of a compressor takes.
const LEAST_RUN: u32 = 16;

/// The threads that share a column of a state, about 16 values to each.
fn lanes_for(size: u32) -> u32 {
    (size / 16).next_power_of_two()
}

impl Frame<'_> {
    pub(super) fn recur(&mut self, value: ValueId) -> Result<()> {
        let op = self.graph.op(value);
        // The loops that stage operands add to those over the tokens.
        let each = if matches!(op, Op::ChannelDeltaRule { .. } | Op::SelectiveScan { .. }) { 8 } else { 1 };
        self.allow_iterations(each * u64::from(self.shape.longest), "take this many tokens at once")?;
        let mut launch = match op {
            Op::ShortConv { .. } | Op::Convolve { .. } => self.convolve(op),
            Op::Compress { .. } => self.compress(op, self.graph[value].width),
            Op::SelectiveScan { .. } => self.scan(op, self.graph[value].width),
            _ => self.delta_rule(op, self.graph[value].width),
        };
        self.with_step(&mut launch);
        launch.write("state", &self.bound.caches[op.caches()[0].index()]).write("result", self.value(value));
        self.launches.push(launch);
        Ok(())
    }

    fn convolve(&self, op: &Op) -> Launch {
        let (Op::ShortConv { x, taps, .. } | Op::Convolve { x, taps, .. }) = *op else { unreachable!() };
        let (dilation, bias, dynamic, residual, scale) = match *op {
            Op::Convolve { dilation, bias, dynamic, residual, scale, .. } => {
                (dilation, bias, dynamic, residual, scale)
            }
            _ => (1, None, None, false, 1.0),
        };
        let width = self.graph[x].width;
        let count = self.graph[taps].columns;
        let groups = dynamic.map_or(1, |dynamic| self.graph[dynamic].width / count);
        let mut launch = Launch::new("convolve.wgsl", [width.div_ceil(THREADS), self.shape.spans, 1]);
        launch.set("taps", count).set("dilation", dilation).set("residual", residual);
        launch.number("width", width).number("group", width / groups).float("scale", scale);
        launch.read("taps", self.weight(taps));
        self.optional(&mut launch, "biased", "bias", bias);
        self.optional_input(&mut launch, "dynamic", "dynamic", dynamic);
        self.input(&mut launch, x);
        launch
    }

    fn compress(&self, op: &Op, width: u32) -> Launch {
        let Op::Compress { x, gates, biases, state, stride, overlap } = *op else { unreachable!() };
        let run = LEAST_RUN.max(self.graph[state].heads);
        let grid = [width.div_ceil(THREADS), self.shape.spans, self.shape.longest.div_ceil(run)];
        let mut launch = Launch::new("compress.wgsl", grid);
        launch
            .set("width", width)
            .set("stride", stride)
            .set("blocks", 1 + u32::from(overlap))
            .number("run", run);
        self.optional(&mut launch, "biased", "biases", biases);
        self.optional_input(&mut launch, "gated", "gates", gates);
        self.input(&mut launch, x);
        launch
    }

    fn delta_rule(&self, op: &Op, width: u32) -> Launch {
        let (Op::DeltaRule { qkv, decay, strength, rates, epsilon, .. }
        | Op::ChannelDeltaRule { qkv, decay, strength, rates, epsilon, .. }) = *op
        else {
            unreachable!("{} is not recurrent", op.name())
        };
        let floor = if let Op::ChannelDeltaRule { floor, .. } = *op { floor } else { None };
        let heads = self.graph[strength].width;
        let size = width / heads;
        let lanes = lanes_for(size);
        let mut launch = Launch::new("delta.wgsl", [size.div_ceil(THREADS / lanes), heads, self.shape.spans]);
        launch.teams(lanes, self.profile).set("size", size);
        launch.set("by_channel", matches!(op, Op::ChannelDeltaRule { .. })).set("floored", floor.is_some());
        launch.number("heads", heads).number("key_heads", (self.graph[qkv].width / size - heads) / 2);
        launch.float("epsilon", epsilon).float("floor", floor.unwrap_or(0.0));
        launch.read("qkv", self.value(qkv)).read("rates", self.weight(rates));
        launch.read("decay", self.value(decay)).read("strength", self.value(strength));
        launch
    }

    fn scan(&self, op: &Op, width: u32) -> Launch {
        let Op::SelectiveScan { xbc, steps, rates, skips, groups, state_size, .. } = *op else {
            unreachable!()
        };
        let heads = self.graph[steps].width;
        let lanes = lanes_for(state_size);
        let grid = [(width / groups).div_ceil(THREADS / lanes), groups, self.shape.spans];
        let mut launch = Launch::new("scan.wgsl", grid);
        launch.teams(lanes, self.profile).set("size", state_size);
        launch.number("heads", heads).number("head_size", width / heads).number("groups", groups);
        launch.read("xbc", self.value(xbc)).read("steps", self.value(steps));
        launch.read("rates", self.weight(rates)).read("skips", self.weight(skips));
        launch
    }
}

//! The launches of ops that carry a state from each token of a sequence to the next.

use plimsoll_backend_api::graph::{CacheId, Op, ValueId};
use plimsoll_gpu_kernels::Kernel;
use plimsoll_gpu_kernels::records::{self, DELTA_LANES, STAGED_TOKENS, THREADS};

use super::Frame;

/// The least tokens that one thread of a convolution or a compressor takes.
const LEAST_RUN: u32 = 16;

/// The columns of a matrix that a block holds.
const COLUMNS: u32 = THREADS / DELTA_LANES;

impl Frame<'_> {
    pub(super) fn recur(&mut self, result: ValueId) {
        match *self.graph.op(result) {
            Op::ShortConv { .. } | Op::Convolve { .. } => self.convolve(result),
            Op::Compress { .. } => self.compress(result),
            Op::SelectiveScan { .. } => self.scan(result),
            _ => self.delta_rule(result),
        }
    }

    /// The tokens that a thread takes of one channel, and the grid for that.
    fn runs(&self, result: ValueId, state: CacheId) -> (u32, [u32; 3]) {
        let run = LEAST_RUN.max(self.graph[state].heads);
        let longest = self.size.tokens + 1 - self.size.spans;
        (run, [self.size.spans, self.width(result).div_ceil(THREADS), longest.div_ceil(run)])
    }

    fn convolve(&mut self, result: ValueId) {
        let op = self.graph.op(result);
        let (Op::ShortConv { x, taps, state } | Op::Convolve { x, taps, state, .. }) = *op else {
            unreachable!()
        };
        let (run, grid) = self.runs(result, state);
        let width = self.width(result);
        let tap_count = self.graph[taps].columns;
        let mut record = records::Convolve {
            x: self.value(x),
            taps: self.weight(taps),
            state: self.cache(state).pages,
            out: self.value(result),
            spans: self.places.spans,
            width,
            tap_count,
            dilation: 1,
            group: width,
            run,
            scale: 1.0,
            ..Default::default()
        };
        if let Op::Convolve { dilation, bias, dynamic, residual, scale, .. } = *op {
            record = records::Convolve {
                bias: self.weight(bias),
                dynamic: self.value(dynamic),
                dilation,
                group: width / dynamic.map_or(1, |dynamic| self.width(dynamic) / tap_count),
                residual: residual.into(),
                scale,
                ..record
            };
        }
        self.launch(Kernel::Convolve, grid, 0, &record);
    }

    fn compress(&mut self, result: ValueId) {
        let Op::Compress { x, gates, biases, state, stride, overlap } = *self.graph.op(result) else {
            unreachable!()
        };
        let (run, grid) = self.runs(result, state);
        let record = records::Compress {
            x: self.value(x),
            gates: self.value(gates),
            biases: self.weight(biases),
            state: self.cache(state).pages,
            out: self.value(result),
            spans: self.places.spans,
            width: self.width(result),
            stride,
            blocks: 1 + u32::from(overlap),
            run,
        };
        self.launch(Kernel::Compress, grid, 0, &record);
    }

    fn delta_rule(&mut self, result: ValueId) {
        let op = self.graph.op(result);
        let (Op::DeltaRule { qkv, decay, strength, rates, state, epsilon, .. }
        | Op::ChannelDeltaRule { qkv, decay, strength, rates, state, epsilon, .. }) = *op
        else {
            unreachable!("{} is not recurrent", op.name())
        };
        let heads = self.width(strength);
        let size = self.width(result) / heads;
        let by_channel = matches!(op, Op::ChannelDeltaRule { .. });
        let floor = if let Op::ChannelDeltaRule { floor, .. } = *op { floor } else { None };
        let record = records::Delta {
            qkv: self.value(qkv),
            decay: self.value(decay),
            strength: self.value(strength),
            rates: self.weight(rates),
            state: self.cache(state).pages,
            out: self.value(result),
            spans: self.places.spans,
            heads,
            key_heads: (self.width(qkv) / size - heads) / 2,
            size,
            by_channel: by_channel.into(),
            floored: floor.is_some().into(),
            floor: floor.unwrap_or(0.0),
            epsilon,
        };
        let bytes = if by_channel { 4 * STAGED_TOKENS * size } else { 0 };
        self.launch(Kernel::Delta, [self.size.spans, heads, size.div_ceil(COLUMNS)], bytes, &record);
    }

    fn scan(&mut self, result: ValueId) {
        let Op::SelectiveScan { xbc, steps, rates, skips, state, groups, state_size } =
            *self.graph.op(result)
        else {
            unreachable!()
        };
        let record = records::Scan {
            xbc: self.value(xbc),
            steps: self.value(steps),
            rates: self.weight(rates),
            skips: self.weight(skips),
            state: self.cache(state).pages,
            out: self.value(result),
            spans: self.places.spans,
            heads: self.width(steps),
            head_size: self.width(result) / self.width(steps),
            groups,
            state_size,
        };
        let grid = [self.size.spans, groups, (self.width(result) / groups).div_ceil(COLUMNS)];
        self.launch(Kernel::Scan, grid, 8 * STAGED_TOKENS * state_size, &record);
    }
}

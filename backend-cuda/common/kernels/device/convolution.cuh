// The ops that combine each channel over a sequence's last few tokens, which their state keeps.
//
// A thread takes one channel of a run of one span's tokens. Runs are at least as long as the state, so only
// the first reads it, and that one also moves it on.

DEVICE void convolve(const Convolve &c) {
    wait_for_inputs();
    const Span span = c.spans[block_x()];
    const u32 channel = block_y() * THREADS + thread(), first = block_z() * c.run;
    const u32 kept = (c.tap_count - 1) * c.dilation;
    if (channel >= c.width || first >= span.len) return;
    const Floats state = c.state + (u64(span.sequence) * kept * c.width + channel);
    const Floats x = c.x + (u64(span.row) * c.width + channel), taps = c.taps + u64(channel) * c.tap_count;
    // The state and the span's tokens, as one list.
    const auto input = [&](u32 age) {
        return age >= kept         ? x[u64(age - kept) * c.width]
               : span.position > 0 ? state[u64(age) * c.width]
                                   : 0.0f;
    };
    const f32 bias = c.bias ? c.bias[channel] : 0.0f;
    const u32 groups = c.width / c.group, group = channel / c.group;
    for (u32 token = first; token < min_u32(first + c.run, span.len); ++token) {
        const u64 row = span.row + token, oldest = (row * groups + group + 1) * c.tap_count - 1;
        f32 sum = bias + (c.residual ? input(token + kept) : 0.0f);
        for (u32 tap = 0; tap < c.tap_count; ++tap)
            sum +=
                (taps[tap] + (c.dynamic ? c.dynamic[oldest - tap] : 0.0f)) * input(token + tap * c.dilation);
        c.out[row * c.width + channel] = sum * c.scale;
    }
    for (u32 age = 0; first == 0 && age < kept; ++age) state[u64(age) * c.width] = input(span.len + age);
}

// The state is a ring with a row for each token: its values, and then its gates.
DEVICE void compress(const Compress &c) {
    wait_for_inputs();
    const Span span = c.spans[block_x()];
    const u32 channel = block_y() * THREADS + thread(), first = block_z() * c.run;
    if (channel >= c.width || first >= span.len) return;
    const u32 places = c.blocks * c.stride, width = c.blocks * c.width,
              kept_width = c.gates ? 2 * width : width;
    const auto kept = [&](u32 position) {
        return c.state + (u64(span.sequence) * places + position % places) * kept_width;
    };
    const auto fresh = [&](u32 position) { return u64(span.row + (position - span.position)) * width; };
    for (u32 token = first; token < min_u32(first + c.run, span.len); ++token) {
        const u32 end = span.position + token + 1;
        f32 peak = LOWEST, total = 0.0f, sum = 0.0f;
        const u32 start = end % c.stride == 0 ? end - min_u32(end, places) : end;
        UNROLL_8 for (u32 member = start; member < end; ++member) {
            const u32 column = channel + (member + c.stride >= end ? width - c.width : 0);
            const bool is_kept = member < span.position;
            const f32 value = (is_kept ? kept(member) : c.x + fresh(member))[column];
            f32 gate = c.gates ? (is_kept ? kept(member) + width : c.gates + fresh(member))[column] : 0.0f;
            if (c.biases) gate += c.biases[member % c.stride * width + column];
            const f32 top = larger(peak, gate), old = exponential(peak - top),
                      share = exponential(gate - top);
            peak = top, total = total * old + share, sum = sum * old + share * value;
        }
        c.out[u64(span.row + token) * c.width + channel] = sum * reciprocal_or_zero(total);
    }
    if (first > 0) return;
    const u32 end = span.position + span.len;
    for (u32 position = end - min_u32(span.len, places); position < end; ++position) {
        for (u32 column = channel; column < width; column += c.width) {
            kept(position)[column] = c.x[fresh(position) + column];
            if (c.gates) kept(position)[width + column] = c.gates[fresh(position) + column];
        }
    }
}

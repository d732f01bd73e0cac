// The weights of hyper-connections, and attention residuals.

// Eight neighbours take one token. Each has one stream's weights, and its row of the matrix.
DEVICE void hyper_weights(const HyperWeights &h) {
    wait_for_inputs();
    const u32 token = (block_x() * THREADS + thread()) / MAX_STREAMS, lane = thread() % MAX_STREAMS;
    const bool busy = token < h.rows && lane < h.streams;
    const u64 first = u64(token) * h.width;
    const auto logit = [&](u32 part, u32 at) { return h.x[first + at] * h.scales[part] + h.biases[at]; };
    if (busy) h.out[first + lane] = sigmoid(logit(0, lane)) + h.epsilon;
    if (h.width == h.streams) return;
    if (busy) h.out[first + h.streams + lane] = 2.0f * sigmoid(logit(1, h.streams + lane));

    const u32 own = (2 + lane) * h.streams;
    const auto has = [&](u32 i) { return busy && i < h.streams; };
    f32 row[MAX_STREAMS], peak = LOWEST, total = 0.0f;
    UNROLL for (u32 i = 0; i < MAX_STREAMS; ++i)
        row[i] = has(i) ? logit(2, own + i) : LOWEST, peak = larger(peak, row[i]);
    UNROLL for (u32 i = 0; i < MAX_STREAMS; ++i)
        row[i] = has(i) ? exponential(row[i] - peak) : 0.0f, total += row[i];
    UNROLL for (u32 i = 0; i < MAX_STREAMS; ++i)
        row[i] = has(i) ? row[i] * reciprocal(total) + h.epsilon : 0.0f;
    ROLLED for (u32 iteration = 0; iteration < h.iterations; ++iteration) {
        const f32 factor = iteration == 0 ? 1.0f : reciprocal_or_zero(total);
        total = h.epsilon;
        UNROLL for (u32 i = 0; i < MAX_STREAMS; ++i) {
            if (i >= h.streams) continue;
            row[i] *= factor;
            row[i] *= reciprocal_or_zero(warp_sum<MAX_STREAMS>(row[i]) + h.epsilon), total += row[i];
        }
    }
    UNROLL for (u32 i = 0; i < MAX_STREAMS; ++i) {
        if (has(i)) h.out[first + own + i] = row[i];
    }
}

// A block scores every stream for one query of one token, and then sums its share of their columns.
DEVICE void attend_streams(const AttendStreams &a) {
    constexpr u32 AT_ONCE = 4;
    wait_for_inputs();
    Shared shared;
    const Floats parts = shared.take<f32>(MAX_ATTENDED * BLOCK_WARPS),
                 shares = shared.take<f32>(MAX_ATTENDED);
    const Floats spare = shared.take<f32>(2 * BLOCK_WARPS);
    const Floats x = a.x + u64(block_x()) * a.streams * a.width, query = a.queries + u64(block_y()) * a.width;
    ROLLED for (u32 first = 0; first < a.streams; first += AT_ONCE) {
        f32 sums[AT_ONCE] = {};
        UNROLL_8 for (u32 column = thread(); column < a.width; column += THREADS) {
            UNROLL for (u32 i = 0; i < AT_ONCE; ++i)
                sums[i] += query[column] * x[min_u32(first + i, a.streams - 1) * a.width + column];
        }
        UNROLL for (u32 i = 0; i < AT_ONCE; ++i) {
            const f32 sum = warp_sum(sums[i]);
            if (thread() % WARP_SIZE == 0) parts[(first + i) * BLOCK_WARPS + thread() / WARP_SIZE] = sum;
        }
    }
    barrier();
    const bool exists = thread() < a.streams;
    f32 score = 0.0f;
    for (u32 warp = 0; exists && warp < BLOCK_WARPS; ++warp) score += parts[thread() * BLOCK_WARPS + warp];
    score = exists ? score * a.scale : LOWEST;
    const f32 peak = block_max(score, spare), share = exists ? exponential(score - peak) : 0.0f;
    if (exists) shares[thread()] = share;
    const f32 factor = reciprocal(block_sum(share, spare + BLOCK_WARPS));

    const Floats out = a.out + (u64(block_x()) * blocks_y() + block_y()) * a.width;
    const u32 end = min_u32((block_z() + 1) * a.share, a.width);
    for (u32 column = block_z() * a.share + thread(); column < end; column += THREADS) {
        f32 sum = 0.0f;
        UNROLL_8 for (u32 stream = 0; stream < a.streams; ++stream)
            sum += shares[stream] * x[stream * a.width + column];
        out[column] = sum * factor;
    }
}

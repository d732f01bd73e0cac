// The ops that carry a matrix from each token of a sequence to the next.

// The share of itself that a matrix, or a row of it, keeps.
DEVICE f32 decay_of(const Delta &d, f32 rate, f32 x) {
    return exponential(d.floored ? d.floor * sigmoid(-rate * x) : rate * softplus(x));
}

// Eight threads hold one column of a head's matrix in registers, and go through the span's tokens.
DEVICE void delta_rule(const Delta &d) {
    constexpr u32 OWN = MAX_DELTA / DELTA_LANES;
    wait_for_inputs();
    const Span span = d.spans[block_x()];
    const u32 head = block_y(), lane = thread() % DELTA_LANES,
              wanted = (block_z() * THREADS + thread()) / DELTA_LANES;
    const u32 column = min_u32(wanted, d.size - 1), width = (2 * d.key_heads + d.heads) * d.size;
    const Floats state = d.state + ((u64(span.sequence) * d.heads + head) * d.size + column) * d.size;
    const f32 rate = d.rates[head], root = inverse_root(f32(d.size));
    const auto has = [&](u32 i) { return i * DELTA_LANES + lane < d.size; };
    const auto unit = [&](f32 squares) { return reciprocal(larger(square_root(squares), d.epsilon)); };
    const Floats decays = Shared().take<f32>(STAGED_TOKENS * d.size);
    f32 held[OWN];
    UNROLL for (u32 i = 0; i < OWN; ++i)
        held[i] = has(i) && span.position > 0 ? state[i * DELTA_LANES + lane] : 0.0f;

    for (u64 row = span.row; row < span.row + span.len; ++row) {
        const Floats all = d.qkv + row * width, q = all + (head % d.key_heads * d.size + lane),
                     k = q + d.key_heads * d.size;
        const f32 v = all[(2 * d.key_heads + head) * d.size + column];
        const f32 strength = sigmoid(d.strength[row * d.heads + head]);
        const f32 decay = d.by_channel ? 1.0f : decay_of(d, rate, d.decay[row * d.heads + head]);
        if (d.by_channel) {
            // All columns have the same decays, so the block works them out together.
            const u32 done = u32(row) - span.row;
            if (done % STAGED_TOKENS == 0) {
                barrier();
                const u32 count = min_u32(STAGED_TOKENS, span.len - done) * d.size;
                for (u32 at = thread(); at < count; at += THREADS) {
                    const u64 vector = (row + at / d.size) * d.heads + head;
                    decays[at] = decay_of(d, rate, d.decay[vector * d.size + at % d.size]);
                }
                barrier();
            }
            UNROLL for (u32 i = 0; i < OWN; ++i) {
                if (has(i)) held[i] *= decays[done % STAGED_TOKENS * d.size + i * DELTA_LANES + lane];
            }
        }
        // The result is worked out from the old matrix, so all five sums cross the lanes together.
        f32 keys[OWN], qq = 0.0f, kk = 0.0f, qk = 0.0f, qs = 0.0f, ks = 0.0f;
        UNROLL for (u32 i = 0; i < OWN; ++i) {
            const f32 query = has(i) ? q[i * DELTA_LANES] : 0.0f, key = has(i) ? k[i * DELTA_LANES] : 0.0f;
            qq += query * query, kk += key * key, qk += query * key, qs += query * held[i],
                ks += key * held[i];
            keys[i] = key;
        }
        const f32 q_unit = unit(warp_sum<DELTA_LANES>(qq)), k_unit = unit(warp_sum<DELTA_LANES>(kk));
        const f32 change = (v - decay * k_unit * warp_sum<DELTA_LANES>(ks)) * strength * k_unit;
        const f32 result =
            (decay * warp_sum<DELTA_LANES>(qs) + change * warp_sum<DELTA_LANES>(qk)) * q_unit * root;
        UNROLL for (u32 i = 0; i < OWN; ++i)
            held[i] = held[i] * decay + keys[i] * change;
        if (lane == 0 && wanted == column) d.out[(row * d.heads + head) * d.size + column] = result;
    }
    UNROLL for (u32 i = 0; i < OWN; ++i) {
        if (has(i) && wanted == column) state[i * DELTA_LANES + lane] = held[i];
    }
}

// Eight threads hold one column of a head's matrix in the same way. A block's columns are of one group, whose
// B and C it stages for eight tokens at a time. Each of the eight reads and writes one token's own values.
DEVICE void selective_scan(const Scan &s) {
    constexpr u32 OWN = MAX_DELTA / DELTA_LANES;
    static_assert(STAGED_TOKENS == DELTA_LANES && STAGED_TOKENS == BLOCK_WARPS);
    wait_for_inputs();
    const Span span = s.spans[block_x()];
    const u32 inner = s.heads * s.head_size, columns = inner / s.groups, size = s.state_size;
    const u32 lane = thread() % DELTA_LANES, wanted = (block_z() * THREADS + thread()) / DELTA_LANES;
    const u32 column = block_y() * columns + min_u32(wanted, columns - 1), head = column / s.head_size;
    const u32 width = inner + 2 * s.groups * size;
    const Floats state = s.state + ((u64(span.sequence) * inner + column) * size + lane);
    const Floats staged = Shared().take<f32>(STAGED_TOKENS * 2 * size);
    const f32 rate = s.rates[head], skip = s.skips[head];
    const auto has = [&](u32 i) { return i * DELTA_LANES + lane < size; };
    f32 held[OWN];
    UNROLL for (u32 i = 0; i < OWN; ++i)
        held[i] = has(i) && span.position > 0 ? state[i * DELTA_LANES] : 0.0f;

    ROLLED for (u32 done = 0; done < span.len; done += STAGED_TOKENS) {
        const u32 count = min_u32(STAGED_TOKENS, span.len - done);
        const u64 first = span.row + done, row = first + min_u32(lane, count - 1);
        const f32 x = s.xbc[row * width + column], step = softplus(s.steps[row * s.heads + head]);
        const f32 own_decay = exponential(rate * step);
        barrier();
        // Each warp brings one token's.
        if (const u32 token = thread() / WARP_SIZE; token < count) {
            const Floats b = s.xbc + ((first + token) * width + inner + block_y() * size);
            for (u32 at = thread() % WARP_SIZE; at < size; at += WARP_SIZE)
                cast<Vector<f32, 2>>(staged)[token * size + at] = {{b[at], b[s.groups * size + at]}};
        }
        barrier();
        f32 result = 0.0f;
        ROLLED for (u32 token = 0; token < count; ++token) {
            const f32 input = neighbour(x * step, lane ^ token), decay = neighbour(own_decay, lane ^ token);
            f32 sum = 0.0f;
            UNROLL for (u32 i = 0; i < OWN; ++i) {
                if (!has(i)) continue;
                const Vector<f32, 2> b_c =
                    cast<Vector<f32, 2>>(staged)[token * size + i * DELTA_LANES + lane];
                held[i] = held[i] * decay + b_c.at[0] * input, sum += held[i] * b_c.at[1];
            }
            sum = warp_sum<DELTA_LANES>(sum);
            if (token == lane) result = sum;
        }
        if (lane < count && wanted < columns) s.out[row * inner + column] = result + skip * x;
    }
    UNROLL for (u32 i = 0; i < OWN; ++i) {
        if (has(i) && wanted < columns) state[i * DELTA_LANES] = held[i];
    }
}

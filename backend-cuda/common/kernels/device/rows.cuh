// The ops whose rows are independent, where no matmul or attention has absorbed them.

DEVICE f32 element(const Rows &r, u64 row, u32 column) {
    const u64 at = row * r.width + column;
    switch (r.op) {
    case OP_GATE: return gated(r.activation, r.a[r.a_width == r.width ? at : row], r.b ? r.b[at] : 1.0f);
    case OP_ADD: return r.a[at] + r.scale * r.b[at];
    case OP_SCALE: {
        // A row is vectors of `len`, and each may have chosen one of `group` factors and rows of biases.
        const u32 expert = r.choices ? min_u32(r.choices[at / r.len].expert, r.group - 1) : 0;
        return r.a[at] * r.b[expert] + (r.bias ? r.bias[u64(expert) * r.len + column % r.len] : 0.0f);
    }
    case OP_SOFT_CAP: return soft_cap(r.a[at], r.scale);
    case OP_CLAMPED_GATE:
        return gated(SILU, r.a[at] > r.scale ? r.scale : r.a[at], clamped(r.b[at], r.bound));
    case OP_CAPPED_GATE: return soft_cap(r.a[at], r.scale) * sigmoid(r.a[at]) * soft_cap(r.b[at], r.bound);
    case OP_BLEND: {
        const u32 streams = r.width / r.group, within = column % r.group;
        u64 weight = row * r.len + r.start + column / r.group;
        f32 sum = 0.0f;
        UNROLL_8 for (u32 from = within; from < r.a_width + r.b_width; from += r.group, weight += streams) {
            const Floats source = from < r.a_width ? r.a + (row * r.a_width + from)
                                                   : r.b + (row * r.b_width + (from - r.a_width));
            sum += (r.weights ? r.weights[weight] : 1.0f) * source[0];
        }
        return r.scale * sum;
    }
    case OP_TEMPERATURE:
        return r.a[at] * (1.0f + r.scale * LN_2 * log_two(f32(r.tokens[row].position / r.group + 1)));
    case OP_SLICE: return r.a[row * r.a_width + column / r.len * r.group + r.start + column % r.len];
    case OP_JOIN: {
        // A group of the result is `len` values of `a`, and then the rest from `b`.
        const u32 group = column / r.group, index = column % r.group;
        if (index < r.len) return r.a[row * r.a_width + group * r.len + index];
        return r.b[row * (r.width - r.a_width) + group * (r.group - r.len) + index - r.len];
    }
    case OP_PICK: return r.a[u64(r.picked[row]) * r.width + column];
    case OP_EMBED: return r.a[u64(r.tokens[row].id) * r.width + column] * r.scale;
    case OP_MIX: {
        f32 sum = 0.0f;
        for (u64 pair = row * r.len; pair < (row + 1) * r.len; ++pair)
            sum += r.choices[pair].weight * r.a[pair * r.width + column];
        return r.b ? r.b[at] + r.scale * sum : sum;
    }
    default: return r.a[at];
    }
}

DEVICE void rows(const Rows &r) {
    wait_for_inputs();
    const u32 column = block_y() * THREADS + thread();
    if (column >= r.width) return;
    const u64 at = u64(block_x()) * r.width + column;
    if (r.op == OP_HEADS) r.choices[at] = {column, 1.0f};
    else r.out[at] = element(r, block_x(), column);
}

// A block norms one group.
DEVICE void norm(const Norm &n) {
    wait_for_inputs();
    const u64 first = u64(block_x()) * n.group;
    const Floats x = n.x + first, spare = Shared().take<f32>(2 * BLOCK_WARPS);
    const u32 first_gain = block_x() % n.period * n.group;
    const auto gain = [&](u32 i) { return n.gains ? n.gains[first_gain + i] : 1.0f; };
    f32 mean = 0.0f, squares = 0.0f;
    if (n.kind == LAYER_NORM) {
        for (u32 i = thread(); i < n.group; i += THREADS) mean += x[i];
        mean = block_sum(mean, spare) / f32(n.group);
    }
    UNROLL_8 for (u32 i = thread(); i < n.group; i += THREADS) {
        const f32 value = n.kind == CLIP_NORM ? x[i] * gain(i) : x[i] - mean;
        squares += value * value;
    }
    squares = block_sum(squares, spare + BLOCK_WARPS);
    const f32 factor = n.kind == CLIP_NORM ? -larger(-1.0f, -n.bound / (square_root(squares) + 1e-6f))
                                           : inverse_root(squares / f32(n.group) + n.epsilon);
    for (u32 i = thread(); i < n.group; i += THREADS) {
        const f32 value = (x[i] - mean) * factor * gain(i) + (n.bias ? n.bias[i] : 0.0f);
        n.out[first + i] = n.residual ? n.residual[first + i] + n.after * value : value;
    }
}

// A block takes one group.
DEVICE void dot(const Dot &d) {
    wait_for_inputs();
    const u64 first = u64(block_x()) * d.group;
    f32 sum = 0.0f;
    UNROLL_8 for (u32 i = thread(); i < d.group; i += THREADS)
        sum += d.a[first + i] * d.b[first + i];
    sum = block_sum(sum, Shared().take<f32>(BLOCK_WARPS));
    if (thread() == 0) d.out[block_x()] = sum * d.scale;
}

// A value and its place, as one number that is larger for a larger value, and then for an earlier place.
DEVICE u64 best_in_block(u64 key, Ptr<u64> spare) {
    for (u32 mask = 1; mask < WARP_SIZE; mask *= 2) {
        const u64 other = u64(shuffle_xor(u32(key >> 32), mask)) << 32 | shuffle_xor(u32(key), mask);
        key = other > key ? other : key;
    }
    if (thread() % WARP_SIZE == 0) spare[thread() / WARP_SIZE] = key;
    barrier();
    for (u32 warp = 0; warp < BLOCK_WARPS; ++warp) key = spare[warp] > key ? spare[warp] : key;
    return key;
}

// The place of the largest value of a row, the first in a tie, and whether every value is finite.
DEVICE void argmax(const Argmax &a) {
    wait_for_inputs();
    Shared shared;
    const Ptr<u64> spare = shared.take<u64>(BLOCK_WARPS), found = cast<u64>(a.partial);
    const Floats flaws = shared.take<f32>(BLOCK_WARPS), found_flaws = cast<f32>(found + blocks_x());
    u64 key = 0;
    f32 flawed = 0.0f;
    UNROLL_8 for (u32 i = block_x() * THREADS + thread(); i < a.len; i += blocks_x() * THREADS) {
        const f32 value = a.x[i];
        const u64 own = u64(value == value ? ordered(value + 0.0f) : 0) << 32 | ~i;
        key = own > key ? own : key;
        if ((bits_of(value) >> 23 & 255) == 255) flawed = 1.0f;
    }
    key = best_in_block(key, spare), flawed = block_max(flawed, flaws);
    if (thread() == 0) found[block_x()] = key, found_flaws[block_x()] = flawed;
    if (!last_to_arrive(a.counter, blocks_x(), cast<u32>(spare))) return;
    const u32 block = min_u32(thread(), blocks_x() - 1);
    key = best_in_block(found[block], spare), flawed = block_max(found_flaws[block], flaws);
    if (thread() == 0) a.out[0] = ~u32(key), a.out[1] = flawed == 0.0f;
}

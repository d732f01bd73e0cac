// The input of a matvec as it lies in shared memory: in eight bits, or else in floats.

// 32 values of the input. Each half has the scale, and the sum of its values.
struct Quantized {
    Chunk levels[2];
    Float4 scales_and_sums;
};

template <bool SPLIT, bool OFFSET, u32 ZERO>
DEVICE f32 dot(const Levels<SPLIT, OFFSET, ZERO> &w, Bytes staged, f32 sum) {
    const Quantized x = cast<Quantized>(staged)[0];
    const f32 *const facts = x.scales_and_sums.at;
    i32 low = 0;
    UNROLL for (u32 i = 0; i < 4; ++i)
        low = dot_bytes(w.words[i], x.levels[0].at[i], low);
    i32 high = SPLIT ? 0 : low;
    UNROLL for (u32 i = 0; i < 4; ++i)
        high = dot_bytes(w.words[4 + i], x.levels[1].at[i], high);
    sum += facts[0] * (SPLIT ? w.scale[0] * f32(low) + w.scale[1] * f32(high) : w.scale[1] * f32(high));
    return OFFSET ? sum - w.offset[0] * facts[1] - w.offset[1] * facts[3] : sum;
}

// For weights that are floats.
template <class Group> DEVICE f32 dot(const Group &w, Bytes staged, f32 sum) {
    UNROLL for (u32 i = 0; i < 8; ++i) {
        const Float4 x = cast<Float4>(staged)[i];
        UNROLL for (u32 j = 0; j < 4; ++j)
            sum += w.value(4 * i + j) * x.at[j];
    }
    return sum;
}

// A quarter of a group, before it is quantized.
struct Eight {
    Float4 at[2];

    static DEVICE Eight read(Floats from) { return {{cast<Float4>(from)[0], cast<Float4>(from)[1]}}; }
};

// A quarter of a group in eight bits, with the group's scale and the sum of its half's values.
struct Rounded {
    Vector<u32, 2> levels;
    f32 scale, sum;
};

// Four neighbours have a group. The whole warp must call this.
DEVICE Rounded quantize(const f32 (&values)[8], f32 squares) {
    f32 peak = 0.0f;
    UNROLL for (u32 i = 0; i < 8; ++i)
        peak = larger(peak, magnitude(values[i]));
    // The maximum drops a NaN, so one among the squares becomes an infinity, which spoils the results as
    // well.
    const f32 scale = warp_max<4>(squares != squares ? float_of(0x7f800000u) : peak) * (1.0f / 127.0f);
    const f32 inverse = scale > 1e-36f ? reciprocal(scale) : 0.0f;
    const auto level = [&](u32 i) { return bits_of(multiply_add(values[i], inverse, WHOLE_NUMBERS)); };
    const Vector<u32, 2> levels = {{low_bytes(level(0), level(1), level(2), level(3)),
                                    low_bytes(level(4), level(5), level(6), level(7))}};
    const u32 own = u32(dot_bytes(levels.at[0], ONES, dot_bytes(levels.at[1], ONES, 0)));
    return {levels, scale, scale * f32(i32(own + shuffle_xor(own, 1)))};
}

// Stores `x` times `gains` in `group` if that `exists`, and returns its sum of squares.
template <bool GAINS>
DEVICE f32 stage_quantized(const Eight &x, const Eight &gains, Bytes group, bool exists) {
    f32 values[8], squares = 0.0f;
    UNROLL for (u32 i = 0; i < 8; ++i) {
        const f32 own = x.at[i / 4].at[i % 4];
        squares += own * own, values[i] = GAINS ? own * gains.at[i / 4].at[i % 4] : own;
    }
    const Rounded rounded = quantize(values, squares);
    if (exists) {
        cast<Vector<u32, 2>>(group)[thread() % 4] = rounded.levels;
        cast<f32>(group + 32)[thread() % 4] = thread() % 2 ? rounded.sum : rounded.scale;
    }
    return squares;
}

// Some of one token's input. It is staged as `values` values, of which those from `real` on are zeros. Both
// ways make all of a round's loads before they use any, and return this thread's part of the sum of squares.
struct Panel {
    Floats x, gains;
    Bytes to;
    u32 values, real;

    template <bool GAINS> DEVICE f32 stage_levels() const {
        constexpr u32 RUN = 8 * THREADS, RUNS = GAINS ? 2 : 4;
        const u32 end = min_u32(values, real);
        f32 squares = 0.0f;
        ROLLED for (u32 base = 0; base < values; base += RUNS * RUN) {
            const u32 first = base + 8 * thread();
            Eight own[RUNS] = {}, factors[RUNS] = {};
            UNROLL for (u32 run = 0; run < RUNS; ++run) {
                if (first + run * RUN >= end) continue;
                own[run] = Eight::read(x + first + run * RUN);
                if (GAINS) factors[run] = Eight::read(gains + first + run * RUN);
            }
            UNROLL for (u32 run = 0; run < RUNS; ++run) {
                if (base + run * RUN + thread() / WARP_SIZE * (8 * WARP_SIZE) >= values) break;
                const Bytes group = to + (first / 32 + run * (RUN / 32)) * STAGED_LEVELS;
                squares += stage_quantized<GAINS>(own[run], factors[run], group, first + run * RUN < values);
            }
        }
        return squares;
    }

    DEVICE f32 stage_floats() const {
        constexpr u32 RUNS = 8;
        const u32 end = min_u32(values, real);
        f32 squares = 0.0f;
        ROLLED for (u32 first = thread(); first < values; first += RUNS * THREADS) {
            f32 own[RUNS], factors[RUNS];
            UNROLL for (u32 run = 0; run < RUNS; ++run) {
                const bool exists = first + run * THREADS < end;
                own[run] = exists ? (x + first)[run * THREADS] : 0.0f;
                factors[run] = exists && gains ? (gains + first)[run * THREADS] : 1.0f;
            }
            UNROLL for (u32 run = 0; run < RUNS; ++run) {
                squares += own[run] * own[run];
                if (first + run * THREADS < values)
                    (cast<f32>(to) + first)[run * THREADS] = own[run] * factors[run];
            }
        }
        return squares;
    }
};

// What the threads of a block do together, and the arithmetic that kernels share.
//
// A warp here is always 32 lanes, so a wave of 64 on an AMD card is two warps. Only the tensor core code
// knows the difference.

constexpr u32 WARP_SIZE = 32;
constexpr u32 BLOCK_WARPS = THREADS / WARP_SIZE;
constexpr f32 LOG2_E = 1.442695041f;
constexpr f32 LN_2 = 0.693147181f;
constexpr f32 LOWEST = -3.0e38f;
// Floats within 2^22 of this one are whole numbers, and their bits count up with them.
constexpr f32 WHOLE_NUMBERS = 12582912.0f;

DEVICE u32 min_u32(u32 a, u32 b) { return a < b ? a : b; }
DEVICE u32 max_u32(u32 a, u32 b) { return a > b ? a : b; }
DEVICE u32 divide_up(u32 a, u32 b) { return (a + b - 1) / b; }
DEVICE f32 clamped(f32 x, f32 bound) { return x > bound ? bound : x < -bound ? -bound : x; }
DEVICE f32 exponential(f32 x) { return power_of_two(x * LOG2_E); }
DEVICE f32 sigmoid(f32 x) { return reciprocal(1.0f + exponential(-x)); }
DEVICE f32 reciprocal_or_zero(f32 x) { return x == 0.0f ? 0.0f : reciprocal(x); }
DEVICE f32 square_root(f32 x) { return x < 1e-36f ? 0.0f : x * inverse_root(x); }

DEVICE f32 softplus(f32 x) {
    const f32 small = exponential(-magnitude(x));
    // Beside 1, a small value would lose its digits.
    const f32 series = small * (1.0f - small * (0.5f - small * (1.0f / 3.0f)));
    return larger(x, 0.0f) + (small < 0.03f ? series : LN_2 * log_two(1.0f + small));
}

DEVICE f32 soft_cap(f32 x, f32 cap) {
    const f32 ratio = x * reciprocal(cap), square = ratio * ratio;
    // Near zero the difference would lose its digits.
    const f32 series = x * (1.0f - square * (1.0f / 3.0f - square * (2.0f / 15.0f)));
    return square < 0.01f ? series : cap * (1.0f - 2.0f * sigmoid(-2.0f * ratio));
}

// A key whose order as an integer is the total order of floats.
DEVICE u32 ordered(f32 x) { return bits_of(x) ^ (bits_of(x) >> 31 ? 0xffffffffu : 0x80000000u); }

DEVICE f32 gated(u32 activation, f32 gate, f32 up) {
    switch (activation) {
    case SILU: return gate * sigmoid(gate) * up;
    case GELU: return gate * sigmoid(1.595769122f * (gate + 0.044715f * gate * gate * gate)) * up;
    case SIGMOID: return sigmoid(gate) * up;
    case CLAMPED_SILU:
        gate = gate > 7.0f ? 7.0f : gate;
        return gate * sigmoid(1.702f * gate) * (clamped(up, 7.0f) + 1.0f);
    case SQUARED_RELU: return gate < 0.0f ? 0.0f : gate * gate * up;
    case ROOT_SIGMOID: {
        const f32 root = square_root(magnitude(gate) < 1e-6f ? 1e-6f : magnitude(gate));
        return sigmoid(bits_of(gate) >> 31 ? -root : root) * up;
    }
    default: return gate * up;
    }
}

DEVICE f32 neighbour(f32 value, u32 mask) { return float_of(shuffle_xor(bits_of(value), mask)); }

// These combine each `LANES` neighbours. The whole warp must call them.
template <u32 LANES = WARP_SIZE> DEVICE f32 warp_sum(f32 value) {
    UNROLL for (u32 mask = 1; mask < LANES; mask *= 2)
        value += neighbour(value, mask);
    return value;
}

template <u32 LANES = WARP_SIZE> DEVICE f32 warp_max(f32 value) {
    UNROLL for (u32 mask = 1; mask < LANES; mask *= 2)
        value = larger(value, neighbour(value, mask));
    return value;
}

template <u32 LANES = WARP_SIZE> DEVICE u32 warp_or(u32 value) {
    UNROLL for (u32 mask = 1; mask < LANES; mask *= 2)
        value |= shuffle_xor(value, mask);
    return value;
}

// These combine the whole block. `spare` has a float for each warp, and is in use until the next barrier.
DEVICE f32 block_sum(f32 value, Floats spare) {
    value = warp_sum(value);
    if (thread() % WARP_SIZE == 0) spare[thread() / WARP_SIZE] = value;
    barrier();
    return warp_sum<BLOCK_WARPS>(spare[thread() % BLOCK_WARPS]);
}

DEVICE f32 block_max(f32 value, Floats spare) {
    value = warp_max(value);
    if (thread() % WARP_SIZE == 0) spare[thread() / WARP_SIZE] = value;
    barrier();
    return warp_max<BLOCK_WARPS>(spare[thread() % BLOCK_WARPS]);
}

// Whether this block is the last of `blocks` to get here, in which case it sees all that the others wrote.
// The counter starts at zero and is left there. `spare` is one word of shared memory.
DEVICE bool last_to_arrive(Words counter, u32 blocks, Words spare) {
    barrier();
    if (thread() == 0) {
        fence();
        const bool last = atomic_add(counter, 1) + 1 == blocks;
        if (last) counter[0] = 0, fence();
        spare[0] = last;
    }
    barrier();
    const bool last = spare[0] != 0;
    barrier();
    return last;
}

// Asks for a small table of floats, which may be absent, so that it is in L2 by the time that it is read.
DEVICE void prefetch_floats(Floats table, u32 count) {
    if (table && count >= 4) prefetch(cast<u8>(table), count / 4 * 16);
}

// What a kernel does on a card that lacks its instructions, where it is never launched.
template <class Arguments> DEVICE void absent(const Arguments &) {}

// Hands out consecutive parts of shared memory, each aligned to 16 bytes. The host adds up the same sizes.
struct Shared {
    u32 used = 0;

    template <class T> DEVICE Ptr<T> take(u32 count) {
        const Ptr<T> part = cast<T>(shared_memory() + used);
        used += divide_up(count * u32(sizeof(T)), 16) * 16;
        return part;
    }
};

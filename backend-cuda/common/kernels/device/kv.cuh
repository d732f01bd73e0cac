// The pages of a cache.
//
// A page holds each head in turn. A head of floats is a row for each entry, padded to eight values. A
// quantized one is planes: the levels of all rows, their fifth bits, their scales and their minimums, as far
// as it has them. An entry is a position, or in a compressed cache a block of them.

constexpr u32 NO_INDEX = 0xffffffffu;

// Where an entry lies. One that is absent has `NO_INDEX` for its row.
struct Cell {
    u32 page = 0, row = NO_INDEX;

    // The entry that ends at `position`. `tables` is a token or a span, and says where its page tables are.
    template <class Tables>
    static DEVICE Cell at(const Cache &cache, Words pages, const Tables &tables, u32 position) {
        return {early(pages + (cache.pool * tables.pool_stride + tables.table + position / PAGE)),
                position % PAGE >> cache.shift};
    }

    DEVICE bool exists() const { return row != NO_INDEX; }
};

DEVICE u32 last_position(const Cache &cache, u32 entry) { return ((entry + 1) << cache.shift) - 1; }

struct Page {
    const Cache &cache;
    Bytes start;

    DEVICE Page(const Cache &of, u32 page, u32 head)
        : cache(of), start(of.pages + (u64(page) * of.heads + head) * of.head_bytes) {}

    DEVICE u32 blocks() const { return cache.head_values / 32; }
    DEVICE Words fifth_bits() const { return cast<u32>(start + blocks() * 16); }
    DEVICE F16s scales() const { return cast<u16>(start + blocks() * 4 * cache.bits); }
    DEVICE F16s minimums() const { return scales() + blocks(); }

    // `SHARERS` neighbours ask for a row of floats to be brought into L2.
    template <u32 SHARERS> DEVICE void prefetch_row(u32 row) const {
        const u32 bytes = cache.width * cache.bits / 8;
        if (cache.bits >= 16) prefetch<SHARERS>(start + row * bytes, bytes);
    }

    // Eight values from number `at` of a head in Q8_0, as f16. The scale's bound keeps them finite.
    DEVICE Chunk read_bytes(u32 at) const {
        const Vector<u32, 2> levels = cast<Vector<u32, 2>>(start)[at / 8];
        const u32 own = cast<u16>(start + cache.head_values)[at / 32];
        const u32 scale = (own > 0x7c00 ? own : min_u32(own, 0x6006)) * 0x10001u;
        Chunk f16s;
        UNROLL for (u32 i = 0; i < 4; ++i)
            f16s.at[i] = multiply_add_f16x2(bytes_as_f16x2<true>(levels.at[i / 2], i % 2), scale, 0);
        return f16s;
    }

    // The same for any kind of head.
    DEVICE Chunk read(u32 at) const {
        if (cache.bits == 8) return read_bytes(at);
        f32 values[8];
        if (cache.bits == 32) {
            const Float4 low = cast<Float4>(start)[at / 4], high = cast<Float4>(start)[at / 4 + 1];
            UNROLL for (u32 i = 0; i < 4; ++i)
                values[i] = low.at[i], values[i + 4] = high.at[i];
        } else if (cache.bits == 16) {
            const Chunk chunk = cast<Chunk>(start)[at / 8];
            if (!cache.variant) return chunk;
            UNROLL for (u32 i = 0; i < 8; ++i)
                values[i] = float_of(chunk.at[i / 2] >> i % 2 * 16 << 16);
        } else {
            const f32 scale = from_f16(scales()[at / 32]);
            const f32 offset =
                cache.variant ? from_f16(minimums()[at / 32]) : -scale * f32(1u << (cache.bits - 1));
            const u32 word = cast<u32>(start)[at / 8],
                      fifth = cache.bits == 5 ? fifth_bits()[at / 32] >> at % 32 : 0;
            Vector<u32, 2> levels;
            UNROLL for (u32 h = 0; h < 2; ++h)
                levels.at[h] = planes(word, 4 * h, 4) | spread(fifth >> 4 * h) << 4;
            UNROLL for (u32 i = 0; i < 8; ++i)
                values[i] = multiply_add(byte_as_float(levels.at[i / 4], i % 4), scale, offset);
        }
        Chunk f16s;
        UNROLL for (u32 i = 0; i < 4; ++i) {
            f16s.at[i] = to_f16x2(clamped(values[2 * i], 65504.0f), clamped(values[2 * i + 1], 65504.0f));
        }
        return f16s;
    }

    // A warp stores a block of 32 values, rounded as a file's encoder rounds them.
    DEVICE void quantize(u32 at, f32 value) const {
        const u32 lane = thread() % WARP_SIZE;
        const f32 peak = warp_max(magnitude(value)), top = f32((1u << cache.bits) - 1);
        f32 scale, low = 0.0f, centre = 0.0f;
        if (cache.bits == 8) {
            scale = peak / 127.0f;
        } else if (cache.variant) {
            low = -warp_max(-value), scale = (warp_max(value) - low) / top;
        } else {
            // The first of the largest values gives the scale its sign.
            const u32 peaks = warp_or(u32(magnitude(value) == peak) << lane);
            centre = f32(1u << (cache.bits - 1));
            scale = warp_sum((peaks & (0 - peaks)) == 1u << lane ? value : 0.0f) / -centre;
        }
        const f32 scaled = (value - low) * (scale == 0.0f ? 0.0f : 1.0f / scale);
        if (cache.bits == 8) {
            const u32 level = min_u32(u32(larger(magnitude(scaled), 0.0f) + 0.49999997f), 127);
            start[at] = u8(scaled < 0.0f ? 0 - level : level);
        } else {
            const u32 level = min_u32(u32(larger(scaled + (centre + 0.5f), 0.0f)), u32(top));
            const u32 word = warp_or<8>((level & 15) << (lane % 4 * 8 + lane / 4 % 2 * 4));
            const u32 fifth = warp_or(level >> 4 << lane);
            if (lane % 8 == 0) cast<u32>(start)[at / 8] = word;
            if (lane == 0 && cache.bits == 5) fifth_bits()[at / 32] = fifth;
            if (lane == 0 && cache.variant) minimums()[at / 32] = u16(to_f16x2(low, 0.0f));
        }
        if (lane == 0) scales()[at / 32] = u16(to_f16x2(scale, 0.0f));
    }

    // Stores a value in any encoding but F16.
    DEVICE void write(u32 at, f32 value) const {
        const u32 bits = bits_of(value),
                  rounded = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        if (cache.bits == 32) cast<f32>(start)[at] = value;
        else if (cache.bits == 16) cast<u16>(start)[at] = u16(rounded);
        else quantize(at, value);
    }
};

// The pages of a cache, and the kernel that norms heads, turns them and stores them there.
//
// A page holds each head in turn. A head of floats is 32 rows, each padded to eight values. A quantized one
// is planes: the levels of all rows, their fifth bits, their scales and their minimums, as far as it has
// them.

struct Page {
    const Cache &cache;
    Bytes start;

    DEVICE Page(const Cache &of, u32 page, u32 head)
        : cache(of), start(of.pages + (u64(page) * of.heads + head) * of.head_bytes) {}

    DEVICE u32 blocks() const { return PAGE * cache.width / 32; }
    DEVICE Words fifth_bits() const { return cast<u32>(start + blocks() * 16); }
    DEVICE Halves scales() const { return cast<u16>(start + blocks() * 4 * cache.bits); }
    DEVICE Halves minimums() const { return scales() + blocks(); }

    // Eight values from number `at` of the head, as halves.
    DEVICE Chunk read(u32 at) const {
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
            const f32 scale = from_half(scales()[at / 32]);
            Vector<u32, 2> levels;
            f32 offset = 0.0f;
            if (cache.bits == 8) {
                levels = cast<Vector<u32, 2>>(start)[at / 8];
            } else {
                const u32 word = cast<u32>(start)[at / 8],
                          fifth = cache.bits == 5 ? fifth_bits()[at / 32] >> at % 32 : 0;
                UNROLL for (u32 h = 0; h < 2; ++h)
                    levels.at[h] = planes(word, 4 * h, 4) | spread(fifth >> 4 * h) << 4;
                offset =
                    cache.variant ? from_half(minimums()[at / 32]) : -scale * f32(1u << (cache.bits - 1));
            }
            UNROLL for (u32 i = 0; i < 8; ++i)
                values[i] = multiply_add(byte_as_float(levels.at[i / 4], i % 4), scale, offset);
        }
        Chunk halves;
        UNROLL for (u32 i = 0; i < 4; ++i) {
            halves.at[i] = to_halves(clamped(values[2 * i], 65504.0f), clamped(values[2 * i + 1], 65504.0f));
        }
        return halves;
    }

    // A team stores a block of 32 values, rounded as a file's encoder rounds them.
    DEVICE void quantize(u32 at, f32 value) const {
        const u32 lane = thread() % TEAM;
        const f32 peak = team_max(magnitude(value)), top = f32((1u << cache.bits) - 1);
        f32 scale, low = 0.0f, centre = 0.0f;
        if (cache.bits == 8) {
            scale = peak / 127.0f;
        } else if (cache.variant) {
            low = -team_max(-value), scale = (team_max(value) - low) / top;
        } else {
            // The first of the largest values gives the scale its sign.
            const u32 peaks = team_or(u32(magnitude(value) == peak) << lane);
            centre = f32(1u << (cache.bits - 1));
            scale = team_sum((peaks & (0 - peaks)) == 1u << lane ? value : 0.0f) / -centre;
        }
        const f32 scaled = (value - low) * (scale == 0.0f ? 0.0f : 1.0f / scale);
        if (cache.bits == 8) {
            const u32 level = least(u32(larger(magnitude(scaled), 0.0f) + 0.49999997f), 127);
            start[at] = u8(scaled < 0.0f ? 0 - level : level);
        } else {
            const u32 level = least(u32(larger(scaled + (centre + 0.5f), 0.0f)), u32(top));
            const u32 word = team_or<8>((level & 15) << (lane % 4 * 8 + lane / 4 % 2 * 4));
            const u32 fifth = team_or(level >> 4 << lane);
            if (lane % 8 == 0) cast<u32>(start)[at / 8] = word;
            if (lane == 0 && cache.bits == 5) fifth_bits()[at / 32] = fifth;
            if (lane == 0 && cache.variant) minimums()[at / 32] = u16(to_halves(low, 0.0f));
        }
        if (lane == 0) scales()[at / 32] = u16(to_halves(scale, 0.0f));
    }

    DEVICE void write(u32 at, f32 value) const {
        const u32 bits = bits_of(value),
                  rounded = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        if (cache.bits == 32) cast<f32>(start)[at] = value;
        else if (cache.bits == 16)
            cast<u16>(start)[at] = u16(cache.variant ? rounded : to_halves(value, 0.0f));
        else quantize(at, value);
    }
};

// The part of a turn by which a pair has turned. Doubles keep it exact far into a sequence.
DEVICE f32 turns_of(const Prepare &p, u32 pair, u32 position) {
    const double place =
        p.positions ? double(p.positions[u64(block_x()) * p.pairs + pair]) : double(position);
    double turns = place * double(p.frequencies[pair]) * 0.15915494309189534;
    if (p.factors) turns /= double(p.factors[pair]);
    return f32(turns - double(static_cast<long long>(turns + (turns < 0.0 ? -0.5 : 0.5))));
}

// A team takes one head of one token, of the queries, the keys or the values.
DEVICE void prepare(const Prepare &p) {
    wait_for_inputs();
    u32 head = block_y() * TEAMS + thread() / TEAM, index = 0;
    while (index < 3 && head >= p.parts[index].heads) head -= p.parts[index++].heads;
    if (index == 3) return;
    const Part &part = p.parts[index];
    const Token token = p.tokens[block_x()];
    const u64 first = (u64(block_x()) * part.heads + head) * part.width;
    const Floats x = part.x + first;
    const u32 lane = thread() % TEAM;
    const u32 page = part.out ? 0 : p.pages[p.pool * token.pool_stride + token.table + token.position / PAGE];

    f32 norm = 1.0f;
    if (part.normed) {
        f32 squares = 0.0f;
        for (u32 i = lane; i < part.width; i += TEAM) squares += x[i] * x[i];
        norm = inverse_root(team_sum(squares) / f32(part.width) + part.epsilon);
    }
    const auto normed = [&](u32 i) { return x[i] * norm * (part.gains ? part.gains[i] : 1.0f); };
    const u32 padded = part.out ? part.width : part.cache.width;
    // Four values are worked out before any is stored, so that their loads overlap.
    for (u32 base = lane; base < padded; base += 4 * TEAM) {
        f32 values[4];
        UNROLL for (u32 j = 0; j < 4; ++j)
            values[j] = base + j * TEAM < part.width ? normed(base + j * TEAM) : 0.0f;
        UNROLL for (u32 j = 0; j < 4; ++j) {
            const u32 i = base + j * TEAM;
            if (!part.turned || i >= 2 * p.pairs) continue;
            const bool second = p.halves ? i >= p.pairs : i % 2 == 1;
            const u32 pair = !p.halves ? i / 2 : second ? i - p.pairs : i, apart = p.halves ? p.pairs : 1;
            const f32 turns = turns_of(p, pair, token.position),
                      other = second ? normed(i - apart) : -normed(i + apart);
            values[j] = p.magnitude * (values[j] * cosine_of_turns(turns) + other * sine_of_turns(turns));
        }
        UNROLL for (u32 j = 0; j < 4; ++j) {
            const u32 i = base + j * TEAM;
            if (i >= padded) continue;
            if (part.out) part.out[first + i] = values[j];
            else Page(part.cache, page, head).write(token.position % PAGE * padded + i, values[j]);
        }
    }
}

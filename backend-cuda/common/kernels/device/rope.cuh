// What comes before attention: the RMSNorm of each head, RoPE, and the write to the KV cache.

// A cosine and a sine for each pair, times RoPE's magnitude.
using RopeTable = Ptr<Vector<f32, 2>>;

// The block works out one token's RoPE table, and waits for the inputs meanwhile. Doubles keep the angle
// exact far into a sequence.
DEVICE RopeTable build_rope_table(const Prepare &p, u32 row, u32 position) {
    static_assert(MAX_PAIRS <= THREADS);
    const RopeTable found = Shared().take<Vector<f32, 2>>(p.pairs);
    if (block_y() == 0)
        prefetch_floats(p.parts[0].gains, p.parts[0].width),
            prefetch_floats(p.parts[1].gains, p.parts[1].width);
    if (p.positions) wait_for_inputs();
    if (const u32 pair = thread(); pair < p.pairs) {
        const double place = p.positions ? double(p.positions[u64(row) * p.pairs + pair]) : double(position);
        double angle = place * double(p.frequencies[pair]) * 0.15915494309189534;
        if (p.factors) angle /= double(early(p.factors + pair));
        const f32 part = f32(angle - double(static_cast<long long>(angle + (angle < 0.0 ? -0.5 : 0.5))));
        found[pair] = {{p.magnitude * cosine_of_revolutions(part), p.magnitude * sine_of_revolutions(part)}};
    }
    barrier();
    if (!p.positions) wait_for_inputs();
    return found;
}

// A warp takes one head of one token, of the queries, the keys or the values. It may be stored in `cell`.
DEVICE void prepare_head(const Prepare &p, const Part &part, RopeTable rope, u32 row, u32 head, Cell cell) {
    const u64 first = (u64(row) * part.heads + head) * part.width;
    const Floats x = part.x + first;
    const u32 lane = thread() % WARP_SIZE, rotary = part.rotated ? 2 * p.pairs : 0;
    f32 norm = 1.0f;
    if (part.normed) {
        f32 squares = 0.0f;
        ROLLED for (u32 base = lane; base < part.width; base += 4 * WARP_SIZE) {
            UNROLL for (u32 i = 0; i < 4 * WARP_SIZE; i += WARP_SIZE) {
                const f32 own = base + i < part.width ? (x + base)[i] : 0.0f;
                squares += own * own;
            }
        }
        norm = inverse_root(warp_sum(squares) * reciprocal(f32(part.width)) + part.epsilon);
    }
    const Page cache(part.cache, cell.page, head);
    const u32 padded = part.out ? part.width : part.cache.width;
    // Four values and their partners are loaded before any is used.
    ROLLED for (u32 base = lane; base < padded; base += 4 * WARP_SIZE) {
        f32 values[4], others[4];
        const auto second = [&](u32 i) { return p.neox ? i >= p.pairs : i % 2 == 1; };
        const auto load = [&](u32 i, bool exists) {
            return (exists ? x[i] : 0.0f) * (exists && part.gains ? part.gains[i] : 1.0f);
        };
        UNROLL for (u32 j = 0; j < 4; ++j) {
            const u32 i = base + j * WARP_SIZE, apart = p.neox ? p.pairs : 1;
            values[j] = load(i, i < part.width),
            others[j] = load(second(i) ? i - apart : i + apart, i < rotary);
        }
        UNROLL for (u32 j = 0; j < 4; ++j) {
            const u32 i = base + j * WARP_SIZE, pair = !p.neox ? i / 2 : second(i) ? i - p.pairs : i;
            const Vector<f32, 2> cos_sin = i < rotary ? rope[pair] : Vector<f32, 2>{{1.0f, 0.0f}};
            values[j] =
                norm * (values[j] * cos_sin.at[0] + (second(i) ? others[j] : -others[j]) * cos_sin.at[1]);
        }
        const u32 at = cell.row * padded + base;
        if (part.out || (part.cache.bits == 16 && !part.cache.variant)) {
            UNROLL for (u32 j = 0; j < 4; ++j) {
                if (base + j * WARP_SIZE >= padded) continue;
                if (part.out) (part.out + (first + base))[j * WARP_SIZE] = values[j];
                else (cast<u16>(cache.start) + at)[j * WARP_SIZE] = u16(to_f16x2(values[j], 0.0f));
            }
            continue;
        }
        ROLLED for (u32 j = 0; j < 4 && base + j * WARP_SIZE < padded; ++j) {
            cache.write(at + j * WARP_SIZE, values[0]);
            values[0] = values[1], values[1] = values[2], values[2] = values[3];
        }
    }
}

DEVICE void prepare(const Prepare &p) {
    u32 head = block_y() * BLOCK_WARPS + thread() / WARP_SIZE, index = 0;
    while (index < 3 && head >= p.parts[index].heads) head -= p.parts[index++].heads;
    const Token token = early(p.tokens + block_x());
    const Part &part = p.parts[min_u32(index, 2)];
    // Only the last token of an entry is stored.
    const bool stored = index < 3 && !part.out && (~token.position & ((1u << part.cache.shift) - 1)) == 0;
    const Cell cell = stored ? Cell::at(part.cache, p.pages, token, token.position) : Cell{};
    const RopeTable rope = build_rope_table(p, block_x(), token.position);
    if (stored || (index < 3 && part.out)) prepare_head(p, part, rope, block_x(), head, cell);
}

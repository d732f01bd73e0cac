// Decode attention on NVIDIA's tensor cores, for heads of `HEAD` values in F16 or Q8_0.
//
// A block takes up to eight rows, and each of its warps 16 positions at a time, straight from the cache to
// registers. The order of a sum's terms is free, so each lane loads whole runs of 16 bytes, and the queries
// and the results are permuted to match. For a lone token, the block also prepares its own heads.

#ifdef HAS_MMA
template <u32 HEAD> struct DecodeAttention {
    static constexpr u32 RUN = 16, ROUND = BLOCK_WARPS * RUN, STRIDE = HEAD + 4;
    // Merging blocks takes about as long as this many rounds, so such a context is left whole.
    static constexpr u32 WHOLE = 2;

    // `N` runs of eight values of a head's page, as f16.
    template <u32 N, class Where> static DEVICE void read(const Page &page, Chunk (&to)[N], Where at) {
        if (page.cache.bits == 16) {
            UNROLL for (u32 i = 0; i < N; ++i)
                to[i] = cast<Chunk>(page.start)[at(i) / 8];
        } else {
            UNROLL for (u32 i = 0; i < N; ++i)
                to[i] = page.read_bytes(at(i));
        }
    }

    static DEVICE void prepare_heads(const Prepare &p, const Queries &rows, bool stores, u32 page) {
        const RopeTable rope = build_rope_table(p, rows.span.row, rows.span.position);
        // The keys and the values come first, and then the queries if they change.
        const u32 queries = p.parts[0].out ? 1 : 0;
        ROLLED for (u32 item = thread() / WARP_SIZE; item < 2 + queries * rows.count; item += BLOCK_WARPS) {
            if (item < 2 && !stores) continue;
            const Part &part = p.parts[item < 2 ? queries + item : 0];
            const u32 head = item < 2 ? block_y() : block_y() * rows.a.group + rows.first + item - 2;
            prepare_head(p, part, rope, rows.span.row, head, {page, rows.span.position % PAGE});
        }
        barrier();
    }

    static DEVICE void run(const PreparedAttend &both) {
        const Attend &a = both.attend;
        const Queries rows(a);
        if (rows.count == 0) return;
        const u32 origin = rows.begin / RUN * RUN, rounds = divide_up(rows.end - origin, ROUND);
        const u32 each = rounds <= WHOLE ? rounds : divide_up(rounds, a.parts);
        const Parts parts = {rows, HEAD, divide_up(rounds, each)};
        if (block_z() >= parts.count) return;
        const u32 warp = thread() / WARP_SIZE, row = thread() % WARP_SIZE / 4, quarter = thread() % 4;
        const u32 start = origin + block_z() * each * ROUND, end = min_u32(start + each * ROUND, rows.end);
        const auto page_of = [&](u32 position) { return rows.page_of(min_u32(position, end - 1)); };
        const auto ask_for = [&](u32 position, u32 page) {
            if (position >= end) return;
            prefetch<WARP_SIZE>(Page(a.keys, page, block_y()).start, a.keys.head_bytes);
            prefetch<WARP_SIZE>(Page(a.values, page, block_y()).start, a.values.head_bytes);
        };
        u32 base = start + warp * RUN, page = page_of(base), next = page_of(base + ROUND);
        const u32 last_page = page_of(end);
        ask_for(base, page);
        if (a.sink_stride == 0) prefetch_floats(a.sinks, a.keys.heads * a.group);
        const Floats query = a.q + (rows.vector_of(row) * HEAD + 8 * quarter);
        const u32 earliest = rows.earliest(row);
        if (both.prepares) prepare_heads(both.prepare, rows, end == rows.end, last_page);
        else wait_for_inputs();

        Chunk q[HEAD / 32];
        UNROLL for (u32 j = 0; j < HEAD / 32; ++j) {
            const Eight own = row < rows.count ? Eight::read(query + 32 * j) : Eight{};
            UNROLL for (u32 i = 0; i < 4; ++i)
                q[j].at[i] = query_f16x2(own.at[i / 2].at[i % 2 * 2], own.at[i / 2].at[i % 2 * 2 + 1]);
        }
        const u32 latest = rows.latest(row);
        // Four lanes keep a row's softmax, each with a part of its total. The very first has the sink.
        const bool sunk = a.sinks && block_z() == 0 && warp == 0;
        f32 peak = sunk ? rows.sink(row) : LOWEST, total = sunk && quarter == 0 ? 1.0f : 0.0f;
        // The results are transposed: a lane has two rows, and of each 64 columns the eight that `row` names.
        f32 sums[HEAD / 16][4] = {};

        ROLLED for (; base < end; base += ROUND) {
            // What was never stored may be NaN, so another position stands in for it.
            const auto line = [&](u32 i) {
                return min_u32(max_u32(base + i, rows.begin), end - 1) % PAGE * HEAD;
            };
            Chunk keys[2 * HEAD / 32], values[4 * HEAD / 64];
            const auto read_values = [&] {
                read(Page(a.values, page, block_y()), values,
                     [&](u32 i) { return line(i / 2 % 2 * 8 + 2 * quarter + i % 2) + i / 4 * 64 + 8 * row; });
            };
            read(Page(a.keys, page, block_y()), keys,
                 [&](u32 i) { return line(i % 2 * 8 + row) + i / 2 * 32 + 8 * quarter; });
            if (HEAD <= 128) read_values();
            ask_for(base + ROUND, next);
            f32 scores[2][4] = {};
            UNROLL for (u32 i = 0; i < 2 * HEAD / 32; ++i) {
                UNROLL for (u32 w = 0; w < 4; w += 2) {
                    const u32 left[4] = {q[i / 2].at[w], 0, q[i / 2].at[w + 1], 0};
                    mma_m16n8k16(scores[i % 2], left, keys[i].at[w], keys[i].at[w + 1]);
                }
            }
            if (HEAD > 128) read_values();
            page = next, next = page_of(base + 2 * ROUND);

            f32 own[4], highest = peak;
            const auto position = [&](u32 i) { return base + i / 2 * 8 + 2 * quarter + i % 2; };
            const auto seen = [&](u32 i) { return position(i) >= earliest && position(i) <= latest; };
            UNROLL for (u32 i = 0; i < 4; ++i)
                own[i] = scores[i / 2][i % 2];
            rows.score(own, row, position);
            UNROLL for (u32 i = 0; i < 4; ++i) {
                if (seen(i)) highest = larger(highest, own[i]);
            }
            highest = warp_max<4>(highest);
            const f32 factor = power_of_two(peak - highest);
            peak = highest, total *= factor;
            UNROLL for (u32 i = 0; i < 4; ++i)
                own[i] = seen(i) ? power_of_two(own[i] - highest) : 0.0f, total += own[i];
            const u32 probs[2] = {to_f16x2(own[0], own[1]), to_f16x2(own[2], own[3])};
            const f32 kept[2] = {neighbour(factor, thread() % WARP_SIZE ^ 8 * quarter),
                                 neighbour(factor, thread() % WARP_SIZE ^ (8 * quarter + 4))};
            UNROLL for (u32 j = 0; j < HEAD / 16; ++j) {
                u32 left[4];
                UNROLL for (u32 i = 0; i < 4; ++i) {
                    const Chunk *const two = values + j / 4 * 4 + i / 2 * 2;
                    left[i] = pair_f16(two[0].at[j % 4], two[1].at[j % 4], i % 2), sums[j][i] *= kept[i % 2];
                }
                mma_m16n8k16(sums[j], left, probs[0], probs[1]);
            }
        }

        // The warps' results are merged through shared memory, and then the blocks'.
        const Floats found = cast<f32>(shared_memory()), mine = found + warp * (FEW_QUERIES * STRIDE);
        total = warp_sum<4>(total);
        if (quarter == 0) cast<Vector<f32, 2>>(mine + (row * STRIDE + HEAD))[0] = {{peak, total}};
        UNROLL for (u32 j = 0; j < HEAD / 16; j += 2) {
            UNROLL for (u32 i = 0; i < 2; ++i) {
                const Floats to = mine + ((2 * quarter + i) * STRIDE + j / 4 * 64 + 8 * row + j % 4 * 2);
                if (2 * quarter + i < rows.count)
                    cast<Float4>(to)[0] = {{sums[j][i], sums[j][2 + i], sums[j + 1][i], sums[j + 1][2 + i]}};
            }
        }
        barrier();
        for (u32 at = thread() * 4; at < rows.count * HEAD; at += THREADS * 4) {
            const u32 of = at / HEAD, column = at % HEAD;
            const Partial all =
                Partial::merge(found + of * STRIDE, column, HEAD, BLOCK_WARPS, FEW_QUERIES * STRIDE);
            if (parts.count == 1) {
                all.store(rows, of, column);
                continue;
            }
            const Floats to = parts.row_of(block_z(), of);
            cast<Float4>(to + column)[0] = all.sums;
            if (column == 0) cast<Vector<f32, 2>>(to + HEAD)[0] = {{all.peak, all.total}};
        }
        parts.merge_if_last(cast<u32>(found));
    }
};
#endif

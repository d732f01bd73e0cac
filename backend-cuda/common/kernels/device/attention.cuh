// Flash attention for heads of any size and caches of any kind, with or without tensor cores. A block takes
// up to 64 rows and a tile of its `Context` at a time, and its scores go through shared memory.

template <class Context> struct Attention {
    static constexpr u32 SCORE_STRIDE = PAGE + 4, PROB_STRIDE = PAGE + 8;

    template <class M> static DEVICE void run(const Attend &a) {
        constexpr u32 WARPS = THREADS / M::WARP, OWN = RESULT_TILES / WARPS;
        const Queries rows(a, Context::BY_TOKEN);
        if (rows.count == 0) return;
        Context context(rows);
        const u32 count = rows.count, tiles = context.end_tile() - context.first_tile();
        const u32 each = max_u32(divide_up(tiles, a.parts), 2);
        const Parts parts = {rows, divide_up(a.value_size, 16) * 16, divide_up(tiles, each)};
        if (block_z() >= parts.count) return;
        const u32 first_tile = context.first_tile() + block_z() * each,
                  end_tile = min_u32(first_tile + each, context.end_tile());
        // Four threads keep each row's softmax.
        const u32 row = thread() / 4, warp = thread() / M::WARP;
        Shared shared;
        context.start(first_tile, row, shared);

        const u32 key_padded = divide_up(a.key_size, 16) * 16, value_padded = parts.padded;
        const u32 query_stride = key_padded + 8, stride = max_u32(key_padded, value_padded) + 8;
        const F16s queries = shared.take<u16>(a.rows * query_stride),
                   staged = shared.take<u16>(PAGE * stride);
        const Floats scores = shared.take<f32>(a.rows * SCORE_STRIDE), factors = shared.take<f32>(a.rows);
        const F16s probs = shared.take<u16>(a.rows * PROB_STRIDE);
        for (u32 of = thread() / 16; of < a.rows; of += THREADS / 16) {
            stage_query(a.q + rows.vector_of(of) * a.key_size, of < count ? a.key_size : 0,
                        queries + of * query_stride, key_padded);
        }

        // The first part has the sink.
        const bool sunk = a.sinks && block_z() == 0;
        f32 peak = sunk ? rows.sink(row) : LOWEST, total = sunk ? 1.0f : 0.0f;
        // A warp's tiles of the result are all in the same rows, since the number of those divides the warps.
        const u32 down = a.rows / 16, top = warp % down * 16, left = warp / down * 16,
                  apart = WARPS / down * 16;
        f32 sums[OWN][M::SUMS] = {};

        for (u32 tile = first_tile; tile < end_tile; ++tile) {
            context.stage_keys(tile, end_tile, staged, stride, key_padded);
            barrier();
            for (u32 key = left; key < PAGE; key += apart) {
                f32 found[M::SUMS] = {};
                for (u32 k = 0; k < key_padded; k += 16) {
                    const typename M::Tile own = M::load(queries + (top * query_stride + k), query_stride);
                    M::multiply(found, own, M::load_right(staged + (key * stride + k), stride));
                }
                UNROLL for (u32 i = 0; i < M::SUMS; ++i)
                    scores[(top + M::row(i)) * SCORE_STRIDE + key + M::column(i)] = found[i];
            }
            barrier();
            if (a.values.pages) context.stage_values(tile, staged, stride, value_padded);
            if (row < a.rows) {
                const u32 key = thread() % 4 * 8;
                const Ptr<Float4> found = cast<Float4>(scores + (row * SCORE_STRIDE + key));
                const Float4 both[2] = {found[0], found[1]};
                const auto seen = [&](u32 i) { return context.is_seen(tile, key + i); };
                f32 own[8], highest = peak, added = 0.0f;
                UNROLL for (u32 i = 0; i < 8; ++i)
                    own[i] = both[i / 4].at[i % 4];
                rows.score(own, row, [&](u32 i) { return tile * PAGE + key + i; });
                UNROLL for (u32 i = 0; i < 8; ++i) {
                    if (seen(i)) highest = larger(highest, own[i]);
                }
                highest = warp_max<4>(highest);
                Chunk chunk;
                UNROLL for (u32 i = 0; i < 8; ++i)
                    own[i] = seen(i) ? power_of_two(own[i] - highest) : 0.0f, added += own[i];
                UNROLL for (u32 i = 0; i < 4; ++i)
                    chunk.at[i] = to_f16x2(own[2 * i], own[2 * i + 1]);
                cast<Chunk>(probs + (row * PROB_STRIDE + key))[0] = chunk;
                const f32 factor = power_of_two(peak - highest);
                peak = highest, total = total * factor + warp_sum<4>(added);
                if (key == 0) factors[row] = factor;
            }
            barrier();
            const typename M::Tile early = M::load(probs + top * PROB_STRIDE, PROB_STRIDE);
            const typename M::Tile late = M::load(probs + (top * PROB_STRIDE + 16), PROB_STRIDE);
            f32 kept[M::SUMS];
            UNROLL for (u32 i = 0; i < M::SUMS; ++i)
                kept[i] = factors[top + M::row(i)];
            UNROLL for (u32 j = 0; j < OWN; ++j) {
                const u32 column = left + j * apart;
                if (column >= value_padded) continue;
                UNROLL for (u32 i = 0; i < M::SUMS; ++i)
                    sums[j][i] *= kept[i];
                M::multiply(sums[j], early, M::load_transposed(staged + column, stride));
                M::multiply(sums[j], late, M::load_transposed(staged + (16 * stride + column), stride));
            }
            barrier();
            context.advance();
        }

        const bool divided = parts.count > 1;
        if (row < count && thread() % 4 == 0) {
            factors[row] = divided ? 1.0f : reciprocal_or_zero(total);
            if (divided)
                cast<Vector<f32, 2>>(parts.row_of(block_z(), row) + value_padded)[0] = {{peak, total}};
        }
        barrier();
        UNROLL for (u32 i = 0; i < M::SUMS; ++i) {
            const u32 of = top + M::row(i);
            if (of >= count) continue;
            const Floats out =
                divided ? parts.row_of(block_z(), of) : a.out + rows.vector_of(of) * a.value_size;
            UNROLL for (u32 j = 0; j < OWN; ++j) {
                const u32 column = left + j * apart + M::column(i);
                if (column < a.value_size) out[column] = sums[j][i] * factors[of];
            }
        }
        parts.merge_if_last(cast<u32>(scores));
    }
};

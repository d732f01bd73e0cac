// Flash attention over pages, on the matrix instructions, for prompts and for generation.
//
// A row is one query head of one token, and a block takes up to 64 rows of one span that share a KV head.
// With few tokens the pages are divided among blocks too, and the last of them to end merges their results.

// Brings one head of a page into shared memory as halves, with zeros outside the positions `from` to `to` of
// it.
DEVICE void stage_page(const Page &page, u32 from, u32 to, Halves staged, u32 stride, u32 padded) {
    const u32 position = thread() / 8, width = position >= from && position < to ? page.cache.width : 0;
    const Ptr<Chunk> out = cast<Chunk>(staged + position * stride);
    if (page.cache.bits == 16 && !page.cache.variant) {
        for (u32 at = thread() % 8 * 8; at < padded; at += 128) {
            Chunk two[2] = {};
            UNROLL for (u32 j = 0; j < 2; ++j) {
                if (at + 64 * j < width)
                    two[j] = cast<Chunk>(page.start)[(position * width + at) / 8 + 8 * j];
            }
            UNROLL for (u32 j = 0; j < 2; ++j) {
                if (at + 64 * j < padded) out[at / 8 + 8 * j] = two[j];
            }
        }
        return;
    }
    for (u32 at = thread() % 8 * 8; at < padded; at += 64)
        out[at / 8] = at < width ? page.read(position * width + at) : Chunk{};
}

struct Attention {
    static constexpr u32 SCORE_STRIDE = PAGE + 4, SHARE_STRIDE = PAGE + 8;

    // The span whose blocks include `tile`. A span's first is the one after all that could hold earlier rows.
    static DEVICE u32 span_of(const Attend &a, u32 tile) {
        u32 low = 0, high = a.span_count - 1;
        while (low < high) {
            const u32 middle = (low + high + 1) / 2;
            if (a.spans[middle].row * a.group / a.rows + middle <= tile) low = middle;
            else high = middle - 1;
        }
        return low;
    }

    // Merges four columns of one row over the parts. A part's row is its sums, then its maximum and its
    // total.
    static DEVICE Float4 merge(Floats row, u32 column, u32 padded, u32 parts) {
        f32 peak = LOWEST, total = 0.0f;
        Float4 sum = {};
        UNROLL_8 for (u32 part = 0; part < parts; ++part) {
            const Floats own = row + part * 16 * (padded + 4);
            const Float4 values = cast<Float4>(own + column)[0];
            const Vector<f32, 2> facts = cast<Vector<f32, 2>>(own + padded)[0];
            const f32 top = larger(peak, facts.at[0]), old = power_of_two(peak - top),
                      fresh = power_of_two(facts.at[0] - top);
            UNROLL for (u32 i = 0; i < 4; ++i)
                sum.at[i] = sum.at[i] * old + values.at[i] * fresh;
            peak = top, total = total * old + facts.at[1] * fresh;
        }
        UNROLL for (u32 i = 0; i < 4; ++i)
            sum.at[i] *= reciprocal(total);
        return sum;
    }

    template <class M> static DEVICE void run(const Attend &a) {
        constexpr u32 WARPS = THREADS / M::WARP, OWN = RESULT_TILES / WARPS;
        wait_for_inputs();
        // Later tokens see more, so they start first.
        const u32 tile = blocks_x() - 1 - block_x(), kv_head = block_y(), index = span_of(a, tile);
        const Span span = a.spans[index];
        const u32 first = (tile - span.row * a.group / a.rows - index) * a.rows;
        if (first >= span.len * a.group) return;
        const u32 count = least(a.rows, span.len * a.group - first);
        const auto token_of = [&](u32 row) { return (first + least(row, count - 1)) / a.group; };
        const auto head_of = [&](u32 row) { return kv_head * a.group + (first + row) % a.group; };
        const auto vector_of = [&](u32 row) {
            return u64(span.row + token_of(row)) * a.keys.heads * a.group + head_of(row);
        };
        const auto earliest = [&](u32 position) {
            return a.window && position >= a.window ? position + 1 - a.window : 0;
        };
        const u32 begin = earliest(span.position + token_of(0));
        const u32 end = span.position + (a.ahead ? span.len : token_of(count - 1) + 1);
        const u32 pages = (end - 1) / PAGE + 1 - begin / PAGE, each = most(divide_up(pages, a.parts), 2);
        const u32 parts = divide_up(pages, each);
        if (block_z() >= parts) return;
        const u32 first_page = begin / PAGE + block_z() * each,
                  end_page = least(first_page + each, begin / PAGE + pages);
        const Words table = a.pages + (a.pool * span.pool_stride + span.table);
        u32 page = table[first_page];
        prefetch(Page(a.keys, page, kv_head).start, a.keys.head_bytes);

        const u32 key_padded = divide_up(a.key_size, 16) * 16,
                  value_padded = divide_up(a.value_size, 16) * 16;
        const u32 query_stride = key_padded + 8, stride = most(key_padded, value_padded) + 8;
        Shared shared;
        const Halves queries = shared.take<u16>(a.rows * query_stride),
                     staged = shared.take<u16>(PAGE * stride);
        const Floats scores = shared.take<f32>(a.rows * SCORE_STRIDE), factors = shared.take<f32>(a.rows);
        const Halves shares = shared.take<u16>(a.rows * SHARE_STRIDE);
        for (u32 row = thread() / 16; row < a.rows; row += THREADS / 16) {
            const Floats q = a.q + vector_of(row) * a.key_size;
            const auto value = [&](u32 i) {
                return row < count && i < a.key_size ? clamped(q[i], 65504.0f) : 0.0f;
            };
            for (u32 at = thread() % 16 * 8; at < key_padded; at += 128) {
                Chunk chunk;
                UNROLL for (u32 i = 0; i < 4; ++i)
                    chunk.at[i] = to_halves(value(at + 2 * i), value(at + 2 * i + 1));
                cast<Chunk>(queries + (row * query_stride + at))[0] = chunk;
            }
        }

        // Four threads keep each row's softmax, in powers of two. The first part has the sink.
        const u32 row = thread() / 4, position = span.position + token_of(row), warp = thread() / M::WARP;
        const f32 ahead = a.ahead ? larger(a.ahead[span.row + token_of(row)], 0.0f) : 0.0f;
        const u32 latest = ahead < f32(end - 1 - position) ? position + u32(ahead) : end - 1;
        const bool sunk = a.sinks && block_z() == 0;
        f32 peak = sunk ? a.sinks[head_of(row)] * LOG2_E : LOWEST, total = sunk ? 1.0f : 0.0f;
        // A warp's tiles of the result are all in the same rows, since the number of those divides the warps.
        const u32 down = a.rows / 16, top = warp % down * 16, left = warp / down * 16,
                  apart = WARPS / down * 16;
        f32 sums[OWN][M::SUMS] = {};

        for (u32 entry = first_page; entry < end_page; ++entry) {
            const u32 base = entry * PAGE, from = most(begin, base) - base, to = end - base;
            const u32 next = table[least(entry + 1, end_page - 1)];
            if (a.values.pages) prefetch(Page(a.values, page, kv_head).start, a.values.head_bytes);
            stage_page(Page(a.keys, page, kv_head), from, to, staged, stride, key_padded);
            if (entry + 1 < end_page) prefetch(Page(a.keys, next, kv_head).start, a.keys.head_bytes);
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
            if (a.values.pages)
                stage_page(Page(a.values, page, kv_head), from, to, staged, stride, value_padded);
            if (row < a.rows) {
                const u32 key = thread() % 4 * 8;
                const Ptr<Float4> found = cast<Float4>(scores + (row * SCORE_STRIDE + key));
                const Float4 both[2] = {found[0], found[1]};
                const auto seen = [&](u32 i) {
                    return base + key + i <= latest && base + key + i >= earliest(position);
                };
                f32 own[8], highest = peak, added = 0.0f;
                UNROLL for (u32 i = 0; i < 8; ++i) {
                    own[i] = both[i / 4].at[i % 4] * (a.scale * LOG2_E);
                    if (seen(i)) highest = larger(highest, own[i]);
                }
                highest = team_max<4>(highest);
                Chunk chunk;
                UNROLL for (u32 i = 0; i < 8; ++i)
                    own[i] = seen(i) ? power_of_two(own[i] - highest) : 0.0f, added += own[i];
                UNROLL for (u32 i = 0; i < 4; ++i)
                    chunk.at[i] = to_halves(own[2 * i], own[2 * i + 1]);
                cast<Chunk>(shares + (row * SHARE_STRIDE + key))[0] = chunk;
                const f32 factor = power_of_two(peak - highest);
                peak = highest, total = total * factor + team_sum<4>(added);
                if (key == 0) factors[row] = factor;
            }
            barrier();
            const typename M::Tile early = M::load(shares + top * SHARE_STRIDE, SHARE_STRIDE);
            const typename M::Tile late = M::load(shares + (top * SHARE_STRIDE + 16), SHARE_STRIDE);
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
            page = next;
        }

        const u32 group = tile * blocks_y() + kv_head, part_floats = 16 * (value_padded + 4);
        const Floats partial = a.partial + (parts > 1 ? group * a.parts * part_floats : 0);
        const auto own_row = [&](u32 of) {
            return partial + (block_z() * part_floats + of * (value_padded + 4));
        };
        if (row < count && thread() % 4 == 0) {
            factors[row] = parts > 1 ? 1.0f : reciprocal(total);
            if (parts > 1) cast<Vector<f32, 2>>(own_row(row) + value_padded)[0] = {{peak, total}};
        }
        barrier();
        UNROLL for (u32 i = 0; i < M::SUMS; ++i) {
            const u32 of = top + M::row(i);
            if (of >= count) continue;
            const Floats out = parts > 1 ? own_row(of) : a.out + vector_of(of) * a.value_size;
            UNROLL for (u32 j = 0; j < OWN; ++j) {
                const u32 column = left + j * apart + M::column(i);
                if (column < a.value_size) out[column] = sums[j][i] * factors[of];
            }
        }
        if (parts == 1 || !last_to_arrive(a.counters + group, parts, cast<u32>(scores))) return;
        for (u32 at = thread() * 4; at < count * value_padded; at += THREADS * 4) {
            const u32 of = at / value_padded, column = at % value_padded;
            const Float4 merged = merge(partial + of * (value_padded + 4), column, value_padded, parts);
            UNROLL for (u32 i = 0; i < 4; ++i) {
                if (column + i < a.value_size)
                    a.out[vector_of(of) * a.value_size + column + i] = merged.at[i];
            }
        }
    }
};

// What the kernels of attention share.
//
// A row is one query head of one token, and a block takes some rows of one span that share a KV head (GQA).
// With few tokens the KV cache is split among blocks too (flash decoding), and the last of them to end merges
// their results.

// Eight neighbours bring one row of a page into shared memory as f16, or zeros if it does not exist.
DEVICE void stage_row(const Page &page, u32 row, F16s staged, u32 padded) {
    const u32 width = row == NO_INDEX ? 0 : page.cache.width;
    const Ptr<Chunk> out = cast<Chunk>(staged);
    if (page.cache.bits == 16 && !page.cache.variant) {
        for (u32 at = thread() % 8 * 8; at < padded; at += 128) {
            Chunk two[2] = {};
            UNROLL for (u32 j = 0; j < 2; ++j) {
                if (at + 64 * j < width) two[j] = cast<Chunk>(page.start)[(row * width + at) / 8 + 8 * j];
            }
            UNROLL for (u32 j = 0; j < 2; ++j) {
                if (at + 64 * j < padded) out[at / 8 + 8 * j] = two[j];
            }
        }
        return;
    }
    for (u32 at = thread() % 8 * 8; at < padded; at += 64)
        out[at / 8] = at < width ? page.read(row * width + at) : Chunk{};
}

// The same for one head of a page, with zeros outside the positions `from` to `to` of it.
DEVICE void stage_page(const Page &page, u32 from, u32 to, F16s staged, u32 stride, u32 padded) {
    const u32 row = thread() / 8;
    stage_row(page, row >= from && row < to ? row : NO_INDEX, staged + row * stride, padded);
}

// The rows of a block, and the positions that they see. It may be made before waiting for the inputs.
struct Queries {
    const Attend &a;
    Span span;
    u32 tile, first, count = 0, begin, end;

    // With `by_token`, each token counts as a span.
    DEVICE explicit Queries(const Attend &of, bool by_token = false) : a(of) {
        // Later tokens see more, so they start first.
        tile = blocks_x() - 1 - block_x();
        if (by_token) find_token();
        else find_span();
        if (first >= span.len * a.group) return;
        count = min_u32(a.rows, span.len * a.group - first);
        begin = earliest(0), end = span.position + (a.ahead ? span.len : token_of(count - 1) + 1);
    }

    DEVICE void find_token() {
        const u32 each = divide_up(a.group, a.rows);
        const Token token = early(a.tokens + tile / each);
        span = {tile / each, 1, token.position, 0, token.table, token.pool_stride};
        first = tile % each * a.rows;
    }

    DEVICE void find_span() {
        // A span's first block is the one after all that could hold earlier rows.
        u32 low = 0, high = a.span_count - 1;
        while (low < high) {
            const u32 middle = (low + high + 1) / 2;
            if (early(a.spans + middle).row * a.group / a.rows + middle <= tile) low = middle;
            else high = middle - 1;
        }
        span = early(a.spans + low), first = (tile - span.row * a.group / a.rows - low) * a.rows;
    }

    DEVICE u32 token_of(u32 row) const { return (first + min_u32(row, count - 1)) / a.group; }
    DEVICE u32 head_of(u32 row) const { return block_y() * a.group + (first + row) % a.group; }
    DEVICE u64 vector_of(u32 row) const {
        return u64(span.row + token_of(row)) * a.keys.heads * a.group + head_of(row);
    }
    DEVICE u32 page_of(u32 position) const { return Cell::at(a.keys, a.pages, span, position).page; }

    // Scores and sinks are in powers of two.
    DEVICE f32 sink(u32 row) const {
        return a.sinks[(span.row + token_of(row)) * a.sink_stride + head_of(row)] * LOG2_E;
    }
    DEVICE f32 capped(f32 product) const { return soft_cap(product * a.scale, a.cap) * LOG2_E; }

    // Turns a row's dot products with the keys at some rising positions into scores.
    template <u32 N, class Where> DEVICE void score(f32 (&products)[N], u32 row, Where position) const {
        if (a.cap > 0.0f) {
            UNROLL for (u32 i = 0; i < N; ++i)
                products[i] = capped(products[i]);
        } else {
            UNROLL for (u32 i = 0; i < N; ++i)
                products[i] *= a.scale * LOG2_E;
        }
        const u32 own = span.position + token_of(row);
        if (!a.relative || position(N - 1) + a.extent <= own) return;
        const Floats relative = a.relative + vector_of(row) * a.features;
        ROLLED for (u32 feature = 0; feature < a.features; ++feature) {
            const f32 weight = relative[feature] * LOG2_E;
            UNROLL for (u32 i = 0; i < N; ++i) {
                const u32 distance = own - position(i);
                if (distance < a.extent) products[i] += weight * a.distances[feature * a.extent + distance];
            }
        }
    }

    // The first and the last position that a row sees.
    DEVICE u32 earliest(u32 row) const {
        const u32 position = span.position + token_of(row);
        return a.window && position >= a.window ? position + 1 - a.window : 0;
    }
    DEVICE u32 latest(u32 row) const {
        const u32 position = span.position + token_of(row);
        const f32 ahead = a.ahead ? larger(a.ahead[span.row + token_of(row)], 0.0f) : 0.0f;
        return ahead < f32(end - 1 - position) ? position + u32(ahead) : end - 1;
    }
};

DEVICE u32 query_f16x2(f32 low, f32 high) {
    return to_f16x2(clamped(low, 65504.0f), clamped(high, 65504.0f));
}

// Sixteen neighbours bring a query of `size` values into shared memory as f16, and pad it with zeros.
DEVICE void stage_query(Floats q, u32 size, F16s staged, u32 padded) {
    const auto value = [&](u32 i) { return i < size ? q[i] : 0.0f; };
    for (u32 at = thread() % 16 * 8; at < padded; at += 128) {
        Chunk chunk;
        UNROLL for (u32 i = 0; i < 4; ++i)
            chunk.at[i] = query_f16x2(value(at + 2 * i), value(at + 2 * i + 1));
        cast<Chunk>(staged + at)[0] = chunk;
    }
}

// Four columns of a row's result over some of its context. The softmax is in powers of two.
struct Partial {
    Float4 sums;
    f32 peak, total;

    // A part's row is `padded` sums, then its peak and its total. The next part's is `apart` floats on.
    static DEVICE Partial merge(Floats row, u32 column, u32 padded, u32 parts, u32 apart) {
        Partial all = {{}, LOWEST, 0.0f};
        UNROLL_8 for (u32 part = 0; part < parts; ++part) {
            const Floats own = row + part * apart;
            const Float4 values = cast<Float4>(own + column)[0];
            const Vector<f32, 2> facts = cast<Vector<f32, 2>>(own + padded)[0];
            const f32 top = larger(all.peak, facts.at[0]), old = power_of_two(all.peak - top),
                      fresh = power_of_two(facts.at[0] - top);
            UNROLL for (u32 i = 0; i < 4; ++i)
                all.sums.at[i] = all.sums.at[i] * old + values.at[i] * fresh;
            all.peak = top, all.total = all.total * old + facts.at[1] * fresh;
        }
        return all;
    }

    DEVICE void store(const Queries &rows, u32 row, u32 column) const {
        const Floats out = rows.a.out + rows.vector_of(row) * rows.a.value_size;
        UNROLL for (u32 i = 0; i < 4; ++i) {
            if (column + i < rows.a.value_size) out[column + i] = sums.at[i] * reciprocal_or_zero(total);
        }
    }
};

// The results of the blocks that divide some rows' context. Each part has room for 16 rows.
struct Parts {
    const Queries &rows;
    u32 padded, count;

    DEVICE u32 group() const { return rows.tile * blocks_y() + block_y(); }
    DEVICE Floats row_of(u32 part, u32 row) const {
        return rows.a.partial + ((group() * rows.a.parts + part) * 16 + row) * (padded + 4);
    }

    DEVICE void merge_if_last(Words spare) const {
        if (count == 1 || !last_to_arrive(rows.a.counters + group(), count, spare)) return;
        for (u32 at = thread() * 4; at < rows.count * padded; at += THREADS * 4) {
            const u32 row = at / padded, column = at % padded;
            Partial::merge(row_of(0, row), column, padded, count, 16 * (padded + 4)).store(rows, row, column);
        }
    }
};

// The indexer of sparse attention.
//
// A block scores one part of one token's context, and keeps only its best, so no memory grows with the
// context. Later launches merge the parts' lists. The first launch in which a token has one part ends it.

// What a token chooses from, and how this launch divides that. An item is an entry or a block of them.
struct Division {
    const Index &x;
    Token token;
    // The entries that the token sees, and those in an item.
    u32 seen, size;
    // The items of this launch, those that a part takes, and the parts. There are none once the token is
    // done.
    u32 items, share, parts;

    DEVICE explicit Division(const Index &of) : x(of), token(early(of.tokens + row())) {
        seen = (token.position + 1) >> x.keys.shift, size = max_u32(x.block, 1);
        // Candidates rise, so no later one names a block that is seen.
        items = x.candidates
                    ? min_u32(x.candidate_count, divide_up(seen, x.candidate_block)) * x.candidate_block
                    : divide_up(seen, size);
        divide(x.parts[0], takes_all() ? x.count : divide_up(2 * x.round, size));
        for (u32 level = 1; level <= x.level; ++level) {
            if (parts <= 1) parts = 0;
            else items = parts * kept(), divide(x.parts[level], 4 * x.count);
        }
    }

    DEVICE void divide(u32 most, u32 least) {
        share = max_u32(divide_up(items, most), least), parts = max_u32(divide_up(items, share), 1);
    }

    DEVICE u32 row() const { return x.first_row + blocks_x() - 1 - block_x(); }
    DEVICE bool takes_all() const { return !x.candidates && items <= x.count; }
    DEVICE u32 kept() const { return min_u32(share, x.count); }
    DEVICE u32 first() const { return block_y() * share; }
    DEVICE u32 end() const { return min_u32(first() + share, items); }
    DEVICE Ranks own(Ranks all) const { return all + u64(block_x()) * x.parts[0] * x.room; }
    DEVICE Words out() const { return x.out + u64(row()) * x.count; }

    // Leaves the best of a part's ranks for the next launch, or as the result.
    DEVICE void finish(TopK &best, Ranks ranks, u32 len) const {
        const auto write = [&](u32 place, Rank rank) {
            if (parts == 1) out()[place] = rank.number;
            else own(x.to)[block_y() * kept() + place] = rank;
        };
        const u32 found = best.keep(ranks, len, x.count, write);
        for (u32 place = found + thread(); place < (parts == 1 ? x.count : kept()); place += THREADS)
            write(place, {0, NO_INDEX});
    }
};

DEVICE void merge_ranks(const Index &x) {
    const Division part(x);
    wait_for_inputs();
    if (block_y() >= part.parts) return;
    Shared shared;
    TopK best(shared);
    part.finish(best, part.own(x.from) + part.first(), part.end() - part.first());
}

// The heads are the rows of the tiles, and the keys their columns.
struct Indexer {
    const Index &x;
    const Division &part;
    // A place is an entry, or with candidates one of theirs. The part has those from `first` to `end`.
    u32 first, end, padded, stride;
    F16s queries, staged;
    Floats weights, products, scores, carried;
    // For this round and the next, the entry at each place and where it lies.
    Words entries;
    Ptr<Cell> cells;

    DEVICE Indexer(const Division &of, Shared &shared) : x(of.x), part(of) {
        first = part.first() * part.size;
        end = x.candidates ? part.end() : min_u32(part.end() * part.size, part.seen);
        padded = divide_up(x.key_size, 16) * 16, stride = padded + 8;
        const u32 heads = divide_up(x.heads, 16) * 16;
        queries = shared.take<u16>(heads * stride), staged = shared.take<u16>(x.round * stride);
        weights = shared.take<f32>(heads), products = shared.take<f32>(16 * (x.round + 4));
        scores = shared.take<f32>(x.round), carried = shared.take<f32>(2);
        entries = shared.take<u32>(2 * x.round), cells = shared.take<Cell>(2 * x.round);
        for (u32 head = thread() / 16; head < heads; head += THREADS / 16) {
            const u64 vector = u64(part.row()) * x.heads + head;
            const bool exists = head < x.heads;
            stage_query(x.q + vector * x.key_size, exists ? x.key_size : 0, queries + head * stride, padded);
            if (thread() % 16 == 0) weights[head] = exists && x.weights ? x.weights[vector] : 1.0f;
        }
    }

    // The last threads find the keys of the round at `base`, and ask for them.
    DEVICE void locate(u32 base, u32 turn) const {
        const u32 key = THREADS - 1 - thread();
        if (key >= x.round) return;
        u32 entry = base + key < end ? base + key : NO_INDEX;
        if (x.candidates && entry != NO_INDEX) {
            const u32 size = x.candidate_block;
            const u32 block = x.candidates[u64(part.row()) * x.candidate_count + entry / size];
            entry = block < divide_up(part.seen, size) ? block * size + entry % size : NO_INDEX;
        }
        const Cell cell =
            entry < part.seen ? Cell::at(x.keys, x.pages, part.token, last_position(x.keys, entry)) : Cell{};
        if (cell.exists()) Page(x.keys, cell.page, 0).prefetch_row<1>(cell.row);
        entries[turn * x.round + key] = entry, cells[turn * x.round + key] = cell;
    }

    // Leaves 16 sums for each of the round's first `count` keys, each over every 16th head.
    template <class M> DEVICE void multiply(u32 count) const {
        ROLLED for (u32 key = thread() / M::WARP * 16; key < count; key += THREADS / M::WARP * 16) {
            f32 sums[M::SUMS] = {};
            ROLLED for (u32 head = 0; head < x.heads; head += 16) {
                f32 found[M::SUMS] = {};
                for (u32 k = 0; k < padded; k += 16) {
                    const typename M::Tile own = M::load(queries + (head * stride + k), stride);
                    M::multiply(found, own, M::load_right(staged + (key * stride + k), stride));
                }
                UNROLL for (u32 i = 0; i < M::SUMS; ++i)
                    sums[i] += weights[head + M::row(i)] * larger(found[i], 0.0f);
            }
            UNROLL for (u32 i = 0; i < M::SUMS; ++i)
                products[M::row(i) * (x.round + 4) + key + M::column(i)] = sums[i];
        }
    }

    // The item that ends at this thread's key of the round, if any. A block's best is carried between rounds.
    DEVICE Rank rank(u32 count, u32 turn) const {
        const u32 key = thread();
        const bool exists = key < count && cells[turn * x.round + key].exists();
        const u32 entry = exists ? entries[turn * x.round + key] : 0;
        f32 score = 0.0f;
        if (exists) {
            UNROLL for (u32 row = 0; row < 16; ++row)
                score += products[row * (x.round + 4) + key];
        }
        bool ends = exists;
        if (x.block) {
            if (exists) scores[key] = score;
            barrier();
            const u32 earlier = entry % x.block;
            ends = exists && (earlier + 1 == x.block || entry + 1 == part.seen);
            if (ends || key + 1 == count) {
                for (u32 other = key - min_u32(key, earlier); other < key; ++other)
                    score = larger(score, scores[other]);
                if (earlier > key) score = larger(score, carried[turn]);
                if (!ends) carried[1 - turn] = score;
            }
            if (entry + 1 == part.seen) score = float_of(0x7f800000u);
        }
        return {ends ? max_u32(ordered(score), 1) : 0, entry / part.size};
    }

    template <class M> static DEVICE void run(const Index &x) {
        const Division part(x);
        wait_for_inputs();
        if (block_y() >= part.parts) return;
        if (part.takes_all()) {
            for (u32 place = thread(); place < x.count; place += THREADS)
                part.out()[place] = place < part.items ? place : NO_INDEX;
            return;
        }
        Shared shared;
        TopK best(shared);
        const Indexer own(part, shared);
        const Ranks ranks = part.own(x.from) + block_y() * x.room;
        u32 len = 0;
        own.locate(own.first, 0);
        barrier();
        ROLLED for (u32 base = own.first, turn = 0; base < own.end; base += x.round, turn = 1 - turn) {
            const u32 count = min_u32(x.round, own.end - base);
            ROLLED for (u32 key = thread() / 8; key < divide_up(count, 16) * 16; key += THREADS / 8) {
                const Cell cell = own.cells[turn * x.round + key];
                stage_row(Page(x.keys, cell.page, 0), cell.row, own.staged + key * own.stride, own.padded);
            }
            own.locate(base + x.round, 1 - turn);
            barrier();
            own.multiply<M>(count);
            barrier();
            const Rank rank = own.rank(count, turn);
            u32 added;
            const u32 before = best.prefix_sum(rank.key > best.least, added);
            if (rank.key > best.least) ranks[len + before] = rank;
            len += added;
            if (len + x.round > x.room)
                len = best.keep(ranks, len, x.count, [&](u32 place, Rank kept) { ranks[place] = kept; });
        }
        part.finish(best, ranks, len);
    }
};

// The two ways in which the general attention kernel goes through a context, 32 keys to a tile.
//
// Each is made before waiting for the inputs. `start` waits for them. For each tile in turn, `stage_keys` and
// `stage_values` bring it into shared memory, `is_seen` masks it, and `advance` ends it.

// Every position that the rows see. A tile is a page.
struct Consecutive {
    static constexpr bool BY_TOKEN = false;
    const Queries &rows;
    u32 page, next, earliest, latest;

    DEVICE explicit Consecutive(const Queries &of) : rows(of) {}
    DEVICE u32 first_tile() const { return rows.begin / PAGE; }
    DEVICE u32 end_tile() const { return (rows.end - 1) / PAGE + 1; }

    // The thread keeps the softmax of `row`.
    DEVICE void start(u32 tile, u32 row, Shared &) {
        page = rows.page_of(tile * PAGE);
        prefetch(Page(rows.a.keys, page, block_y()).start, rows.a.keys.head_bytes);
        wait_for_inputs();
        earliest = rows.earliest(row), latest = rows.latest(row);
    }

    DEVICE void stage(const Cache &cache, u32 tile, F16s staged, u32 stride, u32 padded) const {
        const u32 base = tile * PAGE;
        stage_page(Page(cache, page, block_y()), max_u32(rows.begin, base) - base, rows.end - base, staged,
                   stride, padded);
    }

    DEVICE void stage_keys(u32 tile, u32 end, F16s staged, u32 stride, u32 padded) {
        const Attend &a = rows.a;
        next = rows.page_of(min_u32(tile + 1, end - 1) * PAGE);
        if (a.values.pages) prefetch(Page(a.values, page, block_y()).start, a.values.head_bytes);
        stage(a.keys, tile, staged, stride, padded);
        if (tile + 1 < end) prefetch(Page(a.keys, next, block_y()).start, a.keys.head_bytes);
    }

    DEVICE void stage_values(u32 tile, F16s staged, u32 stride, u32 padded) const {
        stage(rows.a.values, tile, staged, stride, padded);
    }

    DEVICE bool is_seen(u32 tile, u32 key) const {
        return tile * PAGE + key <= latest && tile * PAGE + key >= earliest;
    }
    DEVICE void advance() { page = next; }
};

// One token's own entries. The first tiles have the `near` ones, which are its window or its tail, and the
// others the `far` ones, which are selected or compressed. Eight neighbours follow each key of a tile.
struct Gathered {
    static constexpr bool BY_TOKEN = true;
    const Queries &rows;
    // `blocks` of the far ones end at the token or before it.
    u32 near, blocks, far;
    // The selection is read two tiles ahead, and the page table one, so that no load waits for another.
    u32 chosen;
    Cell cell, next;
    Words present;

    DEVICE explicit Gathered(const Queries &of) : rows(of) {
        const Attend &a = rows.a;
        near = a.entries.pages ? rows.end - rows.begin : a.tail ? rows.end % a.block : 0;
        blocks = (rows.end >> a.entries.shift) / a.block;
        // A selection rises, so no later number in it names a block that is seen.
        far = (a.selection ? min_u32(a.selected, blocks) : blocks) * a.block;
    }

    DEVICE u32 near_tiles() const { return divide_up(near, PAGE); }
    DEVICE u32 first_tile() const { return 0; }
    DEVICE u32 end_tile() const { return max_u32(near_tiles() + divide_up(far, PAGE), 1); }
    DEVICE u32 far_place(u32 tile) const { return (tile - near_tiles()) * PAGE + thread() / 8; }
    DEVICE const Cache &keys_of(u32 tile) const {
        return tile >= near_tiles() && rows.a.entries.pages ? rows.a.entries : rows.a.keys;
    }

    DEVICE u32 block_of(u32 tile) const {
        const Attend &a = rows.a;
        if (tile < near_tiles() || far_place(tile) >= far) return NO_INDEX;
        const u32 index = far_place(tile) / a.block;
        return a.selection ? a.selection[u64(rows.span.row) * a.selected + index] : index;
    }

    DEVICE Cell locate(u32 tile, u32 block) const {
        const Cache &cache = keys_of(tile);
        const u32 place = tile * PAGE + thread() / 8;
        if (place >= near && block >= blocks) return {};
        const u32 entry =
            place < near ? rows.end - near + place : block * rows.a.block + place % rows.a.block;
        return Cell::at(cache, rows.a.pages, rows.span, last_position(cache, entry));
    }

    DEVICE void start(u32 tile, u32, Shared &shared) {
        present = shared.take<u32>(PAGE);
        wait_for_inputs();
        chosen = block_of(tile + 1), cell = locate(tile, block_of(tile));
    }

    DEVICE void stage_keys(u32 tile, u32, F16s staged, u32 stride, u32 padded) {
        next = locate(tile + 1, chosen), chosen = block_of(tile + 2);
        if (rows.a.values.pages && cell.exists())
            Page(rows.a.values, cell.page, block_y()).prefetch_row<8>(cell.row);
        stage_row(Page(keys_of(tile), cell.page, block_y()), cell.row, staged + thread() / 8 * stride,
                  padded);
        if (thread() % 8 == 0) present[thread() / 8] = cell.exists();
        if (next.exists()) Page(keys_of(tile + 1), next.page, block_y()).prefetch_row<8>(next.row);
    }

    DEVICE void stage_values(u32, F16s staged, u32 stride, u32 padded) const {
        stage_row(Page(rows.a.values, cell.page, block_y()), cell.row, staged + thread() / 8 * stride,
                  padded);
    }

    DEVICE bool is_seen(u32, u32 key) const { return present[key] != 0; }
    DEVICE void advance() { cell = next; }
};

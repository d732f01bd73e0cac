{#
One token's own entries, as a list of places. The near ones come first, which are its window or its tail, and then the far
ones, which are selected or compressed. Compressed entries start a new chunk, so that a chunk has only one cache.
#}
{% set far = (entries + caches)[0] %}

struct Places {
    token: Token,
    row: u32,
    near: u32,
    first_far: u32,
    // The far blocks that end at the token or before it.
    blocks: u32,
    end: u32,
}

fn places_of(row: u32) -> Places {
    let token = token_at(row);
    let end = token.position + 1u;
    let near = {{ "min(end, args.window)" if entries else "end % " ~ block ~ "u" if tail else "0u" }};
    let first_far = {{ "div_ceil(near, THREADS) * THREADS" if entries else "near" }};
    let blocks = end / {{ far.stride * block }}u;
    // A selection rises, so no later number in it names a block that is seen.
    let listed = {{ "min(args.selected, blocks)" if selecting else "blocks" }};
    return Places(token, row, near, first_far, blocks, first_far + listed * {{ block }}u);
}

// The cell at a place, and whether the token attends to it. If not, one that was stored stands in.
fn gathered_cell(places: Places, kv_head: u32, place: u32) -> vec2u {
    if place < places.first_far {
        let position = places.token.position + 1u - places.near + min(place, places.near - 1u);
        return vec2u(keys_cell(table_of(places.token, args.pool), kv_head, position), u32(place < places.near));
    }
    let index = (place - places.first_far) / {{ block }}u;
    let block = {{ "selection_word(places.row * args.selected + index)" if selecting else "index" }};
    let entry = select(0u, block * {{ block }}u + (place - places.first_far) % {{ block }}u, block < places.blocks);
    let table = table_of(places.token, {{ "args.entries_pool" if entries else "args.pool" }});
    return vec2u({{ far.name }}_cell(table, kv_head, entry), u32(block < places.blocks));
}

{#
What the tiled products share. A workgroup multiplies one line for each thread by ITEMS items, a unit at a time. With
a gate, the first half of the lines are the weight's.
#}
{% include "product.wgsl" %}

const ITEMS = {{ items }}u;
const HEIGHT = THREADS / {{ weights | length }}u;

struct Tile { expert: u32, first: u32, count: u32, first_row: u32, weight_at: u32, gate_at: u32 }

// Its count is 0 if there is nothing to do.
fn tile_of(group: vec3u) -> Tile {
{% if routed %}
    let listed = groups_words(group.y);
{% else %}
    let listed = vec3u(0u, group.y * ITEMS, min(ITEMS, args.items - group.y * ITEMS));
{% endif %}
    if listed.z == 0u { return Tile(); }
    let bases = vec2u({% for w in weights %}{{ w }}_base(listed.x), {% endfor %});
    return Tile(listed.x, listed.y, select(listed.z, 0u, any(bases == vec2u(NO_MATRIX))), group.x * HEIGHT, bases.x, bases.y);
}

// Past the tile's end, its last item again.
fn item_of(tile: Tile, index: u32) -> u32 {
    let at = tile.first + min(index, tile.count - 1u);
    return {{ "groups_word(args.order_at + at)" if routed else "at" }};
}

fn finish_in(tile: Tile, index: u32, line: u32, product: f32, gating: f32) {
    if index < tile.count && tile.first_row + line < args.rows {
        finish(item_of(tile, index), tile.first_row + line, tile.expert, product, gating);
    }
}

fn line_unit(tile: Tile, line: u32, unit: u32) -> Unit {
    let row = min(tile.first_row + line % HEIGHT, args.rows - 1u);
{% if gated %}
    if line >= HEIGHT { return gate_unpack(tile.gate_at, row, unit); }
{% endif %}
    return weight_unpack(tile.weight_at, row, unit);
}

fn line_quads(tile: Tile, line: u32, index: u32) -> array<vec4f, 8> {
    let unit = line_unit(tile, line, index);
{% if gated and encoding == "F32" %}
    if line >= HEIGHT { return array({% for i in range(8) %}gate_quad{{ i }}(unit), {% endfor %}); }
{% endif %}
    return array({% for i in range(8) %}weight_quad{{ i }}(unit), {% endfor %});
}

{#
A tile in cooperative matrices of `f16` that sum in `f32`, DEPTH units at a time. The next units are fetched while the
present ones are multiplied. The subgroups divide the items `across` ways, and the lines. `x` is what `narrow.wgsl` makes.
#}
{% include "tile.wgsl" %}
{% include "matrices.wgsl" %}
{% set down = threads // subgroup // across %}
{% set own_lines = lines // down // side %}
{% set own_items = items // across // matrix_rows %}
{% set line_rounds = lines * depth // threads %}
{% set item_rounds = items * depth * 4 // threads %}

const DEPTH = {{ depth }}u;
// A step's octets, and one that keeps rows in different banks.
const STRIDE = 4u * DEPTH + 1u;
// The quads of sums for one item, and one more.
const SUMS_STRIDE = LINES / 4u + 1u;
// The items that are finished at a time.
const BATCH = {{ across }}u * ROWS;

// The lines and then the items, and at the end the sums.
var<workgroup> held: array<vec4f, max(STRIDE * (LINES + ITEMS), BATCH * SUMS_STRIDE)>;
var<workgroup> item_numbers: array<u32, ITEMS>;
var<workgroup> item_scales: array<f32, ITEMS>;

// Eight columns, with the middle two of each four swapped.
{% if encoding == "F8_E4M3" %}
// The even bytes, read as `from_e4m3` reads them.
fn pair(bytes: u32) -> f32 {
    let normal = bitcast<vec2h>(((bytes & 0x007f007fu) << 7u) + 0x20002000u);
    let signs = bitcast<vec2h>(((bytes & 0x00800080u) << 8u) | 0x3c003c00u);
    return bitcast<f32>(signs * min(normal, 2.0h * normal - 0.015625h));
}

fn octet(words: vec2u) -> vec4f {
    return vec4f(pair(words.x), pair(words.x >> 8u), pair(words.y), pair(words.y >> 8u));
}
{% elif family == "float" %}
fn octet(words: vec4u) -> vec4f {
    let even = (words.xz & vec2u(0xffffu)) | (words.yw << vec2u(16u));
    let odd = (words.xz >> vec2u(16u)) | (words.yw & vec2u(0xffff0000u));
    return bitcast<vec4f>(vec4u(even.x, odd.x, even.y, odd.y));
}
{% else %}
// A signed byte, moved into the low bits of 1024, makes 1152 more than itself.
fn pair(bytes: u32, numbers: vec2h) -> f32 {
    let levels = bitcast<vec2h>((bytes & 0x00ff00ffu) ^ 0x64806480u) - 1152.0h;
    return bitcast<f32>({{ "fma(levels, numbers.xx, -numbers.yy)" if minimums else "levels * numbers.xx" }});
}

fn octet(words: vec2u, numbers: vec2h) -> vec4f {
    return vec4f(pair(words.x, numbers), pair(words.x >> 8u, numbers), pair(words.y, numbers), pair(words.y >> 8u, numbers));
}
{% endif %}

fn put_unit(at: u32, unit: Unit) {
{% for i in range(4) %}
{% if encoding == "F8_E4M3" %}
    held[at + {{ i }}u] = octet(unit.part{{ i // 2 }}.{{ "zw" if i % 2 else "xy" }});
{% elif family == "float" %}
    held[at + {{ i }}u] = octet(unit.part{{ i }});
{% else %}
{% set half = i // 2 if split_scales else 0 %}
    held[at + {{ i }}u] = octet(
        unit.levels.{{ ["low.xy", "low.zw", "high.xy", "high.zw"][i] }},
        vec2h(vec2f(unit.scales[{{ half }}], unit.minimums[{{ half }}])),
    );
{% endif %}
{% endfor %}
}

fn run(group: vec3u, thread: u32) {
    let tile = tile_of(group);
    if tile.count == 0u { return; }
    let team = thread / {{ subgroup }}u;
    let first_line = team % {{ down }}u * {{ own_lines }}u * SIDE;
    let first_item = team / {{ down }}u * ROWS;
{% for item in range(own_items) %}
{% for line in range(own_lines) %}
    var sums{{ item }}_{{ line }} = Sums();
{% endfor %}
{% endfor %}

    // Neighbouring threads take the units of one line, and the octets of one item.
    let own_line = thread / DEPTH;
    let own_unit = thread % DEPTH;
    let own_item = thread / (4u * DEPTH);
    let own_octet = thread % (4u * DEPTH);
    let octets = 4u * args.units;
{% for i in range(line_rounds) %}
    var fetched{{ i }} = line_fetch(tile, own_line + {{ i * threads // depth }}u, min(own_unit, args.units - 1u));
{% endfor %}
{% for i in range(item_rounds) %}
    let start{{ i }} = vector_of(item_of(tile, own_item + {{ i * threads // depth // 4 }}u)) * octets;
    var words{{ i }} = x_words(start{{ i }} + min(own_octet, octets - 1u));
{% endfor %}
    for (var index = thread; index < ITEMS; index += THREADS) {
        let item = item_of(tile, index);
        item_numbers[index] = item;
        item_scales[index] = x(args.scales_at + vector_of(item));
    }

    for (var unit = 0u; unit < args.units; unit += DEPTH) {
{% for i in range(line_rounds) %}
        put_unit(STRIDE * (own_line + {{ i * threads // depth }}u) + 4u * own_unit, unpack(fetched{{ i }}));
{% endfor %}
{% for i in range(item_rounds) %}
{% if ragged %}
        if 4u * unit + own_octet >= octets { words{{ i }} = vec4u(); }
{% endif %}
        held[STRIDE * (LINES + own_item + {{ i * threads // depth // 4 }}u) + own_octet] = bitcast<vec4f>(words{{ i }});
{% endfor %}
{% for i in range(line_rounds) %}
        fetched{{ i }} = line_fetch(tile, own_line + {{ i * threads // depth }}u, min(unit + DEPTH + own_unit, args.units - 1u));
{% endfor %}
{% for i in range(item_rounds) %}
        words{{ i }} = x_words(start{{ i }} + min(4u * (unit + DEPTH) + own_octet, octets - 1u));
{% endfor %}
        workgroupBarrier();
{% for slice in range(depth * 32 // side) %}
        {
            let at = {{ slice }}u * SIDE / 8u;
{% for line in range(own_lines) %}
            let w{{ line }} = coopLoad<Right>(&held[at + STRIDE * (first_line + {{ line }}u * SIDE)], STRIDE);
{% endfor %}
{% for item in range(own_items) %}
            if {{ "first_item + " ~ item ~ "u * BATCH < tile.count" if routed else "true" }} {
                let x = coopLoadT<Left>(&held[at + STRIDE * (LINES + first_item + {{ item }}u * BATCH)], STRIDE);
{% for line in range(own_lines) %}
                sums{{ item }}_{{ line }} = coopMultiplyAdd(x, w{{ line }}, sums{{ item }}_{{ line }});
{% endfor %}
            }
{% endfor %}
        }
{% endfor %}
        workgroupBarrier();
    }

    for (var first = 0u; first < tile.count; first += BATCH) {
        let at = first_item * SUMS_STRIDE + first_line / 4u;
{% for item in range(own_items) %}
        if first == {{ item }}u * BATCH {
{% for line in range(own_lines) %}
            coopStoreT(sums{{ item }}_{{ line }}, &held[at + {{ line }}u * SIDE / 4u], SUMS_STRIDE);
{% endfor %}
        }
{% endfor %}
        workgroupBarrier();
        finish_batch(tile, first, thread);
        workgroupBarrier();
    }
}

// A thread finishes four rows of several items. If the rows are `aligned`, they come in whole fours.
fn finish_batch(tile: Tile, first: u32, thread: u32) {
{% set each = threads * 4 * (weights | length) // lines %}
{% set rounds = (across * matrix_rows + each - 1) // each %}
    let quad = thread % (HEIGHT / 4u);
    let row = tile.first_row + 4u * quad;
    if row >= args.rows { return; }
{% for i in range(rounds) %}
    let index{{ i }} = thread / (HEIGHT / 4u) + {{ i * each }}u;
    let item{{ i }} = min(index{{ i }}, BATCH - 1u);
    let at{{ i }} = item_numbers[first + item{{ i }}] * args.rows + row;
    let projected{{ i }} = item_scales[first + item{{ i }}] * held[item{{ i }} * SUMS_STRIDE + quad];
    let gating{{ i }} = item_scales[first + item{{ i }}] * held[item{{ i }} * SUMS_STRIDE + quad + (LINES - HEIGHT) / 4u];
{% if aligned %}
    let value{{ i }} = vec4f(
{% for j in range(4) %}
        finished(row + {{ j }}u, tile.expert, projected{{ i }}[{{ j }}], gating{{ i }}[{{ j }}]),
{% endfor %}
    ){% if residual %} + residual_quad(at{{ i }} / 4u){% endif %};
{% endif %}
{% endfor %}
{% for i in range(rounds) %}
    if index{{ i }} < min(BATCH, tile.count - first) {
{% if aligned %}
        set_result_words(at{{ i }} / 4u, bitcast<vec4u>(value{{ i }}));
{% else %}
        for (var j = 0u; j < min(4u, args.rows - row); j++) {
            finish(item_numbers[first + index{{ i }}], row + j, tile.expert, projected{{ i }}[j], gating{{ i }}[j]);
        }
{% endif %}
    }
{% endfor %}
}

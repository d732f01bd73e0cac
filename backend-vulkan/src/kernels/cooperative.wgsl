{#
A subgroup multiplies as many lines as it has lanes by all the items, in cooperative matrices of `f16` that sum in
`f32`. `x` is what `prepare.wgsl` makes.
#}
{% include "tile.wgsl" %}
{% set down = subgroup // side %}
{% set across = items // side %}

const SIDE = {{ side }}u;
// A unit's eight quads, and two that keep rows in different banks.
const STRIDE = 10u;

alias Lines = coop_mat{{ side }}x{{ side }}<f16, A>;
alias Items = coop_mat{{ side }}x{{ side }}<f16, B>;
alias Sums = coop_mat{{ side }}x{{ side }}<f32, C>;

var<workgroup> line_values: array<vec4h, STRIDE * THREADS>;
var<workgroup> item_values: array<vec4h, STRIDE * ITEMS>;
var<workgroup> finished: array<f32, SIDE * THREADS>;

fn vector_start(tile: Tile, index: u32) -> u32 { return vector_of(item_of(tile, index)) * (4u * args.units + 1u); }

fn run(group: vec3u, thread: u32) {
    let tile = tile_of(group);
    if tile.count == 0u { return; }
    let first_line = thread / {{ subgroup }}u * {{ subgroup }}u;
{% for item in range(across) %}
{% for line in range(down) %}
    var sums{{ item }}_{{ line }} = Sums();
{% endfor %}
{% endfor %}
{% for i in range(items // 32) %}
    let start{{ i }} = vector_start(tile, thread / 4u + {{ 32 * i }}u);
{% endfor %}

    for (var unit = 0u; unit < args.units; unit++) {
        let quads = line_quads(tile, thread, unit);
{% for quad in range(8) %}
        line_values[STRIDE * thread + {{ quad }}u] = vec4h(quads[{{ quad }}]);
{% endfor %}
{% for i in range(items // 32) %}
        {
            let words = x_words(start{{ i }} + 4u * unit + thread % 4u);
            let at = STRIDE * (thread / 4u + {{ 32 * i }}u) + thread % 4u * 2u;
            item_values[at] = vec4h(from_f16(words.xy));
            item_values[at + 1u] = vec4h(from_f16(words.zw));
        }
{% endfor %}
        workgroupBarrier();
        for (var quad = 0u; quad < 8u; quad += SIDE / 4u) {
{% for line in range(down) %}
            let w{{ line }} = coopLoadT<Lines>(&line_values[STRIDE * (first_line + {{ line }}u * SIDE) + quad], STRIDE);
{% endfor %}
{% for item in range(across) %}
            let x{{ item }} = coopLoad<Items>(&item_values[STRIDE * {{ item }}u * SIDE + quad], STRIDE);
{% for line in range(down) %}
            sums{{ item }}_{{ line }} = coopMultiplyAdd(w{{ line }}, x{{ item }}, sums{{ item }}_{{ line }});
{% endfor %}
{% endfor %}
        }
        workgroupBarrier();
    }

    for (var first = 0u; first < tile.count; first += SIDE) {
{% for item in range(across) %}
        if first == {{ item }}u * SIDE {
{% for line in range(down) %}
            coopStore(sums{{ item }}_{{ line }}, &finished[first_line + {{ line }}u * SIDE], THREADS);
{% endfor %}
        }
{% endfor %}
        workgroupBarrier();
        for (var index = thread / HEIGHT; index < SIDE; index += THREADS / HEIGHT) {
            let scale = x(4u * (vector_start(tile, first + index) + 4u * args.units));
            let at = index * THREADS + thread % HEIGHT;
            finish_in(tile, first + index, thread % HEIGHT, scale * finished[at], scale * finished[at + THREADS - HEIGHT]);
        }
        workgroupBarrier();
    }
}

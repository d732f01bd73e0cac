{# A thread unpacks one unit of one token's row. #}
{% include "unpack/mod.wgsl" %}

fn run(group: vec3u, thread: u32) {
    let index = group.x * THREADS + thread;
    if index >= args.units { return; }
    let unit = unpack(weight_fetch(0u, token_at(group.y).id, index));
    var quads = array({% for i in range(8) %}weight_quad{{ i }}(unit), {% endfor %});
    for (var column = 32u * index; column < min(32u * index + 32u, args.columns); column++) {
        set_result(group.y * args.columns + column, args.scale * quads[column / 4u % 8u][column % 4u]);
    }
}

{# Narrows the input of tiled products. #}
{% include "vectors.wgsl" %}

{% if integers %}
// A thread turns a unit into 32 signed bytes, their scale, the sum of each half, and the sum of both.
fn run(group: vec3u, thread: u32) {
    let index = group.x * THREADS + thread;
    if index >= args.vectors * args.units { return; }
    var peak = vec4f();
{% for i in range(8) %}
    let quad{{ i }} = x_quad(8u * index + {{ i }}u);
    peak = max(peak, abs(quad{{ i }}));
{% endfor %}
    let scale = largest(peak) / 127.0;
    var sums = vec2f();
{% for i in range(8) %}
    let levels{{ i }} = round(quad{{ i }} * inverse(scale));
    sums[{{ i // 4 }}] += scale * dot(levels{{ i }}, vec4f(1.0));
{% endfor %}
{% for half in range(2) %}
    set_result_words(3u * index + {{ half }}u, vec4u({% for i in range(4) %}to_bytes(vec4i(levels{{ 4 * half + i }})), {% endfor %}));
{% endfor %}
    set_result_words(3u * index + 2u, bitcast<vec4u>(vec4f(scale, sums, sums.x + sums.y)));
}
{% else %}
// A workgroup turns a vector into `f16`, and then the scale that kept it in range.
fn run(group: vec3u, thread: u32) {
    var peak = vec4f();
    for (var quad = thread; quad < 8u * args.units; quad += THREADS) { peak = max(peak, abs(x_columns(group.x, quad))); }
    let scale = largest(team_max(thread, peak)) / 16384.0;
    let start = group.x * (4u * args.units + 1u);
    for (var quad = thread; quad < 8u * args.units; quad += THREADS) {
        let values = x_columns(group.x, quad) * inverse(scale);
        set_result_pair(2u * start + quad, vec2u(to_f16(values.xy), to_f16(values.zw)));
    }
    if thread == 0u { set_result(4u * (start + 4u * args.units), scale); }
}
{% endif %}

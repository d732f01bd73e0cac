{# A thread stores one element of an expression, or one choice of `Op::Heads`. #}
fn run(group: vec3u, thread: u32) {
    let column = group.x * THREADS + thread;
    if column >= args.width { return; }
{% if heads %}
    set_result_pair(group.y * args.width + column, vec2u(column, bitcast<u32>(1.0f)));
{% else %}
    set_result(group.y * args.width + column, x_at(group.y, column));
{% endif %}
}

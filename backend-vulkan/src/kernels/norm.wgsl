{# A team normalizes one group of one row. #}
fn run(group: vec3u, thread: u32) {
    let start = (group.x * (THREADS / LANES) + thread / LANES) * args.size;
    let size = select(0u, args.size, start < args.width);
    var mean = 0.0;
{% if centring %}
    for (var index = thread % LANES; index < size; index += LANES) { mean += x_at(group.y, start + index); }
    mean = team_sum(thread, vec4f(mean)).x / f32(args.size);
{% endif %}
    var squares = 0.0;
    for (var index = thread % LANES; index < size; index += LANES) {
        let value = x_at(group.y, start + index) - mean;
        squares += value * value;
    }
    let factor = inverseSqrt(team_sum(thread, vec4f(squares)).x / f32(args.size) + args.epsilon);
    for (var index = thread % LANES; index < size; index += LANES) {
        let value = (x_at(group.y, start + index) - mean) * factor{% if gained %} * gains(index){% endif %};
        set_result(group.y * args.width + start + index, value{% if biased %} + bias(index){% endif %});
    }
}

{# A team normalizes one group of one row, or clips its length. Each thread has `unroll` loads in flight. #}
const STRIDE = {{ unroll }}u * LANES;

fn run(group: vec3u, thread: u32) {
    let start = (group.x * (THREADS / LANES) + thread / LANES) * args.size;
    let size = select(0u, args.size, start < args.width);
    var mean = 0.0;
{% for pass in (["mean"] if centring else []) + ["factor", "result"] %}
    var {{ pass }}_sum = 0.0;
    for (var first = thread % LANES; first < size; first += STRIDE) {
{% for i in range(unroll) %}
        let index{{ i }} = first + {{ i }}u * LANES;
        let held{{ i }} = min(index{{ i }}, size - 1u);
        let gain{{ i }} = {% if gained %}gains({{ "start + " if gains_of_a_row else "" }}held{{ i }}){% else %}1.0{% endif %};
        let value{{ i }} = select(0.0, x_at(group.y, start + held{{ i }}) {{ "* gain" ~ i if clipping else "- mean" }}, index{{ i }} < size);
{% if pass == "result" %}
        let normal{{ i }} = value{{ i }} * factor{% if not clipping %} * gain{{ i }}{% endif %}{% if biased %} + bias(held{{ i }}){% endif %};
{% else %}
        {{ pass }}_sum += value{{ i }}{% if pass == "factor" %} * value{{ i }}{% endif %};
{% endif %}
{% endfor %}
{% for i in range(unroll if pass == "result" else 0) %}
        if index{{ i }} < size { set_result(group.y * args.width + start + index{{ i }}, normal{{ i }}); }
{% endfor %}
    }
{% if pass == "mean" %}
    mean = team_sum(thread, vec4f(mean_sum)).x / f32(args.size);
{% elif pass == "factor" and clipping %}
    let factor = min(1.0, args.bound / (sqrt(team_sum(thread, vec4f(factor_sum)).x) + 1e-6));
{% elif pass == "factor" %}
    let factor = inverseSqrt(team_sum(thread, vec4f(factor_sum)).x / f32(args.size) + args.epsilon);
{% endif %}
{% endfor %}
}

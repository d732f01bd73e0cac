{# A thread takes one channel of one span through its tokens, with its last inputs in registers. #}
{% set ages = (taps - 1) * dilation %}
fn run(group: vec3u, thread: u32) {
    let channel = group.x * THREADS + thread;
    if channel >= args.width { return; }
    let span = span_at(group.y);
    let kept = span.sequence * {{ ages }}u * args.width + channel;
{% for tap in range(taps) %}
    let tap{{ tap }} = taps(channel * {{ taps }}u + {{ tap }}u){{ " + 1.0" if loop.last and residual else "" }};
{% endfor %}
{% for age in range(ages) %}
    var past{{ age }} = select(state(kept + {{ age }}u * args.width), 0.0, span.position == 0u);
{% endfor %}
    let offset = {{ "bias(channel)" if biased else "0.0" }};
    for (var row = span.first; row < span.first + span.len; row++) {
        let past{{ ages }} = x_at(row, channel);
        var sum = offset;
{% for tap in range(taps) %}
{% if dynamic %}
        sum += (tap{{ tap }} + dynamic_at(row, channel / args.group * {{ taps }}u + {{ taps - 1 - tap }}u)) * past{{ tap * dilation }};
{% else %}
        sum += tap{{ tap }} * past{{ tap * dilation }};
{% endif %}
{% endfor %}
        set_result(row * args.width + channel, sum * args.scale);
{% for age in range(ages) %}
        past{{ age }} = past{{ age + 1 }};
{% endfor %}
    }
{% for age in range(ages) %}
    set_state(kept + {{ age }}u * args.width, past{{ age }});
{% endfor %}
}

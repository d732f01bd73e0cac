{# A thread takes one channel of one span through its tokens. #}
fn run(group: vec3u, thread: u32) {
    let channel = group.x * THREADS + thread;
    if channel >= args.width { return; }
    let span = span_at(group.y);
    let kept = span.sequence * args.state_words + channel;
{% for tap in range(taps) %}
    let tap{{ tap }} = taps(channel * {{ taps }}u + {{ tap }}u);
    var past{{ tap }} = {% if loop.last %}0.0{% else %}select(state(kept + {{ tap }}u * args.width), 0.0, span.position == 0u){% endif %};
{% endfor %}
    for (var row = span.first; row < span.first + span.len; row++) {
        past{{ taps - 1 }} = x_at(row, channel);
        set_result(row * args.width + channel, {% for tap in range(taps) %}tap{{ tap }} * past{{ tap }} + {% endfor %}0.0);
{% for tap in range(taps - 1) %}
        past{{ tap }} = past{{ tap + 1 }};
{% endfor %}
    }
{% for tap in range(taps - 1) %}
    set_state(kept + {{ tap }}u * args.width, past{{ tap }});
{% endfor %}
}

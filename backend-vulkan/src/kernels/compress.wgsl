{#
A thread takes one channel of a run of one span's tokens. The state is a ring with a row for each token: its values, and
then its gates. Runs are at least as long as the ring, so only the first reads it, and that one also moves it on.
#}
const STRIDE = {{ stride }}u;
const PLACES = {{ blocks }}u * STRIDE;
const WIDTH = {{ blocks * width }}u;

fn kept_at(span: Span, position: u32) -> u32 {
    return (span.sequence * PLACES + position % PLACES) * {{ 2 if gated else 1 }}u * WIDTH;
}

// A value and its gate.
fn member_at(span: Span, position: u32, column: u32) -> vec2f {
    if position < span.position {
        let at = kept_at(span, position) + column;
        return vec2f(state(at), {{ "state(at + WIDTH)" if gated else "0.0" }});
    }
    let row = span.first + position - span.position;
    return vec2f(x_at(row, column), {{ "gates_at(row, column)" if gated else "0.0" }});
}

fn run(group: vec3u, thread: u32) {
    let channel = group.x * THREADS + thread;
    if channel >= {{ width }}u { return; }
    let span = span_at(group.y);
    for (var token = group.z * args.run; token < min((group.z + 1u) * args.run, span.len); token++) {
        let end = span.position + token + 1u;
        var peak = LOWEST;
        // The sum, and the total weight.
        var pooled = vec2f();
        for (var position = select(end, end - min(end, PLACES), end % STRIDE == 0u); position < end; position++) {
            let column = channel + select(0u, WIDTH - {{ width }}u, position + STRIDE >= end);
            let member = member_at(span, position, column);
            let gate = member.y{% if biased %} + biases(position % STRIDE * WIDTH + column){% endif %};
            let shares = exp(vec2f(peak, gate) - max(peak, gate));
            peak = max(peak, gate);
            pooled = pooled * shares.x + vec2f(member.x, 1.0) * shares.y;
        }
        set_result((span.first + token) * {{ width }}u + channel, pooled.x * inverse(pooled.y));
    }
    if group.z > 0u { return; }
    let end = span.position + span.len;
    for (var position = end - min(span.len, PLACES); position < end; position++) {
        for (var column = channel; column < WIDTH; column += {{ width }}u) {
            let member = member_at(span, position, column);
            set_state(kept_at(span, position) + column, member.x);
{% if gated %}
            set_state(kept_at(span, position) + WIDTH + column, member.y);
{% endif %}
        }
    }
}

{# A thread joins one column of one head's splits. Each has its sums, its highest score, and its total weight. #}
fn run(group: vec3u, thread: u32) {
    let column = group.x * THREADS + thread;
    if column >= args.size { return; }
    var peak = {{ "sinks(group.y % args.sink_count)" if sunk else "LOWEST" }};
    // The sum, and the total weight.
    var joined = vec2f(0.0, {{ "1.0" if sunk else "0.0" }});
    for (var first = 0u; first < args.splits; first += {{ unroll }}u) {
{% for i in range(unroll) %}
        {
            let partial = (group.y * args.splits + min(first + {{ i }}u, args.splits - 1u)) * (args.size + 2u);
            let theirs = partials(partial + args.size);
            let more = vec2f(partials(partial + column), partials(partial + args.size + 1u));
            let fades = exp(vec2f(peak, theirs) - max(peak, theirs));
            peak = max(peak, theirs);
            joined = fades.x * joined + select(0.0, fades.y, first + {{ i }}u < args.splits) * more;
        }
{% endfor %}
    }
    set_result(group.y * args.size + column, joined.x * inverse(joined.y));
}

{# A thread joins one column of one head's splits. Each has its sums, its highest score, and its total weight. #}
fn run(group: vec3u, thread: u32) {
    let column = group.x * THREADS + thread;
    if column >= args.size { return; }
    var peak = {{ "sinks(group.y % args.heads)" if sunk else "LOWEST" }};
    var total = {{ "1.0" if sunk else "0.0" }};
    var sum = 0.0;
    for (var split = 0u; split < args.splits; split++) {
        let partial = (group.y * args.splits + split) * (args.size + 2u);
        let theirs = partials(partial + args.size);
        let fades = exp(vec2f(peak, theirs) - max(peak, theirs));
        peak = max(peak, theirs);
        total = dot(fades, vec2f(total, partials(partial + args.size + 1u)));
        sum = dot(fades, vec2f(sum, partials(partial + column)));
    }
    set_result(group.y * args.size + column, sum / total);
}

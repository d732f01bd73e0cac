{# Attention residuals. A workgroup scores every stream for one query of one row, and then sums its share of their columns. #}
var<workgroup> scores: array<vec4f, 16>;

// The last stream stands in for any past it.
fn four_at(row: u32, first: u32, column: u32) -> vec4f {
    let at = (row * args.streams + min(first + vec4u(0u, 1u, 2u, 3u), vec4u(args.streams - 1u))) * args.width + column;
    return vec4f(x(at.x), x(at.y), x(at.z), x(at.w));
}

fn run(group: vec3u, thread: u32) {
    let row = group.z;
    let fours = div_ceil(args.streams, 4u);
    var peak = LOWEST;
    for (var four = 0u; four < fours; four++) {
        var sums = vec4f();
        for (var first = thread; first < args.width; first += {{ unroll }}u * THREADS) {
{% for i in range(unroll) %}
            let column{{ i }} = min(first + {{ i }}u * THREADS, args.width - 1u);
            let term{{ i }} = queries(group.y * args.width + column{{ i }}) * four_at(row, 4u * four, column{{ i }});
            sums += select(vec4f(), term{{ i }}, first + {{ i }}u * THREADS < args.width);
{% endfor %}
        }
        sums = team_sum(thread, sums) * args.scale;
        peak = max(peak, largest(sums));
        if thread == 0u { scores[four] = sums; }
    }
    workgroupBarrier();
    for (var column = group.x * args.share + thread; column < min((group.x + 1u) * args.share, args.width); column += THREADS) {
        // The sum, and the total weight.
        var mixed = vec2f();
        for (var four = 0u; four < fours; four++) {
            let shares = select(vec4f(), exp(scores[four] - peak), 4u * four + vec4u(0u, 1u, 2u, 3u) < vec4u(args.streams));
            mixed += vec2f(dot(shares, four_at(row, 4u * four, column)), dot(shares, vec4f(1.0)));
        }
        set_result((row * args.count + group.y) * args.width + column, mixed.x / mixed.y);
    }
}

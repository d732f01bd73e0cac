{# A team takes the dot product of one group of one row. #}
fn run(group: vec3u, thread: u32) {
    let index = group.x * (THREADS / LANES) + thread / LANES;
    let end = select(0u, (index + 1u) * args.size, index < args.width);
    var sum = 0.0;
    for (var column = index * args.size + thread % LANES; column < end; column += LANES) {
        sum += x_at(group.y, column) * y_at(group.y, column);
    }
    sum = team_sum(thread, vec4f(sum)).x;
    if thread % LANES == 0u && index < args.width { set_result(group.y * args.width + index, sum * args.scale); }
}

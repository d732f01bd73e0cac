{# A workgroup finds the largest of its share of a row: the value, its index, and whether any is not finite. #}
fn run(group: vec3u, thread: u32) {
    const NONE = -3.4028234e38;
    var best = NONE;
    var best_index = 0u;
    var not_finite = 0.0;
    for (var index = group.x * THREADS + thread; index < args.len; index += args.groups * THREADS) {
        let bits = x_word(args.skip + index);
        let finite = (bits & 0x7f800000u) != 0x7f800000u;
        not_finite = select(1.0, not_finite, finite);
        if finite && bitcast<f32>(bits) > best {
            best = bitcast<f32>(bits);
            best_index = index;
        }
    }
    let found = team_max(thread, vec4f(best, not_finite, 0.0, 0.0));
    // An index is exact as a float in two parts.
    let high = -team_max(thread, vec4f(select(NONE, -f32(best_index >> 16u), best == found.x))).x;
    let tied = best == found.x && f32(best_index >> 16u) == high;
    let low = -team_max(thread, vec4f(select(NONE, -f32(best_index & 0xffffu), tied))).x;
    if thread == 0u {
        set_result_words(group.x, vec4u(bitcast<u32>(found.x), (u32(high) << 16u) | u32(low), u32(found.y), 0u));
    }
}

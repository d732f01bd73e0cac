{#
A workgroup's top-k of a list in `ranks`. A rank is a key, which is 0 for none, and a number. The list rises by number
and keeps its order, so a tie goes to the lower number, and the result needs no sorting.
#}
var<workgroup> bins: array<atomic<u32>, 2u * THREADS>;
var<workgroup> terms: array<u32, THREADS>;
var<workgroup> eights: array<u32, THREADS / 8u>;
var<workgroup> found: vec2u;

// The sum of `own` over the threads before this one, and over all.
fn prefix_sum(thread: u32, own: u32) -> vec2u {
    terms[thread] = own;
    workgroupBarrier();
    var sums = vec2u();
{% for i in range(7) %}
    sums.x += select(0u, terms[thread / 8u * 8u + {{ i }}u], {{ i }}u < thread % 8u);
{% endfor %}
    if thread % 8u == 7u { eights[thread / 8u] = sums.x + own; }
    workgroupBarrier();
{% for i in range(threads // 8) %}
    sums += eights[{{ i }}] * vec2u(u32({{ i }}u < thread / 8u), 1u);
{% endfor %}
    return sums;
}

// Radix select: finds the key of the last of the best a byte at a time, and how many with that key are among them.
fn find_least(thread: u32, first: u32, len: u32) -> vec2u {
    var least = vec2u(0u, args.count);
    for (var shift = 24u; len > args.count && shift < 32u; shift -= 8u) {
        atomicStore(&bins[thread], 0u);
        atomicStore(&bins[THREADS + thread], 0u);
        workgroupBarrier();
        for (var at = thread; at < len; at += 4u * THREADS) {
{% for i in range(4) %}
            let key{{ i }} = ranks_pair(first + min(at + {{ i }}u * THREADS, len - 1u)).x;
{% endfor %}
{% for i in range(4) %}
            if at + {{ i }}u * THREADS < len && ((key{{ i }} ^ least.x) >> shift) < 256u { atomicAdd(&bins[(key{{ i }} >> shift) & 255u], 1u); }
{% endfor %}
        }
        workgroupBarrier();
        let byte = 255u - 2u * thread;
        let own = vec2u(atomicLoad(&bins[byte]), atomicLoad(&bins[byte - 1u]));
        let above = prefix_sum(thread, own.x + own.y).x;
        if above < least.y && least.y <= above + own.x + own.y {
            found = select(vec2u(byte - 1u, least.y - above - own.x), vec2u(byte, least.y - above), least.y <= above + own.x);
        }
        workgroupBarrier();
        least = vec2u(least.x | (found.x << shift), found.y);
    }
    return select(least, vec2u(), least.x == 0u);
}

// Calls `put_rank` for each of the best. Returns how many there are, and a key that no later rank need have.
fn keep(thread: u32, first: u32, len: u32, goal: vec2u) -> vec2u {
    storageBarrier();
    let least = find_least(thread, first, len);
    // The ranks so far above the least key, and with it. They go through one sum, in 16 bits each.
    var done = vec2u();
    for (var base = 0u; base < len; base += 8u * THREADS) {
        var counts = 0u;
{% for i in range(8) %}
        let at{{ i }} = base + 8u * thread + {{ i }}u;
        let own{{ i }} = select(vec2u(), ranks_pair(first + min(at{{ i }}, len - 1u)), at{{ i }} < len);
        let counted{{ i }} = vec2u(u32(own{{ i }}.x > least.x), u32(own{{ i }}.x == least.x));
        counts += counted{{ i }}.x | (counted{{ i }}.y << 16u);
{% endfor %}
        storageBarrier();
        let sums = prefix_sum(thread, counts);
        var before = done + vec2u(sums.x & 0xffffu, sums.x >> 16u);
{% for i in range(8) %}
        if counted{{ i }}.x == 1u || (counted{{ i }}.y == 1u && before.y < least.y) { put_rank(goal, before.x + min(before.y, least.y), own{{ i }}); }
        before += counted{{ i }};
{% endfor %}
        done += vec2u(sums.y & 0xffffu, sums.y >> 16u);
    }
    return vec2u(done.x + min(done.y, least.y), least.x);
}

{#
The indexer of sparse attention. A workgroup scores one part of one token's context, and keeps only its best, so no memory
grows with the context. A thread takes two keys of each round through AT_ONCE heads at a time.
#}
{% include "kv.wgsl" %}
{% include "division.wgsl" %}

const HEADS = {{ heads }}u;
const AT_ONCE = {{ at_once }}u;
const KEY_SIZE = {{ c.width }}u;

{% if blocked %}
var<workgroup> scores: array<f32, ROUND>;
// The best so far of a block that an earlier round began. This round's and the next's take turns.
var<workgroup> carried: array<f32, 2>;
{% endif %}

fn query_quad(vector: u32, quad: u32) -> vec4f {
{% if c.width % 8 == 0 %}
    return q_quad(vector * (KEY_SIZE / 4u) + quad);
{% else %}
    let columns = 4u * quad + vec4u(0u, 1u, 2u, 3u);
    let at = vector * KEY_SIZE + min(columns, vec4u(KEY_SIZE - 1u));
    return select(vec4f(), vec4f(q(at.x), q(at.y), q(at.z), q(at.w)), columns < vec4u(KEY_SIZE));
{% endif %}
}

// A place is an entry, or with candidates one of theirs.
fn entry_at(whole: Division, place: u32, end: u32) -> u32 {
    if place >= end { return NO_INDEX; }
{% if has_candidates %}
    let size = args.candidate_block;
    let block = candidates_word(whole.row * args.candidate_count + place / size);
    return select(NO_INDEX, block * size + place % size, block < div_ceil(whole.seen, size));
{% else %}
    return place;
{% endif %}
}

fn scores_of_cells(row: u32, cells: vec2u) -> vec2f {
    var sums = vec2f();
    for (var first = 0u; first < HEADS; first += AT_ONCE) {
{% for head in range(at_once) %}
        let vector{{ head }} = row * HEADS + min(first + {{ head }}u, HEADS - 1u);
        var products{{ head }} = vec2f();
{% endfor %}
        for (var octet = 0u; octet < div_ceil(KEY_SIZE, 8u); octet++) {
            let one = keys_octet(cells.x, octet);
            let other = keys_octet(cells.y, octet);
{% for head in range(at_once) %}
{% for half in range(2) %}
            let query{{ head }}_{{ half }} = query_quad(vector{{ head }}, 2u * octet + {{ half }}u);
            products{{ head }} = vec2f(
                dot_onto(query{{ head }}_{{ half }}, one[{{ half }}], products{{ head }}.x),
                dot_onto(query{{ head }}_{{ half }}, other[{{ half }}], products{{ head }}.y),
            );
{% endfor %}
{% endfor %}
        }
{% for head in range(at_once) %}
        if first + {{ head }}u < HEADS { sums += max(products{{ head }}, vec2f()){% if weighted %} * weights(vector{{ head }}){% endif %}; }
{% endfor %}
    }
    return sums;
}

// The key of the item that ends at an entry, which is the round's `index`th; or 0.
fn key_at(whole: Division, entry: u32, own: f32, index: u32, turn: u32) -> u32 {
    if entry >= whole.seen { return 0u; }
{% if blocked %}
    // The newest block is always chosen.
    if entry + 1u == whole.seen { return NO_INDEX; }
    let earlier = entry % args.size;
    let ends = earlier + 1u == args.size;
    if !ends && index + 1u < ROUND { return 0u; }
    var best = select(own, max(own, carried[turn]), earlier > index);
    for (var other = index - min(index, earlier); other < index; other++) { best = max(best, scores[other]); }
    if !ends { carried[1u - turn] = best; }
    return select(0u, key_of(best), ends);
{% else %}
    return key_of(own);
{% endif %}
}

fn run(group: vec3u, thread: u32) {
    let whole = division_of(group);
    if group.y >= whole.parts { return; }
    if whole.takes_all {
        for (var place = thread; place < args.count; place += THREADS) {
            set_result_word(whole.row * args.count + place, select(NO_INDEX, place, place < whole.items));
        }
        return;
    }
    let table = table_of(token_at(whole.row), args.pool);
    let end = min((group.y + 1u) * whole.share * args.size, {{ "whole.items" if has_candidates else "whole.seen" }});
    let first = whole.first_rank + group.y * args.room;
    // The ranks in the list, and the key that a new one must be above.
    var list = vec2u();
    var turn = 0u;
    for (var base = group.y * whole.share * args.size; base < end; base += ROUND) {
        let entries = vec2u(entry_at(whole, base + thread, end), entry_at(whole, base + THREADS + thread, end));
        let held = min(entries, vec2u(whole.seen - 1u));
        var own = vec2f();
        if any(entries == held) {
            own = scores_of_cells(whole.row, vec2u(keys_cell(table, 0u, held.x), keys_cell(table, 0u, held.y)));
        }
{% if blocked %}
        scores[thread] = own.x;
        scores[THREADS + thread] = own.y;
        workgroupBarrier();
{% endif %}
        let ranked = vec2u(key_at(whole, entries.x, own.x, thread, turn), key_at(whole, entries.y, own.y, THREADS + thread, turn));
        let added = ranked > vec2u(list.y);
        let sums = prefix_sum(thread, u32(added.x) | (u32(added.y) << 16u));
        let firsts = sums.y & 0xffffu;
        if added.x { set_ranks_pair(first + list.x + (sums.x & 0xffffu), vec2u(ranked.x, entries.x / args.size)); }
        if added.y { set_ranks_pair(first + list.x + firsts + (sums.x >> 16u), vec2u(ranked.y, entries.y / args.size)); }
        list.x += firsts + (sums.y >> 16u);
        if list.x + ROUND > args.room { list = keep(thread, first, list.x, vec2u(IN_PLACE, first)); }
        turn = 1u - turn;
    }
    finish(thread, whole, group.y, first, list.x);
}

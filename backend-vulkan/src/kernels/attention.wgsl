{#
A workgroup takes up to 4 · QUADS queries that share a span and a KV head through one split of their context, THREADS
positions at a time. A team scores four of the queries. Then each thread weighs one octet of the values for four
queries, at every PARTS-th position. With several splits, the results are left for `merge.wgsl`.

If it is `gathered`, each token counts as a span, and the places of `gathered.wgsl` as its positions.
#}
{% include "attention_common.wgsl" %}
{% if gathered %}{% include "gathered.wgsl" %}{% endif %}

{# Starts the block that reads one of a chunk's possible caches. #}
{% macro reading(index) %}
        {% if entries %}if start {{ ">=" if index else "<" }} places.first_far {% endif %}
{% endmacro %}

const QUADS = {{ quads }}u;
const QUERIES = 4u * QUADS;
const PARTS = THREADS / (VALUE_OCTETS * QUADS);

var<workgroup> queries: array<vec4f, 2u * KEY_OCTETS * QUERIES>;
// The weights of a chunk's positions, and at the end each thread's sums.
var<workgroup> shares: array<vec4f, 4u * THREADS>;
var<workgroup> cells: array<u32, THREADS>;
var<workgroup> fades: array<vec4f, QUADS>;
var<workgroup> peaks: array<vec4f, QUADS>;
var<workgroup> totals: array<vec4f, QUADS>;

fn run(group: vec3u, thread: u32) {
{% if gathered %}
    let places = places_of(group.z);
    let span = Span(0u, places.token.position, 1u, group.z);
{% else %}
    let span = span_at(group.z);
{% endif %}
    let first = group.x * QUERIES;
    let last = span.len * SHARING - 1u;
    if first > last { return; }
    let kv_head = group.y % KV_HEADS;
    let split = group.y / KV_HEADS;
    let table = table_of(token_at(span.first), args.pool);

    for (var index = thread; index < 2u * KEY_OCTETS * QUERIES; index += THREADS) {
        let start = index % (2u * KEY_OCTETS) * 4u;
        let query = min(first + index / (2u * KEY_OCTETS), last);
        let head = kv_head * SHARING + query % SHARING;
        var quad = vec4f();
        for (var column = start; column < min(start + 4u, KEY_SIZE); column++) {
            quad[column % 4u] = x_at(span.first + query / SHARING, head * KEY_SIZE + column);
        }
        queries[start / 4u * QUERIES + index / (2u * KEY_OCTETS)] = quad * args.scale;
    }
    workgroupBarrier();

{% if gathered %}
    let low = 0u;
    let high = places.end;
{% else %}
    let low = first_seen(vec4u(span.position + first / SHARING)).x;
    var high = last_seen(span, first + QUERIES - 1u) + 1u;
{% endif %}
{% if looks_ahead %}
    for (var query = first; query < first + QUERIES; query++) { high = max(high, last_seen(span, query) + 1u); }
{% endif %}
    let each = div_ceil(div_ceil(high - low, THREADS), args.splits) * THREADS;
    let end = min(high, low + (split + 1u) * each);

    let team = thread / LANES;
    let lane = thread % LANES;
    let own = span.position + min(first + 4u * team + vec4u(0u, 1u, 2u, 3u), vec4u(last)) / SHARING;
    let reach = vec4u({% for i in range(4) %}last_seen(span, first + 4u * team + {{ i }}u), {% endfor %});
    var peak = vec4f(LOWEST);
    var total = vec4f();

    let octet = thread % VALUE_OCTETS;
    let weighing = thread / VALUE_OCTETS % QUADS;
    let part = thread / (VALUE_OCTETS * QUADS);
{% for query in range(4) %}
    var sum{{ query }} = mat2x4f();
{% endfor %}

    for (var start = low + split * each; start < end; start += THREADS) {
{% for i in range(quads) %}
        let position{{ i }} = start + lane + {{ i }}u * LANES;
        let held{{ i }} = min(position{{ i }}, end - 1u);
{% if gathered %}
        let found{{ i }} = gathered_cell(places, kv_head, held{{ i }});
        let cell{{ i }} = found{{ i }}.x;
{% else %}
        let cell{{ i }} = keys_cell(table, kv_head, held{{ i }});
{% endif %}
        var scores{{ i }} = vec4f();
{% endfor %}
{% for c in caches[:1] + entries %}
{{ reading(loop.index0) }} {
        for (var at = 0u; at < select(0u, KEY_OCTETS, position0 < end); at += {{ key_unroll }}u) {
{% for octet in range(key_unroll) %}
{% for i in range(quads) %}
            let key{{ octet }}_{{ i }} = {{ c.name }}_octet(cell{{ i }}, at + {{ octet }}u);
{% endfor %}
{% endfor %}
{% for quad in range(2 * key_unroll) %}
{% for query in range(4) %}
            let q{{ quad }}_{{ query }} = queries[(2u * at + {{ quad }}u) * QUERIES + 4u * team + {{ query }}u];
{% for i in range(quads) %}
            scores{{ i }}[{{ query }}] = dot_onto(q{{ quad }}_{{ query }}, key{{ quad // 2 }}_{{ i }}[{{ quad % 2 }}], scores{{ i }}[{{ query }}]);
{% endfor %}
{% endfor %}
{% endfor %}
        }
        }
{% endfor %}

        var highest = peak;
{% for i in range(quads) %}
{% for query in range(4 if adjusting else 0) %}
        scores{{ i }}[{{ query }}] = adjusted(scores{{ i }}[{{ query }}], span, kv_head, first + 4u * team + {{ query }}u, position{{ i }});
{% endfor %}
{% if gathered %}
        let seen{{ i }} = vec4<bool>(position{{ i }} < end && found{{ i }}.y == 1u);
{% else %}
        let seen{{ i }} = (vec4u(position{{ i }}) >= first_seen(own)) & (vec4u(position{{ i }}) <= min(reach, vec4u(end - 1u)));
{% endif %}
        highest = max(highest, select(peak, scores{{ i }}, seen{{ i }}));
{% endfor %}
        highest = team_max(thread, highest);
        let fade = exp(peak - highest);
        peak = highest;
        total *= fade;
{% for i in range(quads) %}
        let share{{ i }} = select(vec4f(), exp(scores{{ i }} - peak), seen{{ i }});
        total += share{{ i }};
        shares[team * THREADS + lane + {{ i }}u * LANES] = share{{ i }};
        if team == 0u { cells[lane + {{ i }}u * LANES] = cell{{ i }}; }
{% endfor %}
        if lane == 0u { fades[team] = fade; }
        workgroupBarrier();

        let faded = fades[weighing];
{% for query in range(4) %}
        sum{{ query }} *= faded[{{ query }}];
{% endfor %}
        let count = select(0u, min(THREADS, end - start), part < PARTS);
{% for c in caches[-1:] + entries %}
{{ reading(loop.index0) }} {
        for (var at = part; at < count; at += {{ unroll }}u * PARTS) {
{% for i in range(unroll) %}
            let held{{ i }} = min(at + {{ i }}u * PARTS, count - 1u);
            let value{{ i }} = {{ c.name }}_octet(cells[held{{ i }}], octet);
{% endfor %}
{% for i in range(unroll) %}
            let share{{ i }} = select(vec4f(), shares[weighing * THREADS + held{{ i }}], at + {{ i }}u * PARTS < count);
{% for query in range(4) %}
            sum{{ query }} += value{{ i }} * share{{ i }}[{{ query }}];
{% endfor %}
{% endfor %}
        }
        }
{% endfor %}
        workgroupBarrier();
    }

    total = team_sum(thread, total);
    if lane == 0u {
        peaks[team] = peak;
        totals[team] = total;
    }
    for (var half = 0u; half < 2u; half++) {
{% for query in range(4) %}
        shares[{{ query }}u * THREADS + thread] = select(sum{{ query }}[0], sum{{ query }}[1], half == 1u);
{% endfor %}
        workgroupBarrier();
        for (var index = thread; index < VALUE_OCTETS * min(QUERIES, last + 1u - first); index += THREADS) {
            let query = index / VALUE_OCTETS;
            var sum = vec4f();
            for (var other = 0u; other < PARTS; other++) {
                sum += shares[query % 4u * THREADS + (other * QUADS + query / 4u) * VALUE_OCTETS + index % VALUE_OCTETS];
            }
            let head = kv_head * SHARING + (first + query) % SHARING;
            let vector = (span.first + (first + query) / SHARING) * HEADS + head;
            let start = index % VALUE_OCTETS * 8u + 4u * half;
            leave(vector, split, start, sum, peaks[query / 4u][query % 4u], totals[query / 4u][query % 4u]);
        }
        workgroupBarrier();
    }
}

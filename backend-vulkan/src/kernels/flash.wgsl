{#
Flash attention in cooperative matrices (tensor cores). A workgroup takes up to QUERIES queries that share a span and a KV head through one
split of their context, a page at a time. Each subgroup has ROWS of the queries, and LANES threads weigh each query's
scores. With several splits, the results are left for `merge.wgsl`.

The queries and sums of large heads would not fit a subgroup's registers, so SLICES subgroups divide their columns. Each
multiplies its slice of the keys, adds the others' scores to its own, and sums its slice of the values. A page's values
then take the place of its keys in workgroup memory.

Nothing says which thread holds which element of a matrix, so fading the sums takes a trip through workgroup memory.
Weights are therefore relative to a score that may be up to HEADROOM below the highest, and it is seldom raised.

If it is `storing`, the step has one token, and the workgroup that reaches it puts its key and value in the caches.
The query (`x`) and the key (`k`) may then still need each head `normed`.
#}
{% include "attention_common.wgsl" %}
{% include "matrices.wgsl" %}
{% set key_octets = caches[0].width // 8 %}
{% set own = 8 // lanes %}
{% set sides = [("key", caches[0], key_octets), ("value", caches[-1], value_size // 8)] %}
{% set query_matrices = range(key_octets * 8 // slices // side) %}
{% set sum_matrices = range(value_size // slices // side) %}

const SLICES = {{ slices }}u;
const QUERIES = THREADS / LANES / SLICES;
const LOG2_E = 1.442695;
// As a power of two, within the range of `f16`.
const HEADROOM = 12.0;

// Each row has a spare element, which keeps rows in different banks.
const KEY_STRIDE = KEY_OCTETS + 1u;
const VALUE_STRIDE = VALUE_OCTETS + 1u;
const SCORE_STRIDE = 9u;
const PROB_STRIDE = 5u;
const VALUES_AT = {{ "0u" if slices > 1 else "32u * KEY_STRIDE" }};
const SCORES_AT = max(32u * KEY_STRIDE, VALUES_AT + 32u * VALUE_STRIDE);
const PROBS_AT = SCORES_AT + SLICES * QUERIES * SCORE_STRIDE;

// First the queries. Then a page's keys and values, each slice's scores, and their weights.
var<workgroup> held: array<vec4f, max(PROBS_AT + QUERIES * PROB_STRIDE, QUERIES * KEY_STRIDE)>;
// The end of the last page at which some query's sums had to fade.
var<workgroup> faded_at: u32;
{% if storing %}
// The new key and then the new value.
var<workgroup> fresh: array<u32, 4u * (KEY_OCTETS + VALUE_OCTETS)>;

fn fresh_octet(octet: u32) -> vec4u {
    return vec4u(fresh[4u * octet], fresh[4u * octet + 1u], fresh[4u * octet + 2u], fresh[4u * octet + 3u]);
}
{% endif %}

{% if normed %}
// Those of the queries, and then that of the key.
var<workgroup> factors: array<f32, QUERIES + 1u>;

fn x_factor(head: u32) -> f32 { return factors[head % SHARING]; }
fn k_factor(head: u32) -> f32 { return factors[QUERIES]; }
{% endif %}

fn narrowed(octet: mat2x4f) -> vec4u {
    return vec4u(to_f16(octet[0].xy), to_f16(octet[0].zw), to_f16(octet[1].xy), to_f16(octet[1].zw));
}

// The position in its page and the octet that is a page's `index`th, in the order that the cache has them.
{% for name, c, octets in sides %}
fn {{ name }}_place(index: u32) -> vec2u {
    return {{ "vec2u(index % 32u, index / 32u)" if c.transposed else "vec2u(index / VALUE_OCTETS, index % VALUE_OCTETS)" }};
}

// Only the positions from `range.x` to `range.y` are read, and the nearest stands in for any other.
fn {{ name }}_fetch(page: u32, range: vec2u, index: u32) -> vec4u {
    let place = {{ name }}_place(min(index, {{ 32 * octets - 1 }}u));
    let cell = 32u * page + clamp(place.x, range.x, range.y);
{% if c.encoding == "F16" %}
    return {{ c.name }}_words({{ c.name }}_levels(cell, place.y));
{% else %}
    return narrowed({{ c.name }}_octet(cell, place.y));
{% endif %}
}
{% endfor %}

{% macro fetch(start, some) %}
    {
        let page = batch_word(table + {{ start }} / 32u) * KV_HEADS + kv_head;
        let range = vec2u(max(low, {{ start }}), min(end, {{ start }} + 32u) - 1u) - {{ start }};
{% for name, _, octets in some %}
{% for i in range((32 * octets + threads - 1) // threads) %}
        {{ name }}{{ i }} = {{ name }}_fetch(page, range, thread + {{ i * threads }}u);
{% endfor %}
{% endfor %}
    }
{% endmacro %}

{% macro put(name, octets, at, fresh_at) %}
{% for i in range((32 * octets + threads - 1) // threads) %}
        if thread + {{ i * threads }}u < {{ 32 * octets }}u {
            let place = {{ name }}_place(thread + {{ i * threads }}u);
{% if storing %}
            if max(start + place.x, low) >= span.position { {{ name }}{{ i }} = fresh_octet({{ fresh_at }} + place.y); }
{% endif %}
            held[{{ at }} + place.x * {{ octets + 1 }}u + place.y] = bitcast<vec4f>({{ name }}{{ i }});
        }
{% endfor %}
{% endmacro %}

{# Puts up to 32 columns of the sums where the scores go. #}
{% macro spill(some) %}
        workgroupBarrier();
{% for i in some %}
        coopStoreT(sums{{ i }}, &held[scores_at + {{ loop.index0 }}u * SIDE / 4u], SCORE_STRIDE);
{% endfor %}
        workgroupBarrier();
{% endmacro %}

fn run(group: vec3u, thread: u32) {
    let span = span_at(group.z);
    let last = span.len * SHARING - 1u;
    // The tiles with the most work start first.
    if group.x > last / QUERIES { return; }
    let first = (last / QUERIES - group.x) * QUERIES;
    let kv_head = group.y % KV_HEADS;
    let split = group.y / KV_HEADS;
    let table = table_of(token_at(span.first), args.pool);

    let low = first_seen(vec4u(span.position + first / SHARING)).x;
    var high = last_seen(span, first + QUERIES - 1u) + 1u;
{% if looks_ahead %}
    for (var query = first; query < first + QUERIES; query++) { high = max(high, last_seen(span, query) + 1u); }
{% endif %}
    let each = 32u * div_ceil(div_ceil(high, 32u) - low / 32u, args.splits);
    let begin = low / 32u * 32u + split * each;
    let end = min(high, begin + each);

{% for name, _, octets in sides %}
{% for i in range((32 * octets + threads - 1) // threads) %}
    var {{ name }}{{ i }} = vec4u();
{% endfor %}
{% endfor %}
    if begin < end {{ fetch("begin", sides) }}

{% for name in normed %}
    // The first subgroups take the queries, and the last the key.
    if {{ "thread / " ~ subgroup ~ "u * ROWS < SHARING" if name == "x" else "thread >= THREADS - " ~ subgroup ~ "u" }} {
        let head = {{ "kv_head * SHARING + min(thread / LANES, SHARING - 1u)" if name == "x" else "kv_head" }};
        var squares = vec4f();
{% for i in range(2 * key_octets // lanes) %}
        let quad{{ i }} = {{ name }}_plain_quad(head * KEY_SIZE / 4u + {{ i }}u * LANES + thread % LANES);
        squares += quad{{ i }} * quad{{ i }};
{% endfor %}
        let factor = inverseSqrt(dot(team_sum(thread, squares), vec4f(1.0)) / f32(KEY_SIZE) + args.{{ name }}_epsilon);
        if {{ "thread % LANES == 0u" if name == "x" else "thread == THREADS - 1u" }} { factors[{{ "thread / LANES" if name == "x" else "QUERIES" }}] = factor; }
    }
{% endfor %}
{% if normed %}
    workgroupBarrier();
{% endif %}
{% if storing %}
    if begin < end && end == high {
        let cell = keys_cell(table, kv_head, span.position);
        for (var pair = thread; pair < 4u * (KEY_OCTETS + VALUE_OCTETS); pair += THREADS) {
            if pair < 4u * KEY_OCTETS {
                let column = kv_head * KEY_SIZE + 2u * pair;
                let word = to_f16(vec2f(k_at(0u, column), k_at(0u, column + 1u)));
                fresh[pair] = word;
                set_keys_word(4u * keys_levels(cell, pair / 4u) + pair % 4u, word);
            } else {
                let column = kv_head * VALUE_SIZE + 2u * pair - KEY_SIZE;
                let word = to_f16(vec2f(v_at(0u, column), v_at(0u, column + 1u)));
                fresh[pair] = word;
                set_values_word(4u * values_levels(cell, pair / 4u - KEY_OCTETS) + pair % 4u, word);
            }
        }
    }
{% endif %}
    for (var index = thread; index < QUERIES * KEY_OCTETS; index += THREADS) {
        let query = first + index / KEY_OCTETS;
        var words = vec4u();
        if query <= last {
            let row = span.first + query / SHARING;
            let column = (kv_head * SHARING + query % SHARING) * KEY_SIZE + index % KEY_OCTETS * 8u;
            words = narrowed(mat2x4f({% for i in range(8) %}x_at(row, column + {{ i }}u), {% endfor %}));
        }
        held[index / KEY_OCTETS * KEY_STRIDE + index % KEY_OCTETS] = bitcast<vec4f>(words);
    }
    if thread == 0u { faded_at = 0u; }
    workgroupBarrier();
    let slice = thread / (QUERIES * LANES);
    let first_own = thread / {{ subgroup }}u * ROWS % QUERIES;
    let own_keys = slice * (KEY_OCTETS / SLICES);
    let own_values = VALUES_AT + slice * (VALUE_OCTETS / SLICES);
    let busy = first + first_own <= last;
{% for i in query_matrices %}
    let queries{{ i }} = coopLoadT<Left>(&held[own_keys + first_own * KEY_STRIDE + {{ i }}u * SIDE / 8u], KEY_STRIDE);
{% endfor %}
{% for i in sum_matrices %}
    var sums{{ i }} = Sums();
{% endfor %}
    workgroupBarrier();

    let own_query = thread / LANES % QUERIES;
    let query = first + own_query;
    let first_quad = thread % LANES * {{ own }}u;
    let own_scores = SCORES_AT + thread / LANES * SCORE_STRIDE + first_quad;
    let scores_at = SCORES_AT + (slice * QUERIES + first_own) * SCORE_STRIDE;
    let least = first_seen(vec4u(span.position + min(query, last) / SHARING));
    let most = vec4u(last_seen(span, query));
    var peak = LOWEST;
    var total = 0.0;

    for (var start = begin; start < end; start += 32u) {
{{ put("key", key_octets, "0u", "0u") }}
        workgroupBarrier();
        let next = start + 32u;
{% if slices == 1 %}
{{ put("value", value_size // 8, "VALUES_AT", "KEY_OCTETS") }}
{% endif %}
        if next < end {{ fetch("next", sides if slices == 1 else sides[:1]) }}
        if busy {
{% for part in range(32 // side) %}
            var scores{{ part }} = Sums();
{% endfor %}
{% for i in query_matrices %}
{% for part in range(32 // side) %}
            scores{{ part }} = coopMultiplyAdd(
                queries{{ i }},
                coopLoad<Right>(&held[own_keys + {{ part }}u * SIDE * KEY_STRIDE + {{ i }}u * SIDE / 8u], KEY_STRIDE),
                scores{{ part }},
            );
{% endfor %}
{% endfor %}
{% for part in range(32 // side) %}
            coopStoreT(scores{{ part }}, &held[scores_at + {{ part }}u * SIDE / 4u], SCORE_STRIDE);
{% endfor %}
        }
        workgroupBarrier();
{% if slices > 1 %}
{{ put("value", value_size // 8, "VALUES_AT", "KEY_OCTETS") }}
        if next < end {{ fetch("next", sides[1:]) }}
{% endif %}

        var fade = 1.0;
        if busy {
            var highest = LOWEST;
{% for i in range(own) %}
            let positions{{ i }} = start + 4u * (first_quad + {{ i }}u) + vec4u(0u, 1u, 2u, 3u);
            let seen{{ i }} = (positions{{ i }} >= least) & (positions{{ i }} <= most);
            let at{{ i }} = SCORES_AT + own_query * SCORE_STRIDE + first_quad + {{ i }}u;
            let product{{ i }} = held[at{{ i }}]{% for other in range(1, slices) %} + held[at{{ i }} + {{ other }}u * QUERIES * SCORE_STRIDE]{% endfor %};
{% if adjusting %}
            let scaled{{ i }} = LOG2_E * vec4f({% for j in range(4) %}adjusted(product{{ i }}[{{ j }}] * args.scale, span, kv_head, query, positions{{ i }}[{{ j }}]), {% endfor %});
{% else %}
            let scaled{{ i }} = product{{ i }} * (args.scale * LOG2_E);
{% endif %}
            let score{{ i }} = select(vec4f(2.0 * LOWEST), scaled{{ i }}, seen{{ i }});
            highest = max(highest, largest(score{{ i }}));
{% endfor %}
            highest = team_max(thread, vec4f(highest)).x;
            if highest > peak + HEADROOM {
                if peak > LOWEST {
                    fade = exp2(peak - highest);
                    faded_at = next;
                }
                peak = highest;
            }
            total *= fade;
{% for i in range(own // 2) %}
            let shares{{ i }} = mat2x4f(exp2(score{{ 2 * i }} - peak), exp2(score{{ 2 * i + 1 }} - peak));
            total += dot(shares{{ i }}[0] + shares{{ i }}[1], vec4f(1.0));
            if SLICES == 1u || slice == 0u {
                held[PROBS_AT + own_query * PROB_STRIDE + first_quad / 2u + {{ i }}u] = bitcast<vec4f>(narrowed(shares{{ i }}));
            }
{% endfor %}
        }
        workgroupBarrier();

        if faded_at == next {
{% for some in sum_matrices | batch(32 // side) %}
{{ spill(some) }}
            for (var quad = 0u; quad < {{ own }}u; quad++) { held[own_scores + quad] *= fade; }
            workgroupBarrier();
{% for i in some %}
            sums{{ i }} = coopLoadT<Sums>(&held[scores_at + {{ loop.index0 }}u * SIDE / 4u], SCORE_STRIDE);
{% endfor %}
{% endfor %}
        }
        if busy {
{% for part in range(32 // side) %}
            let weights{{ part }} = coopLoadT<Left>(&held[PROBS_AT + first_own * PROB_STRIDE + {{ part }}u * SIDE / 8u], PROB_STRIDE);
{% for i in sum_matrices %}
            sums{{ i }} = coopMultiplyAdd(
                weights{{ part }},
                coopLoadT<Right>(&held[own_values + {{ part }}u * SIDE * VALUE_STRIDE + {{ i }}u * SIDE / 8u], VALUE_STRIDE),
                sums{{ i }},
            );
{% endfor %}
{% endfor %}
        }
{% if slices > 1 %}
        workgroupBarrier();
{% endif %}
    }

    total = team_sum(thread, vec4f(total)).x;
    let vector = (span.first + query / SHARING) * HEADS + kv_head * SHARING + query % SHARING;
{% for some in sum_matrices | batch(32 // side) %}
{% set column = 32 * loop.index0 %}
{{ spill(some) }}
    if query <= last {
{% for i in range(own) %}
        let column{{ i }} = {{ column }}u + 4u * (first_quad + {{ i }}u);
        if column{{ i }} < VALUE_SIZE / SLICES {
            leave(vector, split, slice * (VALUE_SIZE / SLICES) + column{{ i }}, held[own_scores + {{ i }}u], peak / LOG2_E, total);
        }
{% endfor %}
    }
{% endfor %}
}

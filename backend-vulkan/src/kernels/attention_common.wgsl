{# What the kernels of attention share. A span's queries are numbered with the heads that share a KV head (GQA) changing fastest. #}
{% for c in caches + entries %}{% include "kv.wgsl" %}{% endfor %}

const KV_HEADS = {{ kv_heads }}u;
const SHARING = {{ sharing }}u;
const HEADS = KV_HEADS * SHARING;
const KEY_SIZE = {{ caches[0].width }}u;
const VALUE_SIZE = {{ value_size }}u;
const KEY_OCTETS = (KEY_SIZE + 7u) / 8u;
const VALUE_OCTETS = (VALUE_SIZE + 7u) / 8u;

fn first_seen(positions: vec4u) -> vec4u { return positions - min(positions, vec4u(args.window - 1u)); }

// The last position that one of a span's queries sees.
fn last_seen(span: Span, query: u32) -> u32 {
    let index = min(query / SHARING, span.len - 1u);
{% if looks_ahead %}
    // The bits of a negative number, and of what is not a number, are above those of infinity.
    let bits = ahead_word(span.first + index);
    let more = u32(min(bitcast<f32>(select(bits, 0u, bits > 0x7f800000u)), f32(span.len - 1u - index)));
    return span.position + index + more;
{% else %}
    return span.position + index;
{% endif %}
}

{% if adjusting %}
// A scaled score with its soft cap and its position bias.
fn adjusted(score: f32, span: Span, kv_head: u32, query: u32, position: u32) -> f32 {
    var result = {{ "soft_cap(score, args.cap)" if capped else "score" }};
{% if biased %}
    let index = min(query / SHARING, span.len - 1u);
    let distance = span.position + index - position;
    let own = ((span.first + index) * HEADS + kv_head * SHARING + query % SHARING) * args.features;
    for (var feature = 0u; feature < select(0u, args.features, distance < args.extent); feature++) {
        result += relative(own + feature) * distances(feature * args.extent + distance);
    }
{% endif %}
    return result;
}

{% endif %}
// Stores four columns of one head's result.
fn leave(vector: u32, split: u32, start: u32, sum: vec4f, peak: f32, total: f32) {
    let partial = (vector * args.splits + split) * (VALUE_SIZE + 2u);
    if start >= VALUE_SIZE { return; }
    if args.splits > 1u {
        if start == 0u {
            set_partials(partial + VALUE_SIZE, peak);
            set_partials(partial + VALUE_SIZE + 1u, total);
        }
{% if value_size % 4 == 0 %}
        set_partials_pair((partial + start) / 2u, bitcast<vec2u>(sum.xy));
        set_partials_pair((partial + start) / 2u + 1u, bitcast<vec2u>(sum.zw));
{% else %}
        for (var column = start; column < min(start + 4u, VALUE_SIZE); column++) { set_partials(partial + column, sum[column % 4u]); }
{% endif %}
        return;
    }
    let whole = sum * inverse(total{% if sunk %} + exp(min(sinks(vector % args.sink_count) - peak, 80.0)){% endif %});
{% if value_size % 4 == 0 %}
    set_result_words((vector * VALUE_SIZE + start) / 4u, bitcast<vec4u>(whole));
{% else %}
    for (var column = start; column < min(start + 4u, VALUE_SIZE); column++) { set_result(vector * VALUE_SIZE + column, whole[column % 4u]); }
{% endif %}
}

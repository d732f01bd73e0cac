{# A workgroup puts THREADS values of one head of one token into the cache, rounded as the encoding's codec does.
   Only the last token of an entry is stored. #}
{% include "kv.wgsl" %}
{% set quantized = c.encoding not in ["F32", "F16", "BF16"] %}
{% set raised = c.encoding in ["Q4_1", "Q5_1"] %}
{% set top = 31 if c.encoding in ["Q5_0", "Q5_1"] else 15 %}

const WIDTH = {{ c.width }}u;

var<workgroup> staged: array<f32, THREADS>;

fn staged_quad(at: u32) -> vec4f { return vec4f(staged[at], staged[at + 1u], staged[at + 2u], staged[at + 3u]); }

{% if quantized %}
// The scale and the minimum of each unit.
var<workgroup> numbers: array<vec2f, THREADS / 32u>;

fn measure(unit: u32) -> vec2f {
    var low = staged[32u * unit];
    var high = low;
    var peak = low;
    for (var at = 32u * unit + 1u; at < 32u * unit + 32u; at++) {
        let value = staged[at];
        low = min(low, value);
        high = max(high, value);
        peak = select(peak, value, abs(value) > abs(peak));
    }
{% if raised %}
    return vec2f((high - low) / {{ top }}.0, low);
{% else %}
    return vec2f({% if c.encoding == "Q8_0" %}abs(peak) / 127.0{% else %}peak / -{{ (top + 1) // 2 }}.0{% endif %}, 0.0);
{% endif %}
}

// Four levels, as bytes.
fn encoded(at: u32) -> u32 {
    let scaled = (staged_quad(at) - numbers[at / 32u].y) * inverse(numbers[at / 32u].x);
{% if c.encoding == "Q8_0" %}
    return to_bytes(vec4i(sign(scaled) * floor(min(abs(scaled), vec4f(127.0)) + 0.49999997)));
{% else %}
    return to_bytes(vec4i(clamp(scaled + {{ 0 if raised else (top + 1) // 2 }}.5, vec4f(), vec4f({{ top }}.0))));
{% endif %}
}
{% endif %}

fn run(group: vec3u, thread: u32) {
    let token = token_at(group.z);
    if token.position % {{ c.stride }}u != {{ c.stride - 1 }}u { return; }
    let column = group.x * THREADS + thread;
    staged[thread] = select(0.0, x_at(group.z, group.y * WIDTH + min(column, WIDTH - 1u)), column < WIDTH);
    workgroupBarrier();
{% if quantized %}
    if thread < THREADS / 32u { numbers[thread] = measure(thread); }
    workgroupBarrier();
{% endif %}

    let octet = group.x * (THREADS / 8u) + thread;
    if thread >= THREADS / 8u || 8u * octet >= WIDTH { return; }
    let cell = cache_cell(table_of(token, args.pool), group.y, token.position / {{ c.stride }}u);
    let at = 8u * thread;
{% if c.encoding == "F32" %}
    set_cache_words(cache_levels(cell, 2u * octet), bitcast<vec4u>(staged_quad(at)));
    set_cache_words(cache_levels(cell, 2u * octet + 1u), bitcast<vec4u>(staged_quad(at + 4u)));
{% elif not quantized %}
    let words = vec4u({% for i in range(0, 8, 2) %}to_{{ c.encoding | lower }}(vec2f(staged[at + {{ i }}u], staged[at + {{ i + 1 }}u])), {% endfor %});
    set_cache_words(cache_levels(cell, octet), words);
{% elif c.encoding == "Q8_0" %}
    set_cache_pair(cache_levels(cell, octet), vec2u(encoded(at), encoded(at + 4u)));
{% else %}
    set_cache_word(cache_levels(cell, octet), (encoded(at) & 0x0f0f0f0fu) | ((encoded(at + 4u) & 0x0f0f0f0fu) << 4u));
{% endif %}
{% if top == 31 %}
    if octet % 4u == 0u {
        var fifths = 0u;
        for (var bit = 0u; bit < 32u; bit += 4u) {
            // The product gathers one bit of each byte into the top one.
            fifths |= ((((encoded(at + bit) >> 4u) & 0x01010101u) * 0x01020408u) >> 24u) << bit;
        }
        set_cache_word(cache_fifths(cell, octet / 4u), fifths);
    }
{% endif %}
{% if raised %}
    if octet % 4u == 0u { set_cache_word(cache_scales(cell, octet / 4u), to_f16(numbers[at / 32u])); }
{% elif quantized %}
    if octet % 8u == 0u {
        set_cache_word(cache_scales(cell, octet / 8u), to_f16(vec2f(numbers[at / 32u].x, numbers[at / 32u + 1u].x)));
    }
{% endif %}
}

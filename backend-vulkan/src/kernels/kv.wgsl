{#
Reads the cache `c`, which `CacheLayout` describes. An entry is a position, or in a compressed cache a block of them. A
cell is one head of one entry, and is numbered by its page, its head and its row there. An octet is eight of its values.
#}
// `table` is where the sequence's page table starts.
fn {{ c.name }}_cell(table: u32, head: u32, entry: u32) -> u32 {
    let last = entry * {{ c.stride }}u + {{ c.stride - 1 }}u;
    return (batch_word(table + last / 32u) * {{ c.heads }}u + head) * {{ c.rows }}u + entry % {{ c.rows }}u;
}

{% for plane, offset, count, words in c.planes %}
fn {{ c.name }}_{{ plane }}(cell: u32, item: u32) -> u32 {
    let row = cell % {{ c.rows }}u;
    let within = {% if c.transposed %}item * {{ c.rows }}u + row{% else %}row * {{ count }}u + item{% endif %};
    return cell / {{ c.rows }}u * {{ c.slab_words // words }}u + {{ offset * c.rows // words }}u + within;
}
{% endfor %}

fn {{ c.name }}_octet(cell: u32, octet: u32) -> mat2x4f {
{% if c.encoding == "F32" %}
    return mat2x4f({{ c.name }}_quad({{ c.name }}_levels(cell, 2u * octet)), {{ c.name }}_quad({{ c.name }}_levels(cell, 2u * octet + 1u)));
{% elif c.encoding in ["F16", "BF16"] %}
    let words = {{ c.name }}_words({{ c.name }}_levels(cell, octet));
    return mat2x4f(from_{{ c.encoding | lower }}(words.xy), from_{{ c.encoding | lower }}(words.zw));
{% else %}
{% if c.encoding == "Q8_0" %}
    var levels = {{ c.name }}_pair({{ c.name }}_levels(cell, octet));
{% else %}
    var levels = (vec2u({{ c.name }}_word({{ c.name }}_levels(cell, octet))) >> vec2u(0u, 4u)) & vec2u(0x0f0f0f0fu);
{% endif %}
{% if c.encoding in ["Q5_0", "Q5_1"] %}
    let fifth = {{ c.name }}_word({{ c.name }}_fifths(cell, octet / 4u)) >> (octet % 4u * 8u);
    levels |= vec2u(spread(fifth), spread(fifth >> 4u)) << vec2u(4u);
{% endif %}
{% if c.encoding in ["Q4_1", "Q5_1"] %}
    let numbers = scales_of({{ c.name }}_word({{ c.name }}_scales(cell, octet / 4u)));
{% else %}
    let scale = scales_of({{ c.name }}_word({{ c.name }}_scales(cell, octet / 8u)))[octet / 4u % 2u];
    let numbers = scale * vec2f(1.0, {{ {"Q8_0": "0.0", "Q4_0": "-8.0", "Q5_0": "-16.0"}[c.encoding] }});
{% endif %}
    return mat2x4f(signed_bytes(levels.x) * numbers.x + numbers.y, signed_bytes(levels.y) * numbers.x + numbers.y);
{% endif %}
}

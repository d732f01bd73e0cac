{% if part == "shared" %}
// Looks up the code in each byte at once, by a tree of selections with one layer for each bit.
fn look_up(codes: vec4u) -> vec4u {
{% for code in range(16) %}
    let level0_{{ code }} = vec4u({{ levels[code] }}u * 0x01010101u);
{% endfor %}
{% for bit in range(4) %}
    let mask{{ bit }} = ((codes >> vec4u({{ bit }}u)) & vec4u(0x01010101u)) * 255u;
{% for i in range(8 // 2 ** bit) %}
    let level{{ bit + 1 }}_{{ i }} = (level{{ bit }}_{{ 2 * i }} & ~mask{{ bit }}) | (level{{ bit }}_{{ 2 * i + 1 }} & mask{{ bit }});
{% endfor %}
{% endfor %}
    return level4_0;
}
{% else %}
{% if encoding == "IQ4_NL" %}
    let scales = vec2f(scales_of(item1).x);
{% elif encoding == "IQ4_XS" %}
    let head = item1;
    let number = ((head.y >> (4u * g)) & 15u) | (((head.x >> (16u + 2u * g)) & 3u) << 4u);
    let scales = vec2f(scales_of(head.x).x * (f32(number) - 32.0));
{% elif encoding == "MXFP4" %}
    // The levels are doubled, so this is half of the power of two.
    let scales = vec2f(0.5 * bitcast<f32>(item1 << 23u));
{% elif encoding == "NVFP4" %}
    let bytes = both_bytes(item1);
    let bits = select(bytes & vec2u(0x7fu), vec2u(), bytes == vec2u(0x7fu));
    let normal = bitcast<vec2f>((bits << vec2u(20u)) + (119u << 23u));
    let scales = select(normal, vec2f(bits) / 1024.0, bits < vec2u(8u));
{% endif %}
    let codes = item0;
    return centred(Levels(look_up(codes), look_up(codes >> vec4u(4u))), scales, 0.0);
{% endif %}

{% if part == "shared" %}
// The head of Q4_K and Q5_K has two units, and six bits for each scale and minimum.
fn affine(levels: Levels, head: vec4u, g: u32) -> Unit {
    let bytes = (head.yzw >> vec3u(g % 4u * 8u)) & vec3u(255u);
    let late = vec2u(bytes.z & 15u, bytes.z >> 4u) | ((bytes.xy >> vec2u(6u)) << vec2u(4u));
    let pair = scales_of(head.x) * vec2f(select(bytes.xy & vec2u(63u), late, g >= 4u));
    return Unit(levels, pair.xx, pair.yy);
}
{% elif encoding == "Q2_K" %}
    let numbers = both_bytes(item1);
    let units = scales_of(item2);
    let scales = units.x * vec2f(numbers & vec2u(15u));
    return Unit(two_bits(item0), scales, units.y * vec2f(numbers >> vec2u(4u)));
{% elif encoding == "Q3_K" %}
    let low = ({{ w }}_u16(p2, 6u * block + g % 4u) >> (g / 4u * 4u)) & 0x0f0fu;
    let high = ({{ w }}_u16(p2, 6u * block + 4u + g % 2u) >> (g / 2u * 2u)) & 0x0303u;
    let scales = {{ w }}_f16(p3, block) * (vec2f(both_bytes(low | (high << 4u))) - 32.0);
    return centred(stacked(two_bits({{ w }}_u64(p0, n)), one_bit({{ w }}_u32(p1, n)), 2u), scales, 4.0);
{% elif encoding == "Q4_K" %}
    return affine(four_bits(item0), item1, g);
{% elif encoding == "Q5_K" %}
    let levels = stacked(four_bits(item0), one_bit(item1), 4u);
    return affine(levels, item2, g);
{% elif encoding == "Q6_K" %}
    let scales = scales_of(item3).x * signed_bytes(item2).xy;
    return centred(stacked(four_bits(item0), two_bits(item1), 4u), scales, 32.0);
{% endif %}

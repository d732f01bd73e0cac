{% if part == "shared" %}
// One digit in base three of each byte, which is a fraction of 256.
fn digits(words: vec4u, places: vec4u) -> vec4u {
    const ALTERNATE = vec4u(0x00ff00ffu);
    let powers = select((vec4u(0x1b090301u) >> (places % 4u * 8u)) & vec4u(255u), vec4u(81u), places == vec4u(4u));
    let even = (((words & ALTERNATE) * powers) & ALTERNATE) * 3u;
    let odd = ((((words >> vec4u(8u)) & ALTERNATE) * powers) & ALTERNATE) * 3u;
    return ((even >> vec4u(8u)) & ALTERNATE) | (odd & ~ALTERNATE);
}
{% elif encoding == "TQ1_0" %}
    // Five units come from the first 32 bytes, two and a half from the next 16, and the rest from the last four.
    let early = g < 5u;
    let place = select(2u * g - 10u, g, early);
    let low = digits({{ w }}_u128(p0, 3u * block + select(2u, 0u, early)), vec4u(place));
    let words = select({{ w }}_u128(p0, 3u * block + select(2u, 1u, early)), vec4u({{ w }}_u32(p1, block)), g == 7u);
    let high = digits(words, select(vec4u(place + u32(!early)), vec4u(0u, 1u, 2u, 3u), g == 7u));
    return centred(Levels(low, high), vec2f({{ w }}_f16(p2, block)), 1.0);
{% elif encoding in ["TQ2_0", "Q2_0"] %}
    return centred(two_bits(item0), vec2f(scales_of(item1).x), 1.0);
{% elif encoding == "Q1_0" %}
    return centred(one_bit(item0), vec2f(2.0 * scales_of(item1).x), 0.5);
{% endif %}

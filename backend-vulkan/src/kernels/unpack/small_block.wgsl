{% if part == "shared" %}
fn raised(levels: Levels, numbers: u32) -> Unit {
    let pair = scales_of(numbers);
    return Unit(levels, pair.xx, -pair.yy);
}
{% elif encoding == "Q8_0" %}
    return centred(Levels(item0, item1), vec2f(scales_of(item2).x), 0.0);
{% elif encoding == "Q4_0" %}
    return centred(four_bits(item0), vec2f(scales_of(item1).x), 8.0);
{% elif encoding == "Q4_1" %}
    return raised(four_bits(item0), item1);
{% else %}
    let levels = stacked(four_bits(item0), one_bit(item1), 4u);
{% if encoding == "Q5_0" %}
    return centred(levels, vec2f(scales_of(item2).x), 16.0);
{% else %}
    return raised(levels, item2);
{% endif %}
{% endif %}

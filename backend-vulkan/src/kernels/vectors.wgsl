// Four columns of a vector of `x`, with zeros past its end.
fn x_columns(vector: u32, quad: u32) -> vec4f {
{% if whole %}
    return x_quad(vector * args.units * 8u + quad);
{% else %}
    var values = vec4f();
    for (var at = 4u * quad; at < min(args.columns, 4u * quad + 4u); at++) {
        values[at % 4u] = x(vector * args.columns + at);
    }
    return values;
{% endif %}
}

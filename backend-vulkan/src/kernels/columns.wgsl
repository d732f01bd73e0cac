{# `grain` is 32, 4 or 1: the largest of them that divides a row's length. #}
// Four columns of the row of floats at `start`, with zeros past its end.
fn {{ name }}_in_row(start: u32, column: u32) -> vec4f {
{% if grain == 32 %}
    return {{ name }}_quad(start / 4u + column / 4u);
{% elif grain == 4 %}
    return select(vec4f(), {{ name }}_quad((start + min(column, args.columns - 4u)) / 4u), column < args.columns);
{% else %}
    let columns = column + vec4u(0u, 1u, 2u, 3u);
    let at = start + min(columns, vec4u(args.columns - 1u));
    return select(vec4f(), vec4f({{ name }}(at.x), {{ name }}(at.y), {{ name }}(at.z), {{ name }}(at.w)), columns < vec4u(args.columns));
{% endif %}
}

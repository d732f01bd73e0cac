{# A thread makes one row's weights for hyper-connections, with the matrix in registers. #}
{% set all = range(streams) %}
const STREAMS = {{ streams }}u;

fn logit_at(row: u32, part: u32, column: u32) -> f32 { return x_at(row, column) * scales(part) + biases(column); }

{# Divides each row of the matrix, or each column, by its sum. #}
{% macro normalize(by_rows, added) %}
{% for line in all %}
        {
            let factor = inverse({{ added }}{% for i in all %} + m{{ line * streams + i if by_rows else i * streams + line }}{% endfor %});
{% for i in all %}
            m{{ line * streams + i if by_rows else i * streams + line }} *= factor;
{% endfor %}
        }
{% endfor %}
{% endmacro %}

fn run(group: vec3u, thread: u32) {
    let row = group.x * THREADS + thread;
    if row >= args.rows { return; }
    let first = row * args.width;
{% for i in all %}
    set_result(first + {{ i }}u, sigmoid(logit_at(row, 0u, {{ i }}u)) + args.epsilon);
{% endfor %}
{% if mixing %}
{% for i in all %}
    set_result(first + STREAMS + {{ i }}u, 2.0 * sigmoid(logit_at(row, 1u, STREAMS + {{ i }}u)));
    var peak{{ i }} = LOWEST;
{% endfor %}
{% for at in range(streams * streams) %}
    var m{{ at }} = logit_at(row, 2u, 2u * STREAMS + {{ at }}u);
    peak{{ at // streams }} = max(peak{{ at // streams }}, m{{ at }});
{% endfor %}
{% for at in range(streams * streams) %}
    m{{ at }} = exp(m{{ at }} - peak{{ at // streams }});
{% endfor %}
{{ normalize(true, "0.0") }}
{% for at in range(streams * streams) %}
    m{{ at }} += args.epsilon;
{% endfor %}
    for (var iteration = 0u; iteration < args.iterations; iteration++) {
        if iteration > 0u {
{{ normalize(true, "args.epsilon") }}
        }
{{ normalize(false, "args.epsilon") }}
    }
{% for at in range(streams * streams) %}
    set_result(first + 2u * STREAMS + {{ at }}u, m{{ at }});
{% endfor %}
{% endif %}
}

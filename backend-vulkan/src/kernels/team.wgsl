{# A team is LANES consecutive threads. All threads of the workgroup must make the same calls. #}
const LANES = {{ lanes }}u;

{% if lanes > subgroup %}
var<workgroup> team_parts: array<vec4f, THREADS / {{ subgroup }}u>;
{% endif %}

fn plus(a: vec4f, b: vec4f) -> vec4f { return a + b; }

{% for name, join in [("sum", "plus"), ("max", "max")] %}
fn team_{{ name }}(thread: u32, own: vec4f) -> vec4f {
    var result = own;
{% for distance in [1, 2, 4, 8, 16, 32, 64] if distance < lanes and distance < subgroup %}
    result = {{ join }}(result, subgroupShuffleXor(result, {{ distance }}u));
{% endfor %}
{% if lanes > subgroup %}
    if thread % {{ subgroup }}u == 0u { team_parts[thread / {{ subgroup }}u] = result; }
    workgroupBarrier();
    const PARTS = LANES / {{ subgroup }}u;
    let first = thread / LANES * PARTS;
    result = team_parts[first];
    for (var part = 1u; part < PARTS; part++) { result = {{ join }}(result, team_parts[first + part]); }
    workgroupBarrier();
{% endif %}
    return result;
}
{% endfor %}

{# What every kernel starts with: its arguments, its operands, and the entry point that calls its `run`. #}
{% if side is defined %}
enable f16;
enable wgpu_cooperative_matrix;
{% endif %}

struct Arguments {
    origin_x: u32,
    origin_y: u32,
    origin_z: u32,
{% for name, type in arguments %}
    {{ name }}: {{ type }},
{% endfor %}
}

var<immediate> args: Arguments;

const THREADS = {{ threads }}u;

{# Searches for the bank that holds `index`, and reads or writes the element. #}
{% macro access(view, size, banks, before, after) %}
{% set middle = (banks | length) // 2 %}
{% if middle %}
    if index < {{ banks[middle][1] // size }}u {
{{ access(view, size, banks[:middle], before, after) }}
    } else {
{{ access(view, size, banks[middle:], before, after) }}
    }
{% else %}
    {{ before }}{{ view }}_{{ banks[0][0] }}[index - {{ banks[0][1] // size }}u]{{ after }};
{% endif %}
{% endmacro %}

{# An operand has one binding for each of its banks, and can be indexed by words, pairs or fours of words. #}
{% for name, written, banks in operands %}
{% for view, type, size in [("word", "u32", 4), ("pair", "vec2u", 8), ("words", "vec4u", 16)] %}
{% for binding, start in banks %}
@group(0) @binding({{ binding }})
var<storage, {{ "read_write" if written else "read" }}> {{ name }}_{{ view }}_{{ binding }}: array<{{ type }}>;
{% endfor %}

fn {{ name }}_{{ view }}(index: u32) -> {{ type }} {
{{ access(name ~ "_" ~ view, size, banks, "return ", "") }}
}

{% if written %}
fn set_{{ name }}_{{ view }}(index: u32, value: {{ type }}) {
{{ access(name ~ "_" ~ view, size, banks, "", " = value") }}
}
{% endif %}
{% endfor %}

fn {{ name }}(index: u32) -> f32 { return bitcast<f32>({{ name }}_word(index)); }
fn {{ name }}_quad(index: u32) -> vec4f { return bitcast<vec4f>({{ name }}_words(index)); }
{% if written %}
fn set_{{ name }}(index: u32, value: f32) { set_{{ name }}_word(index, bitcast<u32>(value)); }
{% endif %}
{% endfor %}

{% include "functions.wgsl" %}
{% if lanes is defined %}{% include "team.wgsl" %}{% endif %}
{% if stepped is defined %}{% include "step.wgsl" %}{% endif %}
{{ expressions }}
{% include kernel %}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
{% if subgroup > 1 %}
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
    // Nothing ties local indices to subgroups, so threads are numbered by their subgroups, which are full.
    let thread = subgroup * {{ subgroup }}u + lane;
{% else %}
    @builtin(local_invocation_index) thread: u32,
) {
{% endif %}
    run(group + vec3u(args.origin_x, args.origin_y, args.origin_z), thread);
}

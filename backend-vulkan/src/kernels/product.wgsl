{#
What the products share. An item is a row of the input, or with experts, one choice of one row. A line is a row of the
weight or of the gate.
#}
{% include "unpack/mod.wgsl" %}

const NO_MATRIX = ~0u;

// Where an expert's matrix starts. A fault is noted for the host.
{% for w in weights %}
fn {{ w }}_base(expert: u32) -> u32 {
{% if routed %}
    if expert < args.experts {
        let slot = {{ w }}_slots_word(expert);
        if slot < args.{{ w }}_slots { return slot * args.matrix; }
    }
    set_fault_word(0u, min(expert, 0xfffffffeu) + 1u);
    return NO_MATRIX;
{% else %}
    return 0u;
{% endif %}
}
{% endfor %}

fn vector_of(item: u32) -> u32 { return item{% if routed %} / args.sharing{% endif %}; }

fn finish(item: u32, row: u32, expert: u32, product: f32, gating: f32) {
    let of_bias = expert * args.rows + row;
    var value = args.weight_scale * product{% if weight_biased %} + weight_bias(of_bias){% endif %};
{% if gated %}
    value = {{ activation }}(args.gate_scale * gating{% if gate_biased %} + gate_bias(of_bias){% endif %}, value);
{% endif %}
{% if residual %}
    value = residual(item * args.rows + row) + args.added_scale * value;
{% endif %}
    set_result(item * args.rows + row, value);
}

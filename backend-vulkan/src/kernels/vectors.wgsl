{% with name = "x" %}{% include "columns.wgsl" %}{% endwith %}

fn x_columns(vector: u32, quad: u32) -> vec4f { return x_in_row(vector * args.columns, 4u * quad); }

{#
Cooperative matrices. Factors are always `f16`, eight to an element of a workgroup's array of `vec4f`: naga gives a
matrix the type of the array that it is loaded from, and `mend.rs` puts that right.
#}
const SIDE = {{ side }}u;

alias Left = coop_mat{{ side }}x{{ side }}<f32, A>;
alias Right = coop_mat{{ side }}x{{ side }}<f32, B>;
alias Sums = coop_mat{{ side }}x{{ side }}<f32, C>;

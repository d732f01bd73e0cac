{#
The selective scan. A team keeps one column of one head's state in registers, and takes it through a span's tokens. A
workgroup's columns are of one group of heads, and it stages their operands for a few tokens at a time.
#}
const SIZE = {{ size }}u;
const COLUMNS = THREADS / LANES;
const STAGED = 8u;
{% set own = (size + lanes - 1) // lanes %}

// B and C.
var<workgroup> vectors: array<vec2f, STAGED * SIZE>;
// For each column: its input times the step, its decay, and what skips the state.
var<workgroup> inputs: array<vec3f, STAGED * COLUMNS>;

fn run(group: vec3u, thread: u32) {
    let span = span_at(group.z);
    let inner = args.heads * args.head_size;
    let width = inner + 2u * args.groups * SIZE;
    let first = group.y * (inner / args.groups) + group.x * COLUMNS;
    let last = (group.y + 1u) * (inner / args.groups) - 1u;
    let lane = thread % LANES;
    let column = first + thread / LANES;
    let kept = (span.sequence * inner + column) * SIZE;
{% for i in range(own) %}
    let at{{ i }} = lane + {{ i }}u * LANES;
    let held{{ i }} = column <= last && at{{ i }} < SIZE;
    var s{{ i }} = 0.0;
    if held{{ i }} && span.position > 0u { s{{ i }} = state(kept + at{{ i }}); }
{% endfor %}

    for (var start = span.first; start < span.first + span.len; start += STAGED) {
        let count = min(STAGED, span.first + span.len - start);
        workgroupBarrier();
        for (var at = thread; at < count * SIZE; at += THREADS) {
            let b = (start + at / SIZE) * width + inner + group.y * SIZE + at % SIZE;
            vectors[at] = vec2f(xbc(b), xbc(b + args.groups * SIZE));
        }
        for (var at = thread; at < count * COLUMNS; at += THREADS) {
            let row = start + at / COLUMNS;
            let own = min(first + at % COLUMNS, last);
            let head = own / args.head_size;
            let x = xbc(row * width + own);
            let delta = softplus(steps(row * args.heads + head));
            inputs[at] = vec3f(x * delta, exp(rates(head) * delta), skips(head) * x);
        }
        workgroupBarrier();
        for (var token = 0u; token < count; token++) {
            let own = inputs[token * COLUMNS + thread / LANES];
            var sum = 0.0;
{% for i in range(own) %}
            let b_c{{ i }} = select(vec2f(), vectors[token * SIZE + min(at{{ i }}, SIZE - 1u)], at{{ i }} < SIZE);
            s{{ i }} = s{{ i }} * own.y + b_c{{ i }}.x * own.x;
            sum += s{{ i }} * b_c{{ i }}.y;
{% endfor %}
            sum = team_sum(thread, vec4f(sum)).x;
            if lane == 0u && column <= last { set_result((start + token) * inner + column, sum + own.z); }
        }
    }
{% for i in range(own) %}
    if held{{ i }} { set_state(kept + at{{ i }}, s{{ i }}); }
{% endfor %}
}

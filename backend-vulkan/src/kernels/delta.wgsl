{# A team keeps one column of one head's state in registers, and takes it through a span's tokens. #}
const SIZE = {{ size }}u;
const QUADS = SIZE / 4u;
{% set own = (size // 4 + lanes - 1) // lanes %}

{% if by_channel %}
// All columns have the same decays, so the workgroup works them out together for a few tokens.
const STAGED = 8u;
var<workgroup> fades: array<vec4f, STAGED * QUADS>;

fn fade_of(rate: f32, x: f32) -> f32 { return exp({{ "args.floor * sigmoid(-rate * x)" if floored else "rate * softplus(x)" }}); }

{% endif %}
// Zeros past the head's end.
fn head_quad(row: u32, head: u32, quad: u32) -> vec4f {
    let start = (row * (2u * args.key_heads + args.heads) + head) * QUADS;
    return select(vec4f(), qkv_quad(start + min(quad, QUADS - 1u)), quad < QUADS);
}

fn run(group: vec3u, thread: u32) {
    let span = span_at(group.z);
    let head = group.y;
    let lane = thread % LANES;
    let wanted = group.x * (THREADS / LANES) + thread / LANES;
    let column = min(wanted, SIZE - 1u);
    let kept = ((span.sequence * args.heads + head) * SIZE + column) * QUADS;
    let rate = rates(head);
{% for i in range(own) %}
    let quad{{ i }} = lane + {{ i }}u * LANES;
    let held{{ i }} = wanted < SIZE && quad{{ i }} < QUADS;
    var s{{ i }} = vec4f();
    if held{{ i }} && span.position > 0u { s{{ i }} = state_quad(kept + quad{{ i }}); }
{% endfor %}

    for (var row = span.first; row < span.first + span.len; row++) {
{% if by_channel %}
        let staged = (row - span.first) % STAGED;
        if staged == 0u {
            workgroupBarrier();
            for (var at = thread; at < min(STAGED, span.first + span.len - row) * QUADS; at += THREADS) {
                let x = decay_quad(((row + at / QUADS) * args.heads + head) * QUADS + at % QUADS);
                fades[at] = vec4f({% for i in range(4) %}fade_of(rate, x[{{ i }}]), {% endfor %});
            }
            workgroupBarrier();
        }
{% for i in range(own) %}
        s{{ i }} *= fades[staged * QUADS + min(quad{{ i }}, QUADS - 1u)];
{% endfor %}
{% endif %}
        // q·q, k·k and q·k; then q·S and k·S.
        var between = vec4f();
        var along = vec4f();
{% for i in range(own) %}
        let q{{ i }} = head_quad(row, head % args.key_heads, quad{{ i }});
        let k{{ i }} = head_quad(row, args.key_heads + head % args.key_heads, quad{{ i }});
        between += vec4f(dot(q{{ i }}, q{{ i }}), dot(k{{ i }}, k{{ i }}), dot(q{{ i }}, k{{ i }}), 0.0);
        along += vec4f(dot(q{{ i }}, s{{ i }}), dot(k{{ i }}, s{{ i }}), 0.0, 0.0);
{% endfor %}
        between = team_sum(thread, between);
        let fade = {{ "1.0" if by_channel else "exp(rate * softplus(decay(row * args.heads + head)))" }};
        let unit = 1.0 / max(sqrt(between.xy), vec2f(args.epsilon));
        let recalled = team_sum(thread, along).xy * unit * fade;
        let v = qkv((row * (2u * args.key_heads + args.heads) + 2u * args.key_heads + head) * SIZE + column);
        let change = (v - recalled.y) * sigmoid(strength(row * args.heads + head)) * unit.y;
{% for i in range(own) %}
        s{{ i }} = s{{ i }} * fade + k{{ i }} * change;
{% endfor %}
        if lane == 0u && wanted < SIZE {
            let value = (recalled.x + between.z * unit.x * change) * inverseSqrt(f32(SIZE));
            set_result((row * args.heads + head) * SIZE + column, value);
        }
    }
{% for i in range(own) %}
    if held{{ i }} { set_state_words(kept + quad{{ i }}, bitcast<vec4u>(s{{ i }})); }
{% endfor %}
}

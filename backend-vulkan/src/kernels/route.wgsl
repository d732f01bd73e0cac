{# A workgroup chooses one row's experts. Each expert finds its own rank by counting those that beat it. #}
const EXPERTS = {{ experts }}u;
const COUNT = {{ count }}u;
const GROUPS = {{ groups }}u;
const SIZE = EXPERTS / GROUPS;

// An expert that cannot be chosen has 0.
var<workgroup> keys: array<u32, EXPERTS>;
var<workgroup> group_keys: array<u32, GROUPS>;

fn beats(key: u32, index: u32, other_key: u32, other: u32) -> u32 {
    return u32(key > other_key || (key == other_key && index < other));
}

// Before it is divided by anything.
fn share_of(logit: f32, peak: f32) -> f32 {
    return {{ {"softmax": "exp(logit - peak)", "sigmoid": "sigmoid(logit)", "softplus": "sqrt(softplus(logit))"}[rule] }};
}

fn score_of(row: u32, expert: u32, peak: f32) -> f32 {
    return share_of(x_at(row, expert), peak){% if biased %} + bias(expert){% endif %}{% if offset %} + offsets_at(row, expert){% endif %};
}

fn run(group: vec3u, thread: u32) {
    let row = group.x;
    var peak = LOWEST;
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        peak = max(peak, x_at(row, expert));
        keys[expert] = key_of({{ "score_of(row, expert, 0.0)" if rule != "softmax" else "x_at(row, expert)" }});
    }
    peak = team_max(thread, vec4f(peak)).x;
    workgroupBarrier();

{% if groups_used < groups %}
    if thread < GROUPS {
        var best = vec2f(LOWEST);
        for (var expert = thread * SIZE; expert < (thread + 1u) * SIZE; expert++) {
            let score = score_of(row, expert, peak);
            best = vec2f(max(best.x, score), max(best.y, min(best.x, score)));
        }
        group_keys[thread] = key_of(best.x + select(0.0, best.y, SIZE > 1u));
    }
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        var rank = 0u;
        for (var other = 0u; other < GROUPS; other++) {
            rank += beats(group_keys[other], other, group_keys[expert / SIZE], expert / SIZE);
        }
        if rank >= {{ groups_used }}u { keys[expert] = 0u; }
    }
    workgroupBarrier();
{% endif %}

    var ranks: array<u32, (EXPERTS + THREADS - 1u) / THREADS>;
    // Of all the experts, and of the chosen ones.
    var sums = vec2f();
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        let key = keys[expert];
        var rank = 0u;
        for (var first = 0u; first < EXPERTS && rank < COUNT; first += 8u) {
{% for i in range(8) %}
            rank += select(0u, beats(keys[min(first + {{ i }}u, EXPERTS - 1u)], first + {{ i }}u, key, expert), first + {{ i }}u < EXPERTS);
{% endfor %}
        }
        ranks[expert / THREADS] = rank;
        sums += share_of(x_at(row, expert), peak) * vec2f(1.0, f32(rank < COUNT));
    }
    let totals = team_sum(thread, sums.xyxy);
    let total = {{ "totals.y" if normalized else "1.0" if rule != "softmax" else "totals.x" }};
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        let rank = ranks[expert / THREADS];
        if rank < COUNT {
            let share = share_of(x_at(row, expert), peak) / total{% if gained %} * gains(expert){% endif %};
            set_result_pair(row * COUNT + rank, vec2u(expert, bitcast<u32>(share)));
        }
    }
}

// The MoE router's top-k, finding the experts' matrices, and sorting prefill's choices by expert.

// How many of the keys come before key `own`: the larger ones, and the equal ones with a lower number.
DEVICE u32 rank_of(Words keys, u32 count, u32 own) {
    const u32 key = keys[own];
    u32 rank = 0;
    UNROLL_8 for (u32 other = 0; other < count; ++other)
        rank += keys[other] > key || (keys[other] == key && other < own);
    return rank;
}

// The whole block chooses the experts of one token.
DEVICE void route_token(const Route &r, u32 token) {
    Shared shared;
    const Floats spare = shared.take<f32>(3 * BLOCK_WARPS);
    const Words group_keys = shared.take<u32>(MAX_GROUPS), keys = shared.take<u32>(r.experts);
    const Words chosen = shared.take<u32>(r.count);
    const Floats logits = r.logits + u64(token) * r.experts;

    f32 peak = LOWEST, total = 0.0f;
    for (u32 e = thread(); e < r.experts; e += THREADS) peak = larger(peak, logits[e]);
    peak = block_max(peak, spare);
    const auto share = [&](u32 e) {
        return r.rule == BY_SOFTMAX   ? exponential(logits[e] - peak)
               : r.rule == BY_SIGMOID ? sigmoid(logits[e])
                                      : square_root(softplus(logits[e]));
    };
    const auto score = [&](u32 e) {
        return share(e) + (r.bias ? r.bias[e] : 0.0f) +
               (r.offsets ? r.offsets[u64(token) * r.experts + e] : 0.0f);
    };
    // Weights rise with their logits, which still differ where the weights have rounded to one value.
    for (u32 e = thread(); e < r.experts; e += THREADS)
        keys[e] = ordered(r.bias || r.offsets ? score(e) : logits[e] + 0.0f);

    if (r.groups_used < r.groups) {
        const u32 size = r.experts / r.groups, group = thread();
        if (group < r.groups) {
            f32 best = LOWEST, second = size > 1 ? LOWEST : 0.0f;
            for (u32 e = group * size; e < (group + 1) * size; ++e) {
                const f32 own = score(e);
                second = larger(second, own < best ? own : best), best = larger(best, own);
            }
            group_keys[group] = ordered(best + second);
        }
        barrier();
        if (group < r.groups && rank_of(group_keys, r.groups, group) >= r.groups_used) {
            for (u32 e = group * size; e < (group + 1) * size; ++e) keys[e] = 0;
        }
    }
    barrier();

    for (u32 e = thread(); e < r.experts; e += THREADS) {
        const u32 rank = rank_of(keys, r.experts, e);
        if (rank < r.count) chosen[rank] = e;
        if (rank < r.count || !r.normalize) total += share(e);
    }
    total = block_sum(total, spare + BLOCK_WARPS);
    if (r.rule != BY_SOFTMAX && !r.normalize) total = 1.0f;
    for (u32 rank = thread(); rank < r.count; rank += THREADS) {
        const u32 e = chosen[rank];
        r.choices[u64(token) * r.count + rank] = {e, share(e) / total * (r.gains ? r.gains[e] : 1.0f)};
    }
}

DEVICE void route(const Route &r) {
    wait_for_inputs();
    route_token(r, block_x());
}

// The matrix of `expert`, or the only one. An expert that is in no slot has none.
DEVICE Bytes matrix_of(const MatMulArgs &p, const Projection &projection, u32 expert) {
    if (!p.choices) return projection.matrices;
    const u32 slot = expert < p.experts ? early(projection.slots + expert) : projection.slot_count;
    return slot < projection.slot_count ? projection.matrices + slot * projection.matrix_bytes : Bytes{};
}

// One block sorts the choices by expert, and cuts each expert's into batches. The batches left over are
// empty.
DEVICE void sort(const Sort &s) {
    wait_for_inputs();
    Shared shared;
    const Words used = shared.take<u32>(1), places = shared.take<u32>(s.experts);
    for (u32 e = thread(); e < s.experts; e += THREADS) places[e] = 0;
    barrier();
    for (u32 pair = thread(); pair < s.pairs; pair += THREADS) {
        const u32 expert = s.choices[pair].expert;
        if (expert < s.experts) atomic_add(places + expert, 1);
        else s.fault[0] = 1;
    }
    barrier();
    if (thread() == 0) {
        u32 start = 0, batch = 0;
        for (u32 e = 0; e < s.experts; ++e) {
            const u32 count = places[e];
            for (u32 done = 0; done < count; done += BATCH_TOKENS) {
                s.batches[batch++] = {e, start + done, min_u32(BATCH_TOKENS, count - done)};
            }
            places[e] = start, start += count;
        }
        used[0] = batch;
    }
    barrier();
    for (u32 batch = used[0] + thread(); batch < s.batch_count; batch += THREADS)
        s.batches[batch] = {0, 0, 0};
    for (u32 pair = thread(); pair < s.pairs; pair += THREADS) {
        const u32 expert = s.choices[pair].expert;
        if (expert < s.experts) s.order[atomic_add(places + expert, 1)] = pair;
    }
}

{#
What a token of an indexer chooses from, and how a launch divides that. An item is an entry or a block of them. The first
launch scores the parts of the context, and later ones merge their lists. The first in which a token has one part ends it.
#}
{% include "top_k.wgsl" %}

// The keys that a workgroup scores at once.
const ROUND = 2u * THREADS;

// A rank's goal is one of these, and where the list starts there.
const IN_PLACE = 0u;
const NEXT_LAUNCH = 1u;
const RESULT = 2u;

fn put_rank(goal: vec2u, place: u32, rank: vec2u) {
    if goal.x == IN_PLACE {
        set_ranks_pair(goal.y + place, rank);
    } else if goal.x == NEXT_LAUNCH {
        set_kept_pair(goal.y + place, rank);
    } else {
        set_result_word(goal.y + place, rank.y);
    }
}

struct Division {
    row: u32,
    // The entries that the token sees.
    seen: u32,
    // The items of this launch, those that a part takes, and the parts. There are none once the token is done.
    items: u32,
    share: u32,
    parts: u32,
    takes_all: bool,
    // Where the token's lists start.
    first_rank: u32,
}

fn division_of(group: vec3u) -> Division {
    let row = args.first_row + group.x;
    let seen = (token_at(row).position + 1u) / args.stride;
    var items = div_ceil(seen, args.size);
    // Candidates rise, so no later one names a block that is seen.
    if args.candidate_count > 0u { items = min(args.candidate_count, div_ceil(seen, args.candidate_block)) * args.candidate_block; }
    let takes_all = args.candidate_count == 0u && items <= args.count;
    var share = max(div_ceil(items, args.first_parts), select(div_ceil(ROUND, args.size), args.count, takes_all));
    var parts = max(div_ceil(items, share), 1u);
    for (var level = 1u; level <= args.level; level++) {
        items = select(0u, parts * min(share, args.count), parts > 1u);
        share = max(div_ceil(items, select(1u, args.second_parts, level == 1u)), 4u * args.count);
        parts = div_ceil(items, share);
    }
    return Division(row, seen, items, share, parts, takes_all, group.x * args.first_parts * args.room);
}

// Leaves the best of a part's ranks for the next launch, or as the result.
fn finish(thread: u32, whole: Division, part: u32, first: u32, len: u32) {
    let places = select(min(whole.share, args.count), args.count, whole.parts == 1u);
    let goal = select(vec2u(NEXT_LAUNCH, whole.first_rank + part * places), vec2u(RESULT, whole.row * args.count), whole.parts == 1u);
    let filled = keep(thread, first, len, goal).x;
    for (var place = filled + thread; place < places; place += THREADS) { put_rank(goal, place, vec2u(0u, NO_INDEX)); }
}

// The matvec kernel for decode, which is bound by reading the weights from VRAM.
//
// A block takes a tile of 16 rows at a time. Each thread has one row and every sixteenth unit of it, so a
// warp's loads are whole lines and its reads of the input are broadcasts. Weights are always on their way to
// registers: the first while the kernel before ends and the input is staged, and the next tile's while this
// one's sums are added up.
//
// Where rows are too short for sixteen slices, a block takes 2 or 4 tiles at once, each with some of its
// warps. `Place` and the launch then count those as one tile.

constexpr u32 SLICES = THREADS / TILE_ROWS;
constexpr u32 PREFETCH_BYTES = 40 << 10;

// A job is `TOKENS` tokens, or one choice of an expert, or all of a token's choices if they are mixed.
template <class Format, u32 TOKENS> struct MatVec {
    static constexpr u32 GROUPS = Format::VALUES / 32, CELL = TILE_ROWS * Format::BYTES;
    static constexpr u32 GROUP_BYTES = Format::QUANTIZED ? STAGED_LEVELS : STAGED_FLOATS;
    // How many units a thread has on their way at once, to keep enough bytes in flight.
    static constexpr u32 AHEAD = TOKENS > 1 || Format::BYTES > 80             ? 1
                                 : Format::VALUES > 128 || Format::BYTES > 40 ? 2
                                                                              : 4;

    // Several tokens never have experts, and need the registers.
    static constexpr bool ROUTED = TOKENS == 1;

    // Where a block is in its work. `first` is a panel's first unit, and `base` counts from there.
    struct Place {
        u32 job, tile, first, projection, base;
    };

    const MatMulArgs &p;
    // A mixed job reads its experts' rows as one long row, and their inputs, which lie end to end, as one
    // long input.
    u32 segments, units;
    Bytes staged;
    Floats squares;
    Unit<Format> held[AHEAD];
    // Zero for a unit that is past the panel's end.
    f32 weights[AHEAD];
    bool missing;

    // The slices of a row, and the rows that the block has at once.
    DEVICE u32 slices() const { return SLICES >> p.doublings; }
    DEVICE u32 height() const { return TILE_ROWS << p.doublings; }
    DEVICE u32 slice() const { return thread() / TILE_ROWS & (slices() - 1); }
    DEVICE u32 member_of(u32 warp) const { return (warp << p.doublings) / BLOCK_WARPS; }
    // Which tile of its target a member is.
    DEVICE u32 number_of(const Place &at, u32 member) const {
        return ((at.tile - target_at(at).first_tile) << p.doublings) + member;
    }

    DEVICE u32 segment_of(u32 unit) const { return ROUTED && p.mixed ? unit / p.units : 0; }
    DEVICE u32 panel_units(const Place &at) const { return min_u32(p.panel, units - at.first); }
    DEVICE const Target &target_at(const Place &at) const { return p.targets[target_of(p, at.tile)]; }

    DEVICE Choice choice(u32 job, u32 segment) const {
        if (!ROUTED || !p.choices) return {0, 1.0f};
        const Words found = cast<u32>(p.choices + (u64(job) * segments + segment));
        return {early_result(found), p.mixed ? float_of(early_result(found + 1)) : 1.0f};
    }

    // A tile past the end repeats the last.
    DEVICE Bytes tile_of(const Place &at, u32 member, u32 projection, u32 expert) const {
        const Target &target = target_at(at);
        const Bytes matrix = ROUTED ? matrix_of(p, target.projections[projection], expert)
                                    : target.projections[projection].matrices;
        const u32 number = min_u32(number_of(at, member), (target.rows - 1) / TILE_ROWS);
        return matrix ? matrix + u64(number) * p.units * CELL : matrix;
    }

    DEVICE Place after(Place at) const {
        if ((at.base += slices() * AHEAD) < panel_units(at)) return at;
        if (at.base = 0; ++at.projection < target_at(at).projection_count) return at;
        if (at.projection = 0; (at.first += p.panel) < units) return at;
        if (at.first = 0; (at.tile += blocks_x()) < p.tiles) return at;
        return {at.job + blocks_y(), block_x(), 0, 0, 0};
    }

    DEVICE void fetch(const Place &at) {
        UNROLL for (u32 i = 0; i < AHEAD; ++i) {
            const u32 index = at.base + i * slices() + slice(), unit = at.first + index;
            weights[i] = 0.0f;
            if (index >= panel_units(at)) continue;
            const u32 segment = segment_of(unit);
            const Choice chosen = choice(at.job, segment);
            const Bytes start = tile_of(at, member_of(thread() / WARP_SIZE), at.projection, chosen.expert);
            missing |= ROUTED && !start;
            if (!start) continue;
            weights[i] = chosen.weight;
            held[i].load(start, unit - segment * p.units, thread() % TILE_ROWS);
        }
    }

    // Asks for the weights that follow the first. A warp takes each projection of each expert of its own
    // tile.
    DEVICE void prefetch_tile(const Place &at) const {
        const u32 projections = target_at(at).projection_count, warps = BLOCK_WARPS >> p.doublings,
                  fetched = slices() * AHEAD;
        ROLLED for (u32 i = thread() / WARP_SIZE & (warps - 1); i < projections * segments; i += warps) {
            const u32 projection = i & (projections - 1), segment = i >> (projections - 1);
            const u32 begin =
                projection > 0 ? 0 : min_u32(p.units, fetched - min_u32(fetched, segment * p.units));
            const u32 end = min_u32(p.units, begin + (PREFETCH_BYTES / CELL >> p.doublings));
            if (begin >= end) continue;
            const Bytes start =
                tile_of(at, member_of(thread() / WARP_SIZE), projection, choice(at.job, segment).expert);
            if (start) prefetch<WARP_SIZE>(start + begin * CELL, (end - begin) * CELL);
        }
    }

    DEVICE void stage_panel(const Place &at) const {
        ROLLED for (u32 t = 0; t < TOKENS; ++t) {
            const u32 vector = at.job * TOKENS + t, length = p.columns * segments,
                      first = at.first * Format::VALUES;
            const u32 input = p.sharers == 1 ? vector : vector / p.sharers;
            const Panel panel = {p.x + (u64(input) * length + first), p.gains ? p.gains + first : p.gains,
                                 staged + t * p.panel * (GROUPS * GROUP_BYTES),
                                 panel_units(at) * Format::VALUES,
                                 TOKENS == 1 || vector < p.vectors ? length - first : 0};
            const f32 own = !Format::QUANTIZED ? panel.stage_floats()
                            : p.gains          ? panel.stage_levels<true>()
                                               : panel.stage_levels<false>();
            if (!p.normed) continue;
            const f32 sum = warp_sum(own);
            const Floats to = squares + (t * BLOCK_WARPS + thread() / WARP_SIZE);
            if (thread() % WARP_SIZE == 0) to[0] = at.first > 0 ? to[0] + sum : sum;
        }
    }

    // Adds the dot products of the units that are held.
    DEVICE void accumulate(const Place &at, f32 (&sums)[2][TOKENS]) const {
        UNROLL for (u32 i = 0; i < AHEAD; ++i) {
            if (weights[i] == 0.0f) continue;
            const u32 index = at.base + i * slices() + slice();
            f32 own[TOKENS] = {};
            UNROLL for (u32 g = 0; g < GROUPS; ++g) {
                const auto group = unpack(held[i], g);
                UNROLL for (u32 t = 0; t < TOKENS; ++t)
                    own[t] = dot(group, staged + ((t * p.panel + index) * GROUPS + g) * GROUP_BYTES, own[t]);
            }
            UNROLL for (u32 t = 0; t < TOKENS; ++t) {
                if (at.projection == 0) sums[0][t] += weights[i] * own[t];
                else sums[1][t] += weights[i] * own[t];
            }
        }
    }

    DEVICE f32 bias(const Place &at, u32 projection, u32 row) const {
        const Target &target = target_at(at);
        f32 sum = 0.0f;
        ROLLED for (u32 segment = 0; target.projections[projection].bias && segment < segments; ++segment) {
            const Choice chosen = choice(at.job, segment);
            sum += chosen.weight * bias_of(target, target.projections[projection],
                                           min_u32(chosen.expert, p.experts - 1), row);
        }
        return sum;
    }

    // The first threads each finish one result of a tile.
    DEVICE u32 token() const { return thread() / TILE_ROWS >> p.doublings; }
    DEVICE u32 row_of(const Place &at) const {
        return number_of(at, 0) * TILE_ROWS + (thread() & (height() - 1));
    }
    DEVICE bool finishes(const Place &at) const {
        return token() < TOKENS && row_of(at) < target_at(at).rows && at.job * TOKENS + token() < p.vectors;
    }
    DEVICE u64 result_of(const Place &at) const {
        return u64(at.job * TOKENS + token()) * target_at(at).rows + row_of(at);
    }

    DEVICE void finish_tile(const Place &at, f32 (&sums)[2][TOKENS], Floats parts, f32 residual) const {
        constexpr u32 PART = BLOCK_WARPS * TILE_ROWS;
        UNROLL for (u32 i = 0; i < 2 * TOKENS; ++i) {
            f32 &sum = sums[i / TOKENS][i % TOKENS];
            const f32 both = sum + neighbour(sum, TILE_ROWS);
            if (thread() % WARP_SIZE < TILE_ROWS)
                parts[i * PART + thread() / WARP_SIZE * TILE_ROWS + thread() % WARP_SIZE] = both;
            sum = 0.0f;
        }
        barrier();
        if (!finishes(at)) return;
        const u32 member = (thread() & (height() - 1)) / TILE_ROWS;
        const Floats own = parts + (token() * PART + thread() % TILE_ROWS);
        f32 value = 0.0f, gate = 0.0f, total = 0.0f;
        UNROLL for (u32 warp = 0; warp < BLOCK_WARPS; ++warp) {
            if (member_of(warp) == member)
                value += own[warp * TILE_ROWS], gate += own[TOKENS * PART + warp * TILE_ROWS];
            if (p.normed) total += squares[token() * BLOCK_WARPS + warp];
        }
        // The norm is a factor on the whole input, so it can wait until here.
        const f32 norm =
            p.normed ? inverse_root(total * reciprocal(f32(p.columns * segments)) + p.epsilon) : 1.0f;
        const Target &target = target_at(at);
        value = target.scale * norm * value + bias(at, 0, row_of(at)),
        gate = norm * gate + bias(at, 1, row_of(at));
        target.out[result_of(at)] = finish(target, residual, value, gate);
    }

    static DEVICE void run(const MatMulArgs &p) {
        // Tiles take turns with two sets of parts, so that each needs only one barrier.
        constexpr u32 PARTS = 2 * TOKENS * BLOCK_WARPS * TILE_ROWS;
        Shared shared;
        const Floats parts = shared.take<f32>(2 * PARTS), squares = shared.take<f32>(TOKENS * BLOCK_WARPS);
        const u32 segments = ROUTED && p.mixed ? p.count : 1;
        MatVec self = {p, segments, p.units * segments, shared.take<u8>(0), squares, {}, {}, false};
        Place at = {block_y(), block_x(), 0, 0, 0};
        if (block_x() == 0) {
            prefetch_floats(p.gains, p.columns);
            if (p.choices) prefetch_floats(cast<f32>(p.targets[0].projections[0].slots), p.experts);
        }
        if (!p.settled) wait_for_inputs();
        self.fetch(at);
        self.prefetch_tile(at);
        if (p.settled) wait_for_inputs();

        f32 sums[2][TOKENS] = {}, residual = 0.0f;
        ROLLED for (u32 round = 0;;) {
            if (at.projection == 0 && at.base == 0) {
                // An input that fits is staged once for all of the block's tiles.
                if (self.units > p.panel || at.tile == block_x()) {
                    if (round > 0 || at.first > 0) barrier();
                    self.stage_panel(at);
                    barrier();
                }
                if (at.first == 0 && self.token() < TOKENS) {
                    const Floats before = self.target_at(at).residual;
                    residual = before && self.finishes(at) ? before[self.result_of(at)] : 0.0f;
                }
            }
            self.accumulate(at, sums);
            const Place next = self.after(at);
            const bool more = next.job * TOKENS < p.vectors;
            if (more) self.fetch(next);
            if ((next.first | next.projection | next.base) == 0)
                self.finish_tile(at, sums, parts + round++ % 2 * PARTS, residual);
            if (!more) break;
            at = next;
        }
        if (self.missing) p.fault[0] = 1;
        if constexpr (Format::BYTES == F32::BYTES && TOKENS == 1) {
            if (p.route.choices && last_to_arrive(p.counters, blocks_x(), cast<u32>(parts)))
                route_token(p.route, 0);
        }
    }
};

// A block's top-k of a list of ranks. The list rises by number and keeps its order, so a tie goes to the
// lower number, and the result needs no sorting.

struct TopK {
    // A thread's ranks in each round of keeping.
    static constexpr u32 RUN = 4;
    static_assert(THREADS == 256, "a thread counts each value of a byte");

    Words bins, sums, found;
    // After `keep`, no later rank with this key or a lower one can be among the best.
    u32 least = 0;

    DEVICE explicit TopK(Shared &shared)
        : bins(shared.take<u32>(THREADS)), sums(shared.take<u32>(BLOCK_WARPS)), found(shared.take<u32>(2)) {}

    // The sum of `value` over the threads before this one. `total` becomes that over all.
    DEVICE u32 prefix_sum(u32 value, u32 &total) const {
        u32 before = 0;
        UNROLL for (u32 mask = 1; mask < WARP_SIZE; mask *= 2) {
            const u32 other = shuffle_xor(value, mask);
            before += thread() & mask ? other : 0, value += other;
        }
        if (thread() % WARP_SIZE == 0) sums[thread() / WARP_SIZE] = value;
        barrier();
        total = 0;
        UNROLL for (u32 warp = 0; warp < BLOCK_WARPS; ++warp)
            before += warp < thread() / WARP_SIZE ? sums[warp] : 0, total += sums[warp];
        barrier();
        return before;
    }

    // Radix select: finds the key of the `count`th best a byte at a time. Returns how many with that key are
    // among the best.
    DEVICE u32 find_least(Ranks from, u32 len, u32 count) {
        least = 0;
        ROLLED for (u32 shift = 24; len > count && shift < 32; shift -= 8) {
            bins[thread()] = 0;
            barrier();
            UNROLL_8 for (u32 i = thread(); i < len; i += THREADS) {
                const u32 key = from[i].key;
                if ((key ^ least) >> shift < 256) atomic_add(bins + (key >> shift & 255), 1);
            }
            barrier();
            u32 total;
            const u32 byte = 255 - thread(), own = bins[byte], above = prefix_sum(own, total);
            if (above < count && count <= above + own) found[0] = byte, found[1] = count - above;
            barrier();
            least |= found[0] << shift, count = found[1];
        }
        return least == 0 ? 0 : count;
    }

    // Calls `write` with the place and the rank of each of the best, and returns how many there are. It may
    // write to `from`.
    template <class Write> DEVICE u32 keep(Ranks from, u32 len, u32 count, Write write) {
        barrier();
        const u32 ties = find_least(from, len, count);
        u32 above = 0, equal = 0;
        ROLLED for (u32 base = 0; base < len; base += RUN * THREADS) {
            Rank own[RUN] = {};
            // Both counts go through one sum, in 16 bits each.
            u32 counts = 0, totals;
            const auto counted = [&](u32 i) {
                return u32(own[i].key > least) | u32(own[i].key == least) << 16;
            };
            UNROLL for (u32 i = 0; i < RUN; ++i) {
                const u32 at = base + RUN * thread() + i;
                if (at < len) own[i] = from[at];
                counts += counted(i);
            }
            counts = prefix_sum(counts, totals);
            UNROLL for (u32 i = 0; i < RUN; ++i) {
                const u32 tied = equal + (counts >> 16);
                if (own[i].key > least || (own[i].key == least && tied < ties))
                    write(above + (counts & 0xffff) + min_u32(tied, ties), own[i]);
                counts += counted(i);
            }
            above += totals & 0xffff, equal += totals >> 16;
        }
        return above + min_u32(equal, ties);
    }
};

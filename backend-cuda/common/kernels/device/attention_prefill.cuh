// Prefill attention on NVIDIA's tensor cores, for heads of `HEAD` values.
//
// Each warp keeps 16 rows in registers: their queries, their scores and their results. A tile of scores lies
// there just as the next matmul wants it. Only the keys and the values go through shared memory, where the
// next ones arrive while these are used. It has no position bias.

#ifdef HAS_MMA
template <u32 HEAD> struct PrefillAttention {
    static constexpr u32 PAGES = HEAD > 128 ? 1 : 2, KEYS = PAGES * PAGE, TILES = KEYS / 16;
    static constexpr u32 STRIDE = HEAD + 8, STAGE = 2 * KEYS * STRIDE;

    // Starts bringing the page that begins at `base`. What is not seen becomes zeros.
    static DEVICE void fetch(const Page &page, const Queries &rows, u32 base, F16s staged) {
        const u32 from = max_u32(rows.begin, base) - base, to = max_u32(rows.end, base) - base,
                  position = thread() / 8;
        if (page.cache.bits != 16 || page.cache.variant)
            return stage_page(page, from, to, staged, STRIDE, HEAD);
        const bool seen = position >= from && position < to;
        const Ptr<Chunk> out = cast<Chunk>(staged + position * STRIDE) + thread() % 8;
        const Ptr<Chunk> in = cast<Chunk>(page.start) + (position * HEAD / 8 + thread() % 8);
        UNROLL for (u32 j = 0; j < HEAD / 8; j += 8) {
            start_copy(out + j, in + j, seen);
            if (!seen) out[j] = {};
        }
    }

    static DEVICE void run(const Attend &a) {
        const Queries rows(a);
        if (rows.count == 0) return;
        u32 pages[PAGES];
        const auto find_pages = [&](u32 base) {
            UNROLL for (u32 i = 0; i < PAGES; ++i)
                pages[i] = rows.page_of(min_u32(base + i * PAGE, rows.end - 1));
        };
        const auto fetch_step = [&](u32 base, u32 stage) {
            UNROLL for (u32 i = 0; i < PAGES; ++i) {
                const F16s to = cast<u16>(shared_memory()) + (stage + i * PAGE * STRIDE);
                fetch(Page(a.keys, pages[i], block_y()), rows, base + i * PAGE, to);
                fetch(Page(a.values, pages[i], block_y()), rows, base + i * PAGE, to + KEYS * STRIDE);
            }
            end_copies();
            find_pages(base + KEYS);
        };
        const u32 origin = rows.begin / PAGE * PAGE;
        find_pages(origin);
        wait_for_inputs();
        fetch_step(origin, 0);

        // A lane has two rows, and shares each one's softmax with three others.
        const u32 top = thread() / WARP_SIZE * 16 + Mma::row(0);
        Mma::Tile q[HEAD / 16];
        u32 earliest[2], latest[2];
        f32 peak[2], total[2], sums[HEAD / 16][8] = {};
        UNROLL for (u32 h = 0; h < 2; ++h) {
            const u32 row = top + 8 * h;
            const auto from = cast<Vector<f32, 2>>(a.q + rows.vector_of(row) * HEAD) + thread() % 4;
            UNROLL for (u32 i = 0; i < HEAD / 8; ++i) {
                const Vector<f32, 2> two = from[4 * i];
                q[i / 2].words[i % 2 * 2 + h] = query_f16x2(two.at[0], two.at[1]);
            }
            earliest[h] = rows.earliest(row), latest[h] = rows.latest(row);
            peak[h] = a.sinks ? rows.sink(row) : LOWEST;
            total[h] = a.sinks && thread() % 4 == 0 ? 1.0f : 0.0f;
        }

        ROLLED for (u32 base = origin, stage = 0; base < rows.end; base += KEYS, stage = STAGE - stage) {
            wait_for_copies<0>();
            barrier();
            if (base + KEYS < rows.end) fetch_step(base + KEYS, STAGE - stage);
            if (thread() / WARP_SIZE * 16 >= rows.count) continue;
            const F16s keys = cast<u16>(shared_memory()) + stage, values = keys + KEYS * STRIDE;
            f32 scores[TILES][8] = {};
            UNROLL for (u32 k = 0; k < HEAD / 16; ++k) {
                UNROLL for (u32 t = 0; t < TILES; ++t)
                    Mma::multiply(scores[t], q[k], Mma::load_right(keys + 16 * (t * STRIDE + k), STRIDE));
            }
            if (a.cap > 0.0f) {
                UNROLL for (u32 i = 0; i < 8 * TILES; ++i)
                    scores[i / 8][i % 8] = rows.capped(scores[i / 8][i % 8]);
            } else {
                UNROLL for (u32 i = 0; i < 8 * TILES; ++i)
                    scores[i / 8][i % 8] *= a.scale * LOG2_E;
            }
            if (base < max_u32(earliest[0], earliest[1]) || base + KEYS - 1 > min_u32(latest[0], latest[1])) {
                UNROLL for (u32 i = 0; i < 8 * TILES; ++i) {
                    const u32 position = base + i / 8 * 16 + Mma::column(i % 8), h = i / 2 % 2;
                    // This is below every peak, so its probability is zero.
                    if (position < earliest[h] || position > latest[h])
                        scores[i / 8][i % 8] = -float_of(0x7f800000u);
                }
            }
            f32 highest[2] = {peak[0], peak[1]}, kept[2];
            UNROLL for (u32 i = 0; i < 8 * TILES; ++i)
                highest[i / 2 % 2] = larger(highest[i / 2 % 2], scores[i / 8][i % 8]);
            UNROLL for (u32 h = 0; h < 2; ++h) {
                highest[h] = warp_max<4>(highest[h]), kept[h] = power_of_two(peak[h] - highest[h]);
                peak[h] = highest[h], total[h] *= kept[h];
            }
            UNROLL for (u32 i = 0; i < HEAD / 2; ++i)
                sums[i / 8][i % 8] *= kept[i / 2 % 2];
            UNROLL for (u32 t = 0; t < TILES; ++t) {
                Mma::Tile probs;
                UNROLL for (u32 i = 0; i < 4; ++i) {
                    const f32 low = power_of_two(scores[t][2 * i] - peak[i % 2]),
                              high = power_of_two(scores[t][2 * i + 1] - peak[i % 2]);
                    total[i % 2] += low + high, probs.words[i] = to_f16x2(low, high);
                }
                UNROLL for (u32 j = 0; j < HEAD / 16; ++j)
                    Mma::multiply(sums[j], probs,
                                  Mma::load_transposed(values + 16 * (t * STRIDE + j), STRIDE));
            }
        }

        UNROLL for (u32 h = 0; h < 2; ++h) {
            const f32 factor = reciprocal(warp_sum<4>(total[h]));
            if (top + 8 * h >= rows.count) continue;
            const auto out = cast<Vector<f32, 2>>(a.out + rows.vector_of(top + 8 * h) * HEAD) + thread() % 4;
            UNROLL for (u32 i = 0; i < HEAD / 8; ++i) {
                const f32 *const two = sums[i / 2] + i % 2 * 4 + 2 * h;
                out[4 * i] = {{two[0] * factor, two[1] * factor}};
            }
        }
    }
};
#endif

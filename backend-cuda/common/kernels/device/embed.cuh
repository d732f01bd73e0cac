// Looking tokens up in a table that is tiled like a matrix.

// One thread decodes one unit of a token's row.
template <class Format> DEVICE void embed(const Embed &e) {
    wait_for_inputs();
    const u32 unit = block_y() * THREADS + thread(), row = e.tokens[block_x()].id;
    if (unit >= e.units) return;
    Unit<Format> held;
    held.load(e.table + u64(row / TILE_ROWS) * e.units * (TILE_ROWS * Format::BYTES), unit, row % TILE_ROWS);
    UNROLL for (u32 g = 0; g < Format::VALUES / 32; ++g) {
        const auto group = unpack(held, g);
        const u32 first = unit * Format::VALUES + 32 * g;
        const Floats out = e.out + (u64(block_x()) * e.columns + first);
        UNROLL for (u32 i = 0; i < 32; i += 4) {
            Float4 four;
            UNROLL for (u32 j = 0; j < 4; ++j)
                four.at[j] = group.value(i + j) * e.scale;
            if constexpr (Format::QUANTIZED) {
                if (first < e.columns) cast<Float4>(out + i)[0] = four;
            } else {
                UNROLL for (u32 j = 0; j < 4; ++j) {
                    if (first + i + j < e.columns) out[i + j] = four.at[j];
                }
            }
        }
    }
}

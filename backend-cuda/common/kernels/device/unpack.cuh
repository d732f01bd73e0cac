// One routine for each encoding, which every kernel that reads weights shares.
//
// A thread holds a unit: 64, 128 or 256 consecutive values of one row. Its blocks lie end to end as the file
// has them, except that the scales which start a block have moved behind the last one. `unpack` gives group
// `g` of 32 values. Its callers unroll over `g`, so every offset is a constant and the unit stays in
// registers.

template <class Format> struct Unit {
    static constexpr u32 CHUNKS = Format::BYTES / 16, TAIL = Format::BYTES % 16;
    u32 words[Format::BYTES / 4 + 1];

    // In a tile, each 16 bytes of a unit lie beside the same 16 of the other rows, and so does what is left
    // over.
    DEVICE void load(Bytes tile, u32 unit, u32 row) {
        const Bytes start = tile + unit * (TILE_ROWS * Format::BYTES);
        UNROLL for (u32 c = 0; c < CHUNKS; ++c) {
            const Chunk chunk = early(cast<Chunk>(start) + (c * TILE_ROWS + row));
            UNROLL for (u32 i = 0; i < 4; ++i)
                words[4 * c + i] = chunk.at[i];
        }
        const Bytes tail = start + (CHUNKS * TILE_ROWS * 16 + row * TAIL);
        UNROLL for (u32 at = 0; at != (TAIL + 3) / 4 * 4; at += 4) {
            u32 &to = words[4 * CHUNKS + at / 4];
            if (TAIL % 4 == 0) {
                to = early(cast<u32>(tail + at));
            } else {
                to = early(cast<u16>(tail + at));
                if (at + 2 != TAIL) to |= u32(early(cast<u16>(tail + at) + 1)) << 16;
            }
        }
    }

    // The `count` bits, fewer than 32, that start `from` bits after byte `at`.
    DEVICE u32 field(u32 at, u32 from, u32 count) const {
        const u32 index = (8 * at + from) / 32, shift = (8 * at + from) % 32;
        const u32 rest = shift + count > 32 ? words[index + 1] << (32 - shift) : 0;
        return (words[index] >> shift | rest) & ((1u << count) - 1);
    }

    DEVICE u32 word(u32 at) const {
        return at % 4 == 0 ? words[at / 4] : field(at, 0, 16) | field(at, 16, 16) << 16;
    }
    DEVICE u32 byte(u32 at) const { return field(at, 0, 8); }
    DEVICE f32 f16(u32 at) const { return from_f16(field(at, 0, 16)); }
};

// 32 signed bytes. A value is `scale * level - offset`, with a scale and an offset for each 16.
// Unless `SPLIT`, both halves have the same ones. With `OFFSET` no level is negative, and without it the
// offsets are zero. With a `ZERO` point, each offset is that many times its scale.
template <bool IS_SPLIT, bool HAS_OFFSET, u32 ZERO_POINT = 0> struct Levels {
    static constexpr bool SPLIT = IS_SPLIT, OFFSET = HAS_OFFSET;
    static constexpr u32 ZERO = ZERO_POINT;
    u32 words[8];
    f32 scale[2], offset[2];

    DEVICE void set(u32 part, f32 its_scale, f32 its_offset = 0.0f) {
        scale[part] = its_scale, offset[part] = ZERO ? f32(ZERO) * its_scale : its_offset;
    }

    DEVICE void set_both(f32 their_scale, f32 their_offset = 0.0f) {
        set(0, their_scale, their_offset), set(1, their_scale, their_offset);
    }

    DEVICE f32 value(u32 i) const {
        const f32 level = byte_as_float(words[i / 4], i % 4);
        return OFFSET ? multiply_add(level, scale[i / 16], -offset[i / 16]) : level * scale[i / 16];
    }

    // Values `2 * i` and the next as f16, from a scale and an offset that are rounded to f16.
    DEVICE u32 f16x2(u32 i) const {
        const u32 part = SPLIT ? i / 8 : 0;
        return multiply_add_f16x2(bytes_as_f16x2<!OFFSET>(words[i / 2], i % 2),
                                  to_f16x2(scale[part], scale[part]),
                                  OFFSET ? to_f16x2(-offset[part], -offset[part]) : 0);
    }
};

using Scaled = Levels<false, false>;
using Shifted = Levels<false, true>;
using SplitScaled = Levels<true, false>;
using SplitShifted = Levels<true, true>;
template <u32 ZERO> using Centred = Levels<false, true, ZERO>;
template <u32 ZERO> using SplitCentred = Levels<true, true, ZERO>;

struct Values {
    f32 at[32];
    DEVICE f32 value(u32 i) const { return at[i]; }
    DEVICE u32 f16x2(u32 i) const { return to_f16x2(at[2 * i], at[2 * i + 1]); }
};

// 32 values in f16.
struct Halves {
    u32 pairs[16];
    DEVICE f32 value(u32 i) const { return from_f16(pairs[i / 2] >> i % 2 * 16); }
    DEVICE u32 f16x2(u32 i) const { return pairs[i]; }
};

constexpr u32 ONES = 0x01010101u;

// From each byte, the `count` bits that start at bit `from`.
DEVICE u32 planes(u32 word, u32 from, u32 count) { return word >> from & ONES * ((1u << count) - 1); }

// The low four bits, each as the low bit of a byte.
DEVICE u32 spread(u32 bits) { return (bits & 15) * 0x00204081u & ONES; }

// The levels of four codes: their low three bits are in `codes`, and their fourth is the low bit in `high`.
template <class Format> DEVICE u32 look_up(u32 codes, u32 high) {
    const u32 mask = high * 255;
    return (pick_bytes(Format::LEVELS_0, Format::LEVELS_1, codes) & ~mask) |
           (pick_bytes(Format::LEVELS_2, Format::LEVELS_3, codes) & mask);
}

template <class Format> DEVICE u32 look_up_nibbles(u32 word, u32 from) {
    return look_up<Format>(planes(word, from, 3), planes(word, from + 3, 1));
}

DEVICE Values unpack(const Unit<F32> &u, u32 g) {
    Values r;
    UNROLL for (u32 i = 0; i < 32; ++i)
        r.at[i] = float_of(u.word(128 * g + 4 * i));
    return r;
}

DEVICE Values unpack(const Unit<F16> &u, u32 g) {
    Values r;
    UNROLL for (u32 i = 0; i < 32; ++i)
        r.at[i] = u.f16(64 * g + 2 * i);
    return r;
}

DEVICE Values unpack(const Unit<BF16> &u, u32 g) {
    Values r;
    UNROLL for (u32 i = 0; i < 32; ++i)
        r.at[i] = float_of(u.field(64 * g + 2 * i, 0, 16) << 16);
    return r;
}

// The same fields in an f16 stand for a 256th as much.
DEVICE Halves unpack(const Unit<F8_E4M3> &u, u32 g) {
    constexpr u32 TIMES_256 = 0x5c005c00u;
    Halves r;
    UNROLL for (u32 i = 0; i < 16; ++i) {
        const u32 high = pick_bytes(u.word(32 * g + i / 2 * 4), 0, 0x01040004u + i % 2 * 0x02000200u);
        r.pairs[i] = multiply_add_f16x2((high & 0x80008000u) | (high >> 1 & 0x3f803f80u), TIMES_256, 0);
    }
    return r;
}

DEVICE Scaled unpack(const Unit<Q8_0> &u, u32 g) {
    Scaled r;
    UNROLL for (u32 i = 0; i < 8; ++i)
        r.words[i] = u.word(32 * g + 4 * i);
    r.set_both(u.f16(64 + 2 * g));
    return r;
}

// 16 bytes whose low nibbles come first, with a fifth bit for each value.
template <class Group, class Format>
DEVICE Group small_block(const Unit<Format> &u, u32 g, u32 fifth, f32 scale, f32 offset = 0.0f) {
    Group r;
    UNROLL for (u32 i = 0; i < 8; ++i) {
        r.words[i] = planes(u.word(16 * g + i % 4 * 4), i / 4 * 4, 4) | spread(fifth >> 4 * i) << 4;
    }
    r.set_both(scale, offset);
    return r;
}

DEVICE Centred<8> unpack(const Unit<Q4_0> &u, u32 g) {
    return small_block<Centred<8>>(u, g, 0, u.f16(32 + 2 * g));
}

DEVICE Shifted unpack(const Unit<Q4_1> &u, u32 g) {
    return small_block<Shifted>(u, g, 0, u.f16(32 + 4 * g), -u.f16(34 + 4 * g));
}

DEVICE Centred<16> unpack(const Unit<Q5_0> &u, u32 g) {
    return small_block<Centred<16>>(u, g, u.word(34 + 6 * g), u.f16(32 + 6 * g));
}

DEVICE Shifted unpack(const Unit<Q5_1> &u, u32 g) {
    return small_block<Shifted>(u, g, u.word(36 + 8 * g), u.f16(32 + 8 * g), -u.f16(34 + 8 * g));
}

// Word `i` of a group's two-bit levels, where each 32 bytes from `at` hold four groups.
template <class Format> DEVICE u32 two_bits(const Unit<Format> &u, u32 at, u32 g, u32 i) {
    return planes(u.word(at + g / 4 * 32 + 4 * i), g % 4 * 2, 2);
}

DEVICE SplitShifted unpack(const Unit<Q2_K> &u, u32 g) {
    SplitShifted r;
    UNROLL for (u32 i = 0; i < 8; ++i)
        r.words[i] = two_bits(u, 16, g, i);
    UNROLL for (u32 h = 0; h < 2; ++h) {
        r.set(h, u.f16(80) * f32(u.field(2 * g + h, 0, 4)), u.f16(82) * f32(u.field(2 * g + h, 4, 4)));
    }
    return r;
}

DEVICE SplitCentred<4> unpack(const Unit<Q3_K> &u, u32 g) {
    SplitCentred<4> r;
    UNROLL for (u32 i = 0; i < 8; ++i)
        r.words[i] = two_bits(u, 32, g, i) | planes(u.word(4 * i), g, 1) << 2;
    UNROLL for (u32 h = 0; h < 2; ++h) {
        const u32 s = 2 * g + h;
        const u32 bits = u.field(96 + s % 8, s / 8 * 4, 4) | u.field(104 + s % 4, s / 4 * 2, 2) << 4;
        r.set(h, u.f16(108) * (f32(bits) - 32.0f));
    }
    return r;
}

// The head that Q4_K and Q5_K share, and their low four bits from byte `at`.
template <class Format> DEVICE Shifted affine(const Unit<Format> &u, u32 at, u32 g) {
    Shifted r;
    UNROLL for (u32 i = 0; i < 8; ++i)
        r.words[i] = planes(u.word(at + g / 2 * 32 + 4 * i), g % 2 * 4, 4);
    const u32 scales =
        g < 4 ? planes(u.word(4), 0, 6) : planes(u.word(12), 0, 4) | planes(u.word(4), 6, 2) << 4;
    const u32 offsets =
        g < 4 ? planes(u.word(8), 0, 6) : planes(u.word(12), 4, 4) | planes(u.word(8), 6, 2) << 4;
    r.set_both(u.f16(0) * byte_as_float(scales, g % 4), u.f16(2) * byte_as_float(offsets, g % 4));
    return r;
}

DEVICE Shifted unpack(const Unit<Q4_K> &u, u32 g) { return affine(u, 16, g); }

DEVICE Shifted unpack(const Unit<Q5_K> &u, u32 g) {
    Shifted r = affine(u, 48, g);
    UNROLL for (u32 i = 0; i < 8; ++i)
        r.words[i] |= planes(u.word(16 + 4 * i), g, 1) << 4;
    return r;
}

DEVICE SplitCentred<32> unpack(const Unit<Q6_K> &u, u32 g) {
    SplitCentred<32> r;
    UNROLL for (u32 i = 0; i < 8; ++i) {
        r.words[i] =
            planes(u.word(g / 4 * 64 + g % 2 * 32 + 4 * i), g % 4 / 2 * 4, 4) | two_bits(u, 128, g, i) << 4;
    }
    UNROLL for (u32 h = 0; h < 2; ++h)
        r.set(h, u.f16(208) * byte_as_float(u.word(192 + g / 2 * 4), g % 2 * 2 + h));
    return r;
}

DEVICE Centred<1> unpack(const Unit<TQ2_0> &u, u32 g) {
    Centred<1> r;
    UNROLL for (u32 i = 0; i < 8; ++i)
        r.words[i] = two_bits(u, 0, g, i);
    r.set_both(u.f16(64));
    return r;
}

// Q1_0 and Q2_0 are transposed as they load: byte `j` holds values `j`, `j + 16` and so on. A lone bit stands
// for a level of 0 or 2.
template <u32 BITS, class Format> DEVICE Centred<1> transposed(const Unit<Format> &u, u32 g) {
    Centred<1> r;
    UNROLL for (u32 i = 0; i < 8; ++i)
        r.words[i] = planes(u.word(i % 4 * 4), (2 * g + i / 4) * BITS, BITS) << (2 - BITS);
    r.set_both(u.f16(16));
    return r;
}

DEVICE Centred<1> unpack(const Unit<Q1_0> &u, u32 g) { return transposed<1>(u, g); }
DEVICE Centred<1> unpack(const Unit<Q2_0> &u, u32 g) { return transposed<2>(u, g); }

// Digit `place` in base three of each byte, which is a fraction of 256.
DEVICE u32 ternary_digits(u32 word, u32 place) {
    const u32 power = place == 0   ? 1
                      : place == 1 ? 3
                      : place == 2 ? 9
                      : place == 3 ? 27
                                   : 81,
              even = 0x00ff00ffu;
    return (((word & even) * power & even) * 3 >> 8 & even) |
           (((word >> 8 & even) * power & even) * 3 & ~even);
}

DEVICE Centred<1> unpack(const Unit<TQ1_0> &u, u32 g) {
    Centred<1> r;
    UNROLL for (u32 i = 0; i < 8; ++i) {
        const u32 n = 8 * g + i;
        r.words[i] = n < 40   ? ternary_digits(u.word(4 * i), g)
                     : n < 60 ? ternary_digits(u.word(32 + n % 4 * 4), (n - 40) / 4)
                              : ternary_digits(u.word(48), n - 60);
    }
    r.set_both(u.f16(52));
    return r;
}

// 16 bytes of codes whose low nibbles come first.
template <class Format> DEVICE Scaled coded(const Unit<Format> &u, u32 g, f32 scale) {
    Scaled r;
    UNROLL for (u32 i = 0; i < 8; ++i)
        r.words[i] = look_up_nibbles<Format>(u.word(16 * g + i % 4 * 4), i / 4 * 4);
    r.set_both(scale);
    return r;
}

DEVICE Scaled unpack(const Unit<IQ4_NL> &u, u32 g) { return coded(u, g, u.f16(32 + 2 * g)); }

DEVICE Scaled unpack(const Unit<IQ4_XS> &u, u32 g) {
    return coded(u, g, u.f16(128) * (f32(u.field(132, 4 * g, 4) | u.field(130, 2 * g, 2) << 4) - 32.0f));
}

// The levels are doubled, so the power of two is halved.
DEVICE Scaled unpack(const Unit<MXFP4> &u, u32 g) {
    const u32 exponent = u.byte(32 + g);
    return coded(u, g, float_of(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23));
}

DEVICE SplitScaled unpack(const Unit<NVFP4> &u, u32 g) {
    SplitScaled r;
    UNROLL for (u32 i = 0; i < 8; ++i) {
        r.words[i] = look_up_nibbles<NVFP4>(u.word(16 * g + i / 4 * 8 + i % 2 * 4), i / 2 % 2 * 4);
    }
    UNROLL for (u32 h = 0; h < 2; ++h) {
        const u32 bits = u.byte(32 + 2 * g + h);
        r.set(h, from_f16(bits == 0x7f ? 0 : (bits & 0x7f) << 7) * 128.0f);
    }
    return r;
}

DEVICE f32 odd(u32 scale) { return f32(2 * scale + 1); }

// Seven signs, and the eighth that makes the number of negative values even.
DEVICE u32 even_signs(u32 seven) { return seven | (count_ones(seven) & 1) << 7; }

// The levels of a grid's point of four values, each with a flag as the fourth bit of its code.
template <class Format> DEVICE u32 four_of(u32 point, u32 flags) {
    return look_up<Format>(planes(Format::point(point), 0, 3), spread(flags));
}

template <class Format> DEVICE void eight_of(u32 *to, u32 point, u32 flags) {
    const u32 codes = Format::point(point);
    to[0] = look_up<Format>(planes(codes, 0, 3), spread(flags));
    to[1] = look_up<Format>(planes(codes, 4, 3), spread(flags >> 4));
}

DEVICE Scaled unpack(const Unit<IQ3_S> &u, u32 g) {
    Scaled r;
    UNROLL for (u32 i = 0; i < 8; ++i) {
        const u32 n = 8 * g + i;
        r.words[i] = four_of<IQ3_S>(u.byte(n) | u.field(64, n, 1) << 8, u.field(72, 4 * n, 4));
    }
    r.set_both(u.f16(108) * odd(u.field(104, 4 * g, 4)));
    return r;
}

DEVICE Scaled unpack(const Unit<IQ3_XXS> &u, u32 g) {
    Scaled r;
    UNROLL for (u32 i = 0; i < 8; ++i) {
        r.words[i] =
            four_of<IQ3_XXS>(u.byte(8 * g + i), even_signs(u.field(64 + 4 * g, i / 2 * 7, 7)) >> i % 2 * 4);
    }
    r.set_both(u.f16(96) * 0.25f * odd(u.field(64 + 4 * g, 28, 4)));
    return r;
}

DEVICE SplitScaled unpack(const Unit<IQ2_S> &u, u32 g) {
    SplitScaled r;
    UNROLL for (u32 i = 0; i < 4; ++i) {
        const u32 n = 4 * g + i;
        eight_of<IQ2_S>(r.words + 2 * i, u.byte(n) | u.field(64, 2 * n, 2) << 8, u.byte(32 + n));
    }
    UNROLL for (u32 h = 0; h < 2; ++h)
        r.set(h, u.f16(80) * 0.125f * odd(u.field(72 + g, 4 * h, 4)));
    return r;
}

DEVICE SplitScaled unpack(const Unit<IQ2_XS> &u, u32 g) {
    SplitScaled r;
    UNROLL for (u32 i = 0; i < 4; ++i) {
        eight_of<IQ2_XS>(r.words + 2 * i, u.field(8 * g + 2 * i, 0, 9),
                         even_signs(u.field(8 * g + 2 * i, 9, 7)));
    }
    UNROLL for (u32 h = 0; h < 2; ++h)
        r.set(h, u.f16(72) * 0.125f * odd(u.field(64 + g, 4 * h, 4)));
    return r;
}

DEVICE Scaled unpack(const Unit<IQ2_XXS> &u, u32 g) {
    Scaled r;
    UNROLL for (u32 i = 0; i < 4; ++i) {
        eight_of<IQ2_XXS>(r.words + 2 * i, u.byte(8 * g + i), even_signs(u.field(8 * g + 4, 7 * i, 7)));
    }
    r.set_both(u.f16(64) * 0.125f * odd(u.field(8 * g + 4, 28, 4)));
    return r;
}

DEVICE Scaled unpack(const Unit<IQ1_S> &u, u32 g) {
    Scaled r;
    UNROLL for (u32 i = 0; i < 4; ++i) {
        const u32 point = u.byte(4 * g + i) | u.field(32 + 2 * g, 3 * i, 3) << 8;
        eight_of<IQ1_S>(r.words + 2 * i, point, u.field(32 + 2 * g, 15, 1) * 255);
    }
    r.set_both(u.f16(48) * 0.125f * odd(u.field(32 + 2 * g, 12, 3)));
    return r;
}

DEVICE SplitScaled unpack(const Unit<IQ1_M> &u, u32 g) {
    SplitScaled r;
    u32 unit = 0;
    UNROLL for (u32 i = 0; i < 4; ++i) {
        const u32 n = 4 * g + i;
        eight_of<IQ1_M>(r.words + 2 * i, u.byte(n) | u.field(32, 4 * n, 3) << 8,
                        u.field(32, 4 * n + 3, 1) * 255);
        unit |= u.field(48 + 2 * i, 12, 4) << 4 * i;
    }
    UNROLL for (u32 h = 0; h < 2; ++h) {
        r.set(h, from_f16(unit) * 0.125f * odd(u.field(48 + g / 2 * 2, (g % 2 * 2 + h) * 3, 3)));
    }
    return r;
}

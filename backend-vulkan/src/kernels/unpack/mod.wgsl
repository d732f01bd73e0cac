{#
For each name `w` in `weights`: `w_fetch(base, row, unit)` reads 32 columns of one row of the matrix at `base`, `unpack`
makes a unit of that, and `w_quad0` to `w_quad7` give it as floats. `layout.rs` says what each encoding's planes hold.

Where a unit takes one item from each plane, `reads` has each item's bits, and whether it is the unit's own (`n`) or
its block's. Fetching then only loads, so a kernel can work while it waits.
#}
{% set reads = {
    "F16": [[128, "n"]] * 4, "BF16": [[128, "n"]] * 4, "F8_E4M3": [[128, "n"]] * 2,
    "Q8_0": [[128, "n"], [128, "n"], [16, "n"]],
    "Q4_0": [[128, "n"], [16, "n"]],
    "Q4_1": [[128, "n"], [32, "n"]],
    "Q5_0": [[128, "n"], [32, "n"], [16, "n"]],
    "Q5_1": [[128, "n"], [32, "n"], [32, "n"]],
    "Q2_K": [[64, "n"], [16, "n"], [32, "block"]],
    "Q4_K": [[128, "n"], [128, "block"]],
    "Q5_K": [[128, "n"], [32, "n"], [128, "block"]],
    "Q6_K": [[128, "n"], [64, "n"], [16, "n"], [16, "block"]],
    "IQ4_NL": [[128, "n"], [16, "n"]],
    "IQ4_XS": [[128, "n"], [64, "block"]],
    "MXFP4": [[128, "n"], [8, "n"]],
    "NVFP4": [[128, "n"], [16, "n"]],
    "TQ2_0": [[64, "n"], [16, "block"]],
    "Q1_0": [[32, "n"], [16, "block"]],
    "Q2_0": [[64, "n"], [16, "block"]],
}[encoding] | default([]) %}
{% set block_units = {"Q1_0": 4, "Q2_0": 2}[encoding] | default(8) %}
{% if encoding == "F32" %}
struct Unit { start: u32, column: u32 }
{% elif encoding == "F8_E4M3" %}
struct Unit { part0: vec4u, part1: vec4u }

// Each is first read as a normal number. A subnormal one is then below 2^-6, by half as much as it should be.
fn from_e4m3(word: u32) -> vec4f {
    let high = vec4u(word) << vec4u(24u, 16u, 8u, 0u);
    let normal = bitcast<vec4f>(((high >> vec4u(4u)) & vec4u(0x07f00000u)) + 0x3c000000u);
    return bitcast<vec4f>(bitcast<vec4u>(min(normal, 2.0 * normal - 0x1p-6f)) | (high & vec4u(0x80000000u)));
}
{% elif family == "float" %}
struct Unit { part0: vec4u, part1: vec4u, part2: vec4u, part3: vec4u }
{% else %}
// Signed bytes. Those of each half stand for `scale · byte - minimum`.
struct Levels { low: vec4u, high: vec4u }
struct Unit { levels: Levels, scales: vec2f, minimums: vec2f }

fn four_bits(words: vec4u) -> Levels {
    return Levels(words & vec4u(0x0f0f0f0fu), (words >> vec4u(4u)) & vec4u(0x0f0f0f0fu));
}

fn two_bits(words: vec2u) -> Levels {
    const SHIFTS = vec4u(0u, 2u, 4u, 6u);
    return Levels((words.xxxx >> SHIFTS) & vec4u(0x03030303u), (words.yyyy >> SHIFTS) & vec4u(0x03030303u));
}

fn one_bit(word: u32) -> Levels {
    const SHIFTS = vec4u(0u, 1u, 2u, 3u);
    return Levels((vec4u(word) >> SHIFTS) & vec4u(0x01010101u), (vec4u(word >> 4u) >> SHIFTS) & vec4u(0x01010101u));
}

fn stacked(under: Levels, over: Levels, shift: u32) -> Levels {
    return Levels(under.low | (over.low << vec4u(shift)), under.high | (over.high << vec4u(shift)));
}

fn centred(levels: Levels, scales: vec2f, centre: f32) -> Unit { return Unit(levels, scales, scales * centre); }

fn both_bytes(half: u32) -> vec2u { return vec2u(half & 255u, half >> 8u); }

{% with part = "shared" %}{% include "unpack/" ~ family ~ ".wgsl" %}{% endwith %}
{% endif %}

{% if reads %}
struct Fetched {
    n: u32,
{% for bits, _ in reads %}
    item{{ loop.index0 }}: {{ "vec4u" if bits == 128 else "vec2u" if bits == 64 else "u32" }},
{% endfor %}
}

fn unpack(fetched: Fetched) -> Unit {
    let n = fetched.n;
    let block = n / {{ block_units }}u;
    let g = n % {{ block_units }}u;
{% for bits, index in reads %}
{% if bits < 32 %}
    let item{{ loop.index0 }} = (fetched.item{{ loop.index0 }} >> ({{ index }} % {{ 32 // bits }}u * {{ bits }}u)) & {{ 2 ** bits - 1 }}u;
{% else %}
    let item{{ loop.index0 }} = fetched.item{{ loop.index0 }};
{% endif %}
{% endfor %}
{% if family == "float" %}
    return Unit({% for _ in reads %}item{{ loop.index0 }}, {% endfor %});
{% else %}
{% with part = "unpack" %}{% include "unpack/" ~ family ~ ".wgsl" %}{% endwith %}
{% endif %}
}
{% else %}
alias Fetched = Unit;

fn unpack(fetched: Fetched) -> Unit { return fetched; }
{% endif %}

{% for w in weights %}
{% if encoding == "F32" %}{% with name = w %}{% include "columns.wgsl" %}{% endwith %}{% endif %}

// Item `index` of the plane that starts at `plane`.
fn {{ w }}_u128(plane: u32, index: u32) -> vec4u { return {{ w }}_words(plane + index); }
fn {{ w }}_u64(plane: u32, index: u32) -> vec2u { return {{ w }}_pair(2u * plane + index); }
fn {{ w }}_u32(plane: u32, index: u32) -> u32 { return {{ w }}_word(4u * plane + index); }
fn {{ w }}_u16(plane: u32, index: u32) -> u32 { return ({{ w }}_u32(plane, index / 2u) >> (index % 2u * 16u)) & 0xffffu; }
fn {{ w }}_u8(plane: u32, index: u32) -> u32 { return ({{ w }}_u32(plane, index / 4u) >> (index % 4u * 8u)) & 0xffu; }
fn {{ w }}_f16(plane: u32, index: u32) -> f32 { return scales_of({{ w }}_u16(plane, index)).x; }

fn {{ w }}_fetch(base: u32, row: u32, unit: u32) -> Fetched {
    let n = row * args.units + unit;
    // Where a block has several units, the block and the unit within it.
    let block = n / {{ block_units }}u;
    let g = n % {{ block_units }}u;
{% for plane in range(planes) %}
    let p{{ plane }} = base + args.plane{{ plane }};
{% endfor %}
{% if reads %}
    return Fetched(
        n,
{% for bits, index in reads %}
        {{ w }}_u{{ [bits, 32] | max }}(p{{ loop.index0 }}, {{ index }} / {{ [32 // bits, 1] | max }}u),
{% endfor %}
    );
{% elif encoding == "F32" %}
    return Unit(4u * p0 + row * args.columns, 32u * unit);
{% else %}
{% with part = "unpack" %}{% include "unpack/" ~ family ~ ".wgsl" %}{% endwith %}
{% endif %}
}

{% for i in range(8) %}
fn {{ w }}_quad{{ i }}(unit: Unit) -> vec4f {
{% if encoding == "F32" %}
    return {{ w }}_in_row(unit.start, unit.column + {{ 4 * i }}u);
{% elif encoding == "F8_E4M3" %}
    return from_e4m3(unit.part{{ i // 4 }}[{{ i % 4 }}]);
{% elif family == "float" %}
    return from_{{ encoding | lower }}(unit.part{{ i // 2 }}.{{ "zw" if i % 2 else "xy" }});
{% else %}
    let levels = signed_bytes(unit.levels.{{ "low" if i < 4 else "high" }}[{{ i % 4 }}]);
    return levels * unit.scales[{{ i // 4 }}]{% if minimums %} - unit.minimums[{{ i // 4 }}]{% endif %};
{% endif %}
}
{% endfor %}
{% endfor %}

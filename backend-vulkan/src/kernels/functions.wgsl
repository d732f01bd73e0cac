// Below every score, and still finite.
const LOWEST = -1e30;

const NO_INDEX = 0xffffffffu;

fn div_ceil(a: u32, b: u32) -> u32 { return (a + b - 1u) / b; }

fn dot_onto(a: vec4f, b: vec4f, sum: f32) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

fn dot16(a: vec4u, b: vec4u) -> i32 {
    return dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w);
}

fn largest(v: vec4f) -> f32 { return max(max(v.x, v.y), max(v.z, v.w)); }

fn inverse(x: f32) -> f32 { return select(1.0 / x, 0.0, x == 0.0); }

fn signed_bytes(word: u32) -> vec4f {
    return vec4f((vec4i(bitcast<i32>(word)) << vec4u(24u, 16u, 8u, 0u)) >> vec4u(24u));
}

// The built-in one needs 8-bit integers.
fn to_bytes(values: vec4i) -> u32 {
    let bytes = (bitcast<vec4u>(values) & vec4u(255u)) << vec4u(0u, 8u, 16u, 24u);
    return bytes.x | bytes.y | bytes.z | bytes.w;
}

// Adding this leaves the nearest whole number in the low bits, which is quicker than converting.
fn nearest_bytes(values: vec4f) -> u32 { return to_bytes(bitcast<vec4i>(values + 12582912.0)); }

// The low four bits, one in each byte.
fn spread(bits: u32) -> u32 { return ((bits & 15u) * 0x00204081u) & 0x01010101u; }

fn from_f16(words: vec2u) -> vec4f { return vec4f(unpack2x16float(words.x), unpack2x16float(words.y)); }

// Two f16 values. A driver may take the smallest for zeros as it unpacks, and most scales of Q6_K are that small.
fn scales_of(word: u32) -> vec2f {
    let bits = vec2u(word, word >> 16u);
    let size = vec2f(bits & vec2u(0x3ffu)) * 0x1p-24f;
    let small = bitcast<vec2f>(bitcast<vec2u>(size) | ((bits & vec2u(0x8000u)) << vec2u(16u)));
    return select(unpack2x16float(word), small, (bits & vec2u(0x7c00u)) == vec2u());
}

fn from_bf16(words: vec2u) -> vec4f {
    return bitcast<vec4f>((words.xxyy << vec4u(16u, 0u, 16u, 0u)) & vec4u(0xffff0000u));
}

// Drops the low `count` bits, rounding to even.
fn rounded(v: vec2f, count: u32) -> vec2u {
    let bits = bitcast<vec2u>(v);
    return (bits + ((1u << (count - 1u)) - 1u) + ((bits >> vec2u(count)) & vec2u(1u))) & vec2u(~0u << count);
}

// Drivers may round towards zero as they pack.
fn to_f16(v: vec2f) -> u32 { return pack2x16float(bitcast<vec2f>(rounded(v, 13u))); }

fn to_bf16(v: vec2f) -> u32 {
    let bits = rounded(v, 16u);
    return (bits.x >> 16u) | bits.y;
}

fn sigmoid(x: f32) -> f32 { return 1.0 / (1.0 + exp(min(-x, 80.0))); }

fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    return max(x, 0.0) + select(log(1.0 + small), small - 0.5 * small * small, small < 0.01);
}

// The built-in one overflows on some drivers.
fn bounded_tanh(x: f32) -> f32 { return tanh(clamp(x, -15.0, 15.0)); }

fn soft_cap(x: f32, cap: f32) -> f32 { return cap * bounded_tanh(x / cap); }

fn silu(gate: f32, up: f32) -> f32 { return gate * sigmoid(gate) * up; }

fn gelu(gate: f32, up: f32) -> f32 {
    return gate * sigmoid(1.5957691 * (gate + 0.044715 * gate * gate * gate)) * up;
}

fn sigmoid_gate(gate: f32, up: f32) -> f32 { return sigmoid(gate) * up; }

fn identity_gate(gate: f32, up: f32) -> f32 { return gate * up; }

fn clamped_silu(gate: f32, up: f32) -> f32 {
    let held = min(gate, 7.0);
    return held * sigmoid(1.702 * held) * (clamp(up, -7.0, 7.0) + 1.0);
}

fn squared_relu(gate: f32, up: f32) -> f32 { return select(gate * gate * up, 0.0, gate < 0.0); }

fn root_sigmoid(gate: f32, up: f32) -> f32 {
    let root = sqrt(max(abs(gate), 1e-6));
    return sigmoid(select(root, -root, bitcast<i32>(gate) < 0)) * up;
}

// Ordered as the scores are, even those that are not numbers. It is never 0.
fn key_of(score: f32) -> u32 {
    let bits = select(bitcast<u32>(score), 0u, score == 0.0);
    return max(1u, select(bits | 0x80000000u, ~bits, bits >= 0x80000000u));
}

// The leading twelve bits. The product of two such numbers is exact.
fn leading(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) & 0xfffff000u); }

// The cosine and sine of `position · (revolutions.x + revolutions.y) / factor` revolutions. Whole revolutions drop
// out of exact products, so late positions are as precise as early ones.
fn rotation(position: f32, revolutions: vec2f, factor: f32) -> vec2f {
    let coarse = leading(revolutions.x / factor);
    let fine = (revolutions.x - coarse * leading(factor) - coarse * (factor - leading(factor)) + revolutions.y) / factor;
    let phase = fract(leading(position) * coarse) + fract((position - leading(position)) * coarse) + position * fine;
    let angle = 6.2831853 * (phase - round(phase));
    return vec2f(cos(angle), sin(angle));
}

// Unlike a constant, it may give what is not finite.
fn float_of(bits: u32) -> f32 { return bitcast<f32>(bits); }

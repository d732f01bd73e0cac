//! Kernels that pass over a row once or twice. Each is unsafe only in that it needs its instruction set.

use std::ops::Range;

use plimsoll_backend_api::graph::Activation;

use super::simd::unrolled;
use super::{Bits, Running, Simd};

/// The most lanes that a set has.
const WIDEST: usize = 16;

/// Up to `N` values, with zeros after them.
#[inline(always)]
fn padded<const N: usize>(values: &[f32]) -> [f32; N] {
    values
        .first_chunk()
        .copied()
        .unwrap_or_else(|| std::array::from_fn(|i| values.get(i).copied().unwrap_or(0.0)))
}

#[inline(always)]
pub(super) unsafe fn rms_norm<S: Simd>(
    x: &[f32],
    group: usize,
    gains: Option<&[f32]>,
    epsilon: f32,
    out: &mut [f32],
) {
    // SAFETY: the caller vouches for the instruction set.
    let s = unsafe { S::new() };
    for (x, out) in x.chunks(group).zip(out.chunks_mut(group)) {
        let (whole, rest) = x.as_chunks::<16>();
        let mut squares = [s.splat(0.0); 2];
        for values in whole {
            for (values, squares) in values.as_chunks().0.iter().zip(&mut squares) {
                *squares = s.mul_add(s.load(values), s.load(values), *squares);
            }
        }
        let total = s.sum_lanes(s.add(squares[0], squares[1])) + rest.iter().map(|x| x * x).sum::<f32>();
        let scale = 1.0 / (total / x.len() as f32 + epsilon).sqrt();
        for (out, x) in out.iter_mut().zip(x) {
            *out = x * scale;
        }
        for (out, gain) in out.iter_mut().zip(gains.unwrap_or_default()) {
            *out *= gain;
        }
    }
}

#[inline(always)]
pub(super) unsafe fn soft_cap<S: Simd>(x: &[f32], cap: f32, out: &mut [f32]) {
    // SAFETY: the caller vouches for the instruction set.
    let s = unsafe { S::new() };
    for (x, out) in x.chunks(8).zip(out.chunks_mut(8)) {
        // tanh(y) is 2 / (1 + exp(-2y)) - 1.
        let denominator = s.add(s.splat(1.0), s.exp(s.mul(s.load(&padded(x)), s.splat(-2.0 / cap))));
        let capped = s.store(s.add(s.div(s.splat(2.0 * cap), denominator), s.splat(-cap)));
        out.iter_mut().zip(capped).for_each(|(out, x)| *out = x);
    }
}

#[inline(always)]
#[allow(clippy::extra_unused_type_parameters, reason = "the compiler vectorizes it for each instruction set")]
pub(super) unsafe fn add_scaled<S: Simd>(x: &[f32], scale: f32, out: &mut [f32]) {
    for (out, x) in out.iter_mut().zip(x) {
        *out += scale * x;
    }
}

#[inline(always)]
#[allow(clippy::extra_unused_type_parameters, reason = "the compiler vectorizes it for each instruction set")]
pub(super) unsafe fn add_products<S: Simd>(a: &[f32], b: &[f32], out: &mut [f32]) {
    for ((out, a), b) in out.iter_mut().zip(a).zip(b) {
        *out += a * b;
    }
}

#[inline(always)]
pub(super) unsafe fn dots<S: Simd>(a: &[f32], b: &[f32], out: &mut [f32]) {
    // SAFETY: the caller vouches for the instruction set.
    let s = unsafe { S::new() };
    let group = a.len() / out.len();
    for ((a, b), out) in a.chunks(group).zip(b.chunks(group)).zip(out) {
        let (a, a_rest) = a.as_chunks::<32>();
        let (b, b_rest) = b.as_chunks::<32>();
        let mut sums = [s.splat(0.0); 4];
        for (a, b) in a.iter().zip(b) {
            unrolled!(v < 4, { sums[v] = s.mul_add(s.first(&a[8 * v..]), s.first(&b[8 * v..]), sums[v]) });
        }
        let rest: f32 = a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum();
        *out = s.sum_lanes(s.add(s.add(sums[0], sums[1]), s.add(sums[2], sums[3]))) + rest;
    }
}

#[inline(always)]
pub(super) unsafe fn exp<S: Simd>(values: &mut [f32]) {
    // SAFETY: the caller vouches for the instruction set.
    let s = unsafe { S::new() };
    let (whole, last) = values.as_chunks_mut::<8>();
    for values in whole {
        *values = s.store(s.exp(s.load(values)));
    }
    let powers = s.store(s.exp(s.load(&padded(last))));
    last.copy_from_slice(&powers[..last.len()]);
}

#[inline(always)]
fn gated<S: Bits>(s: S, activation: Activation, gates: &[f32], values: &[f32]) -> S::F {
    let x = s.first(gates);
    let up = s.first(values);
    // Each is a factor over `1 + exp(exponent)`.
    let (factor, exponent) = match activation {
        Activation::Silu => (s.mul(x, up), s.mul(x, s.splat(-1.0))),
        Activation::Sigmoid => (up, s.mul(x, s.splat(-1.0))),
        Activation::Gelu => {
            // (1 + tanh(y)) / 2 is sigmoid(2y), and this is -2 · √(2/π).
            const SLOPE: f32 = -1.595_769;
            (s.mul(x, up), s.mul(x, s.mul_add(s.mul(x, x), s.splat(SLOPE * 0.044715), s.splat(SLOPE))))
        }
        Activation::ClampedSilu => {
            let x = s.min(s.splat(7.0), x);
            let up = s.min(s.splat(7.0), s.max(s.splat(-7.0), up));
            (s.mul_add(x, up, x), s.mul(x, s.splat(-1.702)))
        }
        Activation::SquaredRelu => {
            let x = s.max(s.splat(0.0), x);
            return s.mul(s.mul(x, x), up);
        }
        Activation::RootSigmoid => {
            let mut roots = padded::<WIDEST>(&gates[..S::WIDTH]);
            // Unlike `max`, this keeps a NaN.
            roots.iter_mut().for_each(|x| *x = x.abs().clamp(1e-6, f32::INFINITY).sqrt().copysign(-*x));
            (up, s.first(&roots))
        }
        _ => return s.mul(x, up),
    };
    s.div(factor, s.add(s.splat(1.0), s.exp(exponent)))
}

#[inline(always)]
pub(super) unsafe fn gate<S: Bits>(activation: Activation, gates: &[f32], values: &mut [f32]) {
    // SAFETY: the caller vouches for the instruction set.
    let s = unsafe { S::new() };
    let (values, last) = values.split_at_mut(values.len() / S::WIDTH * S::WIDTH);
    for (gates, values) in gates.chunks_exact(S::WIDTH).zip(values.chunks_exact_mut(S::WIDTH)) {
        s.set_first(values, gated(s, activation, gates, values));
    }
    if !last.is_empty() {
        let mut out = padded::<WIDEST>(last);
        let result = gated(s, activation, &padded::<WIDEST>(&gates[values.len()..]), &out);
        s.set_first(&mut out, result);
        last.copy_from_slice(&out[..last.len()]);
    }
}

#[inline(always)]
fn softmax_weights<S: Bits>(s: S, scores: S::F, minus_max: S::F) -> S::F {
    // The floor keeps weights times values out of the denormals, which are slow.
    s.exp(s.max(s.splat(-60.0), s.add(scores, minus_max)))
}

/// The length of `scores` is a multiple of [`WIDEST`].
#[inline(always)]
pub(super) unsafe fn softmax<S: Bits>(
    scores: &mut [f32],
    seen: Range<usize>,
    running: &mut Running,
    sums: &mut [f32],
) {
    // SAFETY: the caller vouches for the instruction set.
    let s = unsafe { S::new() };
    let outer = seen.start / S::WIDTH * S::WIDTH..seen.end.next_multiple_of(S::WIDTH);
    if !seen.is_empty() {
        let edges = outer != seen;
        if edges {
            scores[outer.start..seen.start].fill(f32::MIN);
            scores[seen.end..outer.end].fill(f32::MIN);
        }
        let vectors = &mut scores[outer];
        let mut max = s.splat(running.max);
        for scores in vectors.chunks_exact(S::WIDTH) {
            max = s.max(max, s.first(scores));
        }
        let max = s.max_lanes(max);
        let mut total = s.splat(0.0);
        for scores in vectors.chunks_exact_mut(S::WIDTH) {
            let weights = softmax_weights(s, s.first(scores), s.splat(-max));
            total = s.add(total, weights);
            s.set_first(scores, weights);
        }
        if max != running.max && running.total != 0.0 {
            let shrink = (running.max - max).exp();
            running.total *= shrink;
            sums.iter_mut().for_each(|sum| *sum *= shrink);
        }
        *running = Running { max, total: running.total + s.sum_lanes(total) };
    }
    if seen.len() < scores.len() {
        scores[..seen.start].fill(0.0);
        scores[seen.end..].fill(0.0);
    }
}

/// Attention's results do not depend on how it is cut up because of two things that hold to the bit. The two sides
/// can be exchanged, so no multiplication is fused here. And an empty side changes nothing, since `exp(0)` is 1.
#[inline(always)]
pub(super) unsafe fn merge_softmax<S: Simd>(
    running: &mut [Running],
    sums: &mut [f32],
    other: &[Running],
    other_sums: &[f32],
) {
    // SAFETY: the caller vouches for the instruction set.
    let s = unsafe { S::new() };
    let width = sums.len() / running.len();
    let mut rows = sums.chunks_exact_mut(width).zip(other_sums.chunks_exact(width));
    for (running, other) in running.chunks_mut(8).zip(other.chunks(8)) {
        let mut maxes = [[0.0; 8]; 2];
        for (lane, (own, other)) in running.iter_mut().zip(other).enumerate() {
            maxes[0][lane] = own.max;
            maxes[1][lane] = other.max;
        }
        let max = s.max(s.load(&maxes[0]), s.load(&maxes[1]));
        let minus_max = s.mul(max, s.splat(-1.0));
        let own_shares = s.store(softmax_weights(s, s.load(&maxes[0]), minus_max));
        let other_shares = s.store(softmax_weights(s, s.load(&maxes[1]), minus_max));
        let max = s.store(max);
        for (lane, ((own, other), (sums, other_sums))) in
            running.iter_mut().zip(other).zip(&mut rows).enumerate()
        {
            let merged = |own: f32, other: f32| own * own_shares[lane] + other * other_shares[lane];
            *own = Running { max: max[lane], total: merged(own.total, other.total) };
            for (sum, &other) in sums.iter_mut().zip(other_sums) {
                *sum = merged(*sum, other);
            }
        }
    }
}

#[inline(always)]
pub(super) unsafe fn store_f16<S: Simd>(values: &[f32], out: &mut [u16], stride: usize) {
    // SAFETY: the caller vouches for the instruction set.
    let s = unsafe { S::new() };
    for (chunk, values) in values.chunks(8).enumerate() {
        // Saturating keeps a huge key or value from becoming an infinity, and then NaN.
        let finite = s.min(s.splat(65504.0), s.max(s.splat(-65504.0), s.load(&padded(values))));
        for (index, &bits) in s.narrow_f16(finite).iter().take(values.len()).enumerate() {
            out[(chunk * 8 + index) * stride] = bits;
        }
    }
}

/// The sine and cosine of angles within half a revolution of zero, times `magnitude`: a series for half the angle,
/// then doubled.
#[inline(always)]
fn sin_cos<S: Simd>(s: S, revolutions: &[f32; 8], magnitude: f32) -> ([f32; 8], [f32; 8]) {
    let half = s.mul(s.load(revolutions), s.splat(std::f32::consts::PI));
    let square = s.mul(half, half);
    let mut sin = s.splat(1.0);
    let mut cos = s.splat(1.0);
    for n in [12.0, 10.0, 8.0, 6.0, 4.0, 2.0] {
        sin = s.mul_add(s.mul(square, s.splat(-1.0 / (n * (n + 1.0)))), sin, s.splat(1.0));
        cos = s.mul_add(s.mul(square, s.splat(-1.0 / (n * (n - 1.0)))), cos, s.splat(1.0));
    }
    let sin = s.mul(sin, half);
    let (sin, cos) = (s.mul(s.add(sin, sin), cos), s.mul_sub(cos, cos, s.mul(sin, sin)));
    (s.store(s.mul(sin, s.splat(magnitude))), s.store(s.mul(cos, s.splat(magnitude))))
}

/// RoPE for one token: each pair is rotated by `position` times its `revolutions`, over its factor.
pub(crate) struct Rotation<'a> {
    pub(crate) head_size: usize,
    pub(crate) position: f64,
    /// One for each pair, in place of `position`.
    pub(crate) positions: Option<&'a [f32]>,
    pub(crate) revolutions: &'a [f64],
    pub(crate) factors: Option<&'a [f32]>,
    pub(crate) neox: bool,
    pub(crate) magnitude: f32,
}

#[inline(always)]
pub(super) unsafe fn rope<S: Simd>(heads: &mut [f32], rotation: &Rotation<'_>) {
    let Rotation { head_size, position, positions, revolutions, factors, neox, magnitude } = *rotation;
    const PAIRS: usize = 64;
    // Adding and taking away 1.5 · 2^52 rounds to an integer.
    const ROUND: f64 = 6_755_399_441_055_744.0;
    // SAFETY: the caller vouches for the instruction set.
    let s = unsafe { S::new() };
    for (first, chunk) in (0..).step_by(PAIRS).zip(revolutions.chunks(PAIRS)) {
        // Whole revolutions are dropped in `f64`, so that the angle is as exact at position 100,000 as at 1.
        let mut angles = [0.0; PAIRS];
        for (pair, (angle, revolutions)) in angles.iter_mut().zip(chunk).enumerate() {
            let position = positions.map_or(position, |positions| positions[first + pair].into());
            let revolutions = factors.map_or(position * revolutions, |factors| {
                position * revolutions / f64::from(factors[first + pair])
            });
            *angle = (revolutions - (revolutions + ROUND - ROUND)) as f32;
        }
        let mut sin = [[0.0; 8]; PAIRS / 8];
        let mut cos = [[0.0; 8]; PAIRS / 8];
        for index in 0..chunk.len().div_ceil(8) {
            (sin[index], cos[index]) = sin_cos(s, &angles.as_chunks().0[index], magnitude);
        }
        let sin = &sin.as_flattened()[..chunk.len()];
        let cos = &cos.as_flattened()[..chunk.len()];
        for head in heads.chunks_mut(head_size) {
            if neox {
                let (low, high) = head[first..].split_at_mut(revolutions.len());
                for (((a, b), sin), cos) in low.iter_mut().zip(high).zip(sin).zip(cos) {
                    (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
                }
            } else {
                for (([a, b], sin), cos) in head[2 * first..].as_chunks_mut().0.iter_mut().zip(sin).zip(cos) {
                    (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
                }
            }
        }
    }
}

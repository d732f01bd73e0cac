//! One token of a linear recurrence: the gated delta rule for one head, or Mamba-2's scan for one strip of columns.

use super::simd::unrolled;
use super::{Bits, Simd};

/// The columns of the state that are updated together, in registers. A head is a whole number of them.
pub(crate) const DELTA_STRIP: usize = 32;
/// The most rows of a scan's state that are updated together.
pub(crate) const SCAN_ROWS: usize = 2;
/// The sums that are under way at once, which is what keeps two multipliers busy.
const CHAINS: usize = 8;

/// One token's inputs. The query and the key are not yet of unit length.
pub(crate) struct DeltaStep<'a> {
    pub(crate) query: &'a [f32],
    pub(crate) key: &'a [f32],
    pub(crate) value: &'a [f32],
    /// What is left of each row of the state.
    pub(crate) decays: &'a [f32],
    /// The key times those.
    pub(crate) decayed_key: &'a [f32],
    pub(crate) strength: f32,
    pub(crate) epsilon: f32,
}

/// One token's inputs to a strip of a scan's state, which has a row for each value of `b` and of `c`.
pub(crate) struct ScanStep<'a> {
    pub(crate) b: &'a [f32],
    pub(crate) c: &'a [f32],
    /// For each column, what `b` is multiplied by, and what is left of the state.
    pub(crate) inputs: [f32; DELTA_STRIP],
    pub(crate) decays: [f32; DELTA_STRIP],
}

#[inline(always)]
fn length<S: Bits>(s: S, x: &[f32]) -> f32 {
    let mut squares = s.splat(0.0);
    for values in x.chunks_exact(S::WIDTH) {
        squares = s.mul_add(s.first(values), s.first(values), squares);
    }
    s.sum_lanes(squares).sqrt()
}

/// For each of a strip's `V` vectors, the total of its chains.
#[inline(always)]
fn totals<S: Bits, const V: usize>(s: S, chains: [S::F; CHAINS]) -> [S::F; V] {
    let mut totals = [s.splat(0.0); V];
    unrolled!(chain < CHAINS, { totals[chain % V] = s.add(totals[chain % V], chains[chain]) });
    totals
}

/// `state` is in strips of columns, each with one row for each value of the key.
#[inline(always)]
pub(super) unsafe fn delta_step<S: Simd>(step: &DeltaStep<'_>, state: &mut [f32], out: &mut [f32]) {
    // SAFETY: the caller's promise.
    unsafe { delta_step_wide::<S, 4>(step, state, out) }
}

/// `V` vectors cover a strip.
#[inline(always)]
pub(super) unsafe fn delta_step_wide<S: Bits, const V: usize>(
    step: &DeltaStep<'_>,
    state: &mut [f32],
    out: &mut [f32],
) {
    const { assert!(V * S::WIDTH == DELTA_STRIP) };
    // SAFETY: the caller vouches for the instruction set.
    let s = unsafe { S::new() };
    let DeltaStep { query, key, value, decays, decayed_key, strength, epsilon } = *step;
    let key_scale = 1.0 / length(s, key).max(epsilon);
    let query_scale = 1.0 / (length(s, query).max(epsilon) * (key.len() as f32).sqrt());
    let rows_at_once = CHAINS / V;
    let strips = state.chunks_exact_mut(key.len() * DELTA_STRIP).zip(value.chunks_exact(DELTA_STRIP));
    for ((strip, values), out) in strips.zip(out.chunks_exact_mut(DELTA_STRIP)) {
        let mut chains = [s.splat(0.0); CHAINS];
        for (rows, k) in strip.chunks_exact(CHAINS * S::WIDTH).zip(decayed_key.chunks_exact(rows_at_once)) {
            unrolled!(at < CHAINS, {
                chains[at] = s.mul_add(s.first(&rows[at * S::WIDTH..]), s.splat(k[at / V]), chains[at]);
            });
        }
        let mut change = totals::<S, V>(s, chains);
        unrolled!(v < V, {
            let error = s.mul_add(change[v], s.splat(-key_scale), s.first(&values[v * S::WIDTH..]));
            change[v] = s.mul(error, s.splat(strength * key_scale));
        });
        let mut chains = [s.splat(0.0); CHAINS];
        let factors = key.chunks_exact(rows_at_once).zip(query.chunks_exact(rows_at_once));
        let factors = factors.zip(decays.chunks_exact(rows_at_once));
        for (rows, ((k, q), decays)) in strip.chunks_exact_mut(CHAINS * S::WIDTH).zip(factors) {
            unrolled!(at < CHAINS, {
                let row = &mut rows[at * S::WIDTH..];
                let updated = s.mul_add(
                    change[at % V],
                    s.splat(k[at / V]),
                    s.mul(s.first(row), s.splat(decays[at / V])),
                );
                s.set_first(row, updated);
                chains[at] = s.mul_add(updated, s.splat(q[at / V]), chains[at]);
            });
        }
        let sums = totals::<S, V>(s, chains);
        unrolled!(v < V, { s.set_first(&mut out[v * S::WIDTH..], s.mul(sums[v], s.splat(query_scale))) });
    }
}

/// The rows of `strip` are a multiple of [`SCAN_ROWS`].
#[inline(always)]
pub(super) unsafe fn scan_step<S: Simd>(step: &ScanStep<'_>, strip: &mut [f32], out: &mut [f32]) {
    // SAFETY: the caller's promise.
    unsafe { scan_step_wide::<S, 4>(step, strip, out) }
}

/// `V` vectors cover a strip.
#[inline(always)]
pub(super) unsafe fn scan_step_wide<S: Bits, const V: usize>(
    step: &ScanStep<'_>,
    strip: &mut [f32],
    out: &mut [f32],
) {
    // SAFETY: the caller vouches for the instruction set.
    let s = unsafe { S::new() };
    let mut inputs = [s.splat(0.0); V];
    let mut decays = inputs;
    unrolled!(v < V, {
        inputs[v] = s.first(&step.inputs[v * S::WIDTH..]);
        decays[v] = s.first(&step.decays[v * S::WIDTH..]);
    });
    // Four sums are as many as sixteen registers have room for.
    let mut chains = [s.splat(0.0); CHAINS];
    let factors = step.b.chunks_exact(4 / V).zip(step.c.chunks_exact(4 / V));
    for (rows, (b, c)) in strip.chunks_exact_mut(4 * S::WIDTH).zip(factors) {
        unrolled!(at < 4, {
            let row = &mut rows[at * S::WIDTH..];
            let updated = s.mul_add(inputs[at % V], s.splat(b[at / V]), s.mul(s.first(row), decays[at % V]));
            s.set_first(row, updated);
            chains[at] = s.mul_add(updated, s.splat(c[at / V]), chains[at]);
        });
    }
    let sums = totals::<S, V>(s, chains);
    unrolled!(v < V, { s.set_first(&mut out[v * S::WIDTH..], sums[v]) });
}

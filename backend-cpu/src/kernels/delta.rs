//! One token of the gated delta rule, for one head.

use super::Simd;

/// The columns of the state that are updated together, in registers. A head is a whole number of them.
pub(crate) const DELTA_STRIP: usize = 32;
const VECTORS: usize = DELTA_STRIP / 8;

/// One token's inputs. The query and the key are not yet of unit length.
pub(crate) struct DeltaStep<'a> {
    pub(crate) query: &'a [f32],
    pub(crate) key: &'a [f32],
    pub(crate) value: &'a [f32],
    /// What is left of the state.
    pub(crate) decay: f32,
    pub(crate) strength: f32,
    pub(crate) epsilon: f32,
}

#[inline(always)]
fn length<S: Simd>(s: S, x: &[f32]) -> f32 {
    let mut squares = s.splat(0.0);
    for values in x.as_chunks().0 {
        squares = s.mul_add(s.load(values), s.load(values), squares);
    }
    s.sum_lanes(squares).sqrt()
}

/// `state` is in strips of columns, each with one row for each value of the key.
#[inline(always)]
pub(super) unsafe fn delta_step<S: Simd>(step: &DeltaStep<'_>, state: &mut [f32], out: &mut [f32]) {
    // SAFETY: the caller vouches for the instruction set.
    let s = unsafe { S::new() };
    let DeltaStep { query, key, value, decay, strength, epsilon } = *step;
    let key_scale = 1.0 / length(s, key).max(epsilon);
    let query_scale = 1.0 / (length(s, query).max(epsilon) * (key.len() as f32).sqrt());
    let strips = state.as_chunks_mut::<8>().0.as_chunks_mut::<VECTORS>().0.chunks_mut(key.len());
    let values = value.as_chunks::<8>().0.as_chunks::<VECTORS>().0;
    for ((strip, values), out) in
        strips.zip(values).zip(out.as_chunks_mut::<8>().0.as_chunks_mut::<VECTORS>().0)
    {
        let mut change = [s.splat(0.0); VECTORS];
        for (row, &k) in strip.iter().zip(key) {
            for (change, row) in change.iter_mut().zip(row) {
                *change = s.mul_add(s.load(row), s.splat(k), *change);
            }
        }
        for (change, values) in change.iter_mut().zip(values) {
            let error = s.mul_add(*change, s.splat(-decay * key_scale), s.load(values));
            *change = s.mul(error, s.splat(strength * key_scale));
        }
        let mut sums = [s.splat(0.0); VECTORS];
        for ((row, &k), &q) in strip.iter_mut().zip(key).zip(query) {
            for ((row, change), sum) in row.iter_mut().zip(change).zip(&mut sums) {
                let updated = s.mul_add(change, s.splat(k), s.mul(s.load(row), s.splat(decay)));
                *row = s.store(updated);
                *sum = s.mul_add(updated, s.splat(q), *sum);
            }
        }
        for (out, sum) in out.iter_mut().zip(sums) {
            *out = s.store(s.mul(sum, s.splat(query_scale)));
        }
    }
}

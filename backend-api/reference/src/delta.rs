//! The gated delta rule, whose state is rebuilt from the whole past in each step.

use crate::ops::{dot, sigmoid};

pub(crate) struct Delta<'a> {
    /// One for each value head.
    pub(crate) rates: &'a [f32],
    pub(crate) key_heads: usize,
    pub(crate) epsilon: f32,
}

impl Delta<'_> {
    /// The results for the rows of `past` from `first` on. A row is the decays, the strengths, and then the heads.
    pub(crate) fn replay(&self, past: &[Vec<f32>], first: usize) -> Vec<f32> {
        let Self { rates, key_heads, epsilon } = *self;
        let heads = rates.len();
        let size = (past[0].len() - 2 * heads) / (2 * key_heads + heads);
        let unit = |x: &[f32]| {
            let length = (dot(x, x).sqrt() as f32).max(epsilon);
            Vec::from_iter(x.iter().map(|x| x / length))
        };
        // For each head, one column of S for each value of the result.
        let mut states = vec![vec![0.0; size * size]; heads];
        let mut result = Vec::new();
        for (position, row) in past.iter().enumerate() {
            let part = |index: usize| &row[2 * heads + index * size..][..size];
            for (head, state) in states.iter_mut().enumerate() {
                let k = unit(part(key_heads + head % key_heads));
                let decay = (rates[head] * row[head].exp().ln_1p()).exp();
                let strength = sigmoid(row[heads + head]);
                for (column, v) in state.chunks_mut(size).zip(part(2 * key_heads + head)) {
                    let change = (v - decay * dot(&k, column) as f32) * strength;
                    column.iter_mut().zip(&k).for_each(|(s, k)| *s = *s * decay + k * change);
                }
                if position >= first {
                    let q = unit(part(head % key_heads));
                    result.extend(
                        state.chunks(size).map(|column| dot(&q, column) as f32 / (size as f32).sqrt()),
                    );
                }
            }
        }
        result
    }
}

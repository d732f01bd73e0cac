//! The ops on several residual streams, for one row.

use crate::ops::{add, dot, sigmoid, softmax};

pub(crate) fn blend(
    sources: &[f32],
    width: usize,
    weights: Option<&[f32]>,
    streams: usize,
    scale: f32,
) -> Vec<f32> {
    let stream = |to: usize| {
        sources.chunks(width).enumerate().fold(vec![0.0; width], |sum, (from, source)| {
            add(&sum, source, scale * weights.map_or(1.0, |weights| weights[from * streams + to]))
        })
    };
    (0..streams).flat_map(stream).collect()
}

pub(crate) fn hyper_weights(
    x: &[f32],
    scales: &[f32],
    biases: &[f32],
    streams: usize,
    iterations: u32,
    epsilon: f32,
) -> Vec<f32> {
    let logit = |i: usize| x[i] * scales[(i / streams).min(2)] + biases[i];
    let mut result = Vec::from_iter((0..streams).map(|i| sigmoid(logit(i)) + epsilon));
    if x.len() == streams {
        return result;
    }
    result.extend((streams..2 * streams).map(|i| 2.0 * sigmoid(logit(i))));
    let epsilon = f64::from(epsilon);
    let logits = Vec::from_iter((2 * streams..x.len()).map(|i| f64::from(logit(i))));
    let mut matrix = Vec::from_iter(logits.chunks(streams).flat_map(softmax).map(|share| share + epsilon));
    for turn in 0..2 * iterations - 1 {
        let line = |i: usize| if turn % 2 == 0 { i % streams } else { i / streams };
        let mut sums = vec![epsilon; streams];
        matrix.iter().enumerate().for_each(|(i, share)| sums[line(i)] += share);
        matrix.iter_mut().enumerate().for_each(|(i, share)| *share /= sums[line(i)]);
    }
    result.extend(matrix.iter().map(|&share| share as f32));
    result
}

pub(crate) fn attend(x: &[f32], queries: &[f32], width: usize, scale: f32) -> Vec<f32> {
    let one = |query: &[f32]| {
        let scores = Vec::from_iter(x.chunks(width).map(|stream| dot(stream, query) * f64::from(scale)));
        let shares = Vec::from_iter(softmax(&scores).into_iter().map(|share| share as f32));
        blend(x, width, Some(&shares), 1, 1.0)
    };
    queries.chunks(width).flat_map(one).collect()
}

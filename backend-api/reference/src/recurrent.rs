//! The ops that have a state, which is rebuilt from the whole past in each step. A row of the past is the op's operands,
//! side by side.

use plimsoll_backend_api::graph::Op;

use crate::Interpreter;
use crate::ops::{dot, sigmoid, softmax, softplus};

impl Interpreter {
    /// The result of a delta rule or a scan for each row of `past`.
    pub(crate) fn replay(&self, op: &Op, past: &[Vec<f32>]) -> Vec<Vec<f32>> {
        match *op {
            Op::DeltaRule { qkv, rates, key_heads, epsilon, .. } => {
                let rates = &self.weights[rates.index()];
                let decay = |own: &[f32], head: usize, _| f64::from(rates[head]) * softplus(own[head]);
                delta_rule(past, self.width(qkv), [key_heads as usize, rates.len()], epsilon, &decay)
            }
            Op::ChannelDeltaRule { qkv, rates, epsilon, floor, .. } => {
                let rates = &self.weights[rates.index()];
                let decay = |own: &[f32], head: usize, channel: usize| {
                    let x = own[head * own.len() / rates.len() + channel];
                    floor.map_or(f64::from(rates[head]) * softplus(x), |floor| {
                        (floor * sigmoid(-rates[head] * x)).into()
                    })
                };
                delta_rule(past, self.width(qkv), [rates.len(); 2], epsilon, &decay)
            }
            Op::SelectiveScan { rates, skips, groups, state_size, .. } => {
                let [rates, skips] = [rates, skips].map(|id| &self.weights[id.index()][..]);
                scan(past, rates, skips, groups as usize, state_size as usize)
            }
            _ => unreachable!("{} is not replayed", op.name()),
        }
    }
}

/// `log_decay` is given a token's decays, a value head and a row of that head's `S`.
fn delta_rule(
    past: &[Vec<f32>],
    qkv_width: usize,
    [key_heads, heads]: [usize; 2],
    epsilon: f32,
    log_decay: &dyn Fn(&[f32], usize, usize) -> f64,
) -> Vec<Vec<f32>> {
    let size = qkv_width / (2 * key_heads + heads);
    let unit = |x: &[f32]| {
        let length = (dot(x, x).sqrt() as f32).max(epsilon);
        Vec::from_iter(x.iter().map(|x| x / length))
    };
    // For each head, one column of S for each value of the result.
    let mut states = vec![vec![0.0; size * size]; heads];
    let token = |row: &Vec<f32>| {
        let part = |index: usize| &row[index * size..][..size];
        let (decays, strengths) = row[qkv_width..].split_at(row.len() - qkv_width - heads);
        let mut result = Vec::new();
        for (head, state) in states.iter_mut().enumerate() {
            let q = unit(part(head % key_heads));
            let k = unit(part(key_heads + head % key_heads));
            let kept = Vec::from_iter((0..size).map(|channel| log_decay(decays, head, channel).exp() as f32));
            for (column, v) in state.chunks_mut(size).zip(part(2 * key_heads + head)) {
                column.iter_mut().zip(&kept).for_each(|(s, kept)| *s *= kept);
                let change = (v - dot(&k, column) as f32) * sigmoid(strengths[head]);
                column.iter_mut().zip(&k).for_each(|(s, k)| *s += k * change);
                result.push(dot(&q, column) as f32 / (size as f32).sqrt());
            }
        }
        result
    };
    past.iter().map(token).collect()
}

fn scan(past: &[Vec<f32>], rates: &[f32], skips: &[f32], groups: usize, size: usize) -> Vec<Vec<f32>> {
    let heads = rates.len();
    let inner = past[0].len() - heads - 2 * groups * size;
    // One column of S for each value of the result.
    let mut state = vec![0.0; inner * size];
    let token = |row: &Vec<f32>| {
        let column = |(index, column): (usize, &mut [f32])| {
            let head = index / (inner / heads);
            let [b, c] =
                [0, groups].map(|first| &row[inner + (first + head / (heads / groups)) * size..][..size]);
            let step = softplus(row[row.len() - heads + head]) as f32;
            let kept = (rates[head] * step).exp();
            column.iter_mut().zip(b).for_each(|(s, b)| *s = *s * kept + b * row[index] * step);
            dot(c, column) as f32 + skips[head] * row[index]
        };
        state.chunks_mut(size).enumerate().map(column).collect()
    };
    past.iter().map(token).collect()
}

/// `past` ends with the current token. Tokens before the first count as zero.
pub(crate) fn convolve(
    taps: &[f32],
    past: &[Vec<f32>],
    dilation: usize,
    dynamic: Option<&[f32]>,
) -> Vec<f32> {
    let channels = past[0].len();
    let count = taps.len() / channels;
    let channel = |(c, taps): (usize, &[f32])| {
        let own =
            |lag: usize| dynamic.map_or(0.0, |all| all[c / (channels * count / all.len()) * count + lag]);
        let inputs = past.iter().rev().step_by(dilation);
        taps.iter().rev().zip(inputs).enumerate().map(|(lag, (tap, x))| (tap + own(lag)) * x[c]).sum()
    };
    taps.chunks(count).enumerate().map(channel).collect()
}

/// `past` ends with the current token. A row has `width` values, and then perhaps as many gates.
pub(crate) fn compress(
    past: &[Vec<f32>],
    width: usize,
    biases: Option<&[f32]>,
    stride: usize,
    overlap: bool,
) -> Vec<f32> {
    let blocks = 1 + usize::from(overlap);
    if !past.len().is_multiple_of(stride) {
        return vec![0.0; width / blocks];
    }
    let channel = |c: usize| {
        let members = (past.len().saturating_sub(blocks * stride)..past.len()).map(|position| {
            let at = if overlap && position >= past.len() - stride { width / 2 + c } else { c };
            let bias = biases.map_or(0.0, |biases| biases[position % stride * width + at]);
            (past[position][at], past[position].get(width + at).map_or(0.0, |gate| f64::from(gate + bias)))
        });
        let (values, gates): (Vec<f32>, Vec<f64>) = members.unzip();
        softmax(&gates).iter().zip(values).map(|(share, x)| share * f64::from(x)).sum::<f64>() as f32
    };
    (0..width / blocks).map(channel).collect()
}

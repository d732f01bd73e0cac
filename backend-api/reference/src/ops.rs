//! The arithmetic of each op, for one row.

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn softmax(scores: &[f64]) -> Vec<f64> {
    let max = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let sum: f64 = scores.iter().map(|score| (score - max).exp()).sum();
    scores.iter().map(|score| (score - max).exp() / sum).collect()
}

pub(crate) fn add(a: &[f32], b: &[f32], scale: f32) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a + scale * b).collect()
}

pub(crate) fn multiply(matrix: &[f32], x: &[f32]) -> Vec<f32> {
    matrix.chunks(x.len()).map(|row| dot(row, x) as f32).collect()
}

pub(crate) fn rms_norm(x: &[f32], gains: &[f32], epsilon: f32) -> Vec<f32> {
    let mut result = Vec::new();
    for group in x.chunks(gains.len()) {
        let rms = (dot(group, group) / group.len() as f64 + f64::from(epsilon)).sqrt() as f32;
        result.extend(group.iter().zip(gains).map(|(x, gain)| x / rms * gain));
    }
    result
}

pub(crate) fn rope_angles(position: f64, base: f32, rotated: u32, factors: Option<&[f32]>) -> Vec<f64> {
    let angle = |pair: u32| {
        let factor = factors.map_or(1.0, |factors| f64::from(factors[pair as usize]));
        position * f64::from(base).powf(-2.0 * f64::from(pair) / f64::from(rotated)) / factor
    };
    (0..rotated / 2).map(angle).collect()
}

pub(crate) fn turn(head: &[f32], angles: &[f64], halves: bool) -> Vec<f32> {
    let mut result = head.to_vec();
    for (pair, angle) in angles.iter().enumerate() {
        let (i, j) = if halves { (pair, pair + angles.len()) } else { (2 * pair, 2 * pair + 1) };
        let (sin, cos) = (angle.sin() as f32, angle.cos() as f32);
        result[i] = head[i] * cos - head[j] * sin;
        result[j] = head[i] * sin + head[j] * cos;
    }
    result
}

pub(crate) fn attend(
    q: &[f32],
    keys: &[Vec<f32>],
    values: &[Vec<f32>],
    kv_heads: usize,
    value_size: usize,
    scale: f32,
) -> Vec<f32> {
    let (key_width, value_width) = (keys[0].len() / kv_heads, values[0].len() / kv_heads);
    let group = q.len() / keys[0].len();
    let mut result = Vec::new();
    for (head, q) in q.chunks(key_width).enumerate() {
        let shared = head / group;
        let scores: Vec<f64> =
            keys.iter().map(|k| dot(q, &k[shared * key_width..]) * f64::from(scale)).collect();
        let shares = softmax(&scores);
        for index in (shared * value_width..).take(value_size) {
            result.push(shares.iter().zip(values).map(|(p, v)| p * f64::from(v[index])).sum::<f64>() as f32);
        }
    }
    result
}

pub(crate) fn swiglu(gate: &[f32], up: &[f32]) -> Vec<f32> {
    gate.iter().zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect()
}

pub(crate) fn route(logits: &[f32], count: usize, normalize: bool) -> Vec<f32> {
    let shares = softmax(&logits.iter().copied().map(f64::from).collect::<Vec<_>>());
    let mut experts: Vec<usize> = (0..logits.len()).collect();
    experts.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    experts.truncate(count);
    let total = if normalize { experts.iter().map(|&expert| shares[expert]).sum() } else { 1.0 };
    experts
        .iter()
        .flat_map(|&expert| [f32::from_bits(expert as u32), (shares[expert] / total) as f32])
        .collect()
}

pub(crate) fn multiply_experts(
    all: &[f32],
    columns: usize,
    rows: usize,
    x: &[f32],
    choices: &[f32],
) -> Vec<f32> {
    let matrices = choices
        .chunks(2)
        .map(|choice| &all[choice[0].to_bits() as usize * columns * rows..][..columns * rows]);
    matrices.zip(x.chunks(columns).cycle()).flat_map(|(matrix, x)| multiply(matrix, x)).collect()
}

pub(crate) fn mix(x: &[f32], choices: &[f32]) -> Vec<f32> {
    let width = x.len() / (choices.len() / 2);
    x.chunks(width).zip(choices.chunks(2)).fold(vec![0.0; width], |sum, (x, choice)| add(&sum, x, choice[1]))
}

/// `past` ends with the current token. Tokens before the first count as zero.
pub(crate) fn convolve(taps: &[f32], past: &[Vec<f32>]) -> Vec<f32> {
    let channels = taps.chunks(taps.len() / past[0].len()).enumerate();
    channels
        .map(|(c, taps)| taps.iter().rev().zip(past.iter().rev()).map(|(tap, x)| tap * x[c]).sum())
        .collect()
}

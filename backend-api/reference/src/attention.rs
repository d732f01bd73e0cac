//! Attention of every kind, and the indexer of sparse attention, for one token.

use plimsoll_backend_api::Encoding;
use plimsoll_backend_api::graph::{Attending, CacheId, NO_INDEX, Op, ValueId};

use crate::Interpreter;
use crate::ops::{dot, ranking, soft_cap, softmax};

fn indices(selection: &[f32]) -> impl Iterator<Item = usize> {
    selection.iter().map(|index| index.to_bits() as usize)
}

impl Interpreter {
    /// The entries of a cache that the token at `position` sees.
    pub(crate) fn entries(&self, cache: CacheId, sequence: u32, position: u32) -> Vec<&[f32]> {
        let stride = self.graph[cache].stride.unwrap_or(1) as usize;
        let blocks = self.pasts[&(cache, sequence)][..=position as usize].chunks_exact(stride);
        blocks.map(|block| &block[stride - 1][..]).collect()
    }

    /// `of` gives the token's row of a value.
    pub(crate) fn attend<'a>(
        &'a self,
        op: &Op,
        attending: Attending,
        (sequence, position): (u32, u32),
        of: &dyn Fn(ValueId) -> &'a [f32],
    ) -> Vec<f32> {
        let Attending { q, keys, values, value_size, scale, window, .. } = attending;
        let [stored_keys, stored_values] =
            [keys, values.unwrap_or(keys)].map(|id| &self.pasts[&(id, sequence)]);
        let end = position as usize + 1;
        let start = window.map_or(0, |window| end.saturating_sub(window as usize));
        let positions = match *op {
            Op::Attention { ahead: Some(ahead), .. } => {
                Vec::from_iter(start..stored_keys.len().min(end + of(ahead)[0] as u32 as usize))
            }
            Op::SparseAttention { selection, block, tail, .. } => {
                let block = block as usize;
                let whole = indices(of(selection)).filter(|&index| index < end / block);
                let rest = if tail { end / block * block..end } else { 0..0 };
                whole.flat_map(|index| index * block..(index + 1) * block).chain(rest).collect()
            }
            _ => Vec::from_iter(start..end),
        };
        let mut seen = Vec::from_iter(positions.iter().map(|&at| [&stored_keys[at][..], &stored_values[at]]));
        if let Op::CompressedAttention { entries, selection, .. } = *op {
            let all = self.entries(entries, sequence, position);
            let chosen = selection.map_or(Vec::from_iter(0..all.len()), |id| indices(of(id)).collect());
            seen.extend(chosen.into_iter().filter_map(|index| all.get(index)).map(|&entry| [entry; 2]));
        }
        let sinks = match *op {
            Op::Attention { sinks, .. } | Op::CompressedAttention { sinks, .. } => {
                sinks.map(|id| &self.weights[id.index()][..])
            }
            Op::BiasedAttention { sinks, .. } => sinks.map(of),
            _ => None,
        };
        // The score of a query head for the key that is `index`th among those that it sees.
        let adjusted = |score: f64, head: usize, index: usize| {
            let Op::BiasedAttention { cap, relative, distances, .. } = *op else { return score };
            let capped = cap.map_or(score, |cap| soft_cap(score as f32, cap).into());
            let Some((relative, distances)) = relative.zip(distances) else { return capped };
            let rows = self.weights[distances.index()].chunks(self.graph[distances].columns as usize);
            let own = &of(relative)[head * rows.len()..];
            let distance = position as usize - positions[index];
            capped
                + rows
                    .zip(own)
                    .filter_map(|(row, own)| Some(f64::from(row.get(distance)? * own)))
                    .sum::<f64>()
        };

        let [key_width, value_width] = [keys, values.unwrap_or(keys)].map(|id| self.graph[id].width as usize);
        let group = of(q).len() / key_width / self.graph[keys].heads as usize;
        let mut result = Vec::new();
        for (head, q) in of(q).chunks(key_width).enumerate() {
            let shared = head / group;
            let plain =
                seen.iter().map(|[k, _]| dot(q, &k[shared * key_width..][..key_width]) * f64::from(scale));
            let mut scores =
                Vec::from_iter(plain.enumerate().map(|(index, score)| adjusted(score, head, index)));
            scores.extend(sinks.map(|sinks| f64::from(sinks[head])));
            let mut sums = vec![0.0; value_size as usize];
            for (share, [_, v]) in softmax(&scores).iter().zip(&seen) {
                sums.iter_mut()
                    .zip(&v[shared * value_width..])
                    .for_each(|(sum, &v)| *sum += share * f64::from(v));
            }
            result.extend(sums.iter().map(|&sum| sum as f32));
        }
        result
    }
}

pub(crate) fn index_scores(q: &[f32], weights: Option<&[f32]>, entries: &[&[f32]]) -> Vec<f64> {
    let weight = |head: usize| weights.map_or(1.0, |weights| f64::from(weights[head]));
    let score = |key: &&[f32]| {
        q.chunks(key.len()).enumerate().fold(0.0, |sum, (head, q)| sum + weight(head) * dot(q, key).max(0.0))
    };
    entries.iter().map(score).collect()
}

/// What a backend chose, and by how much each of those may fall short.
pub(crate) struct Favoured<'a> {
    chosen: &'a [f32],
    margin: f64,
}

impl<'a> Favoured<'a> {
    /// The margin is for queries in `f16`, and for a quantized key, where a tie can move a value by a whole step.
    pub(crate) fn new(chosen: &'a [f32], scores: &[f64], keys: Encoding) -> Self {
        let share = if keys.block_values() > 1 { 0.05 } else { 0.005 };
        Self { chosen, margin: share * scores.iter().fold(0.0, |largest, score| score.abs().max(largest)) }
    }
}

/// `candidates` comes with the entries in each of its blocks.
pub(crate) fn select(
    scores: &[f64],
    count: u32,
    block: Option<u32>,
    candidates: Option<(&[f32], u32)>,
    favoured: Favoured<'_>,
) -> Vec<f32> {
    let best_of = |block: &[f64]| block.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let mut scores = Vec::from_iter(scores.chunks(block.unwrap_or(1) as usize).map(best_of));
    if let Some(newest) = scores.last_mut().filter(|_| block.is_some()) {
        *newest = f64::INFINITY;
    }
    for index in indices(favoured.chosen) {
        scores.get_mut(index).into_iter().for_each(|score| *score += favoured.margin);
    }
    let is_open = |entry: &usize| {
        candidates.is_none_or(|(blocks, size)| indices(blocks).any(|block| block == entry / size as usize))
    };
    let best = ranking(&scores).into_iter().filter(is_open).take(count as usize);
    let mut chosen = Vec::from_iter(best.map(|index| index as u32));
    chosen.sort_unstable();
    chosen.resize(count as usize, NO_INDEX);
    chosen.into_iter().map(f32::from_bits).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backend_decides_a_near_tie_and_nothing_else() {
        let scores = [10.0, 5.0, 4.99, 4.9];
        let beside = |chosen: [u32; 2]| {
            let chosen = chosen.map(f32::from_bits);
            let favoured = Favoured::new(&chosen, &scores, Encoding::F16);
            Vec::from_iter(indices(&select(&scores, 2, None, None, favoured)))
        };
        assert_eq!([beside([0, 2]), beside([0, 3]), beside([0, NO_INDEX])], [[0, 2], [0, 1], [0, 1]]);
    }
}

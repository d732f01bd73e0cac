//! Seeded weights and inputs, of sizes that keep every value near 1.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use fastrand::Rng;
use plimsoll_backend_api::graph::{Element, Graph, Op, ValueId, Weight};
use plimsoll_backend_api::{Encoding, Error, Result};
use plimsoll_reference::Pattern;

/// The rows and the experts after which a weight repeats. No tile's size is a multiple of either.
const PERIOD: u32 = 37;
const EXPERT_PERIOD: u32 = 3;

/// The values from whose blocks the rows of one length are drawn.
const POOL_VALUES: usize = 61 * 256;

/// The fresh starts for one block, and the changes that are tried after each.
const MAX_STARTS: u32 = 100;
const MAX_CHANGES: u32 = 2000;

/// Rows longer than this get values no smaller, since some encodings have no such scale.
const LONGEST_ROW: u32 = 1 << 16;

/// What is held of one weight: see [`Pattern`].
pub(crate) struct Seeded {
    pub(crate) bytes: Vec<u8>,
    pub(crate) rows: u32,
    pub(crate) matrices: u32,
}

impl Seeded {
    pub(crate) fn pattern(&self) -> Pattern<'_> {
        Pattern { bytes: &self.bytes, rows: self.rows }
    }
}

/// One for each weight of `graph`.
pub(crate) fn weights(graph: &Graph, rng: &mut Rng) -> Result<Vec<Seeded>> {
    let mut pools = HashMap::new();
    let mut all = Vec::new();
    for (index, &weight) in graph.weights().iter().enumerate() {
        let Weight { encoding, columns, rows, experts, .. } = weight;
        let any = |test: &dyn Fn(&Op) -> bool| graph.ops().iter().any(test);
        let is_matrix = any(&|op| match *op {
            Op::MatMul { weight, .. } | Op::ExpertMatMul { weight, .. } | Op::Embed { table: weight, .. } => {
                weight.index() == index
            }
            _ => false,
        });
        if !is_matrix {
            let is_rates = any(&|op| match op {
                Op::DeltaRule { rates, .. }
                | Op::ChannelDeltaRule { rates, .. }
                | Op::SelectiveScan { rates, .. } => rates.index() == index,
                _ => false,
            });
            let factor = if is_rates { -0.1 } else { 1.0 };
            let values = Vec::from_iter((0..columns * rows).map(|_| factor * (0.5 + rng.f32())));
            all.push(Seeded {
                bytes: encoded(encoding, &values).ok_or_else(|| unknown(encoding))?,
                rows,
                matrices: 1,
            });
            continue;
        }
        // A router whose rows repeated would have ties, which rounding may break either way.
        let routes = any(&|op| op.router_logits().is_some_and(|logits| graph[logits].width == rows));
        let rows = if routes && experts == 0 { rows } else { rows.min(PERIOD) };
        let matrices = experts.clamp(1, EXPERT_PERIOD);
        let pool = match pools.entry((encoding, columns)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(pool(encoding, (3.0 / columns.min(LONGEST_ROW) as f32).sqrt(), rng)?)
            }
        };
        let block = encoding.block_bytes();
        let mut bytes = vec![0; weight.row_bytes() * (rows * matrices) as usize];
        for to in bytes.chunks_mut(block) {
            to.copy_from_slice(&pool[rng.usize(..pool.len() / block) * block..][..block]);
        }
        all.push(Seeded { bytes, rows, matrices });
    }
    Ok(all)
}

/// `rows` rows of an input.
pub(crate) fn input(graph: &Graph, value: ValueId, rows: usize, rng: &mut Rng) -> Vec<f32> {
    let count = rows * graph[value].width as usize;
    let is_places = |reader: ValueId| match *graph.op(reader) {
        Op::Rope { positions: places, .. } | Op::Attention { ahead: places, .. } => places == Some(value),
        _ => false,
    };
    if graph.readers(value).any(is_places) {
        return (0..count).map(|_| f32::from(rng.u8(..))).collect();
    }
    if graph[value].element == Element::Float {
        return noise(count, 3f32.sqrt(), rng);
    }
    if graph[value].element == Element::Index {
        // A selection rises. Its readers pass over the numbers that are past a token.
        let next = |index: u32| f32::from_bits(2 * index + rng.u32(..2));
        return (0..graph[value].width).cycle().take(count).map(next).collect();
    }
    let experts = |reader: ValueId| match *graph.op(reader) {
        Op::ExpertMatMul { weight, .. } => Some(graph[weight].experts),
        Op::Scale { factor, .. } => Some(graph[factor].columns),
        _ => None,
    };
    let experts = graph.readers(value).filter_map(experts).min().unwrap_or(1);
    (0..count).flat_map(|_| [f32::from_bits(rng.u32(..experts)), 0.1 + rng.f32()]).collect()
}

fn noise(count: usize, bound: f32, rng: &mut Rng) -> Vec<f32> {
    (0..count).map(|_| (2.0 * rng.f32() - 1.0) * bound).collect()
}

fn unknown(encoding: Encoding) -> Error {
    Error::unsupported(format!("the self-check cannot make weights in {encoding}"))
}

fn encoded(encoding: Encoding, values: &[f32]) -> Option<Vec<u8>> {
    let mut bytes = vec![0; encoding.bytes_for(values.len() as u64)? as usize];
    encoding.codec()?.encode(values, &mut bytes);
    Some(bytes)
}

/// Blocks whose largest value is about `peak`.
fn pool(encoding: Encoding, peak: f32, rng: &mut Rng) -> Result<Vec<u8>> {
    if let Some(bytes) = encoded(encoding, &noise(POOL_VALUES, peak, rng)) {
        return Ok(bytes);
    }
    let decoder = encoding.decoder().ok_or_else(|| unknown(encoding))?;
    let mut values = vec![0f32; encoding.block_values()];
    let mut doublings_off = |block: &[u8]| {
        decoder.decode(block, &mut values);
        let largest = values.iter().map(|x| x.abs()).max_by(f32::total_cmp).unwrap_or_default();
        (largest / peak).log2().abs().min(f32::MAX)
    };
    let mut bytes = vec![0; POOL_VALUES / encoding.block_values() * encoding.block_bytes()];
    let mut blocks = bytes.chunks_mut(encoding.block_bytes());
    let found = blocks.all(|block| (0..MAX_STARTS).any(|_| search(block, &mut doublings_off, rng)));
    found.then_some(bytes).ok_or_else(|| unknown(encoding))
}

/// Stands in for an encoder: `block` starts as any bytes, and keeps each change that lowers its `distance`, down to 1.
fn search(block: &mut [u8], mut distance: impl FnMut(&[u8]) -> f32, rng: &mut Rng) -> bool {
    rng.fill(block);
    let mut least = distance(block);
    (0..MAX_CHANGES).any(|_| {
        let at = rng.usize(..block.len());
        let before = block[at];
        block[at] = match rng.u8(..3) {
            0 => rng.u8(..),
            1 => before >> rng.u8(1..8),
            _ => before.wrapping_add_signed(rng.i8(-4..=4)),
        };
        match distance(block) {
            nearer if nearer < least => least = nearer,
            _ => block[at] = before,
        }
        least <= 1.0
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_has_blocks_of_the_size_that_a_row_needs() {
        for (encoding, decoder) in
            Encoding::ALL.iter().filter_map(|&encoding| Some((encoding, encoding.decoder()?)))
        {
            for columns in [32, 700, 4096, 14_336, LONGEST_ROW] {
                let peak = (3.0 / columns as f32).sqrt();
                let mut values = vec![0.0; POOL_VALUES];
                decoder.decode(&pool(encoding, peak, &mut Rng::with_seed(1)).unwrap(), &mut values);
                let size = (values.iter().map(|x| x * x).sum::<f32>() / POOL_VALUES as f32).sqrt() / peak;
                assert!((0.2..1.5).contains(&size), "{encoding}, {columns} columns: {size}");
            }
        }
    }
}

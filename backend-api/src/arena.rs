//! Turns lifetimes into offsets in one block of scratch memory.

use std::ops::RangeInclusive;

use crate::ALIGNMENT;

/// Memory that is needed from one instruction to another.
#[derive(Clone, Debug)]
pub struct Lifetime {
    /// Its size.
    pub bytes: u64,
    /// The first and the last instruction that use it.
    pub used: RangeInclusive<usize>,
}

/// Offsets at which no two lifetimes that are live together overlap.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Arena {
    /// One for each lifetime, each a multiple of [`ALIGNMENT`].
    pub offsets: Vec<u64>,
    /// The size of the whole block, also a multiple of [`ALIGNMENT`].
    pub bytes: u64,
}

impl Arena {
    /// Places the largest first, each in the lowest gap that holds it.
    pub fn pack(lifetimes: &[Lifetime]) -> Self {
        let mut order: Vec<usize> = (0..lifetimes.len()).collect();
        order.sort_by_key(|&index| std::cmp::Reverse(lifetimes[index].bytes));
        let mut offsets = vec![0; lifetimes.len()];
        // Start, end and index, sorted by start.
        let mut placed: Vec<(u64, u64, usize)> = Vec::new();
        for index in order {
            let Lifetime { bytes, used } = &lifetimes[index];
            let bytes = bytes.next_multiple_of(ALIGNMENT);
            let mut offset = 0;
            for &(start, end, other) in &placed {
                let other = &lifetimes[other].used;
                if other.start() <= used.end() && used.start() <= other.end() {
                    if offset + bytes <= start {
                        break;
                    }
                    offset = offset.max(end);
                }
            }
            offsets[index] = offset;
            placed.insert(placed.partition_point(|other| other.0 < offset), (offset, offset + bytes, index));
        }
        Self { offsets, bytes: placed.iter().map(|&(_, end, _)| end).max().unwrap_or(0) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_reused_once_it_is_dead() {
        let chain =
            [(1000, 0..=1), (512, 1..=2), (1024, 2..=3)].map(|(bytes, used)| Lifetime { bytes, used });
        assert_eq!(Arena::pack(&chain), Arena { offsets: vec![0, 1024, 0], bytes: 1536 });
    }

    #[test]
    fn no_two_live_ranges_overlap() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let lifetimes: Vec<_> = (0..rng.usize(1..30))
                .map(|_| {
                    let start = rng.usize(0..20);
                    Lifetime { bytes: rng.u64(1..5000), used: start..=start + rng.usize(0..8) }
                })
                .collect();
            let arena = Arena::pack(&lifetimes);
            for time in 0..30 {
                let live = lifetimes.iter().zip(&arena.offsets).filter(|(life, _)| life.used.contains(&time));
                let mut ranges: Vec<_> = live.map(|(life, &at)| (at, at + life.bytes)).collect();
                ranges.sort();
                assert!(ranges.windows(2).all(|pair| pair[0].1 <= pair[1].0), "{lifetimes:?}");
                assert!(ranges.iter().all(|&(at, end)| at % ALIGNMENT == 0 && end <= arena.bytes));
            }
        }
    }
}

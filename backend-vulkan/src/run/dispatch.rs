//! Cuts launches into dispatches that a device allows, and those into submissions that end within a driver's timeout.

use super::Launch;
use crate::profile::Profile;

/// A box of one launch's grid.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dispatch {
    /// The index of the launch.
    pub(crate) launch: usize,
    pub(crate) origin: [u32; 3],
    pub(crate) size: [u32; 3],
}

/// The dispatches of each submission, of which there is at least one. Only a single workgroup may exceed the profile's work.
pub(crate) fn submissions(launches: &[Launch], profile: &Profile) -> Vec<Vec<Dispatch>> {
    let most_work = 1u64 << profile.work;
    let mut all = Vec::new();
    let mut open = Vec::new();
    let mut open_work = 0u64;
    for (index, launch) in launches.iter().enumerate() {
        for (origin, size) in boxes(launch.grid, profile.groups, most_work / launch.work.max(1)) {
            let work = size.iter().map(|&side| u64::from(side)).product::<u64>() * launch.work;
            if work > 0 && open_work > 0 && open_work.saturating_add(work) > most_work {
                all.push(std::mem::take(&mut open));
                open_work = 0;
            }
            open.push(Dispatch { launch: index, origin, size });
            open_work += work;
        }
    }
    all.push(open);
    all
}

/// Cuts a grid into boxes of about one size, within both limits: the origin and the size of each.
fn boxes(grid: [u32; 3], most_side: u32, mut most_groups: u64) -> impl Iterator<Item = ([u32; 3], [u32; 3])> {
    let most = grid.map(|side| {
        let most = most_groups.clamp(1, most_side.into()) as u32;
        let even = side.div_ceil(side.div_ceil(most).max(1)).max(1);
        most_groups /= u64::from(even);
        even
    });
    let starts = move |side: usize| (0..grid[side]).step_by(most[side] as usize);
    let origins = starts(2).flat_map(move |z| starts(1).flat_map(move |y| starts(0).map(move |x| [x, y, z])));
    origins.map(move |origin| (origin, [0, 1, 2].map(|side| most[side].min(grid[side] - origin[side]))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn boxes_cover_a_grid_once_within_their_limits() {
        for grid in [[1, 1, 1], [7, 5, 3], [64, 1, 2], [0, 4, 4]] {
            for (most_side, most_groups) in [(65535, u64::MAX), (3, u64::MAX), (65535, 10), (4, 17), (9, 0)] {
                let mut groups = Vec::new();
                for (origin, size) in boxes(grid, most_side, most_groups) {
                    assert!(size.iter().all(|side| (1..=most_side).contains(side)));
                    assert!(u64::from(size.iter().product::<u32>()) <= most_groups.max(1));
                    let [xs, ys, zs] = [0, 1, 2].map(|side| origin[side]..origin[side] + size[side]);
                    for (y, z) in ys.flat_map(|y| zs.clone().map(move |z| (y, z))) {
                        groups.extend(xs.clone().map(|x| x + grid[0] * (y + grid[1] * z)));
                    }
                }
                groups.sort_unstable();
                assert_eq!(groups, Vec::from_iter(0..grid.iter().product::<u32>()));
            }
        }
    }
}

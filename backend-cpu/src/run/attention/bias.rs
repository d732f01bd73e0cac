//! The soft cap and the relative position bias of attention's scores.

use plimsoll_backend_api::Encoding;
use plimsoll_backend_api::graph::Op;

use super::reduce::TILE;
use super::{Attention, Block};
use crate::kernels::{Panel, Sweep};

impl Attention<'_> {
    /// Changes the scores that one of a block's rows has for the positions from `first` on, which are in one tile.
    pub(super) fn adjust(&self, block: &Block, row: usize, first: usize, scores: &mut [f32]) {
        let Op::BiasedAttention { cap, relative, distances, .. } = *self.op else { return };
        let frame = self.frame;
        let spare = &mut [0.0; TILE][..scores.len()];
        if let Some(cap) = cap {
            spare.copy_from_slice(scores);
            frame.kernels.soft_cap(spare, cap, scores);
        }
        let Some((relative, distances)) = relative.zip(distances).filter(|_| !scores.is_empty()) else {
            return;
        };
        let table = frame.program.plan.graph[distances];
        let [extent, depth] = [table.columns, table.rows].map(|n| n as usize);
        let group = self.shape.group;
        let nearest = block.span.position as usize + row / group + 1 - first - scores.len();
        let width = extent.saturating_sub(nearest).min(scores.len());
        if width == 0 {
            return;
        }
        let own = &frame.row(relative, block.row + row / group)[(block.head * group + row % group) * depth..];
        let start = frame.floats(distances)[nearest..].as_ptr().cast();
        let panel = Panel { start, encoding: Encoding::F32, stride: extent, transposed: false };
        let next = (std::ptr::null(), 0);
        let sweep = Sweep { rows: 1, depth, width, left_stride: depth, out_stride: width, add: false, next };
        // SAFETY: the table has that many rows, and that many columns from the nearest distance on.
        unsafe { frame.kernels.sweep(&sweep, own, panel, spare) };
        scores.iter_mut().rev().zip(&spare[..width]).for_each(|(score, bias)| *score += bias);
    }
}

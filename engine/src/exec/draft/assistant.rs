//! Drafts with Gemma 4's assistant. Its cache is a copy of two of the model's layers, and a draft adds nothing to it:
//! each step stores the last position's keys and values again.

use plimsoll_model::Side;

use super::{Drafter, Wanted};
use crate::Result;
use crate::exec::executor::Extras;
use crate::exec::runtime::Runtime;

impl Drafter {
    pub(super) fn draft_with_assistant(&mut self, runtime: &mut Runtime, wanted: Wanted) -> Result<Vec<u32>> {
        let Wanted { sequence, len, .. } = wanted;
        if self.features.last(sequence).is_none() {
            return Ok(Vec::new());
        }
        let (_, pairs) = self.executor.side(Side::Positions);
        let positions = vec![len as f32; pairs];
        let extras = Extras { sides: &[(Side::Positions, &positions)], ..Extras::default() };
        self.chain(runtime, wanted, extras, |drafter, devices, drafted| {
            match drafted {
                0 => drafter.features.feed_last(devices, &drafter.executor, sequence, 0)?,
                _ => drafter.feed_back(devices)?,
            }
            Ok(drafter.executor.pages.rewind(sequence))
        })
    }
}

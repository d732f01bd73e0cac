//! Drafts with an EAGLE-3 head. A position has the model's features there, and the token that comes next.
//!
//! That token is not known yet at a sequence's end. The last position is stored with a stand-in, so that the cache
//! is as long as the model's, and is stored again when the token comes.

use super::follow::Rows;
use super::{Drafter, Wanted};
use crate::Result;
use crate::exec::executor::Extras;
use crate::exec::feed::{Feed, Logits};
use crate::exec::runtime::Runtime;

impl Drafter {
    /// Whether the next step can store a sequence's last position again. If so, it must.
    fn reopen_last(&mut self, sequence: u32) -> bool {
        self.features.last(sequence).is_some() && self.executor.pages.rewind(sequence)
    }

    pub(super) fn eagle3_rows(&mut self, sequence: u32, new: &[u32]) -> Rows {
        let starts_earlier = self.reopen_last(sequence);
        let stand_in = &new[new.len() - 1..];
        Rows { tokens: [&new[usize::from(!starts_earlier)..], stand_in].concat(), starts_earlier }
    }

    pub(super) fn draft_with_eagle3(&mut self, runtime: &mut Runtime, wanted: Wanted) -> Result<Vec<u32>> {
        let Wanted { sequence, last, .. } = wanted;
        // This leaves the fusion of the last features where the first draft step takes it.
        self.features.feed_last(&mut runtime.devices, &self.executor, sequence, 0)?;
        if !self.reopen_last(sequence)
            || !self.fill(runtime, &[Feed::new(sequence, &[last], Logits::None)])?
        {
            return Ok(Vec::new());
        }
        let proposed =
            self.chain(runtime, wanted, Extras::default(), |drafter, devices, drafted| match drafted {
                0 => Ok(drafter.reopen_last(sequence)),
                _ => drafter.feed_back(devices).map(|()| true),
            })?;
        self.drop_draft(&mut runtime.devices, wanted).map(|()| proposed)
    }
}

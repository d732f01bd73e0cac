//! Drafts with the model's MTP block. A position has its token, and the hidden state from which that was predicted.

use super::{Drafter, Wanted};
use crate::Result;
use crate::exec::executor::Extras;
use crate::exec::runtime::Runtime;

impl Drafter {
    pub(super) fn draft_with_mtp(&mut self, runtime: &mut Runtime, wanted: Wanted) -> Result<Vec<u32>> {
        let proposed = self.chain(runtime, wanted, Extras::default(), |drafter, devices, drafted| {
            match drafted {
                0 => drafter.features.feed_last(devices, &drafter.executor, wanted.sequence, 0)?,
                _ => drafter.feed_back(devices)?,
            }
            Ok(true)
        })?;
        self.drop_draft(&mut runtime.devices, wanted).map(|()| proposed)
    }
}

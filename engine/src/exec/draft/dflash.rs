//! Drafts with a DFlash head: in one step, whose tokens are the last that is known and a mask for each that is wanted.

use plimsoll_backend_api::Limits;
use plimsoll_model::Side;

use super::{Drafter, Wanted, tolerate};
use crate::Result;
use crate::exec::executor::Extras;
use crate::exec::feed::{Feed, Logits};
use crate::exec::runtime::Runtime;

impl Drafter {
    pub(super) fn draft_with_dflash(
        &mut self,
        runtime: &mut Runtime,
        wanted: Wanted,
        mask: u32,
    ) -> Result<Vec<u32>> {
        let Limits { tokens, outputs, .. } = self.executor.limits;
        let count = wanted.count.min(outputs.min(tokens - 1) as usize);
        let mut block = vec![mask; 1 + count];
        block[0] = wanted.last;
        let ahead = vec![count as f32; block.len()];
        let sides =
            Vec::from_iter(self.executor.is_fed(Side::Lookahead).then_some((Side::Lookahead, &ahead[..])));
        let feed = Feed::new(wanted.sequence, &block, Logits::Tail(count as u32));
        let extras = Extras { sides: &sides, ..Extras::default() };
        let mut proposed = Vec::new();
        if count > 0 && tolerate(self.executor.step(runtime, &[feed], extras))?.is_some() {
            while proposed.len() < count
                && let Some(token) = self.likeliest(&mut runtime.devices, proposed.len())?
            {
                proposed.push(token);
            }
            self.drop_draft(&mut runtime.devices, wanted)?;
        }
        Ok(proposed)
    }
}

//! The engine's calls to its drafter.

use plimsoll_gguf::Mapping;

use super::{DraftCost, Drafter};
use crate::Result;
use crate::error::StepError;
use crate::exec::engine::Engine;
use crate::plan::files::File;

impl Engine {
    /// Up to `count` tokens that the plan's draft model, draft head or MTP block expects to follow `history`, which is
    /// the sequence with at least one token more. Without any of those, there are none.
    pub fn draft(&mut self, sequence: u32, history: &[u32], count: usize) -> Result<Vec<u32>> {
        self.model.check_active(sequence)?;
        let Some(drafter) = self.drafter.as_mut().filter(|_| count > 0) else { return Ok(Vec::new()) };
        let proposed = drafter.propose(&mut self.loaded.runtime, sequence, history, count)?;
        Ok(proposed.into_iter().take_while(|&token| token < self.model.vocabulary).collect())
    }

    /// A row of the logits of the last step that [`draft`](Self::draft) took. DFlash has one for each token of the
    /// draft, and any other drafter only the last token's. A token that it cannot draft has minus infinity.
    pub fn draft_logits(&mut self, row: usize) -> Result<Vec<f32>> {
        let drafter = self.drafter.as_ref().ok_or(StepError::NoLogits { row, rows: 0 })?;
        drafter.logits(&mut self.loaded.runtime.devices, row, self.model.vocabulary)
    }

    /// `None` if it has no drafter.
    pub(crate) fn drafter_cost(&self) -> Option<DraftCost> {
        self.drafter.as_ref().map(|drafter| drafter.cost(&self.model))
    }

    /// The shards of the model, its adapters and its draft head, which together decide what a cached prefix holds.
    pub(crate) fn cached_shards(&self) -> impl Iterator<Item = &Mapping> {
        let has_head = self.drafter.as_ref().is_some_and(Drafter::is_head);
        self.loaded.runtime.files.shards(move |file| match file {
            File::Model | File::Adapter(_) => true,
            File::DraftModel => has_head,
            File::Projector => false,
        })
    }
}

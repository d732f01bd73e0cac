//! Drafts with a whole small model, which reads the tokens for itself.

use plimsoll_backend_api::PAGE_TOKENS;

use super::{Drafter, Wanted, tolerate};
use crate::Result;
use crate::exec::executor::Extras;
use crate::exec::runtime::Runtime;

impl Drafter {
    pub(super) fn draft_with_model(
        &mut self,
        runtime: &mut Runtime,
        wanted: Wanted,
        earlier: &[u32],
    ) -> Result<Vec<u32>> {
        if !self.catch_up(runtime, wanted.sequence, earlier)? {
            return Ok(Vec::new());
        }
        self.chain(runtime, wanted, Extras::default(), |drafter, devices, drafted| {
            if drafted == 1 {
                // From here on it holds tokens that may be rejected.
                drafter.executor.checkpoint(devices, wanted.sequence, true)?;
            }
            Ok(true)
        })
    }

    /// Whether it now holds exactly `tokens`.
    fn catch_up(&mut self, runtime: &mut Runtime, sequence: u32, tokens: &[u32]) -> Result<bool> {
        let held = self.executor.fork(&mut runtime.devices, sequence, sequence, tokens.len() as u32)?;
        let tokens = &tokens[held as usize..];
        // A draft model that caught up late shares fewer pages among its snapshots than the model does.
        if (self.executor.pages.room() as usize) < tokens.len() + 2 * PAGE_TOKENS as usize {
            self.executor.pages.empty_snapshots();
        }
        if tokens.iter().any(|&token| token >= self.executor.vocabulary) {
            return Ok(false);
        }
        Ok(tolerate(self.executor.advance(runtime, sequence, tokens))?.is_some())
    }
}

//! Fills the cache of an MTP block or a draft head after each step of the model, while its features are still there.

use plimsoll_backend_api::Span;
use plimsoll_model::HeadKind;

use super::{Drafter, Kind, tolerate};
use crate::Result;
use crate::exec::executor::{Executor, Extras};
use crate::exec::feed::{Feed, Logits};
use crate::exec::runtime::Runtime;

/// The rows with which a drafter follows some new tokens of one sequence.
pub(super) struct Rows {
    /// One for each row.
    pub(super) tokens: Vec<u32>,
    /// Whether the first row takes the features of the token before the new ones. The other rows take theirs, in order.
    pub(super) starts_earlier: bool,
}

impl Drafter {
    pub(crate) fn follow(
        &mut self,
        runtime: &mut Runtime,
        model: &Executor,
        feeds: &[Feed<'_>],
    ) -> Result<()> {
        if !self.follows() {
            return Ok(());
        }
        let devices = &mut runtime.devices;
        self.features.note_step(model, feeds);
        let mut own = Vec::new();
        let mut row = 0;
        for (feed, &Span { sequence, position, len }) in feeds.iter().zip(&model.spans) {
            // It is ahead if the model had to go further back than it was asked to.
            let held = self.executor.len(sequence)?;
            if !(position..position + len).contains(&held) {
                continue;
            }
            if held == position && self.executor.pages.needs_checkpoints() {
                // The model may go back to here, and this may have to join it after it has run ahead.
                self.executor.checkpoint(devices, sequence, true)?;
            }
            let new = &feed.tokens[(held - position) as usize..];
            let Rows { mut tokens, starts_earlier } = match self.kind {
                Kind::Head(HeadKind::Eagle3) => self.eagle3_rows(sequence, new),
                kind => Rows { tokens: new.to_vec(), starts_earlier: kind == Kind::Mtp },
            };
            // A head's own embedding may lack the model's padding.
            tokens.iter_mut().for_each(|token| *token = (*token).min(self.executor.vocabulary - 1));
            if starts_earlier {
                self.features.feed_last(devices, &self.executor, sequence, row)?;
            }
            let first = usize::from(starts_earlier);
            let positions = held..held + (tokens.len() - first) as u32;
            self.features.feed(devices, [model, &self.executor], (sequence, positions), row + first)?;
            let last = self.features.read(devices, model, sequence, position + len)?;
            self.features.set_last(sequence, last);
            row += tokens.len();
            own.push((sequence, tokens));
        }
        let feeds =
            Vec::from_iter(own.iter().map(|(sequence, tokens)| Feed::new(*sequence, tokens, Logits::None)));
        if feeds.is_empty() { Ok(()) } else { self.fill(runtime, &feeds).map(drop) }
    }

    /// Stores the rows that have been fed, and returns whether it could.
    pub(super) fn fill(&mut self, runtime: &mut Runtime, feeds: &[Feed<'_>]) -> Result<bool> {
        let extras = Extras { only_fills: self.is_head(), ..Extras::default() };
        Ok(tolerate(self.executor.step(runtime, feeds, extras))?.is_some())
    }
}

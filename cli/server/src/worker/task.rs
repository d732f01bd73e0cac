//! What the batch schedules: a prompt, and the answer to it so far.

use std::sync::Arc;
use std::time::Instant;

use plimsoll_engine::{Engine, Picture, Speculator, Tokenizer};

use super::answer::Answer;
use super::outbox::Outbox;
use crate::Result;
use crate::protocol::{Delta, Ending, Event, FinishReason};

/// One answer to write, or one input to embed.
pub(super) struct Task {
    pub(super) call: u64,
    pub(super) index: usize,
    /// The field that the prompt came from.
    pub(super) field: &'static str,
    pub(super) prompt: Arc<[u32]>,
    /// What the prompt's image tokens stand for.
    pub(super) pictures: Vec<Arc<Picture>>,
    pub(super) answer: Option<Answer>,
    pub(super) stream: bool,
    /// Whether it may start from cached tokens.
    pub(super) reuses: bool,
    /// The prompt's tokens that need no score, or have theirs.
    pub(super) scored: usize,
    pub(super) cached: usize,
    pub(super) speculator: Speculator,
    arrived: Instant,
    pub(super) started: Option<Instant>,
    pub(super) first_token: Option<Instant>,
}

impl Task {
    /// Without an answer, the prompt is embedded.
    pub(super) fn new(
        call: u64,
        index: usize,
        field: &'static str,
        prompt: Arc<[u32]>,
        answer: Option<Answer>,
    ) -> Self {
        let (scored, arrived) = (prompt.len(), Instant::now());
        let (stream, reuses, started, first_token) = (false, false, None, None);
        Self {
            call,
            index,
            field,
            prompt,
            pictures: Vec::new(),
            answer,
            stream,
            reuses,
            scored,
            cached: 0,
            speculator: Speculator::default(),
            arrived,
            started,
            first_token,
        }
    }

    pub(super) fn written(&self) -> &[u32] {
        self.answer.as_ref().map_or(&[], |answer| &answer.tokens)
    }

    pub(super) fn len(&self) -> usize {
        self.prompt.len() + self.written().len()
    }

    /// The tokens from `position` to the end of the prompt, or else to the end of the answer.
    pub(super) fn from(&self, position: usize) -> &[u32] {
        position
            .checked_sub(self.prompt.len())
            .map_or_else(|| &self.prompt[position..], |at| &self.written()[at..])
    }

    /// The start of its tokens that may come from a cache: not the last, nor any whose logits score the next.
    pub(super) fn reusable(&self) -> Vec<u32> {
        let needed = if self.scored < self.prompt.len() { self.scored } else { self.len() };
        self.prompt
            .iter()
            .chain(self.written())
            .take(if self.reuses { needed - 1 } else { 0 })
            .copied()
            .collect()
    }

    /// Takes the `row` of logits that follows its first `position` tokens, and says why if it ends here.
    pub(super) fn read(
        &mut self,
        engine: &mut Engine,
        tokenizer: &Tokenizer,
        row: usize,
        position: usize,
    ) -> Result<Option<FinishReason>> {
        let Some(answer) = &mut self.answer else { return Ok(None) };
        if let Some(&next) = self.prompt.get(position) {
            // After it was put back, it passes tokens that have their scores.
            if position == self.scored {
                answer.score(tokenizer, Some(engine.logits(row)?), next);
                self.scored += 1;
            }
            return Ok(None);
        }
        self.first_token.get_or_insert_with(Instant::now);
        let is_full = position >= engine.plan().context as usize;
        Ok(answer
            .advance(tokenizer, engine, row)?
            .or_else(|| is_full.then(|| answer.end(FinishReason::Length))))
    }

    /// Puts what is new into the outbox, and returns whether a client is waiting for it.
    pub(super) fn send(&mut self, outbox: &Outbox) -> bool {
        let Some(unsent) = self.answer.as_mut().map(|answer| &mut answer.unsent) else { return false };
        // Scores are large, so they do not pile up here even if nobody reads them yet.
        let is_due = (self.stream || !unsent.scores.is_empty()) && *unsent != Delta::default();
        if is_due {
            outbox.queue(self.call, &Event::Delta(self.index, std::mem::take(unsent)));
        }
        is_due && self.stream
    }

    /// Puts the rest of it into the outbox.
    pub(super) fn finish(self, reason: FinishReason, outbox: &Outbox) {
        let (now, tokens, draft) = (Instant::now(), self.written().len(), self.speculator.counts());
        let (started, first_token) = (self.started.unwrap_or(now), self.first_token.unwrap_or(now));
        let ending = Ending {
            reason,
            tokens,
            cached: self.cached,
            draft: (draft.proposed, draft.accepted),
            queue_seconds: (started - self.arrived).as_secs_f64(),
            prompt_seconds: (first_token - started).as_secs_f64(),
            generate_seconds: (now - first_token).as_secs_f64(),
        };
        if let Some(rest) = self.answer.map(|answer| answer.unsent).filter(|rest| *rest != Delta::default()) {
            outbox.queue(self.call, &Event::Delta(self.index, rest));
        }
        outbox.queue(self.call, &Event::Finished(self.index, ending));
    }
}

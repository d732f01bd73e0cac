//! When a waiting task may start, and what it takes from the caches.

use std::time::Instant;

use plimsoll_engine::Error as EngineError;

use super::slots::{OPENING, common};
use super::{Batch, PAGE, Running};
use crate::protocol::{Event, FinishReason};
use crate::worker::task::Task;
use crate::{Error, Result};

impl Batch<'_> {
    /// Starts the tasks at the head of the queue that have room.
    pub(super) fn admit(&mut self) -> Result {
        while !self.crowded && self.slots.has_free() {
            let Some(mut task) = self.waiting.pop_front() else { break };
            if task.len() > self.context() {
                self.turn_away(task);
                continue;
            }
            let images = self.engine.images();
            if !task.pictures.iter().all(|picture| images.is_some_and(|images| images.takes(picture))) {
                let problem = "the projector or its settings changed under this request; send it again";
                self.fail(task.call, Error::field(task.field, problem));
                continue;
            }
            if task.answer.is_some() && self.engine.is_encoder() {
                let problem =
                    "this model's attention.causal is false, so it writes no text; use /v1/embeddings";
                self.fail(task.call, Error::field("model", problem));
                continue;
            }
            let wanted = task.reusable();
            let claim = match self.is_coming(&wanted) {
                true => None,
                false => self.slots.claim(&mut self.engine, &wanted, task.prompt.len())?,
            };
            let Some(claim) = claim else {
                self.waiting.push_front(task);
                break;
            };
            let held = self.slots.tokens(claim.slot).len();
            if !self.make_room(held, task.len())? {
                self.slots.release(claim.slot);
                self.waiting.push_front(task);
                self.crowded = true;
                break;
            }
            if task.started.is_none() {
                (task.started, task.cached) = (Some(Instant::now()), held);
                self.work.cached_tokens += held as u64;
            }
            if task.answer.is_none() {
                // One at a time, so that answers get their steps between inputs.
                return self.embed(&task, claim.slot);
            }
            let marks = [claim.matched, task.prompt.len().saturating_sub(OPENING)];
            let marks =
                marks.into_iter().filter(|&mark| self.slots.needs_marks && mark >= held + OPENING).collect();
            self.running.push(Running { task, slot: claim.slot, marks });
        }
        Ok(())
    }

    /// The context has been shortened under a task.
    fn turn_away(&mut self, mut task: Task) {
        match task.answer.as_mut().filter(|answer| !answer.tokens.is_empty()) {
            Some(answer) => {
                let reason = answer.end(FinishReason::Length);
                self.finish(task, reason);
            }
            None => {
                let error =
                    Error::past_context(task.field, format_args!("{} tokens", task.len()), self.context());
                self.fail(task.call, error);
            }
        }
    }

    /// Whether a running task is about to compute a good deal more of `wanted` than any cache has. If so, it
    /// will make a checkpoint where the two part.
    fn is_coming(&mut self, wanted: &[u32]) -> bool {
        let enough = self.slots.longest_match(wanted) + PAGE;
        let alike = self.running.iter_mut().map(|running| (common(&running.task.prompt, wanted), running));
        let Some((shared, running)) =
            alike.filter(|(shared, _)| *shared >= enough).max_by_key(|(shared, _)| *shared)
        else {
            return false;
        };
        if self.slots.needs_marks && !running.marks.contains(&shared) {
            running.marks.push(shared);
        }
        true
    }

    /// Clears caches until a sequence can grow from `held` tokens to `len`, beside the prompts that have started
    /// and a page for each running answer. A task that is alone always fits.
    fn make_room(&mut self, held: usize, len: usize) -> Result<bool> {
        let growth = |held: usize, len: usize| len.next_multiple_of(PAGE) - held.next_multiple_of(PAGE);
        let promised =
            self.running.iter().map(|running| growth(self.held(running), running.task.len()) + PAGE);
        let needed = growth(held, len) + promised.sum::<usize>();
        while (self.engine.room() as usize) < needed {
            if !self.slots.evict(&mut self.engine)? {
                return Ok(self.running.is_empty());
            }
        }
        Ok(true)
    }

    fn embed(&mut self, task: &Task, slot: usize) -> Result {
        let started = Instant::now();
        match self.engine.embed(slot as u32, &task.prompt) {
            Ok(vector) => self.outbox.queue(task.call, &Event::Embedding(task.index, vector)),
            Err(error @ EngineError::Device { .. }) => return Err(error.into()),
            Err(error) => self.fail(task.call, error.into()),
        }
        self.work.prompt_tokens += task.prompt.len() as u64;
        self.work.prompt_seconds += started.elapsed().as_secs_f64();
        self.urgent = true;
        self.slots.clear(&mut self.engine, slot)
    }
}

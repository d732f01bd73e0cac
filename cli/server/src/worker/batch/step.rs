//! One step of the model for the running tasks: together, or speculating for one, or denoising each.

use std::time::Instant;

use plimsoll_engine::{Engine, Error as EngineError, Feed, Logits};

use super::{Batch, PAGE, Running};
use crate::worker::answer::Answer;
use crate::{Error, Result};

/// The most tokens of prompts in a step for which answers are waiting.
const CHUNK: usize = 128;

/// A running task's part in a step.
struct Share {
    running: usize,
    tokens: usize,
    logits: Logits,
    /// How many rows those logits are.
    rows: usize,
}

impl Batch<'_> {
    pub(super) fn advance(&mut self) -> Result {
        if self.engine.is_diffusion() {
            return self.denoise();
        }
        if self.may_speculate() {
            return self.speculate();
        }
        let shares = self.divide();
        if shares.is_empty() { Ok(()) } else { self.step(&shares) }
    }

    /// Divides a step's tokens and rows of logits: answers first, then prompts in order of arrival.
    fn divide(&self) -> Vec<Share> {
        let plan = self.engine.plan();
        let (mut tokens_left, mut rows_left) =
            (plan.ubatch as usize, plan.parallel.min(plan.ubatch) as usize);
        let (answers, prompts): (Vec<_>, Vec<_>) = self
            .running
            .iter()
            .enumerate()
            .partition(|(_, running)| running.task.len() - self.held(running) == 1);
        if !answers.is_empty() {
            tokens_left = tokens_left.min(answers.len() + CHUNK);
        }
        let mut shares = Vec::new();
        for (index, running) in answers.into_iter().chain(prompts) {
            let (task, held) = (&running.task, self.held(running));
            let to_mark = running.marks.iter().filter(|&&mark| mark > held).map(|mark| mark - held);
            let tokens = to_mark.fold(task.from(held).len().min(tokens_left), usize::min);
            // An image that must be whole may go past the chunk, but not past the step.
            let tokens = self.engine.cut(task.from(held), tokens);
            if tokens + shares.iter().map(|share: &Share| share.tokens).sum::<usize>() > plan.ubatch as usize
            {
                break;
            }
            let (tokens, logits, rows) = match held + tokens == task.len() {
                _ if task.scored < task.prompt.len() => {
                    (tokens.min(rows_left), Logits::All, tokens.min(rows_left))
                }
                true => (tokens, Logits::Last, 1),
                false => (tokens, Logits::None, 0),
            };
            if tokens > 0 && rows <= rows_left {
                (tokens_left, rows_left) = (tokens_left.saturating_sub(tokens), rows_left - rows);
                shares.push(Share { running: index, tokens, logits, rows });
            }
        }
        shares
    }

    fn step(&mut self, shares: &[Share]) -> Result {
        let started = Instant::now();
        let feed = |share: &Share| {
            let Running { task, slot, .. } = &self.running[share.running];
            let tokens = &task.from(self.slots.tokens(*slot).len())[..share.tokens];
            Feed::new(*slot as u32, tokens, share.logits)
        };
        let feeds: Vec<Feed<'_>> = shares.iter().map(feed).collect();
        for Running { task, slot, .. } in shares.iter().map(|share| &self.running[share.running]) {
            self.engine.expect(*slot as u32, task.len());
        }
        match self.engine.step(&feeds) {
            Err(error @ EngineError::ContextFull { .. }) => return self.relieve(error),
            // A streamed expert could not be read. The engine is sound, and other tasks may not need it.
            Err(error @ EngineError::Io { .. }) => {
                let error = Error::from(error);
                return self.retire(shares.iter().map(|share| (share.running, Err(error.clone()))).collect());
            }
            outcome => outcome?,
        }
        feeds.iter().for_each(|feed| self.slots.extend(feed.sequence as usize, feed.tokens));

        let (mut row, mut ended, mut of_prompts) = (0, Vec::new(), 0);
        for share in shares {
            let running = &self.running[share.running];
            let held = self.held(running);
            if held <= running.task.prompt.len() || held < running.task.len() {
                of_prompts += share.tokens;
            }
            if running.marks.contains(&held) {
                self.slots.mark(&mut self.engine, running.slot)?;
            }
            let rows = share.rows;
            let task = &mut self.running[share.running].task;
            let before = task.len();
            let read = |_, at| task.read(&mut self.engine, self.tokenizer, row + at, held - rows + at + 1);
            let outcome = (0..rows).try_fold(None, read);
            self.work.generated_tokens += (task.len() - before) as u64;
            self.urgent |= task.send(self.outbox);
            ended.extend(outcome.transpose().map(|outcome| (share.running, outcome)));
            row += rows;
        }
        let share_of_prompts =
            of_prompts as f64 / shares.iter().map(|share| share.tokens).sum::<usize>() as f64;
        let seconds = started.elapsed().as_secs_f64();
        self.work.steps += 1;
        self.work.prompt_tokens += of_prompts as u64;
        self.work.prompt_seconds += seconds * share_of_prompts;
        self.work.generate_seconds += seconds * (1.0 - share_of_prompts);
        self.retire(ended)
    }

    /// Whether one answer has the model to itself, and so may have proposed tokens checked in the spare rows.
    fn may_speculate(&self) -> bool {
        let is_writing =
            |own: &Running| !own.task.written().is_empty() && own.task.len() - self.held(own) <= PAGE;
        self.engine.plan().draft_max > 0 && matches!(&self.running[..], [only] if is_writing(only))
    }

    fn speculate(&mut self) -> Result {
        let (started, Running { task, slot, .. }) = (Instant::now(), &mut self.running[0]);
        let (mut history, mut speculator) =
            ([&task.prompt, task.written()].concat(), task.speculator.clone());
        let (before, most) = (history.len(), task.answer.as_ref().map_or(0, Answer::left));
        let mut ending = None;
        let mut choose = |engine: &mut Engine, row, tokens: &[u32]| {
            ending = task.read(engine, self.tokenizer, row, tokens.len()).transpose();
            Ok(task.written().last().copied().filter(|_| ending.is_none()))
        };
        let outcome = speculator.advance(&mut self.engine, *slot as u32, &mut history, most, &mut choose);
        self.slots.set(*slot, &history[..self.engine.len(*slot as u32)? as usize]);
        task.speculator = speculator;
        self.urgent |= task.send(self.outbox);
        self.work.steps += 1;
        self.work.generated_tokens += (task.len() - before) as u64;
        self.work.generate_seconds += started.elapsed().as_secs_f64();
        match outcome {
            Ok(()) => self.retire(Vec::from_iter(ending.map(|ending| (0, ending)))),
            Err(error @ EngineError::ContextFull { .. }) => self.relieve(error),
            Err(error @ EngineError::Device { .. }) => Err(error.into()),
            Err(error) => self.retire(vec![(0, Err(error.into()))]),
        }
    }

    /// A diffusion model's answers cannot share a step, so each has one in turn.
    fn denoise(&mut self) -> Result {
        let (started, mut ended) = (Instant::now(), Vec::new());
        for (index, Running { task, .. }) in self.running.iter_mut().enumerate() {
            let (before, Some(answer)) = (task.len(), &mut task.answer) else { continue };
            task.first_token.get_or_insert(started);
            let outcome = match answer.denoise(&mut self.engine, &task.prompt) {
                Ok(tokens) => answer.settle(self.tokenizer, &tokens),
                Err(error @ EngineError::Device { .. }) => return Err(error.into()),
                Err(error) => Err(error.into()),
            };
            ended.extend(outcome.transpose().map(|outcome| (index, outcome)));
            self.urgent |= task.send(self.outbox);
            self.work.steps += 1;
            self.work.generated_tokens += (task.len() - before) as u64;
        }
        self.work.generate_seconds += started.elapsed().as_secs_f64();
        self.retire(ended)
    }
}

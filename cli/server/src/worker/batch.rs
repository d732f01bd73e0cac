//! Continuous batching: each step feeds every running answer its last token, and prompts with what room is left.
//!
//! A task starts, in order of arrival, once the pool has room for its prompt. Answers then grow into the same
//! pool. When it runs out, caches go first, and then the youngest task goes back to the head of the queue with all
//! that it has written, to be computed again later. The oldest task is never put back, so it always finishes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use plimsoll_backend_api::PAGE_TOKENS;
use plimsoll_engine::{Engine, Error as EngineError, Feed, Logits, Tokenizer};

use super::answer::Answer;
use super::outbox::Outbox;
use super::slots::{OPENING, Slots, common};
use crate::protocol::{Activity, Delta, Ending, Event, FinishReason, Work};
use crate::{Error, Result};

const PAGE: usize = PAGE_TOKENS as usize;
/// The most tokens of prompts in a step for which answers are waiting.
const CHUNK: usize = 128;
const REPORT_INTERVAL: Duration = Duration::from_millis(250);

/// One answer to write, or one input to embed.
pub(super) struct Task {
    call: u64,
    index: usize,
    /// The field that the prompt came from.
    field: &'static str,
    prompt: Arc<[u32]>,
    answer: Option<Answer>,
    pub(super) stream: bool,
    /// Whether it may start from cached tokens.
    pub(super) reuses: bool,
    /// The prompt's tokens that need no score, or have theirs.
    pub(super) scored: usize,
    cached: usize,
    arrived: Instant,
    started: Option<Instant>,
    first_token: Option<Instant>,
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
            answer,
            stream,
            reuses,
            scored,
            cached: 0,
            arrived,
            started,
            first_token,
        }
    }

    fn written(&self) -> &[u32] {
        self.answer.as_ref().map_or(&[], |answer| &answer.tokens)
    }

    fn len(&self) -> usize {
        self.prompt.len() + self.written().len()
    }

    /// The tokens from `position` to the end of the prompt, or else to the end of the answer.
    fn from(&self, position: usize) -> &[u32] {
        position
            .checked_sub(self.prompt.len())
            .map_or_else(|| &self.prompt[position..], |at| &self.written()[at..])
    }

    /// The start of its tokens that may come from a cache: not the last, nor any whose logits score the next.
    fn reusable(&self) -> Vec<u32> {
        let needed = if self.scored < self.prompt.len() { self.scored } else { self.len() };
        self.prompt
            .iter()
            .chain(self.written())
            .take(if self.reuses { needed - 1 } else { 0 })
            .copied()
            .collect()
    }
}

struct Running {
    task: Task,
    slot: usize,
    /// The lengths at which to make a checkpoint.
    marks: Vec<usize>,
}

/// A running task's part in a step.
struct Share {
    running: usize,
    tokens: usize,
    logits: Logits,
}

pub(super) struct Batch<'a> {
    engine: Engine,
    slots: Slots,
    tokenizer: &'a Tokenizer,
    outbox: &'a Outbox,
    /// The oldest first, and all older than any that waits.
    running: Vec<Running>,
    waiting: VecDeque<Task>,
    /// The head of the queue did not fit, and no task has left since.
    crowded: bool,
    work: Work,
    reported: (Instant, usize, usize),
    /// Whether a client is waiting for something in the outbox.
    urgent: bool,
}

impl<'a> Batch<'a> {
    pub(super) fn new(
        engine: Engine,
        needs_marks: bool,
        tokenizer: &'a Tokenizer,
        outbox: &'a Outbox,
    ) -> Self {
        Self {
            slots: Slots::new(&engine, needs_marks),
            engine,
            tokenizer,
            outbox,
            running: Vec::new(),
            waiting: VecDeque::new(),
            crowded: false,
            work: Work::default(),
            reported: (Instant::now(), 0, 0),
            urgent: false,
        }
    }

    pub(super) fn engine(&mut self) -> &mut Engine {
        &mut self.engine
    }

    pub(super) fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub(super) fn submit(&mut self, tasks: Vec<Task>) {
        self.waiting.extend(tasks);
    }

    pub(super) fn cancel(&mut self, call: u64) {
        self.crowded &= self.waiting.front().is_some_and(|task| task.call != call);
        self.waiting.retain(|task| task.call != call);
        for gone in self.running.extract_if(.., |running| running.task.call == call) {
            self.slots.release(gone.slot);
            self.crowded = false;
        }
    }

    /// After the engine was adjusted, its sequences are empty. Running tasks go on once they are computed again.
    pub(super) fn restart(&mut self) {
        self.running.drain(..).rev().for_each(|running| self.waiting.push_front(running.task));
        (self.slots, self.crowded) = (Slots::new(&self.engine, self.slots.needs_marks), false);
    }

    pub(super) fn fail_running(&mut self, error: &Error) {
        while let Some(running) = self.running.last() {
            self.fail(running.task.call, error.clone());
        }
        self.outbox.flush();
    }

    /// Starts what can start, and runs one step. After an error the engine must not be used.
    pub(super) fn turn(&mut self) -> Result {
        self.admit()?;
        self.report();
        let shares = self.divide();
        if !shares.is_empty() {
            self.step(&shares)?;
            self.report();
        }
        Ok(())
    }

    fn context(&self) -> usize {
        self.engine.plan().context as usize
    }

    fn held(&self, running: &Running) -> usize {
        self.slots.tokens(running.slot).len()
    }

    fn admit(&mut self) -> Result {
        while !self.crowded && self.slots.has_free() {
            let Some(mut task) = self.waiting.pop_front() else { break };
            if task.len() > self.context() {
                self.turn_away(task);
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
            let (tokens, logits, rows) = match held + tokens == task.len() {
                _ if task.scored < task.prompt.len() => {
                    (tokens.min(rows_left), Logits::All, tokens.min(rows_left))
                }
                true => (tokens, Logits::Last, 1),
                false => (tokens, Logits::None, 0),
            };
            if tokens > 0 && rows <= rows_left {
                (tokens_left, rows_left) = (tokens_left - tokens, rows_left - rows);
                shares.push(Share { running: index, tokens, logits });
            }
        }
        shares
    }

    fn step(&mut self, shares: &[Share]) -> Result {
        let started = Instant::now();
        let feed = |share: &Share| {
            let Running { task, slot, .. } = &self.running[share.running];
            let tokens = &task.from(self.slots.tokens(*slot).len())[..share.tokens];
            Feed { sequence: *slot as u32, tokens, logits: share.logits }
        };
        let feeds: Vec<Feed<'_>> = shares.iter().map(feed).collect();
        match self.engine.step(&feeds) {
            Err(error @ EngineError::ContextFull { .. }) => return self.relieve(error),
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
            let rows = [(Logits::Last, 1), (Logits::All, share.tokens)];
            let rows =
                rows.into_iter().find(|(logits, _)| *logits == share.logits).map_or(0, |(_, rows)| rows);
            let outcome =
                (0..rows).try_fold(None, |_, at| self.read(share.running, row + at, held - rows + at + 1));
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

    /// Gives a running task the row of logits that follows its first `position` tokens.
    fn read(&mut self, running: usize, row: usize, position: usize) -> Result<Option<FinishReason>> {
        let (context, task) = (self.context(), &mut self.running[running].task);
        let Some(answer) = &mut task.answer else { return Ok(None) };
        if let Some(&next) = task.prompt.get(position) {
            // After a task was put back, it passes tokens that have their scores.
            if position == task.scored {
                answer.score(self.tokenizer, Some(self.engine.logits(row)?), next);
                task.scored += 1;
            }
            return Ok(None);
        }
        task.first_token.get_or_insert_with(Instant::now);
        let before = answer.tokens.len();
        let mut reason = answer.advance(self.tokenizer, &mut self.engine, row)?;
        self.work.generated_tokens += (answer.tokens.len() - before) as u64;
        if reason.is_none() && position >= context {
            reason = Some(answer.end(FinishReason::Length));
        }
        // Scores are large, so they do not pile up here even if nobody reads them yet.
        if (task.stream || !answer.unsent.scores.is_empty()) && answer.unsent != Delta::default() {
            self.outbox.queue(task.call, &Event::Delta(task.index, std::mem::take(&mut answer.unsent)));
            self.urgent |= task.stream;
        }
        Ok(reason)
    }

    fn retire(&mut self, mut ended: Vec<(usize, Result<FinishReason>)>) -> Result {
        ended.sort_by_key(|(running, _)| std::cmp::Reverse(*running));
        let mut failures = Vec::new();
        for (running, outcome) in ended {
            let Running { task, slot, .. } = self.running.remove(running);
            self.crowded = false;
            match outcome {
                Ok(reason) => {
                    self.slots.release(slot);
                    self.finish(task, reason);
                }
                Err(error) => {
                    self.slots.clear(&mut self.engine, slot)?;
                    failures.push((task.call, error));
                }
            }
        }
        failures.into_iter().for_each(|(call, error)| self.fail(call, error));
        Ok(())
    }

    /// Makes room after a step has found the pool full.
    fn relieve(&mut self, error: EngineError) -> Result {
        if self.slots.evict(&mut self.engine)? {
            return Ok(());
        }
        let Some(Running { task, slot, .. }) = self.running.pop() else { return Ok(()) };
        self.slots.clear(&mut self.engine, slot)?;
        if self.running.is_empty() {
            self.fail(task.call, error.into());
        } else {
            self.waiting.push_front(task);
            self.work.preemptions += 1;
        }
        self.crowded = !self.running.is_empty();
        Ok(())
    }

    fn finish(&mut self, task: Task, reason: FinishReason) {
        let (now, tokens) = (Instant::now(), task.written().len());
        let (started, first_token) = (task.started.unwrap_or(now), task.first_token.unwrap_or(now));
        let ending = Ending {
            reason,
            tokens,
            cached: task.cached,
            queue_seconds: (started - task.arrived).as_secs_f64(),
            prompt_seconds: (first_token - started).as_secs_f64(),
            generate_seconds: (now - first_token).as_secs_f64(),
        };
        if let Some(rest) = task.answer.map(|answer| answer.unsent).filter(|rest| *rest != Delta::default()) {
            self.outbox.queue(task.call, &Event::Delta(task.index, rest));
        }
        self.outbox.queue(task.call, &Event::Finished(task.index, ending));
        self.urgent = true;
    }

    fn fail(&mut self, call: u64, error: Error) {
        self.cancel(call);
        self.outbox.queue(call, &Event::Failed(error));
        self.urgent = true;
    }

    /// Sends what clients wait for, and now and then the figures for the metrics.
    fn report(&mut self) {
        let (running, waiting) = (self.running.len(), self.waiting.len());
        let (when, was_running, was_waiting) = self.reported;
        let is_due = when.elapsed() >= REPORT_INTERVAL || self.is_idle();
        if is_due || (running, waiting) != (was_running, was_waiting) {
            let taken = self.context().next_multiple_of(PAGE).saturating_sub(self.engine.room() as usize);
            // Running tasks may share pages, and caches take pages that are free for the asking.
            let kv_tokens = self.running.iter().map(|running| self.held(running)).sum::<usize>().min(taken);
            let activity = Activity { running, waiting, kv_tokens, work: std::mem::take(&mut self.work) };
            self.outbox.queue(0, &Event::Activity(activity));
            (self.reported, self.urgent) = ((Instant::now(), running, waiting), true);
        }
        if std::mem::take(&mut self.urgent) {
            self.outbox.flush();
        }
    }
}

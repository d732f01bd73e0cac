//! Speculative decoding: proposed tokens are checked in one step, and kept for as long as they are the very
//! tokens that the caller chooses. So the text is what it would have been, with any sampler.

use super::PAGE;
use super::draft_lengths::{Offer, draft_lengths};
use super::lookup::{History, Lookup};
use crate::exec::draft::DraftCost;
use crate::exec::step_cost::StepCost;
use crate::{DraftCounts, Engine, Feed, Logits, Result};

/// Tokens that a recurrent model had to give back are fed again with the next proposal, up to this many.
const MOST_PENDING: usize = 12;
/// What is left of the evidence after each proposal.
const MEMORY: f64 = 0.85;
/// A drafter that does not pay is tried again after so many chances, which double up to the second number.
const RETRY: (u32, u32) = (4, 128);

/// The recent record of a draft model, a draft head or an MTP block.
#[derive(Clone, Copy, Debug)]
struct Record {
    /// The tokens that were kept, and those that were judged: all up to the first that was not.
    kept: f64,
    judged: f64,
    /// The chances until it is tried again, and the length of the next such pause.
    waiting: u32,
    pause: u32,
}

impl Record {
    fn new(chance: f64) -> Self {
        Self { kept: 2.0 * chance, judged: 2.0, waiting: RETRY.0, pause: RETRY.0 }
    }

    fn chance(&self) -> f64 {
        // No run of successes makes a failure impossible.
        self.kept / (self.judged + 0.5)
    }

    /// How many tokens to propose, if a draft adds `cost` to a step of 1: as many as give most tokens for the time.
    fn length(&mut self, cost: DraftCost, most: usize) -> usize {
        let chance = self.chance();
        let pace = |count: usize| {
            let time = if count > 0 { 1.0 + cost.fixed + cost.token * count as f64 } else { 1.0 };
            (0..=count).map(|kept| chance.powi(kept as i32)).sum::<f64>() / time
        };
        let best = (0..=most).rev().max_by(|&a, &b| pace(a).total_cmp(&pace(b))).unwrap_or(0);
        if best > 0 || most == 0 {
            self.pause = RETRY.0;
            return best;
        }
        if self.waiting > 0 {
            self.waiting -= 1;
            return 0;
        }
        self.pause = (2 * self.pause).min(RETRY.1);
        self.waiting = self.pause;
        1
    }

    fn add(&mut self, proposed: usize, kept: usize) {
        self.kept = MEMORY * self.kept + kept as f64;
        self.judged = MEMORY * self.judged + proposed.min(kept + 1) as f64;
    }
}

/// The tokens that are proposed for one sequence in one step.
#[derive(Clone, Default)]
pub(super) struct Draft {
    pub(super) tokens: Vec<u32>,
    /// The length of the text that they follow.
    after: usize,
    is_drafters: bool,
}

impl Draft {
    /// The most tokens that may be drafted after a text of `len`, of which the sequence lacks `pending`, and which may
    /// get `left` more. The pool's room is not counted.
    pub(super) fn longest(engine: &Engine, len: usize, pending: usize, left: usize) -> usize {
        if !(1..=MOST_PENDING).contains(&pending) {
            return 0;
        }
        let plan = engine.plan();
        // Proposed tokens must not change the factors of long rope under the tokens before them.
        let reach = engine.model.long_rope.as_ref().map_or(usize::MAX, |rope| rope.reach(len));
        let limits = [
            (plan.context as usize).min(reach).saturating_sub(len),
            (plan.ubatch as usize).saturating_sub(pending),
            left.saturating_sub(1),
        ];
        limits.into_iter().fold(plan.draft_max as usize, usize::min)
    }
}

/// Generates on one sequence with whatever the engine's plan has to propose tokens, or one at a time if it has
/// nothing. How many are proposed follows how many were kept, and never the clock, so a seed still repeats.
#[derive(Clone, Debug)]
pub struct Speculator {
    lookup: Lookup,
    drafter: Record,
    counts: DraftCounts,
}

impl Default for Speculator {
    fn default() -> Self {
        Self { lookup: Lookup::default(), drafter: Record::new(0.75), counts: DraftCounts::default() }
    }
}

impl Speculator {
    /// How its proposals have fared.
    pub fn counts(&self) -> DraftCounts {
        self.counts
    }

    /// Adds from one to `most` tokens to `history`, whose start the sequence must hold, though not all of it.
    ///
    /// `choose` gets a row of the last step's logits and the tokens before it, and gives the next token, or `None`
    /// to end with no more. Afterwards the sequence holds a start of `history` again, of [`Engine::len`] tokens.
    pub fn advance(
        &mut self,
        engine: &mut Engine,
        sequence: u32,
        history: &mut Vec<u32>,
        most: usize,
        choose: &mut impl FnMut(&mut Engine, usize, &[u32]) -> Result<Option<u32>>,
    ) -> Result<()> {
        let held = engine.len(sequence)? as usize;
        let pending = history.get(held..).unwrap_or_default();
        let room = (held.next_multiple_of(PAGE) + engine.room() as usize).saturating_sub(history.len());
        let most = Draft::longest(engine, history.len(), pending.len(), most).min(room);
        let offer = self.offer(engine, History(history, &[]), pending.len(), most);
        let lengths = [draft_lengths(&[offer], most)[0], most];
        let draft = self.draft(engine, sequence, History(history, &[]), lengths)?;
        if draft.tokens.is_empty() {
            engine.advance(sequence, pending)?;
            history.extend(choose(engine, 0, history)?);
            return Ok(());
        }
        let tokens = [pending, &draft.tokens].concat();
        let feed = Feed::new(sequence, &tokens, Logits::Tail(draft.tokens.len() as u32 + 1));
        let mut kept = 0;
        let outcome = engine.step(&[feed]).and_then(|()| {
            while let Some(token) = choose(engine, kept, history)? {
                history.push(token);
                if draft.tokens.get(kept) != Some(&token) {
                    break;
                }
                kept += 1;
            }
            Ok(())
        });
        outcome.and(self.settle(engine, sequence, &draft, kept))
    }

    /// Frees the memory that grows with the text.
    pub(super) fn forget_text(&mut self) {
        self.lookup.forget_text();
    }

    /// What prompt lookup could draft, up to `most` tokens.
    pub(super) fn offer(
        &mut self,
        engine: &Engine,
        history: History<'_>,
        pending: usize,
        most: usize,
    ) -> Offer {
        let mut chances = Vec::new();
        if engine.looks_up() && most > 0 {
            self.lookup.follow(history);
            // The tokens of an image are past the vocabulary.
            let guesses = self.lookup.guesses(history).take_while(|&token| token < engine.vocabulary());
            chances.extend(self.lookup.chances().zip(guesses).map(|(chance, _)| chance).take(most));
        }
        Offer { pending, chances, cost: engine.model.step_cost(history.len()) }
    }

    /// The first `looked_up` tokens of its last offer, or up to `most` of the drafter's if those are likelier. Unless the
    /// draft is empty, the sequence's next step must be followed by [`settle`](Self::settle).
    pub(super) fn draft(
        &mut self,
        engine: &mut Engine,
        sequence: u32,
        history: History<'_>,
        [looked_up, most]: [usize; 2],
    ) -> Result<Draft> {
        let mut draft = Draft { after: history.len(), ..Draft::default() };
        let prefers_lookup = looked_up > 0 && self.lookup.chances().next() >= Some(self.drafter.chance());
        if let Some(cost) = engine.drafter_cost().filter(|_| most > 0 && !prefers_lookup) {
            let StepCost { row, cache, .. } = engine.model.step_cost(history.len());
            let plain = 1.0 + cache + row - engine.model.row_share;
            let cost = DraftCost { fixed: cost.fixed / plain, token: (row + cost.token) / plain };
            let length = self.drafter.length(cost, most);
            draft.tokens = engine.draft(sequence, &history.to_vec(), length)?;
            draft.is_drafters = !draft.tokens.is_empty();
        }
        if !draft.is_drafters {
            draft.tokens.extend(self.lookup.guesses(history).take(looked_up));
        }
        if !draft.tokens.is_empty() {
            engine.prepare_to_go_back(sequence)?;
        }
        Ok(draft)
    }

    /// Takes all but the first `kept` of a draft's tokens out of the sequence, which may have to go further back.
    pub(super) fn settle(
        &mut self,
        engine: &mut Engine,
        sequence: u32,
        draft: &Draft,
        kept: usize,
    ) -> Result<()> {
        if draft.tokens.is_empty() {
            return Ok(());
        }
        if draft.is_drafters {
            self.drafter.add(draft.tokens.len(), kept);
        }
        self.counts.proposed += draft.tokens.len() as u64;
        self.counts.accepted += kept as u64;
        engine.go_back(sequence, (draft.after + kept) as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The time for a token, as a share of that without proposals, if each is right by `chance`.
    fn time(chance: f64, cost: f64) -> f64 {
        let mut record = Record::new(0.75);
        let mut rng = fastrand::Rng::with_seed(1);
        let mut tokens = 0;
        let mut time = 0.0;
        while tokens < 500 {
            let proposed = record.length(DraftCost { fixed: 0.0, token: cost }, 12);
            let kept = (0..proposed).take_while(|_| rng.f64() < chance).count();
            if proposed > 0 {
                record.add(proposed, kept);
            }
            tokens += kept + 1;
            time += 1.0 + cost * proposed as f64;
        }
        time / tokens as f64
    }

    #[test]
    fn a_poor_drafter_costs_under_a_tenth_and_a_good_one_pays() {
        for cost in [0.05, 0.2, 0.5, 1.2] {
            for chance in [0.0, 0.1, 0.3, 0.5] {
                assert!(time(chance, cost) < 1.1, "{chance} at {cost}: {}", time(chance, cost));
            }
        }
        assert!(time(0.8, 0.2) < 0.65 && time(1.0, 0.05) < 0.15);
    }

    #[test]
    fn a_cost_for_the_whole_block_makes_drafts_longer_or_stops_them() {
        let length = |fixed| Record::new(0.9).length(DraftCost { fixed, token: 0.1 }, 12);
        assert!(length(0.0) < length(1.0) && length(3.0) == 0);
    }
}

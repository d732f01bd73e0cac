//! A loaded model: tokens in, logits out.

use plimsoll_backend_api::{Span, Step};
use plimsoll_guard::Plan;
use plimsoll_holds::Lease;
use plimsoll_model::Model;
use plimsoll_placement::Bytes;
use serde::Serialize;

use crate::pages::Pages;
use crate::schedule::{Location, Schedule};
use crate::{Error, Result};

/// Which of a feed's tokens get a row of logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Logits {
    /// None of them.
    None,
    /// The last one.
    Last,
    /// Each of them.
    All,
}

/// Tokens that continue one sequence.
#[derive(Clone, Copy, Debug)]
pub struct Feed<'a> {
    /// The sequence, below the plan's `parallel`.
    pub sequence: u32,
    /// At least one token.
    pub tokens: &'a [u32],
    /// Which of them get logits.
    pub logits: Logits,
}

/// The most that a device's allocator has held.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Allocated {
    /// The device's id.
    pub id: String,
    /// The peak, as the backend counted it.
    pub total: Bytes,
}

/// A loaded model. Dropping it frees its memory and ends its hold.
pub struct Engine {
    schedule: Schedule,
    pages: Pages,
    logits: Location,
    /// One row of logits, as it was last read.
    row: Vec<f32>,
    /// The rows that the last step made, and the most that one can.
    outputs: usize,
    most_outputs: usize,
    /// Recurrent state cannot be wound back.
    recurrent: bool,
    plan: Plan,
    _lease: Option<Lease>,
}

impl Engine {
    pub(crate) fn new(
        schedule: Schedule,
        pages: Pages,
        logits: Location,
        model: &Model,
        most_outputs: u32,
        plan: Plan,
        lease: Option<Lease>,
    ) -> Self {
        let recurrent =
            model.stages.iter().flat_map(|stage| stage.graph.caches()).any(|cache| cache.pool.is_none());
        let (row, most_outputs) = (vec![0.0; model.vocabulary as usize], most_outputs as usize);
        Self { schedule, pages, logits, row, outputs: 0, most_outputs, recurrent, plan, _lease: lease }
    }

    /// The plan that was allocated.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The number of token ids, and of logits in a row.
    pub fn vocabulary(&self) -> u32 {
        self.row.len() as u32
    }

    /// What each of the plan's devices has allocated.
    pub fn allocated(&mut self) -> Result<Vec<Allocated>> {
        let each = self.schedule.devices.iter_mut().map(|opened| {
            let peak = if opened.device.is_some() { opened.call(|device| device.memory())?.peak } else { 0 };
            Ok(Allocated { id: opened.id.clone(), total: Bytes(peak) })
        });
        each.collect()
    }

    /// Shortens a sequence to at most `len` tokens, and returns how many it keeps. A model with windows or
    /// recurrent state may be unable to go back, and then keeps none.
    pub fn truncate(&mut self, sequence: u32, len: u32) -> Result<u32> {
        let held = self.len(sequence)?;
        Ok(self.pages.truncate(sequence, if self.recurrent && len < held { 0 } else { len }))
    }

    /// The tokens that a sequence holds.
    pub fn len(&self, sequence: u32) -> Result<u32> {
        let absent =
            || Error::Input(format!("there is no sequence {sequence}: the plan has {}", self.plan.parallel));
        self.pages.len(sequence).ok_or_else(absent)
    }

    /// Runs one step over several sequences, with at most the plan's `ubatch` tokens in all.
    ///
    /// A step that fails leaves each sequence as [`truncate`](Self::truncate) to its old length would.
    pub fn step(&mut self, feeds: &[Feed<'_>]) -> Result<()> {
        let (mut tokens, mut spans, mut outputs) = (Vec::new(), Vec::<Span>::new(), Vec::new());
        for &Feed { sequence, tokens: own, logits } in feeds {
            if own.is_empty() || spans.iter().any(|span| span.sequence == sequence) {
                return Err(Error::Input(format!("sequence {sequence} is fed nothing, or is fed twice")));
            }
            spans.push(Span { sequence, position: self.len(sequence)?, len: own.len() as u32 });
            tokens.extend_from_slice(own);
            let wanted = match logits {
                Logits::None => 0,
                Logits::Last => 1,
                Logits::All => own.len(),
            };
            outputs.extend((tokens.len() - wanted..tokens.len()).map(|row| row as u32));
        }
        self.check_tokens(&tokens)?;
        if tokens.len() > self.plan.ubatch as usize || outputs.len() > self.most_outputs {
            let (tokens, rows) = (self.plan.ubatch, self.most_outputs);
            return Err(Error::Input(format!(
                "a step of this plan takes at most {tokens} tokens and gives {rows} rows"
            )));
        }

        self.outputs = 0;
        let pages = self.pages.extend(&spans)?;
        let step = Step { tokens: &tokens, spans: &spans, outputs: &outputs, pages: &pages };
        if let Err(error) = self.schedule.run(&step) {
            spans.iter().try_for_each(|span| self.truncate(span.sequence, span.position).map(drop))?;
            return Err(error);
        }
        self.outputs = outputs.len();
        Ok(())
    }

    /// Row `index` of the last step's logits, in the order of its feeds.
    pub fn logits(&mut self, index: usize) -> Result<&[f32]> {
        if index >= self.outputs {
            return Err(Error::Input(format!("the last step gave {} rows of logits", self.outputs)));
        }
        let (device, start) = self.logits;
        let address = start.buffer.at(start.offset + (index * size_of_val(&self.row[..])) as u64);
        self.schedule.devices[device]
            .call(|device| device.read(address, bytemuck::cast_slice_mut(&mut self.row)))?;
        // Without a short cut, this loop is vectorized.
        let finite = self.row.iter().fold(true, |finite, logit| finite & logit.is_finite());
        if finite { Ok(&self.row) } else { Err(Error::NotFinite) }
    }

    /// Feeds any number of tokens to one sequence, and returns the last one's logits.
    pub fn feed(&mut self, sequence: u32, tokens: &[u32]) -> Result<&[f32]> {
        self.check_room(sequence, tokens)?;
        let mut chunks = tokens.chunks(self.plan.ubatch as usize).peekable();
        while let Some(tokens) = chunks.next() {
            self.step(&[Feed {
                sequence,
                tokens,
                logits: if chunks.peek().is_some() { Logits::None } else { Logits::Last },
            }])?;
        }
        self.logits(0)
    }

    /// Feeds any number of tokens to one sequence, and shows `visit` each one's logits.
    pub fn score<E: From<Error>>(
        &mut self,
        sequence: u32,
        tokens: &[u32],
        mut visit: impl FnMut(&[f32]) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        self.check_room(sequence, tokens)?;
        for tokens in tokens.chunks(self.most_outputs) {
            self.step(&[Feed { sequence, tokens, logits: Logits::All }])?;
            (0..tokens.len()).try_for_each(|row| visit(self.logits(row)?))?;
        }
        Ok(())
    }

    fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        match tokens.iter().find(|&&token| token >= self.vocabulary()) {
            Some(token) => {
                Err(Error::Input(format!("there is no token {token}: the model has {}", self.vocabulary())))
            }
            None if tokens.is_empty() => Err(Error::Input("there are no tokens".into())),
            None => Ok(()),
        }
    }

    /// Fails before the first step what would fail in a later one.
    fn check_room(&self, sequence: u32, tokens: &[u32]) -> Result<()> {
        let (needed, context) = (self.len(sequence)? as usize + tokens.len(), self.plan.context);
        if needed > context as usize {
            Err(Error::ContextFull { needed, context })
        } else {
            self.check_tokens(tokens)
        }
    }
}

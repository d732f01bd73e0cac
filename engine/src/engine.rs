//! A loaded model: tokens in, logits out.

use plimsoll_backend_api::{Span, Step};
use plimsoll_guard::{Hold, Plan};
use plimsoll_holds::Lease;
use plimsoll_model::{Model, Pooling};
use plimsoll_placement::Bytes;
use serde::Serialize;

use crate::blueprint::Contents;
use crate::devices::{Location, after};
use crate::pages::{Move, Pages};
use crate::schedule::{Action, Runner};
use crate::stock::Stock;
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

/// All the memory of a loaded model. The default holds nothing, and has no sequence.
#[derive(Default)]
pub(crate) struct Loaded {
    pub(crate) runner: Runner,
    pub(crate) actions: Vec<Action>,
    pub(crate) stock: Stock,
    pub(crate) pages: Pages,
    /// Declared last, so that the memory is free before the hold on it ends.
    pub(crate) lease: Option<Lease>,
}

/// A loaded model. Dropping it frees its memory and ends its hold.
pub struct Engine {
    loaded: Loaded,
    logits: Location,
    /// The final states that the logits were made from, and the width of one.
    states: (Location, usize),
    pooling: Pooling,
    /// One row of logits, as it was last read.
    row: Vec<f32>,
    /// The rows that the last step made, and the most that one can.
    outputs: usize,
    most_outputs: usize,
    plan: Plan,
}

impl Engine {
    pub(crate) fn new(
        loaded: Loaded,
        [logits, states]: [Location; 2],
        model: &Model,
        most_outputs: u32,
        plan: Plan,
    ) -> Self {
        let (row, most_outputs) = (vec![0.0; model.vocabulary as usize], most_outputs as usize);
        let (states, pooling) = ((states, model.carried.width as usize), model.pooling);
        Self { loaded, logits, states, pooling, row, outputs: 0, most_outputs, plan }
    }

    /// Takes all its memory. Every later call then fails, for want of a sequence.
    pub(crate) fn empty(&mut self) -> Loaded {
        (self.outputs, self.plan.parallel) = (0, 0);
        std::mem::take(&mut self.loaded)
    }

    /// What it holds, as the ledger has it. Without a ledger, all of it counts as used.
    pub(crate) fn holds(&self) -> Vec<Hold> {
        let unrecorded =
            self.plan.devices.iter().filter(|device| device.total != Bytes::ZERO).map(|device| {
                let mut hold = Hold::new(&device.id, device.total, "");
                hold.used = if device.id == "CPU" {
                    device.weights - self.loaded.stock.unfilled()
                } else {
                    device.total
                };
                hold
            });
        self.loaded.lease.as_ref().map_or_else(|| unrecorded.collect(), |lease| lease.holds().to_vec())
    }

    /// The ids of the devices that it has open.
    pub(crate) fn open_devices(&self) -> Vec<&str> {
        let open = self.loaded.runner.devices.all.iter().filter(|opened| opened.device.is_some());
        open.map(|opened| opened.id.as_str()).collect()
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
        let each = self.loaded.runner.devices.all.iter_mut();
        each.map(|opened| Ok(Allocated { id: opened.id.clone(), total: Bytes(opened.peak()?) })).collect()
    }

    /// The tokens that the KV pool can still take, in whole pages. A sequence can also fill up its own last page.
    pub fn room(&self) -> u32 {
        self.loaded.pages.room()
    }

    /// Shortens a sequence to at most `len` tokens, and returns how many it keeps. A model with windows or
    /// recurrent state may be unable to go back there, and then goes to its last checkpoint before it, or to 0.
    pub fn truncate(&mut self, sequence: u32, len: u32) -> Result<u32> {
        self.fork(sequence, sequence, len)
    }

    /// Makes sequence `to` what `from` would be if it were [truncated](Self::truncate) to `len`, and returns its
    /// length. The two share their whole pages, and a last page that is part full is copied if there is room.
    pub fn fork(&mut self, from: u32, to: u32, len: u32) -> Result<u32> {
        self.len(from).and(self.len(to))?;
        let moves = self.loaded.pages.fork(from, to, len);
        self.carry_out(to, moves).and(self.len(to))
    }

    /// Marks a sequence's present length as a point that a model with windows or recurrent state can go back to.
    /// A sequence keeps its last few, as many as the plan's `checkpoints`.
    pub fn checkpoint(&mut self, sequence: u32) -> Result<()> {
        self.len(sequence)?;
        let moves = self.loaded.pages.checkpoint(sequence);
        self.carry_out(sequence, moves)
    }

    /// Copies units of caches for `sequence`, which is emptied if that fails.
    fn carry_out(&mut self, sequence: u32, moves: impl IntoIterator<Item = Move>) -> Result<()> {
        let Loaded { runner, stock, pages, .. } = &mut self.loaded;
        let outcome = moves.into_iter().try_for_each(|Move { pool, from, to }| {
            stock.buffers.iter().try_for_each(|(buffer, id)| match buffer.contents {
                Contents::Cache { pool: own, unit } if own == pool => {
                    let at = |index: u32| (buffer.device, id.at(u64::from(index) * unit));
                    runner.devices.copy(at(from), at(to), unit)
                }
                _ => Ok(()),
            })
        });
        outcome.inspect_err(|_| drop(pages.fork(sequence, sequence, 0)))
    }

    /// The tokens that a sequence holds.
    pub fn len(&self, sequence: u32) -> Result<u32> {
        let absent =
            || Error::Input(format!("there is no sequence {sequence}: the plan has {}", self.plan.parallel));
        self.loaded.pages.len(sequence).ok_or_else(absent)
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
        let pages = self.loaded.pages.extend(&spans)?;
        let step = Step { tokens: &tokens, spans: &spans, outputs: &outputs, pages: &pages };
        if let Err(error) = self.loaded.runner.run(&self.loaded.actions, &step) {
            // A sequence that cannot even go back is emptied.
            spans.iter().for_each(|span| drop(self.truncate(span.sequence, span.position)));
            return Err(error);
        }
        self.outputs = outputs.len();
        Ok(())
    }

    fn row_start(&self, index: usize) -> Result<Location> {
        if index >= self.outputs {
            return Err(Error::Input(format!("the last step gave {} rows of logits", self.outputs)));
        }
        Ok(after(self.logits, (index * size_of_val(&self.row[..])) as u64))
    }

    /// The likeliest token in row `index` of the last step's logits, the lowest in a tie. Its device finds it.
    pub fn greedy(&mut self, index: usize) -> Result<u32> {
        let ((device, address), len) = (self.row_start(index)?, self.vocabulary());
        let found = self.loaded.runner.devices.all[device].call(|device| device.argmax(address, len))?;
        if found.finite { Ok(found.index) } else { Err(Error::NotFinite) }
    }

    /// Row `index` of the last step's logits, in the order of its feeds.
    pub fn logits(&mut self, index: usize) -> Result<&[f32]> {
        let start = self.row_start(index)?;
        self.loaded.runner.devices.read(start, bytemuck::cast_slice_mut(&mut self.row))?;
        // Without a short cut, this loop is vectorized.
        let finite = self.row.iter().fold(true, |finite, logit| finite & logit.is_finite());
        if finite { Ok(&self.row) } else { Err(Error::NotFinite) }
    }

    /// Feeds any number of tokens to one sequence, and returns the last one's logits.
    pub fn feed(&mut self, sequence: u32, tokens: &[u32]) -> Result<&[f32]> {
        self.advance(sequence, tokens)?;
        self.logits(0)
    }

    /// As [`feed`](Self::feed), but the logits stay on their device as row 0.
    pub fn advance(&mut self, sequence: u32, tokens: &[u32]) -> Result<()> {
        self.check_room(sequence, tokens)?;
        let mut chunks = tokens.chunks(self.plan.ubatch as usize).peekable();
        while let Some(tokens) = chunks.next() {
            self.step(&[Feed {
                sequence,
                tokens,
                logits: if chunks.peek().is_some() { Logits::None } else { Logits::Last },
            }])?;
        }
        Ok(())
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

    /// The embedding of a text, of unit length. The sequence is emptied before and after.
    ///
    /// It is the final state of the last token, unless the file asks for the mean or for the first.
    pub fn embed(&mut self, sequence: u32, tokens: &[u32]) -> Result<Vec<f32>> {
        self.truncate(sequence, 0)?;
        self.check_room(sequence, tokens)?;
        let sum = self.pool(sequence, tokens);
        self.truncate(sequence, 0)?;
        let sum = sum?;
        let length = sum.iter().map(|x| x * x).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
        if length.is_finite() { Ok(sum.iter().map(|x| x / length).collect()) } else { Err(Error::NotFinite) }
    }

    /// The sum of the final states that count.
    fn pool(&mut self, sequence: u32, tokens: &[u32]) -> Result<Vec<f32>> {
        let (start, width) = self.states;
        let (unread, counted) = match self.pooling {
            Pooling::Mean => (&[][..], tokens),
            Pooling::First => (&[][..], &tokens[..1]),
            _ => tokens.split_at(tokens.len() - 1),
        };
        for tokens in unread.chunks(self.plan.ubatch as usize) {
            self.step(&[Feed { sequence, tokens, logits: Logits::None }])?;
        }
        let mut sum = vec![0.0; width];
        for tokens in counted.chunks(self.most_outputs) {
            self.step(&[Feed { sequence, tokens, logits: Logits::All }])?;
            let mut states = vec![0f32; tokens.len() * width];
            self.loaded.runner.devices.read(start, bytemuck::cast_slice_mut(&mut states))?;
            states.chunks(width).for_each(|state| sum.iter_mut().zip(state).for_each(|(sum, x)| *sum += x));
        }
        Ok(sum)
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

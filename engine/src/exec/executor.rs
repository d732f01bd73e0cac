//! One loaded component: what its steps do, where their results are, and which tokens its caches hold.

use plimsoll_backend_api::{Limits, Span, Step};
use plimsoll_gguf::Tensor;
use plimsoll_model::{Output, Side};
use plimsoll_placement::{Bytes, Companion};

use crate::error::StepError;
use crate::exec::derived::DerivedSide;
use crate::exec::devices::{DeviceAddress, Devices, after};
use crate::exec::feed::{Feed, Logits};
use crate::exec::long_rope::RopeFactors;
use crate::exec::ngrams::NGramTable;
use crate::exec::pages::{Pages, UnitCopy};
use crate::exec::runtime::{Action, Runtime};
use crate::plan::files::File;
use crate::{Error, Result};

/// What a step is given beside its tokens.
#[derive(Clone, Copy, Default)]
pub(crate) struct Extras<'a> {
    /// A row for each token, for each side that the model is fed.
    pub(crate) sides: &'a [(Side, &'a [f32])],
    /// Rows that take the place of the input stage's result, each run with the index of its first token.
    pub(crate) embeddings: &'a [(usize, &'a [f32])],
    /// With images, 1 for each token of text and 0 for the others.
    pub(crate) is_text: &'a [f32],
    /// Tokens that get logits, in a step whose feeds ask for none.
    pub(crate) rows: &'a [u32],
    /// For stages with window attention, the tokens in each window.
    pub(crate) windows: &'a [u32],
    /// Whether a draft head only fills its cache.
    pub(crate) only_fills: bool,
}

/// One buffer of pages or of recurrent state.
pub(crate) struct CacheBuffer {
    pub(crate) start: DeviceAddress,
    pub(crate) pool: Option<u32>,
    pub(crate) unit: u64,
    /// The time that the cost model gives the reading of a unit.
    pub(crate) unit_seconds: f64,
}

pub(crate) struct Executor {
    pub(crate) kind: Option<Companion>,
    pub(crate) file: File,
    pub(crate) actions: Vec<Action>,
    pub(crate) fill_actions: Vec<Action>,
    pub(crate) pages: Pages,
    pub(crate) long_rope: Option<RopeFactors>,
    pub(crate) derived: Vec<DerivedSide>,
    pub(crate) ngrams: Option<NGramTable>,
    pub(crate) caches: Vec<CacheBuffer>,
    pub(crate) fed: Vec<(Side, DeviceAddress)>,
    /// Where each side is made or fed, with the values in a row.
    pub(crate) sides: Vec<(Side, (DeviceAddress, usize))>,
    pub(crate) host_tables: Vec<(Side, Tensor)>,
    /// The outputs of the last stage, each with the values in a row.
    pub(crate) results: Vec<(Output, (DeviceAddress, usize))>,
    pub(crate) limits: Limits,
    pub(crate) vocabulary: u32,
    /// The time that the cost model gives one token, in seconds, and the share of it that each further row adds.
    pub(crate) seconds: f64,
    pub(crate) row_share: f64,
    /// The weights that one token reads from the host's memory.
    pub(crate) host_bytes: Bytes,
    /// The spans of the last step, and the rows that it picked.
    pub(crate) spans: Vec<Span>,
    pub(crate) outputs: usize,
}

impl Executor {
    pub(crate) fn len(&self, sequence: u32) -> Result<u32> {
        Ok(self
            .pages
            .len(sequence)
            .ok_or(StepError::NoSequence { sequence, sequences: self.limits.sequences })?)
    }

    /// Checks that it is one of the plan's sequences, and not a snapshot.
    pub(crate) fn check_active(&self, sequence: u32) -> Result<()> {
        let sequences = self.limits.sequences;
        if sequence < sequences { Ok(()) } else { Err(StepError::NoSequence { sequence, sequences }.into()) }
    }

    pub(crate) fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        match tokens.iter().find(|&&token| token >= self.vocabulary) {
            Some(&token) => Err(StepError::NoToken { token, vocabulary: self.vocabulary }.into()),
            None if tokens.is_empty() => Err(StepError::Empty.into()),
            None => Ok(()),
        }
    }

    /// Checks that the feeds are one step of this plan, apart from its room in the pools.
    pub(crate) fn check_step(&self, feeds: &[Feed<'_>]) -> Result<()> {
        let mut tokens = 0;
        let mut rows = 0;
        for (index, feed) in feeds.iter().enumerate() {
            let sequence = feed.sequence;
            if feed.tokens.is_empty() || feeds[..index].iter().any(|other| other.sequence == sequence) {
                return Err(StepError::EmptyOrRepeatedFeed { sequence }.into());
            }
            self.check_active(sequence).and(self.check_tokens(feed.tokens))?;
            tokens += feed.tokens.len();
            rows += feed.rows();
        }
        let Limits { tokens: most_tokens, outputs: most_rows, .. } = self.limits;
        if tokens > most_tokens as usize || rows > most_rows as usize {
            return Err(StepError::TooLarge { tokens, rows, most_tokens, most_rows }.into());
        }
        if feeds.is_empty() { self.check_tokens(&[]) } else { Ok(()) }
    }

    pub(crate) fn step(
        &mut self,
        runtime: &mut Runtime,
        feeds: &[Feed<'_>],
        extras: Extras<'_>,
    ) -> Result<()> {
        self.check_step(feeds)?;
        feeds.iter().try_for_each(|feed| self.switch_rope_factors(runtime, feed))?;
        self.run(runtime, feeds, extras)
    }

    /// Says that a sequence's next step is part of a text of `len` tokens.
    pub(crate) fn expect(&mut self, sequence: u32, len: usize) {
        self.long_rope.iter_mut().for_each(|rope| rope.expect(sequence, len));
    }

    /// Computes a sequence again if `feed` calls for LongRoPE's other factors. If the pool has no room for that,
    /// the sequence is as it was.
    fn switch_rope_factors(&mut self, runtime: &mut Runtime, feed: &Feed<'_>) -> Result<()> {
        let sequence = feed.sequence;
        let held = self.len(feed.sequence)? as usize;
        let Some(rope) = &mut self.long_rope else { return Ok(()) };
        if !rope.must_switch(feed, held) {
            return Ok(());
        }
        self.pages.check_refill(sequence, held + feed.tokens.len())?;
        let tokens = rope.switch(sequence, held);
        self.fork(&mut runtime.devices, sequence, sequence, 0)?;
        tokens.chunks(self.limits.tokens as usize).try_for_each(|tokens| {
            self.run(runtime, &[Feed::new(sequence, tokens, Logits::None)], Extras::default())
        })
    }

    fn run(&mut self, runtime: &mut Runtime, feeds: &[Feed<'_>], extras: Extras<'_>) -> Result<()> {
        let mut tokens = Vec::new();
        let mut spans = Vec::new();
        let mut outputs = extras.rows.to_vec();
        let mut positions = Vec::new();
        for feed in feeds {
            let sequence = feed.sequence;
            let len = feed.tokens.len() as u32;
            let position = self.len(sequence)?;
            self.long_rope.iter_mut().for_each(|rope| rope.feed(feed, position as usize, &mut positions));
            spans.push(Span { sequence, position, len });
            tokens.extend_from_slice(feed.tokens);
            outputs.extend((tokens.len() - feed.rows()..tokens.len()).map(|row| row as u32));
        }

        self.outputs = 0;
        self.spans = Vec::new();
        let positions = self.long_rope.is_some().then_some((Side::Positions, &positions[..]));
        for (side, rows) in extras.sides.iter().chain(&positions) {
            runtime.devices.write(self.fed(*side), bytemuck::cast_slice(rows))?;
        }
        let pages = self.pages.extend(&spans)?;
        let step = Step { tokens: &tokens, spans: &spans, outputs: &outputs, pages: &pages };
        let actions = if extras.only_fills { &self.fill_actions } else { &self.actions };
        let fed = self.feed_derived(runtime, &step, extras);
        if let Err(error) = fed.and_then(|()| runtime.step(actions, &step, extras)) {
            // A sequence that cannot even go back is emptied.
            let back = |span: &Span| {
                drop(self.fork(&mut runtime.devices, span.sequence, span.sequence, span.position))
            };
            spans.iter().for_each(back);
            return Err(error);
        }
        self.outputs = outputs.len();
        self.spans = spans;
        Ok(())
    }

    /// Steps through any number of tokens, for no logits.
    pub(crate) fn advance(&mut self, runtime: &mut Runtime, sequence: u32, tokens: &[u32]) -> Result<()> {
        let len = self.len(sequence)? as usize + tokens.len();
        tokens.chunks(self.limits.tokens as usize).try_for_each(|tokens| {
            self.expect(sequence, len);
            self.step(runtime, &[Feed::new(sequence, tokens, Logits::None)], Extras::default())
        })
    }

    pub(crate) fn is_fed(&self, side: Side) -> bool {
        self.fed.iter().any(|(fed, _)| *fed == side)
    }

    /// Where a side is written for the next step.
    pub(crate) fn fed(&self, side: Side) -> DeviceAddress {
        self.fed.iter().find(|(fed, _)| *fed == side).expect("the model is fed that side").1
    }

    /// Where a side starts, whether it is fed or a stage makes it, and the values in a row of it.
    pub(crate) fn side(&self, side: Side) -> (DeviceAddress, usize) {
        self.sides.iter().find(|(own, _)| *own == side).expect("the model has that side").1
    }

    /// Feeds `rows` rows of each side that comes from a host table. `weights` says which of the table's rows make
    /// each one up, and in what shares.
    pub(crate) fn feed_host_tables<const N: usize>(
        &self,
        runtime: &mut Runtime,
        rows: usize,
        weights: impl Fn(Side, u32) -> [(u32, f32); N],
    ) -> Result<()> {
        let Runtime { devices, uploader, .. } = runtime;
        self.host_tables.iter().try_for_each(|(side, table)| {
            devices.write_rows(self.fed(*side), [rows, table.shape()[0] as usize], |row, values| {
                uploader.weighted_rows(self.file, table, &weights(*side, row as u32), values)
            })
        })
    }

    fn find(&self, output: Output) -> Option<(DeviceAddress, usize)> {
        self.results.iter().find(|(own, _)| *own == output).map(|&(_, result)| result)
    }

    /// The values in a row of an output; 0 if the model does not give it.
    pub(crate) fn width(&self, output: Output) -> usize {
        self.find(output).map_or(0, |(_, width)| width)
    }

    /// Where a row of an output starts.
    pub(crate) fn result(&self, output: Output, row: usize) -> DeviceAddress {
        let (start, width) = self.find(output).expect("the model gives that output");
        after(start, (row * width * 4) as u64)
    }

    /// Where a row of the last step's logits starts, if it gave that many. A model with no LM head gives none.
    pub(crate) fn logits(&self, row: usize) -> Result<DeviceAddress> {
        let rows = self.find(Output::Logits).map_or(0, |_| self.outputs);
        if row >= rows {
            return Err(StepError::NoLogits { row, rows }.into());
        }
        Ok(self.result(Output::Logits, row))
    }

    pub(crate) fn greedy(&self, devices: &mut Devices, row: usize) -> Result<u32> {
        let (device, address) = self.logits(row)?;
        let logits = self.width(Output::Logits) as u32;
        let found = devices.all[device].call(|device| device.argmax(address, logits))?;
        if found.finite { Ok(found.index) } else { Err(Error::NotFinite) }
    }

    pub(crate) fn fork(&mut self, devices: &mut Devices, from: u32, to: u32, len: u32) -> Result<u32> {
        self.branch(devices, from, to, len, false)
    }

    /// As [`Pages::branch`], and returns the length of `to`.
    pub(crate) fn branch(
        &mut self,
        devices: &mut Devices,
        from: u32,
        to: u32,
        len: u32,
        empties_source: bool,
    ) -> Result<u32> {
        self.len(from).and(self.check_active(to))?;
        let copies = self.pages.branch(from, to, len, empties_source);
        self.long_rope.iter_mut().for_each(|rope| rope.fork(from, to));
        self.copy_units(devices, to, copies).and(self.len(to))
    }

    /// As [`Pages::snapshot`], and returns whether there was room for it.
    pub(crate) fn snapshot(&mut self, devices: &mut Devices, from: u32, snapshot: u32) -> Result<bool> {
        self.long_rope.iter_mut().for_each(|rope| rope.fork(from, snapshot));
        let Some(copies) = self.pages.snapshot(from, snapshot) else { return Ok(false) };
        self.copy_units(devices, snapshot, copies).map(|()| true)
    }

    /// `spare` is for the checkpoint that proposed tokens go back to, which takes no other's place.
    pub(crate) fn checkpoint(&mut self, devices: &mut Devices, sequence: u32, spare: bool) -> Result<()> {
        self.check_active(sequence)?;
        let copies = self.pages.checkpoint(sequence, spare);
        self.copy_units(devices, sequence, copies)
    }

    /// Copies units of caches for `sequence`, which is emptied if that fails.
    fn copy_units(
        &mut self,
        devices: &mut Devices,
        sequence: u32,
        copies: impl IntoIterator<Item = UnitCopy>,
    ) -> Result<()> {
        let outcome = copies.into_iter().try_for_each(|UnitCopy { pool, from, to }| {
            self.caches.iter().filter(|cache| cache.pool == pool).try_for_each(
                |&CacheBuffer { start, unit, .. }| {
                    devices.copy(
                        after(start, u64::from(from) * unit),
                        after(start, u64::from(to) * unit),
                        unit,
                    )
                },
            )
        });
        outcome.inspect_err(|_| drop(self.pages.fork(sequence, sequence, 0)))
    }
}

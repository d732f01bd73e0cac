//! Drafts tokens for speculative decoding, with a draft model, the model's own MTP block, or a draft head.
//!
//! A drafter has a KV cache of its own, whose sequences are forked and shortened with the model's. A draft model fills
//! it from the tokens, when it is asked for a draft. The others need the model's features, so they follow each step.
//!
//! Proposals are only hints, so a drafter that has lost track of a sequence proposes nothing, and fails nothing.

mod assistant;
mod dflash;
mod eagle3;
mod engine;
mod features;
mod follow;
mod model;
mod mtp;

use plimsoll_model::{HeadKind, Output, Side};
use plimsoll_placement::Companion;

use crate::exec::devices::Devices;
use crate::exec::executor::{Executor, Extras};
use crate::exec::feed::{Feed, Logits};
use crate::exec::runtime::Runtime;
use crate::exec::upload::Uploader;
use crate::plan::component::Component;
use crate::{Error, Result};
use features::Features;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Model,
    Mtp,
    Head(HeadKind),
}

pub(crate) struct Drafter {
    pub(crate) executor: Executor,
    kind: Kind,
    features: Features,
    /// The token id of each of its logits, if it drafts from a part of the vocabulary.
    token_map: Option<Vec<u32>>,
}

/// What a draft adds to a step of the model, in steps of one token.
#[derive(Clone, Copy)]
pub(crate) struct DraftCost {
    /// For a draft of any length.
    pub(crate) fixed: f64,
    /// For each of its tokens.
    pub(crate) token: f64,
}

/// Asks for up to `count` tokens to follow `last`, which comes after the first `len` of a sequence.
#[derive(Clone, Copy)]
struct Wanted {
    sequence: u32,
    len: u32,
    last: u32,
    count: usize,
}

/// `None` for a fault that concerns the drafter alone: a full pool, a read that failed, or damaged weights.
fn tolerate<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Error::ContextFull { .. } | Error::Io { .. } | Error::NotFinite) => Ok(None),
        other => other.map(Some),
    }
}

impl Drafter {
    pub(crate) fn new(executor: Executor, component: &Component, uploader: &Uploader) -> Result<Self> {
        let kind = match &component.head {
            Some(head) => Kind::Head(head.kind),
            None if component.kind == Some(Companion::Mtp) => Kind::Mtp,
            None => Kind::Model,
        };
        let token_map = component.head.as_ref().and_then(|head| head.token_map.as_ref());
        let token_map = token_map.map(|map| uploader.token_ids(component.file, map, executor.vocabulary));
        let features = Features::new(kind, &component.model);
        Ok(Self { executor, kind, features, token_map: token_map.transpose()? })
    }

    /// Whether its cache is made of the model's features, so that it cannot be computed again from the tokens.
    pub(crate) fn follows(&self) -> bool {
        self.kind != Kind::Model
    }

    /// Whether it has a file of its own, on which its share of a cached prefix depends.
    pub(crate) fn is_head(&self) -> bool {
        matches!(self.kind, Kind::Head(_))
    }

    pub(crate) fn cost(&self, model: &Executor) -> DraftCost {
        let step = self.executor.seconds / model.seconds;
        match self.kind {
            Kind::Head(HeadKind::DFlash { .. }) => {
                DraftCost { fixed: step, token: step * self.executor.row_share }
            }
            _ => DraftCost { fixed: 0.0, token: step },
        }
    }

    /// Takes a snapshot beside the model's. Without room for it, that one is empty.
    pub(crate) fn snapshot(
        &mut self,
        devices: &mut Devices,
        model: &Executor,
        from: u32,
        snapshot: u32,
    ) -> Result<()> {
        let len = model.len(from)?;
        if self.follows() && self.executor.pages.needs_checkpoints() && self.executor.len(from)? > len {
            // The snapshot will have only the window at its end.
            self.fork(devices, model, from, from, len, false)?;
        }
        // Snapshots may be many, and a head loses little without its wide features.
        let last = self.features.last(from).filter(|_| self.kind == Kind::Mtp).map(<[u8]>::to_vec);
        self.features.set_last(snapshot, last);
        self.executor.snapshot(devices, from, snapshot).map(drop)
    }

    /// Makes a checkpoint beside the model's. A draft model catches up instead.
    pub(crate) fn checkpoint(&mut self, devices: &mut Devices, sequence: u32) -> Result<()> {
        if self.follows() { self.executor.checkpoint(devices, sequence, false) } else { Ok(()) }
    }

    /// Says that the model's features at a sequence's end are not known.
    pub(crate) fn forget_features(&mut self, sequence: u32) {
        self.features.replace(sequence, None);
    }

    /// Does to its own sequences what was asked of the model's.
    pub(crate) fn fork(
        &mut self,
        devices: &mut Devices,
        model: &Executor,
        from: u32,
        to: u32,
        len: u32,
        empties_source: bool,
    ) -> Result<()> {
        let before = self.executor.len(from)?;
        let kept = self.executor.branch(devices, from, to, len, empties_source)?;
        let last = match kept < before {
            true => self.features.read(devices, model, from, kept)?,
            false => self.features.last(from).map(<[u8]>::to_vec),
        };
        if from == to {
            self.features.set_last(to, last)
        } else {
            self.features.replace(to, last)
        }
        Ok(())
    }

    /// Up to `count` tokens to follow `history`.
    pub(crate) fn propose(
        &mut self,
        runtime: &mut Runtime,
        sequence: u32,
        history: &[u32],
        count: usize,
    ) -> Result<Vec<u32>> {
        let Some((&last, earlier)) = history.split_last() else { return Ok(Vec::new()) };
        let wanted = Wanted { sequence, len: earlier.len() as u32, last, count };
        match self.kind {
            Kind::Model => self.draft_with_model(runtime, wanted, earlier),
            _ if self.executor.len(sequence)? != wanted.len || last >= self.executor.vocabulary => {
                Ok(Vec::new())
            }
            Kind::Mtp => self.draft_with_mtp(runtime, wanted),
            Kind::Head(HeadKind::Gemma4Assistant) => self.draft_with_assistant(runtime, wanted),
            Kind::Head(HeadKind::Eagle3) => self.draft_with_eagle3(runtime, wanted),
            Kind::Head(HeadKind::DFlash { mask, .. }) => self.draft_with_dflash(runtime, wanted, mask),
        }
    }

    /// One row of its last step's logits, over `vocabulary` tokens.
    pub(crate) fn logits(&self, devices: &mut Devices, row: usize, vocabulary: u32) -> Result<Vec<f32>> {
        let mut own = vec![0f32; self.executor.width(Output::Logits)];
        devices.read(self.executor.logits(row)?, bytemuck::cast_slice_mut(&mut own))?;
        let mut all = vec![f32::NEG_INFINITY; vocabulary as usize];
        for (index, logit) in (0..).zip(own) {
            all.get_mut(self.token(index) as usize).into_iter().for_each(|place| *place = logit);
        }
        Ok(all)
    }

    fn token(&self, logit: u32) -> u32 {
        self.token_map.as_ref().map_or(logit, |map| map[logit as usize])
    }

    fn likeliest(&self, devices: &mut Devices, row: usize) -> Result<Option<u32>> {
        Ok(tolerate(self.executor.greedy(devices, row))?.map(|logit| self.token(logit)))
    }

    /// Drafts a token in each step, the likeliest after those before it. `prepare` gets the number of tokens so far
    /// before each step, and returns whether that can be taken.
    fn chain(
        &mut self,
        runtime: &mut Runtime,
        Wanted { sequence, last, count, .. }: Wanted,
        extras: Extras<'_>,
        mut prepare: impl FnMut(&mut Self, &mut Devices, usize) -> Result<bool>,
    ) -> Result<Vec<u32>> {
        let mut proposed = Vec::new();
        let mut next = last;
        while proposed.len() < count
            && next < self.executor.vocabulary
            && prepare(self, &mut runtime.devices, proposed.len())?
            && tolerate(self.executor.step(runtime, &[Feed::new(sequence, &[next], Logits::Last)], extras))?
                .is_some()
            && let Some(token) = self.likeliest(&mut runtime.devices, 0)?
        {
            next = token;
            proposed.push(token);
        }
        Ok(proposed)
    }

    /// Lets the hidden state of its last step stand in for the model's.
    fn feed_back(&self, devices: &mut Devices) -> Result<()> {
        let bytes = 4 * self.executor.width(Output::States) as u64;
        devices.copy(self.executor.result(Output::States, 0), self.executor.side(Side::HiddenStates).0, bytes)
    }

    /// Gives up the positions of a draft. They are filled again from the model's own features.
    fn drop_draft(&mut self, devices: &mut Devices, Wanted { sequence, len, .. }: Wanted) -> Result<()> {
        self.executor.fork(devices, sequence, sequence, len).map(drop)
    }
}

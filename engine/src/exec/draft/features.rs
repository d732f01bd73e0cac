//! What a drafter reads of the model for each token, and how that gets to it.

use std::ops::Range;

use plimsoll_backend_api::Span;
use plimsoll_model::{HeadKind, Output, Side};

use super::Kind;
use crate::Result;
use crate::exec::devices::{DeviceAddress, Devices, after};
use crate::exec::executor::Executor;
use crate::exec::feed::Feed;

/// Where the model leaves a feature.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    /// In its side of the same name.
    Side,
    /// It is the final hidden state.
    AllStates,
    /// The same, but only for the tokens that get logits.
    States,
}

struct Feature {
    /// The side of the drafter that takes it.
    side: Side,
    origin: Origin,
    /// For one token.
    bytes: usize,
}

/// One sequence's part of the model's last step.
struct Stepped {
    span: Span,
    /// The row of its first token.
    first_row: usize,
    /// The rows of logits that its last tokens got.
    outputs: Range<usize>,
}

pub(super) struct Features {
    all: Vec<Feature>,
    /// Whether the drafter needs a token's features again once it has stored that token.
    keeps_last: bool,
    /// For each sequence, those of the last token that the drafter holds, end to end, if they are known.
    last: Vec<Option<Vec<u8>>>,
    step: Vec<Stepped>,
}

impl Features {
    pub(super) fn new(kind: Kind, drafter: &plimsoll_model::Model) -> Self {
        let origin = |side: Side| match (kind, side) {
            (Kind::Mtp, Side::HiddenStates) => Some(Origin::AllStates),
            (Kind::Head(HeadKind::Gemma4Assistant), Side::HiddenStates) => Some(Origin::States),
            (Kind::Head(_), _) if side.is_feature() => Some(Origin::Side),
            _ => None,
        };
        let all = drafter.sides.iter().filter_map(|&(side, shape)| {
            Some(Feature { side, origin: origin(side)?, bytes: shape.row_bytes() as usize })
        });
        let keeps_last = !matches!(kind, Kind::Model | Kind::Head(HeadKind::DFlash { .. }));
        Self { all: all.collect(), keeps_last, last: Vec::new(), step: Vec::new() }
    }

    /// Says that the model has just taken a step with these feeds.
    pub(super) fn note_step(&mut self, model: &Executor, feeds: &[Feed<'_>]) {
        let mut rows = 0;
        let mut outputs = 0;
        self.step.clear();
        for (feed, &span) in feeds.iter().zip(&model.spans) {
            self.step.push(Stepped { span, first_row: rows, outputs: outputs..outputs + feed.rows() });
            rows += feed.tokens.len();
            outputs += feed.rows();
        }
    }

    /// Where the model's last step left a feature of one position of a sequence, if it did.
    fn locate(
        &self,
        model: &Executor,
        feature: &Feature,
        sequence: u32,
        position: u32,
    ) -> Option<DeviceAddress> {
        let Stepped { span, first_row, outputs } =
            self.step.iter().find(|own| own.span.sequence == sequence)?;
        let index = position.checked_sub(span.position).filter(|&index| index < span.len)? as usize;
        Some(match feature.origin {
            Origin::Side => after(model.side(feature.side).0, ((first_row + index) * feature.bytes) as u64),
            Origin::AllStates => model.result(Output::AllStates, first_row + index),
            Origin::States => {
                model.result(Output::States, outputs.clone().nth_back(span.len as usize - 1 - index)?)
            }
        })
    }

    /// Those of the last of a sequence's first `len` tokens, if they are needed and the model's last step has them.
    pub(super) fn read(
        &self,
        devices: &mut Devices,
        model: &Executor,
        sequence: u32,
        len: u32,
    ) -> Result<Option<Vec<u8>>> {
        let Some(position) = len.checked_sub(1).filter(|_| self.keeps_last) else { return Ok(None) };
        let places = self.all.iter().map(|feature| self.locate(model, feature, sequence, position));
        let Some(places) = places.collect::<Option<Vec<_>>>() else { return Ok(None) };
        let mut bytes = Vec::new();
        for (feature, place) in self.all.iter().zip(places) {
            let start = bytes.len();
            bytes.resize(start + feature.bytes, 0);
            devices.read(place, &mut bytes[start..])?;
        }
        Ok(Some(bytes))
    }

    pub(super) fn last(&self, sequence: u32) -> Option<&[u8]> {
        self.last.get(sequence as usize)?.as_deref()
    }

    pub(super) fn set_last(&mut self, sequence: u32, last: Option<Vec<u8>>) {
        self.last.resize(self.last.len().max(sequence as usize + 1), None);
        self.last[sequence as usize] = last;
    }

    /// The same for a sequence that has become another text, of which the model's last step knows nothing.
    pub(super) fn replace(&mut self, sequence: u32, last: Option<Vec<u8>>) {
        self.step.retain(|own| own.span.sequence != sequence);
        self.set_last(sequence, last);
    }

    /// Feeds a sequence's last features to one row of the drafter's next step. Zeros stand for what is not known.
    pub(super) fn feed_last(
        &self,
        devices: &mut Devices,
        drafter: &Executor,
        sequence: u32,
        row: usize,
    ) -> Result<()> {
        let mut start = 0;
        for &Feature { side, bytes, .. } in &self.all {
            let to = after(drafter.side(side).0, (row * bytes) as u64);
            match self.last(sequence) {
                Some(last) => devices.write(to, &last[start..start + bytes])?,
                None => devices.write(to, &vec![0; bytes])?,
            }
            start += bytes;
        }
        Ok(())
    }

    /// Feeds those of some positions of the model's last step to the drafter's next, from `row` on.
    pub(super) fn feed(
        &self,
        devices: &mut Devices,
        [model, drafter]: [&Executor; 2],
        (sequence, positions): (u32, Range<u32>),
        row: usize,
    ) -> Result<()> {
        for feature in
            self.all.iter().filter(|feature| feature.origin != Origin::States && !positions.is_empty())
        {
            let from =
                self.locate(model, feature, sequence, positions.start).expect("the step has that position");
            let to = after(drafter.side(feature.side).0, (row * feature.bytes) as u64);
            devices.copy(from, to, (positions.len() * feature.bytes) as u64)?;
        }
        Ok(())
    }
}

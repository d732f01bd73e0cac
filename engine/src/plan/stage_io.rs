//! The start of every device's scratch buffer, where values pass from stage to stage.
//!
//! It has a double buffer for the hidden states, a place for each side value, and the identity slot table that all
//! experts use unless they are streamed.

use plimsoll_backend_api::graph::{Shape, ValueId};
use plimsoll_backend_api::{ALIGNMENT, Limits};
use plimsoll_model::{Side, Stage};
use plimsoll_placement::Role;

#[derive(Clone, Debug)]
pub(crate) struct StageIo {
    carried: u64,
    sides: Vec<(Side, u64)>,
    /// The offset of the table that puts each expert in the slot of its own number.
    pub(crate) identity: u64,
    /// The entries in it.
    pub(crate) experts: u32,
    /// Where the rest of the scratch starts.
    pub(crate) end: u64,
}

/// How a value passes between stages.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum StageValue {
    FromPrevious,
    ToNext,
    Side(Side),
}

impl StageValue {
    /// `None` for a value that stays in its stage, as the logits do.
    pub(crate) fn of(stage: &Stage, value: ValueId) -> Option<Self> {
        if let Some(&(_, side)) = stage.sides.iter().find(|(id, _)| *id == value) {
            Some(Self::Side(side))
        } else if stage.graph.op(value).is_input() {
            Some(Self::FromPrevious)
        } else {
            (stage.role != Role::Output && stage.graph.outputs().contains(&value)).then_some(Self::ToNext)
        }
    }
}

/// The room that a value takes in scratch.
pub(crate) fn room(shape: Shape, limits: &Limits) -> u64 {
    shape.bytes(limits).next_multiple_of(ALIGNMENT)
}

impl StageIo {
    pub(crate) fn new(model: &plimsoll_model::Model, limits: &Limits) -> Self {
        let carried = room(model.carried, limits);
        let mut end = 2 * carried;
        let mut take = |bytes: u64| {
            end += bytes;
            end - bytes
        };
        let mut sides: Vec<(Side, u64)> = Vec::new();
        for &(side, _) in &model.sides {
            if sides.iter().all(|(known, _)| *known != side) {
                let shapes = model.sides.iter().filter(|(other, _)| *other == side);
                sides.push((side, take(shapes.map(|&(_, shape)| room(shape, limits)).max().unwrap_or(0))));
            }
        }
        let weights = model.stages.iter().flat_map(|stage| stage.graph.weights());
        let experts = weights.map(|weight| weight.experts).max().unwrap_or(0);
        let identity = take((4 * u64::from(experts)).next_multiple_of(ALIGNMENT));
        Self { carried, sides, identity, experts, end }
    }

    /// A value's offset in a scratch buffer, for stage `index`.
    pub(crate) fn offset(&self, passed: StageValue, index: usize) -> u64 {
        match passed {
            StageValue::ToNext => self.carried * (index % 2) as u64,
            StageValue::FromPrevious => self.carried * ((index + 1) % 2) as u64,
            StageValue::Side(side) => {
                self.sides.iter().find(|(known, _)| *known == side).expect("it was given").1
            }
        }
    }
}

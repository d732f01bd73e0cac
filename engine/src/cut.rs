//! Cuts a stage's graph where its ops change device, lowers the pieces, and lays out each device's scratch.
//!
//! A device's scratch buffer starts with two places for the value that stages hand on, which they use in turn,
//! and one for what the input gives to every block. Then come this stage's values that pass between pieces, and
//! last the pieces' own working memory.

use std::collections::HashMap;

use plimsoll_backend_api::graph::{Op, Segment, ValueId};
use plimsoll_backend_api::host::{Lowered, Plugin};
use plimsoll_backend_api::{ALIGNMENT, ErrorKind, Limits};
use plimsoll_model::Stage;
use plimsoll_placement::{Bytes, HOST, Role};

use crate::{Error, Result};

/// What a device's graphs are lowered with.
#[derive(Clone, Debug)]
pub(crate) struct Target {
    pub(crate) id: String,
    pub(crate) plugin: Plugin,
    pub(crate) profile: String,
}

/// Consecutive ops on one device.
#[derive(Debug)]
pub(crate) struct Piece {
    pub(crate) device: usize,
    pub(crate) segment: Segment,
    pub(crate) lowered: Lowered,
}

/// One way to cut a graph. Layers of the same shape share it.
#[derive(Debug)]
pub(crate) struct Cut {
    pub(crate) pieces: Vec<Piece>,
    /// For each device and each value that passes between pieces there, its offset in the scratch buffer.
    pub(crate) transfers: HashMap<(usize, ValueId), u64>,
    /// For each device, where the pieces' working memory starts.
    pub(crate) working: Vec<u64>,
    /// For each device, the size of the scratch buffer that this stage needs.
    pub(crate) scratch: Vec<Bytes>,
    /// The ops that went to the host because their own device cannot run them.
    pub(crate) cpu_ops: Vec<String>,
}

pub(crate) struct Cutter<'a> {
    pub(crate) targets: &'a [Target],
    pub(crate) limits: Limits,
    pub(crate) handover: Handover,
    /// Whether the host's experts are streamed, which it can do only between pieces.
    pub(crate) streaming: bool,
}

impl Cutter<'_> {
    /// `devices` has one entry for each op.
    pub(crate) fn cut(&self, stage: &Stage, devices: &[usize]) -> Result<Cut> {
        let graph = &stage.graph;
        let (mut runs, mut cpu_ops): (Vec<(usize, Vec<ValueId>)>, _) = Default::default();
        for (value, op) in graph.nodes().filter(|(_, op)| !op.is_input()) {
            let device = self.able_device(stage, value, devices[value.index()], &mut cpu_ops)?;
            let waits_for = |members: &[ValueId]| {
                self.streaming
                    && device == HOST
                    && matches!(op, Op::ExpertMatMul { choices, .. } if members.contains(choices))
            };
            match runs.last_mut() {
                Some((last, members)) if *last == device && !waits_for(members) => members.push(value),
                _ => runs.push((device, vec![value])),
            }
        }

        let mut cut = Cut {
            pieces: Vec::new(),
            transfers: HashMap::new(),
            working: vec![2 * self.handover.carried + self.handover.side; self.targets.len()],
            scratch: vec![Bytes::ZERO; self.targets.len()],
            cpu_ops,
        };
        for (device, members) in runs {
            let Target { id, plugin, profile } = &self.targets[device];
            let segment = graph.segment(&members).map_err(Error::on(id))?;
            for &value in segment
                .inputs
                .iter()
                .chain(&segment.outputs)
                .filter(|&&value| Handed::of(stage, value).is_none())
            {
                cut.transfers.entry((device, value)).or_insert_with(|| {
                    let offset = cut.working[device];
                    cut.working[device] += graph[value].bytes(&self.limits).next_multiple_of(ALIGNMENT);
                    offset
                });
            }
            let lowered = plugin.lower(profile, &segment.graph, &self.limits).map_err(Error::on(id))?;
            cut.pieces.push(Piece { device, segment, lowered });
        }
        for Piece { device, lowered, .. } in &cut.pieces {
            let needed =
                (Bytes(cut.working[*device]) + Bytes(lowered.scratch_bytes())).round_up(lowered.granule());
            cut.scratch[*device] = cut.scratch[*device].max(needed);
        }
        Ok(cut)
    }

    /// `wanted`, or the host if only that can run the op.
    fn able_device(
        &self,
        stage: &Stage,
        value: ValueId,
        wanted: usize,
        cpu_ops: &mut Vec<String>,
    ) -> Result<usize> {
        let (Target { id, plugin, profile }, op) = (&self.targets[wanted], stage.graph.op(value));
        match stage.graph.segment(&[value]).and_then(|alone| plugin.supports(profile, &alone.graph)) {
            Ok(()) => Ok(wanted),
            Err(error) if error.kind() != ErrorKind::UNSUPPORTED => Err(Error::on(id)(error)),
            Err(_) if wanted != HOST => {
                cpu_ops.push(op.name().into());
                self.able_device(stage, value, HOST, cpu_ops)
            }
            Err(error) => {
                let tensor = op
                    .weights()
                    .first()
                    .map(|id| format!("the tensor {:?}", stage.sources[id.index()].tensor.name()));
                Err(Error::Unsupported {
                    what: tensor.unwrap_or_else(|| op.name().into()),
                    reason: error.to_string(),
                })
            }
        }
    }
}

/// The sizes of the places for values that pass between stages.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Handover {
    pub(crate) carried: u64,
    pub(crate) side: u64,
}

/// How a value passes between stages.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Handed {
    FromLast,
    ToNext,
    ToEveryBlock,
}

impl Handed {
    /// `None` for a value that stays in its stage, as the logits do.
    pub(crate) fn of(stage: &Stage, value: ValueId) -> Option<Self> {
        let output =
            stage.graph.outputs().iter().position(|&id| id == value).filter(|_| stage.role != Role::Output);
        match (stage.graph.inputs().position(|id| id == value), output) {
            (None, None) => None,
            (Some(0), _) => Some(Self::FromLast),
            (_, Some(0)) => Some(Self::ToNext),
            _ => Some(Self::ToEveryBlock),
        }
    }

    /// The value's offset in a scratch buffer, for stage `index`.
    pub(crate) fn offset(self, sizes: Handover, index: usize) -> u64 {
        let place = match self {
            Self::ToNext => index % 2,
            Self::FromLast => (index + 1) % 2,
            Self::ToEveryBlock => 2,
        };
        sizes.carried * place as u64
    }
}

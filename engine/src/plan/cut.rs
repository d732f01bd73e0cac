//! Cuts a stage's graph where its ops change device, lowers the pieces, and lays out each device's scratch.
//!
//! A piece is what ggml calls a graph split. After the [`StageIo`](super::stage_io::StageIo) area, a device's scratch
//! buffer has the values that pass between this stage's pieces, its transient caches, and last the pieces' own
//! working memory.

use std::collections::{HashMap, HashSet};

use plimsoll_backend_api::graph::{CacheId, Graph, Op, Segment, ValueId};
use plimsoll_backend_api::host::{Lowered, Plugin};
use plimsoll_backend_api::{ALIGNMENT, ErrorKind, Limits};
use plimsoll_model::Stage;
use plimsoll_placement::{self as placement, Bytes, HOST, Streaming};

use crate::plan::component::{Component, transient_pages};
use crate::plan::locate::is_adapters;
use crate::plan::offload::{Offload, OffloadMode, host_experts, is_only_experts};
use crate::plan::stage_io::{StageValue, room};
use crate::{Error, Result};

/// What a device's graphs are lowered with.
#[derive(Clone, Debug)]
pub(crate) struct Target {
    pub(crate) id: String,
    pub(crate) plugin: Plugin,
    pub(crate) profile: String,
    /// The first of the request's devices that has the same backend and profile.
    pub(crate) first_alike: usize,
}

/// Consecutive ops on one device.
#[derive(Debug)]
pub(crate) struct Piece {
    pub(crate) device: usize,
    pub(crate) segment: Segment,
    pub(crate) lowered: Lowered,
    pub(crate) offload: Option<Offload>,
}

impl Piece {
    pub(crate) fn new(
        graph: &Graph,
        ops: &[ValueId],
        (device, Target { id, plugin, profile, .. }): (usize, &Target),
        limits: &Limits,
    ) -> Result<Self> {
        let segment = graph.segment(ops).map_err(Error::on(id))?;
        let lowered = plugin.lower(profile, &segment.graph, limits).map_err(Error::on(id))?;
        Ok(Self { device, segment, lowered, offload: None })
    }

    /// The values that enter it or leave it.
    pub(crate) fn boundary(&self) -> impl Iterator<Item = &ValueId> {
        self.segment.inputs.iter().chain(&self.segment.outputs)
    }
}

/// One way to cut a graph. Layers of the same shape share it.
#[derive(Debug)]
pub(crate) struct Cut {
    pub(crate) pieces: Vec<Piece>,
    /// For each device and each value that passes between pieces there, its offset in the scratch buffer.
    pub(crate) transfers: HashMap<(usize, ValueId), u64>,
    /// The offset of each transient cache, in the scratch buffer of its piece's device.
    pub(crate) transients: HashMap<CacheId, u64>,
    /// For each device, where the pieces' working memory starts.
    pub(crate) working: Vec<u64>,
    /// For each device, the size of the scratch buffer that this stage needs.
    pub(crate) scratch: Vec<Bytes>,
    /// The ops that went to the host because their own device cannot run them.
    pub(crate) cpu_ops: Vec<String>,
}

/// A device, and consecutive ops for it.
type Run = (usize, Vec<ValueId>);

/// The ops of one graph that targets have said they run. The first of like targets stands for them all.
#[derive(Default)]
pub(crate) struct Supported(HashSet<(usize, ValueId)>);

pub(crate) struct Cutter<'a> {
    pub(crate) request: &'a placement::Request,
    pub(crate) targets: &'a [Target],
    pub(crate) component: &'a Component,
    pub(crate) model_bytes: Bytes,
}

impl Cutter<'_> {
    /// `devices` has one entry for each op. `stage_device` is the GPU to which the host's experts may be offloaded.
    pub(crate) fn cut(
        &self,
        stage: &Stage,
        devices: &[usize],
        stage_device: usize,
        supported: &mut Supported,
    ) -> Result<Cut> {
        let graph = &stage.graph;
        let mut cut = Cut {
            pieces: Vec::new(),
            transfers: HashMap::new(),
            transients: HashMap::new(),
            working: vec![self.component.stage_io.end; self.targets.len()],
            scratch: vec![Bytes::ZERO; self.targets.len()],
            cpu_ops: Vec::new(),
        };
        let runs = self.runs(stage, devices, stage_device, supported, &mut cut.cpu_ops)?;
        for (device, ops) in overlapped(graph, runs) {
            let mut piece = Piece::new(graph, &ops, (device, &self.targets[device]), &self.component.limits)?;
            for &value in piece.boundary().filter(|&&value| StageValue::of(stage, value).is_none()) {
                cut.transfers.entry((device, value)).or_insert_with(|| {
                    let offset = cut.working[device];
                    cut.working[device] += room(graph[value], &self.component.limits);
                    offset
                });
            }
            for (&id, unit) in piece.segment.caches.iter().zip(piece.lowered.cache_unit_bytes()) {
                if graph[id].pool.is_some_and(|pool| self.component.model.pools[pool as usize].transient) {
                    cut.transients.insert(id, cut.working[device]);
                    let pages = transient_pages(&self.component.limits);
                    cut.working[device] += (unit * u64::from(pages)).next_multiple_of(ALIGNMENT);
                }
            }
            piece.offload = self.offload(stage, &piece, stage_device)?;
            cut.pieces.push(piece);
        }
        let offloaded = cut.pieces.iter().flat_map(|piece| &piece.offload).flat_map(|offload| &offload.parts);
        let all = cut
            .pieces
            .iter()
            .map(|piece| (piece, 0))
            .chain(offloaded.map(|part| (&part.piece, part.working)));
        for (Piece { device, lowered, .. }, start) in all {
            let needed = Bytes(cut.working[*device]) + Bytes(start) + Bytes(lowered.scratch_bytes());
            cut.scratch[*device] = cut.scratch[*device].max(needed.round_up(lowered.granule()));
        }
        Ok(cut)
    }

    fn runs(
        &self,
        stage: &Stage,
        devices: &[usize],
        stage_device: usize,
        supported: &mut Supported,
        cpu_ops: &mut Vec<String>,
    ) -> Result<Vec<Run>> {
        let mut runs: Vec<Run> = Vec::new();
        let router = router_start(&stage.graph);
        for (value, op) in stage.graph.nodes().filter(|(_, op)| !op.is_input()) {
            let device = self.supporting_device(stage, value, devices[value.index()], supported, cpu_ops)?;
            // Reads start after the router and are waited for between pieces. So that they overlap with work, what
            // follows the router is a piece, and so is the last matmul, unless a GPU may share the FFN. The
            // router is one too, so that it can be run a layer early.
            let waits_for = |ops: &[ValueId]| {
                let has = |test: &dyn Fn(&Op) -> bool| ops.iter().any(|&id| test(stage.graph.op(id)));
                let routed = |op: &Op| matches!(op, Op::ExpertMatMul { .. });
                self.request.streaming == Streaming::On
                    && device == HOST
                    && match *op {
                        _ if Some(value) == router || has(&|op| op.router_logits().is_some()) => true,
                        Op::ExpertMatMul { x, .. } if !is_adapters(stage, op) => {
                            !has(&routed) || (ops.contains(&x) && !self.request.may_cache(stage_device))
                        }
                        _ => false,
                    }
            };
            match runs.last_mut() {
                Some((last, ops)) if *last == device && !waits_for(ops) => ops.push(value),
                _ => runs.push((device, vec![value])),
            }
        }
        Ok(runs)
    }

    fn offload(&self, stage: &Stage, piece: &Piece, stage_device: usize) -> Result<Option<Offload>> {
        let graph = &piece.segment.graph;
        let Some((choices, experts)) = host_experts(graph, self.model_bytes).filter(|_| piece.device == HOST)
        else {
            return Ok(None);
        };
        let limits = &self.component.limits;
        let mode = match self.request.borrows_from(stage_device, experts) {
            Some(from) if from <= limits.rows(graph[choices].rows) => OffloadMode::FromRows(from),
            _ if self.request.may_cache(stage_device) && is_only_experts(graph) => OffloadMode::Slots,
            _ => return Ok(None),
        };
        let weights = piece.segment.weights.iter().map(|id| stage.sources[id.index()].adapter.is_some());
        Offload::new(
            graph,
            (choices, &Vec::from_iter(weights)),
            mode,
            (stage_device, &self.targets[stage_device]),
            limits,
        )
    }

    /// `wanted`, or the host if only that can run the op.
    fn supporting_device(
        &self,
        stage: &Stage,
        value: ValueId,
        wanted: usize,
        supported: &mut Supported,
        cpu_ops: &mut Vec<String>,
    ) -> Result<usize> {
        let Target { id, plugin, profile, first_alike } = &self.targets[wanted];
        let op = stage.graph.op(value);
        let key = (*first_alike, value);
        if supported.0.contains(&key) {
            return Ok(wanted);
        }
        match stage.graph.segment(&[value]).and_then(|alone| plugin.supports(profile, &alone.graph)) {
            Ok(()) => {
                supported.0.insert(key);
                Ok(wanted)
            }
            Err(error) if error.kind() != ErrorKind::UNSUPPORTED => Err(Error::on(id)(error)),
            Err(_) if wanted != HOST => {
                cpu_ops.push(op.name().into());
                self.supporting_device(stage, value, HOST, supported, cpu_ops)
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

/// The norm by which a graph's MoE router reads the residual stream.
fn router_start(graph: &Graph) -> Option<ValueId> {
    let route = graph.nodes().find(|(_, op)| op.router_logits().is_some())?.0;
    let mut chain = std::iter::successors(Some(route), |&value| graph.op(value).values().first().copied());
    chain.find(|&value| {
        matches!(graph.op(value), Op::RmsNorm { .. } | Op::GroupedRmsNorm { .. } | Op::LayerNorm { .. })
    })
}

/// Cuts each run once more after the last value that another device waits for, if matmuls remain. The devices
/// can then work at the same time.
fn overlapped(graph: &Graph, runs: Vec<Run>) -> Vec<Run> {
    let mut cut = Vec::new();
    for (index, (device, ops)) in runs.iter().enumerate() {
        let others = runs[index + 1..].iter().filter(|(other, _)| other != device).flat_map(|(_, ops)| ops);
        let awaited: Vec<ValueId> = others.flat_map(|&reader| graph.op(reader).values()).collect();
        let split = ops.iter().rposition(|value| awaited.contains(value)).map_or(0, |last| last + 1);
        let multiplies =
            |&value: &ValueId| matches!(graph.op(value), Op::MatMul { .. } | Op::ExpertMatMul { .. });
        let (head, tail) = ops.split_at(if ops[split..].iter().any(multiplies) { split } else { 0 });
        cut.extend([head, tail].into_iter().filter(|ops| !ops.is_empty()).map(|ops| (*device, ops.to_vec())));
    }
    cut
}

//! Lays a model out in buffers, for every placing that a request allows.
//!
//! The table that the planner sees is a sum over these buffers, and the loader allocates these same buffers. No
//! other formula for a size exists.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use plimsoll_backend_api::graph::{Op, Shape, Weight};
use plimsoll_backend_api::host::Plugins;
use plimsoll_backend_api::{ALIGNMENT, Encoding, Limits, PAGE_TOKENS};
use plimsoll_gguf::Gguf;
use plimsoll_guard::Priced;
use plimsoll_model::{Model, Options, Source, Stage, describe};
use plimsoll_placement::{
    self as placement, Bytes, CacheCost, Charge, HOST, Home, HostMemory, Placing, Request,
};
use plimsoll_placement::{SlotClass, Streaming, Table, Units};

use crate::cut::{Cut, Cutter, Handover, Piece, Target};
use crate::{Error, Result, probe};

/// Where one weight of a piece lives.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Residence {
    /// In the piece's buffer, at this offset.
    Packed(u64),
    /// In a buffer of its own: the mapped file, or else a copy. Stages that use one tensor share it by its id.
    Alone { bytes: Bytes, mapped: bool, shared: Option<u8> },
    /// In the slots of this class, a few experts at a time.
    Streamed(usize),
}

/// The buffers of one piece, apart from scratch.
#[derive(Debug, Default)]
pub(crate) struct Buffers {
    /// The size of the buffer that holds its packed weights and its slot tables.
    pub(crate) packed: Bytes,
    pub(crate) weights: Vec<Residence>,
    /// The offsets of the slot tables.
    pub(crate) slot_tables: Vec<u64>,
    pub(crate) caches: Vec<CacheCost>,
}

/// One stage in one placing.
#[derive(Debug)]
pub(crate) struct Placed {
    pub(crate) divided: bool,
    pub(crate) cut: Arc<Cut>,
    /// One for each piece.
    pub(crate) buffers: Vec<Buffers>,
}

#[derive(Debug)]
pub(crate) struct Layout {
    table: Table,
    pub(crate) model: Model,
    /// The same model in shards, under tensor parallelism.
    sharded: Option<Model>,
    pub(crate) targets: Vec<Target>,
    pub(crate) handover: Handover,
    /// For each stage, one for each of the table's choices.
    pub(crate) placed: Vec<Vec<Placed>>,
    /// For each pool, its number of pages.
    pub(crate) pools: Vec<Units>,
}

impl Priced for Layout {
    fn table(&self) -> &Table {
        &self.table
    }
}

impl Layout {
    pub(crate) fn new(file: &Gguf, plugins: &Plugins, request: &Request) -> Result<Self> {
        let encoding = |kind: placement::CacheType| {
            Encoding::from_name(&kind.to_string())
                .ok_or_else(|| Error::Input(format!("{kind} is not an encoding")))
        };
        let mut options = Options::default();
        (options.keys, options.values) = (encoding(request.cache_type_k)?, encoding(request.cache_type_v)?);
        options.context = request.context.or(request.workload.most_context);
        let model = describe(file, &options)?;
        options.lanes = request.tensor_parallel.then(|| request.split());
        let sharded = request.tensor_parallel.then(|| describe(file, &options)).transpose()?;

        let targets =
            request.devices.iter().map(|device| target(plugins, device)).collect::<Result<Vec<_>>>()?;
        let limits = Limits {
            tokens: request.ubatch,
            outputs: request.outputs,
            sequences: request.parallel,
            threads: request.threads,
        };
        let size = |shape: Shape| shape.bytes(&limits).next_multiple_of(ALIGNMENT);
        let handover = Handover { carried: size(model.carried), side: model.side.map_or(0, size) };
        let pools: Vec<Units> = model.pools.iter().map(|pool| pool_pages(pool.window, &limits)).collect();
        let (staged, shared) = census(&model);
        let mut pricer = Pricer {
            request,
            cutter: Cutter {
                targets: &targets,
                limits,
                handover,
                streaming: request.streaming == Streaming::On,
            },
            pools: &pools,
            shared,
            cuts: Vec::new(),
            classes: Vec::new(),
        };

        let mut table = Table::new(model.architecture, model.trained_context);
        let mut placed = Vec::new();
        for (index, whole) in model.stages.iter().enumerate() {
            let (experts, mut ways) = (spill_order(whole), Vec::new());
            let pins: HashMap<&str, usize> =
                names(whole).filter_map(|name| Some((name, request.pinned(name)?))).collect();
            table.push(placement::Stage::new(request, whole.role, experts.clone(), |choice| {
                let divided = choice.placing.home == Home::Divided;
                let stage = &sharded.as_ref().filter(|_| divided).unwrap_or(&model).stages[index];
                let cut = pricer.cut(stage, locate(request, stage, choice.placing, &pins, &experts))?;
                let buffers = cut
                    .pieces
                    .iter()
                    .map(|piece| pricer.price(stage, piece, &mut choice.charges[piece.device]))
                    .collect();
                choice
                    .charges
                    .iter_mut()
                    .zip(&cut.scratch)
                    .for_each(|(charge, &scratch)| charge.scratch = scratch);
                choice.cpu_ops.clone_from(&cut.cpu_ops);
                ways.push(Placed { divided, cut, buffers });
                Ok::<(), Error>(())
            })?);
            placed.push(ways);
        }
        table.exact = true;
        table.slot_classes = pricer.classes.iter().map(|(_, class)| *class).collect();
        table.unstaged = file
            .tensors()
            .iter()
            .filter(|tensor| !staged.contains(tensor.name()))
            .map(|tensor| Bytes(tensor.bytes()))
            .sum();
        Ok(Self { table, model, sharded, targets, handover, placed, pools })
    }

    /// The graph that a placing of stage `index` was cut from.
    pub(crate) fn stage(&self, index: usize, placed: &Placed) -> &Stage {
        &self.sharded.as_ref().filter(|_| placed.divided).unwrap_or(&self.model).stages[index]
    }
}

fn target(plugins: &Plugins, device: &placement::Device) -> Result<Target> {
    let plugin = probe::plugin(plugins, &device.backend)?.clone();
    let profile = match &device.profile {
        Some(profile) => profile.clone(),
        None => plugin.profiles().map_err(Error::on(&device.id))?.into_iter().next().unwrap_or_default(),
    };
    Ok(Target { id: device.id.clone(), plugin, profile })
}

/// In a step, a windowed sequence holds its window and the step's tokens, which may straddle one page more.
pub(crate) fn pool_pages(window: Option<u32>, limits: &Limits) -> Units {
    let each = |window: u32| window.saturating_add(limits.tokens).div_ceil(PAGE_TOKENS) + 1;
    Units::Pages {
        tokens: PAGE_TOKENS,
        most: window.map(|window| each(window).saturating_mul(limits.sequences)),
    }
}

fn names(stage: &Stage) -> impl Iterator<Item = &str> {
    stage.sources.iter().map(|source| source.tensor.name())
}

/// The tensors that the model uses, and the parts of them that it uses more than once.
fn census(model: &Model) -> (HashSet<&str>, Vec<&Source>) {
    let (mut staged, mut parts, mut shared) = (HashSet::new(), HashSet::new(), Vec::new());
    for source in model.stages.iter().flat_map(|stage| &stage.sources) {
        staged.insert(source.tensor.name());
        if !parts.insert((source.tensor.name(), &source.rows, &source.columns)) && !shared.contains(&source) {
            shared.push(source);
        }
    }
    (staged, shared)
}

/// A stage's expert tensors, last first: what stays on the GPU is then still one piece.
fn spill_order(stage: &Stage) -> Vec<String> {
    let routed = stage.sources.iter().filter(|source| source.routed);
    let mut names: Vec<String> = routed.rev().map(|source| source.tensor.name().into()).collect();
    // A fused tensor is two weights.
    names.dedup();
    names
}

/// The device of each op. An op goes where its weights or its cache go, or else with the product before it.
fn locate(
    request: &Request,
    stage: &Stage,
    placing: Placing,
    pins: &HashMap<&str, usize>,
    experts: &[String],
) -> Vec<usize> {
    let mut devices: Vec<usize> = Vec::new();
    for (op, &lane) in stage.graph.ops().iter().zip(&stage.lanes) {
        let tensors: Vec<&str> =
            op.weights().iter().map(|id| stage.sources[id.index()].tensor.name()).collect();
        devices.push(match *op {
            // Each stage is priced without knowing where the others go, so what they share has one place.
            _ if op.caches().iter().any(|id| stage.shared_caches[id.index()].is_some()) => HOST,
            _ if !op.caches().is_empty() => request.cache_device(placing, lane),
            Op::Gate { up: Some(x), .. } | Op::Mix { x, .. } => devices[x.index()],
            _ => {
                let pinned = tensors.iter().find_map(|name| pins.get(name).copied());
                request.tensor_device(
                    placing,
                    lane,
                    pinned,
                    experts.iter().position(|name| tensors.contains(&name.as_str())),
                )
            }
        });
    }
    devices
}

/// One graph's cuts, by the device of each op.
type Cuts = HashMap<Vec<usize>, Arc<Cut>>;

struct Pricer<'a> {
    request: &'a Request,
    cutter: Cutter<'a>,
    pools: &'a [Units],
    shared: Vec<&'a Source>,
    /// The cuts so far, with the first stage of each shape.
    cuts: Vec<(&'a Stage, Cuts)>,
    classes: Vec<(Weight, SlotClass)>,
}

impl<'a> Pricer<'a> {
    fn cut(&mut self, stage: &'a Stage, devices: Vec<usize>) -> Result<Arc<Cut>> {
        let index = self
            .cuts
            .iter()
            .position(|(other, _)| other.role == stage.role && other.graph == stage.graph)
            .unwrap_or(self.cuts.len());
        if index == self.cuts.len() {
            self.cuts.push((stage, HashMap::new()));
        }
        let cuts = &mut self.cuts[index].1;
        if !cuts.contains_key(&devices) {
            cuts.insert(devices.clone(), Arc::new(self.cutter.cut(stage, &devices)?));
        }
        Ok(Arc::clone(&cuts[&devices]))
    }

    /// Lays out one piece's buffers, and adds them to its device's charge.
    fn price(&mut self, stage: &Stage, piece: &Piece, charge: &mut Charge) -> Buffers {
        let Piece { device, segment, lowered } = piece;
        let mut buffers = Buffers::default();
        let mut pack = |bytes: Bytes| {
            let offset = buffers.packed.round_up(ALIGNMENT);
            buffers.packed = offset + bytes;
            offset.0
        };
        for (index, (weight, layout)) in segment.graph.weights().iter().zip(lowered.weights()).enumerate() {
            let source = &stage.sources[segment.weights[index].index()];
            let (matrix, read) = (Bytes(layout.matrix_bytes), matrices_read(piece, index));
            charge.touched += matrix * read.into();
            if weight.experts > 0 {
                buffers.slot_tables.push(pack(Bytes(4) * weight.experts.into()));
            }
            let bytes = matrix * weight.experts.max(1).into();
            let mapped = *device == HOST
                && layout.importable
                && self.request.host_memory != HostMemory::Resident
                && can_map(source, bytes);
            let shared = self.shared.iter().take(64).position(|other| *other == source).map(|id| id as u8);
            buffers.weights.push(if source.routed && *device == HOST && self.cutter.streaming {
                let class = self.slot_class(piece, weight, matrix, read);
                charge.streamed.push(class);
                Residence::Streamed(class)
            } else if mapped || shared.is_some() {
                let bytes = bytes.round_up(if mapped { 1 } else { lowered.granule() });
                match shared {
                    Some(id) => charge.shared.push((id, bytes)),
                    None => charge.weights += bytes,
                }
                Residence::Alone { bytes, mapped, shared }
            } else {
                Residence::Packed(pack(bytes))
            });
        }
        buffers.packed = buffers.packed.round_up(lowered.granule());
        charge.weights += buffers.packed;
        for (cache, &unit) in segment.graph.caches().iter().zip(lowered.cache_unit_bytes()) {
            let units =
                cache.pool.map_or(Units::Fixed(self.request.parallel), |pool| self.pools[pool as usize]);
            buffers.caches.push(CacheCost { unit: Bytes(unit), units, granule: lowered.granule() });
        }
        // A cache that this piece only reads is charged to the stage that fills it.
        let borrowed: Vec<_> = segment
            .graph
            .ops()
            .iter()
            .filter(|op| matches!(op, Op::Attention { k: None, .. }))
            .flat_map(Op::caches)
            .collect();
        let own = |(index, _): &(usize, &CacheCost)| borrowed.iter().all(|id| id.index() != *index);
        charge.caches.extend(buffers.caches.iter().enumerate().filter(own).map(|(_, cache)| cache));
        buffers
    }

    /// The class for a streamed weight, with room for all that its piece can need at once.
    fn slot_class(&mut self, piece: &Piece, weight: &Weight, slot: Bytes, used: u32) -> usize {
        let alike = piece.segment.graph.weights().iter().filter(|other| *other == weight).count() as u32;
        let least = alike * weight.experts.min(used.saturating_mul(self.request.ubatch));
        let index = self.classes.iter().position(|(other, _)| other == weight).unwrap_or(self.classes.len());
        match self.classes.get_mut(index) {
            Some((_, class)) => class.least = class.least.max(least),
            None => self.classes.push((*weight, SlotClass { slot, experts: weight.experts, used, least })),
        }
        index
    }
}

/// How many of a weight's matrices one token reads in full.
fn matrices_read(piece: &Piece, weight: usize) -> u32 {
    let graph = &piece.segment.graph;
    let read = |op: &Op| match *op {
        Op::MatMul { weight: id, .. } if id.index() == weight => 1,
        Op::ExpertMatMul { weight: id, choices, .. } if id.index() == weight => graph[choices].width,
        _ => 0,
    };
    graph.ops().iter().map(read).sum()
}

/// Whether a weight is all of its tensor and well aligned. A lone row is copied, since mapping it would bring in
/// the pages around it.
fn can_map(source: &Source, bytes: Bytes) -> bool {
    source.rows.len() > 1
        && source.tensor.bytes() == bytes.0
        && source.tensor.range().start.is_multiple_of(32)
}

//! Allocates an admitted plan, fills it, binds it and seals it.

use std::collections::HashMap;
use std::sync::Arc;

use plimsoll_backend_api::graph::{Op, ValueId, Weight};
use plimsoll_backend_api::{Address, Bindings, BufferId, NO_SLOT};
use plimsoll_guard::Priced;
use plimsoll_model::{Source, Stage};
use plimsoll_placement::{Bytes, HOST, HostMemory};

use crate::cut::{Handed, Piece, Target};
use crate::host::{Admission, hold_name};
use crate::layout::{Buffers, Layout, Placed, Residence};
use crate::pages::Pages;
use crate::schedule::{Action, Location, Opened, Schedule};
use crate::stream::{Streamed, Streamer};
use crate::upload::Uploader;
use crate::{Engine, Error, Result};

/// A weight that has its buffer and not yet its data.
struct Pending<'a> {
    location: Location,
    weight: &'a Weight,
    source: &'a Source,
}

struct Loader<'a> {
    layout: &'a Layout,
    context: u32,
    schedule: Schedule,
    uploader: Uploader,
    scratch: Vec<Option<BufferId>>,
    /// By device and id, the tensors that stages share.
    shared: HashMap<(usize, u8), BufferId>,
    /// By id, the caches that stages share.
    shared_caches: HashMap<u32, BufferId>,
    /// Every place where what the input gives to every block is, the one where it was made first.
    side: Vec<Location>,
    pending: Vec<Pending<'a>>,
    /// The host's buffers of weights.
    host_weights: Vec<BufferId>,
    /// The bytes of them that are the file's pages or empty slots, and so look free to other processes.
    unfilled: Bytes,
}

pub(crate) fn load(admission: Admission<'_>, progress: &mut dyn FnMut(u64, u64)) -> Result<Engine> {
    let Admission { file, admitted, plan, mut opened, mut lease } = admission;
    let (request, layout, placement) = (admitted.request(), admitted.priced(), admitted.placement());
    let mut devices = Vec::new();
    for (Target { id, plugin, profile }, usage) in layout.targets.iter().zip(&placement.usage) {
        let open = || opened.remove(id).map_or_else(|| plugin.open(id, profile, request.threads), Ok);
        let device = (usage.total() != Bytes::ZERO).then(open).transpose().map_err(Error::on(id))?;
        devices.push(Opened { id: id.clone(), device });
    }
    drop(opened);

    let mut loader = Loader {
        layout,
        context: placement.context,
        schedule: Schedule::new(devices, Streamer::new(Uploader::new(file, false)?)),
        uploader: Uploader::new(file, request.host_memory != HostMemory::Resident)?,
        scratch: Vec::new(),
        shared: HashMap::new(),
        shared_caches: HashMap::new(),
        side: Vec::new(),
        pending: Vec::new(),
        host_weights: Vec::new(),
        unfilled: Bytes::ZERO,
    };
    // Everything is allocated before anything is read, so that a device which falls short does so at once.
    loader.scratch = placement
        .usage
        .iter()
        .enumerate()
        .map(|(device, usage)| loader.alloc(device, usage.scratch))
        .collect::<Result<_>>()?;
    for (class, &count) in layout.table().slot_classes.iter().zip(&placement.slots) {
        let buffer = loader.alloc_weights(HOST, class.slot * count.into())?;
        loader.unfilled += class.slot * count.into();
        loader.schedule.streamer.add_class(buffer.map(|buffer| buffer.at(0)), count);
    }
    let mut result = None;
    for (index, &choice) in placement.choices.iter().enumerate() {
        result = loader.bind_stage(index, &layout.placed[index][choice], result)?;
    }
    for opened in loader.schedule.devices.iter_mut().filter(|opened| opened.device.is_some()) {
        opened.call(|device| device.seal())?;
    }
    loader.fill(progress)?;
    if request.host_memory == HostMemory::Pinned {
        loader
            .host_weights
            .iter()
            .try_for_each(|&buffer| loader.schedule.devices[HOST].call(|host| host.lock(buffer)))?;
    }

    // What other processes can now see as used need no longer be held against them.
    for (index, (device, usage)) in request.devices.iter().zip(&placement.usage).enumerate() {
        let used = if index == HOST {
            usage.weights - loader.unfilled
        } else if device.is_unified() {
            usage.weights
        } else {
            usage.total()
        };
        if let Some(lease) = lease.as_mut().filter(|_| used != Bytes::ZERO) {
            // Failing to say so only makes other loads more careful.
            let _ = lease.set_used(hold_name(device), used);
        }
    }
    let pools = layout
        .model
        .pools
        .iter()
        .zip(&layout.pools)
        .map(|(pool, pages)| (pool.window, pages.at(placement.context)));
    let pages = Pages::new(pools, placement.context, request.parallel);
    let logits = result.expect("a model has an output stage");
    Ok(Engine::new(loader.schedule, pages, logits, &layout.model, request.outputs, plan, lease))
}

impl<'a> Loader<'a> {
    fn alloc(&mut self, device: usize, bytes: Bytes) -> Result<Option<BufferId>> {
        (bytes != Bytes::ZERO)
            .then(|| self.schedule.devices[device].call(|device| device.alloc(bytes.0)))
            .transpose()
    }

    fn alloc_weights(&mut self, device: usize, bytes: Bytes) -> Result<Option<BufferId>> {
        let buffer = self.alloc(device, bytes)?;
        self.host_weights.extend(buffer.filter(|_| device == HOST));
        Ok(buffer)
    }

    /// Binds a stage whose input is at `input`, and returns where its output will be.
    fn bind_stage(
        &mut self,
        index: usize,
        placed: &'a Placed,
        input: Option<Location>,
    ) -> Result<Option<Location>> {
        let (stage, cut) = (self.layout.stage(index, placed), &placed.cut);
        let graph = &stage.graph;
        // Every place where each value is, the one where it was made first.
        let mut copies: HashMap<ValueId, Vec<Location>> =
            graph.inputs().zip([Vec::from_iter(input), self.side.clone()]).collect();
        for (piece, buffers) in cut.pieces.iter().zip(&placed.buffers) {
            let device = piece.device;
            let scratch = self.scratch[device].expect("every piece is charged scratch");
            let handed = |value: ValueId| Some(Handed::of(stage, value)?.offset(self.layout.handover, index));
            let address =
                |value: ValueId| scratch.at(handed(value).unwrap_or_else(|| cut.transfers[&(device, value)]));
            let mut bindings = Bindings::new(scratch.at(cut.working[device]));
            bindings.inputs = piece.segment.inputs.iter().copied().map(address).collect();
            bindings.outputs = piece.segment.outputs.iter().copied().map(address).collect();
            for (&value, &to) in piece.segment.inputs.iter().zip(&bindings.inputs) {
                let places = copies.entry(value).or_default();
                if !places.contains(&(device, to)) {
                    self.schedule.push(Action::Copy {
                        from: places[0],
                        to: (device, to),
                        shape: graph[value],
                    });
                    places.push((device, to));
                }
            }
            copies.extend(
                piece
                    .segment
                    .outputs
                    .iter()
                    .zip(&bindings.outputs)
                    .map(|(&value, &at)| (value, vec![(device, at)])),
            );

            self.bind_weights(stage, piece, buffers, &mut bindings)?;
            for (cache, id) in buffers.caches.iter().zip(&piece.segment.caches) {
                let shared = stage.shared_caches[id.index()];
                let buffer = match shared.and_then(|id| self.shared_caches.get(&id)) {
                    Some(&filled) => Some(filled),
                    None => self.alloc(device, cache.at(self.context))?,
                };
                self.shared_caches.extend(shared.zip(buffer));
                bindings.caches.extend(buffer.map(|buffer| buffer.at(0)));
                bindings.cache_units.push(cache.units.at(self.context));
            }
            let program =
                self.schedule.devices[device].call(|device| device.bind(&piece.lowered, &bindings))?;
            self.schedule.push(Action::Run { device, programs: vec![program] });
        }
        if let Some((_, places)) =
            copies.iter().find(|(value, _)| Handed::of(stage, **value) == Some(Handed::ToEveryBlock))
        {
            self.side.clone_from(places);
        }
        Ok(graph.outputs().first().map(|output| copies[output][0]))
    }

    fn bind_weights(
        &mut self,
        stage: &'a Stage,
        piece: &'a Piece,
        buffers: &Buffers,
        bindings: &mut Bindings<Address>,
    ) -> Result<()> {
        let (device, graph) = (piece.device, &piece.segment.graph);
        let packed = self.alloc_weights(device, buffers.packed)?;
        let packed = |offset: u64| packed.expect("what is packed has a size").at(offset);
        let mut tables = buffers.slot_tables.iter().map(|&offset| packed(offset));
        let first_streamed = self.schedule.streamer.tensors.len();
        for ((weight, id), &residence) in
            graph.weights().iter().zip(&piece.segment.weights).zip(&buffers.weights)
        {
            let source = &stage.sources[id.index()];
            let (address, slots) = match residence {
                Residence::Packed(offset) => {
                    self.pending.push(Pending { location: (device, packed(offset)), weight, source });
                    (packed(offset), weight.experts)
                }
                Residence::Alone { bytes, mapped, shared } => {
                    let held = shared.and_then(|id| self.shared.get(&(device, id)).copied());
                    let buffer =
                        held.map_or_else(|| self.alone(device, bytes, mapped, weight, source), Ok)?;
                    self.shared.extend(shared.map(|id| ((device, id), buffer)));
                    (buffer.at(0), weight.experts)
                }
                Residence::Streamed(class) => self.schedule.streamer.class(class),
            };
            bindings.weights.push(address);
            let Some(table) = (weight.experts > 0).then(|| tables.next()).flatten() else { continue };
            bindings.slot_tables.push(table);
            bindings.slot_counts.push(slots);
            if let Residence::Streamed(class) = residence {
                let slots = vec![NO_SLOT; weight.experts as usize];
                self.schedule.streamer.tensors.push(Streamed {
                    weight: *weight,
                    source: source.clone(),
                    class,
                    table,
                    slots,
                });
            } else {
                let identity: Vec<u32> = (0..weight.experts).collect();
                self.schedule.devices[device]
                    .call(|device| device.write(table, bytemuck::cast_slice(&identity)))?;
            }
        }

        let tensors = first_streamed..self.schedule.streamer.tensors.len();
        let routed_by = |input: ValueId| {
            graph
                .readers(input)
                .any(|op| matches!(graph.op(op), Op::ExpertMatMul { choices, .. } if *choices == input))
        };
        if let Some((input, &choices)) =
            graph.inputs().zip(&bindings.inputs).find(|(input, _)| !tensors.is_empty() && routed_by(*input))
        {
            self.schedule.push(Action::Fetch { choices, shape: graph[input], tensors });
        }
        Ok(())
    }

    fn alone(
        &mut self,
        device: usize,
        bytes: Bytes,
        mapped: bool,
        weight: &'a Weight,
        source: &'a Source,
    ) -> Result<BufferId> {
        if !mapped {
            let buffer = self.alloc_weights(device, bytes)?.expect("a weight has a size");
            self.pending.push(Pending { location: (device, buffer.at(0)), weight, source });
            return Ok(buffer);
        }
        let (memory, range) = (Arc::new(self.uploader.mapping(source).clone()), source.tensor.range());
        let buffer = self.schedule.devices[device]
            .call(|host| host.import(memory, range.start as usize..range.end as usize))?;
        self.host_weights.push(buffer);
        self.unfilled += bytes;
        Ok(buffer)
    }

    /// Reads the weights, in the order in which the files have them.
    fn fill(&mut self, progress: &mut dyn FnMut(u64, u64)) -> Result<()> {
        self.pending
            .sort_by_key(|pending| (pending.source.tensor.shard(), pending.source.tensor.range().start));
        let matrix = |weight: &Weight| weight.row_bytes() as u64 * u64::from(weight.rows);
        let total = self
            .pending
            .iter()
            .map(|pending| matrix(pending.weight) * u64::from(pending.weight.experts.max(1)))
            .sum();
        let mut done = 0;
        for &Pending { location: (device, address), weight, source } in &self.pending {
            for expert in 0..weight.experts.max(1) {
                self.uploader.upload(
                    &mut self.schedule.devices[device],
                    (weight, source),
                    expert,
                    (address, expert),
                )?;
                done += matrix(weight);
                progress(done, total);
            }
        }
        Ok(())
    }
}

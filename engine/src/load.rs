//! Allocates an admitted plan, binds it, seals it and fills it. What a loaded model already has is kept.

use plimsoll_backend_api::graph::Weight;
use plimsoll_backend_api::{BufferId, NO_SLOT};
use plimsoll_holds::Lease;
use plimsoll_placement::{Bytes, HOST, HostMemory, Placement, Request};

use crate::blueprint::{Blueprint, Buffer, Choices, Contents, Spot, Task};
use crate::cut::Target;
use crate::devices::{Devices, Location, Opened};
use crate::engine::Loaded;
use crate::host::{Admission, hold_name};
use crate::pages::Pages;
use crate::schedule::{Action, Runner, push};
use crate::stock::{Provenance, Stock, obtain};
use crate::stream::{Streamed, Streamer};
use crate::upload::Uploader;
use crate::{Engine, Error, Result};

/// `old` is given up before anything is allocated, so no device ever holds more than the larger of the two plans.
pub(crate) fn load(
    admission: Admission<'_>,
    old: Loaded,
    progress: &mut dyn FnMut(u64, u64),
) -> Result<Engine> {
    let Admission { file, admitted, plan, mut opened, mut lease } = admission;
    let (request, layout, placement) = (admitted.request(), admitted.priced(), admitted.placement());
    let (blueprint, provenance) = (Blueprint::new(layout, placement), Provenance::new(file, request));
    let mut uploader = Uploader::new(file, request.host_memory != HostMemory::Resident)?;
    let (still_open, kept) =
        old.stock.thin(old.runner.devices, &layout.targets, &provenance, &blueprint.buffers)?;
    drop(old.lease);
    opened.extend(still_open);

    let mut devices = Vec::new();
    for (Target { id, plugin, profile }, usage) in layout.targets.iter().zip(&placement.usage) {
        let open = || opened.remove(id).map_or_else(|| plugin.open(id, profile, request.threads), Ok);
        let mut device = (usage.total() != Bytes::ZERO).then(open).transpose().map_err(Error::on(id))?;
        let memory = device.as_mut().map(|device| device.memory()).transpose().map_err(Error::on(id))?;
        let earlier_peak = memory.map_or(0, |memory| memory.peak);
        devices.push(Opened { id: id.clone(), profile: profile.clone(), device, earlier_peak });
    }
    drop(opened);

    // Everything is allocated before anything is read, so that a device which falls short does so at once.
    let mut loader = Loader { devices: Devices { all: devices }, buffers: Vec::new() };
    for (buffer, kept) in blueprint.buffers.iter().zip(&kept) {
        let id = kept.map_or_else(|| obtain(buffer, &mut loader.devices, &uploader), Ok)?;
        loader.buffers.push((buffer.clone(), id));
    }
    let actions = loader.bind(&blueprint.tasks)?;
    for opened in loader.devices.all.iter_mut().filter(|opened| opened.device.is_some()) {
        opened.call(|device| device.seal())?;
    }
    loader.number_experts(layout.handover.identity, layout.handover.experts)?;
    loader.fill(&kept, &mut uploader, progress)?;
    if request.host_memory == HostMemory::Pinned {
        loader.lock()?;
    }

    let results = [0, 1].map(|index| loader.locate(blueprint.results[index]));
    let streamer = loader.streamer(&blueprint);
    let stock = Stock { provenance, buffers: loader.buffers };
    if let Some(lease) = &mut lease {
        release_used(lease, request, placement, stock.unfilled());
    }
    let pools = layout.model.pools.iter().zip(&layout.pools);
    let pools = pools.map(|(pool, pages)| (pool.window, pages.at(placement.context)));
    let recurrent =
        stock.buffers.iter().any(|(buffer, _)| matches!(buffer.contents, Contents::Cache { pool: None, .. }));
    let pages = Pages::new(pools, placement.context, request.parallel, request.checkpoints, recurrent);
    let runner = Runner { devices: loader.devices, streamer, uploader: Uploader::new(file, false)? };
    let loaded = Loaded { runner, actions, stock, pages, lease };
    Ok(Engine::new(loaded, results, &layout.model, request.outputs, plan))
}

/// What other processes can now see as used need no longer be held against them.
fn release_used(lease: &mut Lease, request: &Request, placement: &Placement, unfilled: Bytes) {
    for (index, (device, usage)) in request.devices.iter().zip(&placement.usage).enumerate() {
        let used = if index == HOST {
            usage.weights - unfilled
        } else if device.is_unified() {
            usage.weights
        } else {
            usage.total()
        };
        if used != Bytes::ZERO {
            // Failing to say so only makes other loads more careful.
            let _ = lease.set_used(hold_name(device), used);
        }
    }
}

struct Loader {
    devices: Devices,
    /// The blueprint's.
    buffers: Vec<(Buffer, BufferId)>,
}

impl Loader {
    fn locate(&self, (index, offset): Spot) -> Location {
        let (buffer, id) = &self.buffers[index];
        (buffer.device, id.at(offset))
    }

    fn bind(&mut self, tasks: &[Task<'_>]) -> Result<Vec<Action>> {
        let mut actions = Vec::new();
        for task in tasks {
            let on_host =
                |choices: Choices<Spot>| Choices { at: self.locate(choices.at), shape: choices.shape };
            let action = match *task {
                Task::Run { lowered, ref bindings } => {
                    let (device, bindings) =
                        (self.locate(bindings.scratch).0, bindings.map(|&spot| self.locate(spot).1));
                    let program = self.devices.all[device].call(|device| device.bind(lowered, &bindings))?;
                    Action::Run { device, programs: vec![program] }
                }
                Task::Copy { from, to, shape } => {
                    Action::Copy { from: self.locate(from), to: self.locate(to), shape }
                }
                Task::Fetch { choices, ref streams } => {
                    Action::Fetch { choices: on_host(choices), streams: streams.clone() }
                }
                Task::Upload { choices, weight, source, to } => Action::Upload {
                    choices: on_host(choices),
                    weight,
                    source: source.clone(),
                    to: self.locate(to),
                },
                Task::Either { from, shape, ref long, ref short } => {
                    Action::Either { from, shape, long: self.bind(long)?, short: self.bind(short)? }
                }
            };
            push(&mut actions, action);
        }
        Ok(actions)
    }

    /// Writes the slot table that all resident experts share, at `offset` in each scratch buffer.
    fn number_experts(&mut self, offset: u64, experts: u32) -> Result<()> {
        let identity: Vec<u32> = (0..experts).collect();
        let scratch =
            self.buffers.iter().filter(|(buffer, _)| experts > 0 && buffer.contents == Contents::Scratch);
        for (buffer, id) in scratch {
            self.devices.write((buffer.device, id.at(offset)), bytemuck::cast_slice(&identity))?;
        }
        Ok(())
    }

    /// Reads the weights of the buffers that were not `kept`, in the order in which the files have them.
    fn fill(
        &mut self,
        kept: &[Option<BufferId>],
        uploader: &mut Uploader,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<()> {
        let mut pending = Vec::new();
        for ((buffer, id), _) in self.buffers.iter().zip(kept).filter(|(_, kept)| kept.is_none()) {
            if let Contents::Weights(weights) = &buffer.contents {
                pending.extend(
                    weights
                        .iter()
                        .map(|(offset, weight, source)| (buffer.device, id.at(*offset), weight, source)),
                );
            }
        }
        pending.sort_by_key(|(.., source)| (source.tensor.shard(), source.tensor.range().start));
        let matrix = |weight: &Weight| weight.row_bytes() as u64 * u64::from(weight.rows);
        let total =
            pending.iter().map(|(_, _, weight, _)| matrix(weight) * u64::from(weight.experts.max(1))).sum();
        let mut done = 0;
        for (device, address, weight, source) in pending {
            for expert in 0..weight.experts.max(1) {
                uploader.upload(
                    &mut self.devices.all[device],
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

    /// Keeps the host's weights from being paged out.
    fn lock(&mut self) -> Result<()> {
        let is_weights =
            |buffer: &Buffer| !matches!(buffer.contents, Contents::Scratch | Contents::Cache { .. });
        let mut weights =
            self.buffers.iter().filter(|(buffer, _)| buffer.device == HOST && is_weights(buffer));
        weights.try_for_each(|&(_, id)| self.devices.all[HOST].call(|host| host.lock(id)))
    }

    fn streamer(&self, blueprint: &Blueprint<'_>) -> Streamer {
        let classes = blueprint
            .classes
            .iter()
            .map(|class| class.map(|(buffer, count)| (self.locate((buffer, 0)).1, count)));
        let tensors = blueprint.streams.iter().map(|stream| Streamed {
            weight: stream.weight,
            source: stream.source.clone(),
            class: stream.class,
            table: self.locate(stream.table).1,
            slots: vec![NO_SLOT; stream.weight.experts as usize],
        });
        Streamer::new(classes, tensors.collect())
    }
}

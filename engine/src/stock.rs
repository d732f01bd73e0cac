//! The open devices of a loaded model and their buffers, from which a new plan keeps what it can use.

use std::collections::HashMap;
use std::sync::Arc;

use plimsoll_backend_api::{BufferId, host};
use plimsoll_gguf::{Gguf, Stamp};
use plimsoll_placement::{Bytes, HOST, HostMemory, Request};

use crate::blueprint::{Buffer, Contents};
use crate::cut::Target;
use crate::devices::{Devices, Opened};
use crate::files::{File, Files};
use crate::integrity::WeightFiles;
use crate::{Error, Result};

/// Devices by their ids.
type Open = HashMap<String, host::Device>;

/// All that must be the same for buffers to be of use to another plan.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Provenance {
    /// For each file, one for each shard.
    files: [Vec<Stamp>; 3],
    /// The host's device is opened for a number of threads, and its buffers may be locked.
    host: Option<(u32, HostMemory)>,
}

impl Provenance {
    pub(crate) fn new(files: Files<'_>, request: &Request) -> Self {
        let identify = |file: Option<&Gguf>| {
            let shards = file.into_iter().flat_map(Gguf::shards);
            shards.filter_map(|shard| Some(shard.mapping()?.stamp())).collect()
        };
        Self { files: files.all().map(identify), host: Some((request.threads, request.host_memory)) }
    }
}

#[derive(Default)]
pub(crate) struct Stock {
    pub(crate) provenance: Provenance,
    pub(crate) buffers: Vec<(Buffer, BufferId)>,
}

impl Stock {
    /// Frees every buffer that `wanted` has no use for, and closes every device on which it has none. Returns the
    /// devices of `targets` that stay open, by id, and for each wanted buffer the one that is kept.
    pub(crate) fn thin(
        self,
        mut old: Devices,
        targets: &[Target],
        provenance: &Provenance,
        wanted: &[Buffer],
    ) -> Result<(Open, Vec<Option<BufferId>>)> {
        let successor = |(index, opened): (usize, &Opened)| {
            let same = |target: &Target| (&target.id, &target.profile) == (&opened.id, &opened.profile);
            let new = targets.iter().position(same)?;
            let usable = index != HOST || self.provenance.host == provenance.host;
            (usable && wanted.iter().any(|buffer| buffer.device == new)).then_some(new)
        };
        let successors: Vec<Option<usize>> = old.all.iter().enumerate().map(successor).collect();
        let unchanged = |file: File| {
            let (before, now) = (&self.provenance.files[file as usize], &provenance.files[file as usize]);
            !now.is_empty() && before == now
        };

        let mut kept = vec![None; wanted.len()];
        for (buffer, id) in self.buffers {
            let Some(device) = successors[buffer.device] else { continue };
            let reusable = match buffer.contents {
                Contents::Mapped(file, _) | Contents::Weights(file, _) => unchanged(file),
                // Freeing it ends the old programs, since all of them are bound to it.
                Contents::Scratch => false,
                Contents::Cache { .. } | Contents::Slots => true,
            };
            let serves = |(other, kept): &(&Buffer, &mut Option<BufferId>)| {
                reusable
                    && kept.is_none()
                    && (other.device, other.bytes, &other.contents)
                        == (device, buffer.bytes, &buffer.contents)
            };
            match wanted.iter().zip(&mut kept).find(serves) {
                Some((_, kept)) => *kept = Some(id),
                None => old.all[buffer.device].call(|device| device.free(id))?,
            }
        }
        let mut open = HashMap::new();
        for (Opened { id, device, .. }, _) in
            old.all.into_iter().zip(successors).filter(|(_, new)| new.is_some())
        {
            let Some(mut device) = device else { continue };
            device.reopen().map_err(Error::on(&id))?;
            open.insert(id, device);
        }
        Ok((open, kept))
    }

    /// The bytes on the host that are the file's pages or empty slots, and so look free to other processes.
    /// Locking them fills them.
    pub(crate) fn unfilled(&self) -> Bytes {
        if matches!(self.provenance.host, Some((_, HostMemory::Pinned))) {
            return Bytes::ZERO;
        }
        let unfilled = |buffer: &&Buffer| {
            buffer.device == HOST && matches!(buffer.contents, Contents::Mapped(..) | Contents::Slots)
        };
        self.buffers.iter().map(|(buffer, _)| buffer).filter(unfilled).map(|buffer| buffer.bytes).sum()
    }
}

/// Allocates `buffer`, or maps it.
pub(crate) fn obtain(buffer: &Buffer, devices: &mut Devices, files: &WeightFiles) -> Result<BufferId> {
    devices.all[buffer.device].call(|device| match &buffer.contents {
        Contents::Mapped(file, source) => {
            let range = source.tensor.range();
            device.import(
                Arc::new(files.of(*file, &source.tensor).mapping.clone()),
                range.start as usize..range.end as usize,
            )
        }
        _ => device.alloc(buffer.bytes.0),
    })
}

//! What one step does, in order: programs to run, and values to copy between devices.

use std::ops::Range;

use plimsoll_backend_api::graph::Shape;
use plimsoll_backend_api::{self as api, Address, ProgramId, Step, host};
use plimsoll_placement::HOST;

use crate::stream::Streamer;
use crate::{Error, Result};

/// The size of the host buffer that copies pass through. It is part of the host's reserve.
const BOUNCE_BYTES: usize = 1 << 20;

/// A device of the plan. One that the plan leaves empty is not open.
pub(crate) struct Opened {
    pub(crate) id: String,
    pub(crate) device: Option<host::Device>,
}

impl Opened {
    /// Makes a call on the device, and names it in an error.
    pub(crate) fn call<T>(&mut self, call: impl FnOnce(&mut host::Device) -> api::Result<T>) -> Result<T> {
        call(self.device.as_mut().expect("the plan puts nothing on a closed device"))
            .map_err(Error::on(&self.id))
    }
}

/// An address on the device with this index.
pub(crate) type Location = (usize, Address);

pub(crate) enum Action {
    Run {
        device: usize,
        programs: Vec<ProgramId>,
    },
    Copy {
        from: Location,
        to: Location,
        shape: Shape,
    },
    /// Reads the choices on the host, and brings those experts of these streamed tensors into slots.
    Fetch {
        choices: Address,
        shape: Shape,
        tensors: Range<usize>,
    },
}

pub(crate) struct Schedule {
    pub(crate) devices: Vec<Opened>,
    pub(crate) streamer: Streamer,
    actions: Vec<Action>,
    bounce: Vec<u8>,
}

impl Schedule {
    pub(crate) fn new(devices: Vec<Opened>, streamer: Streamer) -> Self {
        Self { devices, streamer, actions: Vec::new(), bounce: Vec::new() }
    }

    /// Appends an action. Programs that follow one another on a device become one submission.
    pub(crate) fn push(&mut self, action: Action) {
        match (self.actions.last_mut(), action) {
            (Some(Action::Run { device: last, programs }), Action::Run { device, programs: more })
                if *last == device =>
            {
                programs.extend(more);
            }
            (_, action) => self.actions.push(action),
        }
    }

    pub(crate) fn run(&mut self, step: &Step<'_>) -> Result<()> {
        let Self { devices, streamer, actions, bounce } = self;
        let size = |shape: &Shape| step.rows(shape.rows) * shape.row_bytes() as usize;
        let after = |address: Address, offset: usize| address.buffer.at(address.offset + offset as u64);
        for action in &*actions {
            match action {
                Action::Run { device, programs } => {
                    devices[*device].call(|device| device.submit(programs, step))?
                }
                Action::Copy { from, to, shape } => {
                    for offset in (0..size(shape)).step_by(BOUNCE_BYTES) {
                        bounce.resize(BOUNCE_BYTES.min(size(shape) - offset), 0);
                        devices[from.0].call(|device| device.read(after(from.1, offset), bounce))?;
                        devices[to.0].call(|device| device.write(after(to.1, offset), bounce))?;
                    }
                }
                Action::Fetch { choices, shape, tensors } => {
                    let mut pairs = vec![[0u32; 2]; size(shape) / 8];
                    devices[HOST].call(|host| host.read(*choices, bytemuck::cast_slice_mut(&mut pairs)))?;
                    let mut experts: Vec<u32> = pairs.into_iter().map(|[expert, _]| expert).collect();
                    experts.sort_unstable();
                    experts.dedup();
                    streamer.fetch(&mut devices[HOST], tensors.clone(), &experts)?;
                }
            }
        }
        Ok(())
    }
}

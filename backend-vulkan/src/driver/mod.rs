//! Everything that calls Vulkan.

mod adapter;
mod context;
mod features;
mod memory;
mod pipeline;
mod queue;
mod record;

pub(crate) use adapter::{Adapter, System};
use ash::vk;
pub(crate) use context::{Context, Owned};
pub(crate) use memory::{Buffer, Mapped, Region, Segment};
pub(crate) use pipeline::Pipelines;
use plimsoll_backend_api::{Error, ErrorKind};
pub(crate) use queue::{Queue, STAGING_BYTES};
#[cfg(test)]
pub(crate) use record::Hazards;
pub(crate) use record::Recording;

/// Turns the code of a failed call into an error that says what was being done.
fn failed(doing: &str) -> impl Fn(vk::Result) -> Error {
    move |code| {
        let (kind, reason) = match code {
            vk::Result::ERROR_OUT_OF_DEVICE_MEMORY => {
                (ErrorKind::OUT_OF_MEMORY, "the device is out of memory")
            }
            vk::Result::ERROR_OUT_OF_HOST_MEMORY => (ErrorKind::OUT_OF_MEMORY, "the host is out of memory"),
            vk::Result::ERROR_DEVICE_LOST => (ErrorKind::DEVICE, "the device was lost"),
            _ => (ErrorKind::DEVICE, "the driver failed"),
        };
        Error::new(kind, format!("{reason} while {doing} ({code:?})")).with_native(code.as_raw().into())
    }
}

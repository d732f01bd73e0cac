#![doc = include_str!("../README.md")]

mod call;
mod context;
mod driver;
mod images;
mod nvml;
#[doc(hidden)]
pub mod ptx;
mod system;

use std::sync::Arc;

use plimsoll_backend_api::{DeviceInfo, Result, Table};
use plimsoll_gpu_common::{Driver, Platform};

/// The backend's entry points, for a host that links it in or for a plugin file to export.
pub fn table() -> Table {
    plimsoll_gpu_common::table::<Cuda>()
}

struct Cuda;

impl Platform for Cuda {
    const NAME: &'static str = "cuda";
    const VERSION: &'static str = env!("CARGO_PKG_VERSION");
    const PREFIX: &'static str = "CUDA";
    const GRANULE: u64 = 2 << 20;

    fn kernels() -> &'static str {
        if plimsoll_gpu_common::kernels::edited_sources().is_some() { "nvrtc" } else { "embedded" }
    }

    fn cards() -> Result<Vec<DeviceInfo>> {
        let cards = system::Card::all()?;
        // One card that can run is enough. The others say why they cannot when they are opened.
        cards.iter().map(images::Images::for_card).reduce(Result::or).transpose()?;
        let free = Vec::from_iter(cards.iter().map(context::free_memory));
        free.iter().cloned().reduce(Result::or).transpose()?;
        cards.iter().zip(free).map(|(card, free)| card.describe(free.unwrap_or(0))).collect()
    }

    fn open(ordinal: u32) -> Result<Arc<dyn Driver>> {
        Ok(Arc::new(driver::Stream::open(&system::Card::numbered(ordinal)?)?))
    }
}

#![doc = include_str!("../README.md")]

#[cfg(feature = "rocm")]
mod driver;
#[cfg(feature = "rocm")]
mod system;

use std::sync::Arc;

use plimsoll_backend_api::{DeviceInfo, Result, Table};
use plimsoll_gpu_common::{Driver, Platform};

/// The backend's entry points, for a host that links it in or for a plugin file to export.
pub fn table() -> Table {
    plimsoll_gpu_common::table::<Hip>()
}

struct Hip;

impl Platform for Hip {
    const NAME: &'static str = "hip";
    const VERSION: &'static str = env!("CARGO_PKG_VERSION");
    const PREFIX: &'static str = "HIP";
    const GRANULE: u64 = 2 << 20;

    fn kernels() -> &'static str {
        "clang"
    }

    #[cfg(feature = "rocm")]
    fn dedicated(ordinal: u32) -> Result<u64> {
        system::dedicated(ordinal)
    }

    fn cards() -> Result<Vec<DeviceInfo>> {
        system::cards()
    }

    fn open(ordinal: u32) -> Result<Arc<dyn Driver>> {
        system::open(ordinal)
    }
}

#[cfg(not(feature = "rocm"))]
mod system {
    use plimsoll_backend_api::{Error, ErrorKind};

    use super::*;

    fn without_rocm() -> Error {
        let message = "this build only plans for AMD cards; to run on them, install ROCm and build with \
                       `cargo build --release -p plimsoll-backend-hip-plugin --features rocm`";
        Error::new(ErrorKind::UNAVAILABLE, message)
    }

    pub(crate) fn cards() -> Result<Vec<DeviceInfo>> {
        Err(without_rocm())
    }

    pub(crate) fn open(_: u32) -> Result<Arc<dyn Driver>> {
        Err(without_rocm())
    }
}

//! The Vulkan backend, on the first devices that the driver has. The ignored tests are the exhaustive ones.

mod commands;
mod conformance;
mod limits;
mod models;
#[allow(dead_code, reason = "the end-to-end tests use the rest")]
#[path = "../end_to_end/sandbox.rs"]
mod sandbox;

use plimsoll_backend_api::host::Plugin;
use plimsoll_backend_api::{DeviceInfo, ErrorKind};

/// The plugin file and its first device, if there are `count` devices. Otherwise the test is skipped, unless
/// `PLIMSOLL_REQUIRE_VULKAN` is set.
fn with_devices(count: usize) -> Option<(Plugin, DeviceInfo)> {
    let plugin = Plugin::load(&sandbox::plugin_file("vulkan")).unwrap();
    let reason = match plugin.devices() {
        Ok(mut devices) if devices.len() >= count => return Some((plugin, devices.remove(0))),
        Ok(devices) => format!("{count} Vulkan devices are needed, and there are {}", devices.len()),
        Err(error) if error.kind() == ErrorKind::UNAVAILABLE => error.to_string(),
        Err(error) => panic!("{error}"),
    };
    assert!(std::env::var_os("PLIMSOLL_REQUIRE_VULKAN").is_none(), "{reason}");
    eprintln!("skipped: {reason}");
    None
}

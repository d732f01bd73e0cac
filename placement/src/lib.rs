#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]
#![warn(missing_debug_implementations, unreachable_pub)]

mod borrow;
mod bytes;
mod cards;
mod companion;
mod context;
mod device;
mod error;
mod flags;
mod gpu_slots;
mod hardware;
mod lane;
mod ledger;
mod outline;
mod overrides;
mod pick;
mod place;
mod request;
mod resolve;
mod search;
mod settings;
mod slots;
mod spans;
mod table;

pub use borrow::{Errand, Paces};
pub use bytes::Bytes;
pub use cards::card_names;
pub use companion::{Companion, Companions, Drafter};
pub use context::{HOST_CONTEXT, HOST_HEADROOM, LEAST_CONTEXT, longest_context};
pub use device::{Device, DeviceKind, HOST, backend_name};
pub use error::SettingsError;
pub use flags::{FLAGS, Flag};
pub use hardware::{Hardware, HardwareError};
pub use ledger::Usage;
pub use outline::{Outline, Part};
pub use overrides::{KvOverride, KvValue, MetadataOverrides};
pub use pick::merge_twins;
pub use place::{Budget, Placement, fits, place};
pub use request::{Request, divide};
pub use settings::{CacheType, GpuId, HostMemory, MemoryMode, RopeScaling, Settings, Streaming, Workload};
pub use table::{
    CacheCost, Charge, Choice, GpuSlotClass, Home, Placing, Role, SlotClass, Stage, Table, Units,
};

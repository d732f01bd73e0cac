#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]
#![warn(missing_debug_implementations, unreachable_pub)]

mod bandwidth;
mod blueprint;
mod cores;
mod credit;
mod cut;
mod devices;
mod diffusion;
mod draft;
mod embed;
mod engine;
mod error;
mod estimate;
mod extent;
mod feed;
mod files;
mod generate;
mod handover;
mod home;
mod host;
mod images;
mod integrity;
mod layout;
mod load;
mod loan;
mod locate;
mod long_rope;
mod lookup;
mod member;
mod overrides;
mod pages;
mod platform;
mod price;
mod probe;
mod program;
mod sampling;
mod schedule;
mod self_check;
mod speculate;
mod stock;
mod stream;
mod text;
mod upload;
mod vision;

pub use bandwidth::BandwidthMeter;
pub use diffusion::{Denoiser, Pass, Schedule};
pub use engine::{Allocated, Engine};
pub use error::{Cause, Error};
pub use feed::{Feed, Logits};
pub use files::Files;
pub use generate::{Completion, Generator, Stop};
pub use home::Home;
pub use host::{Admission, Host, hold_name};
pub use images::Images;
pub use overrides::overridden;
pub use plimsoll_backend_api::host::Plugins;
pub use plimsoll_gguf::Gguf;
pub use plimsoll_guard::{Hold, Plan};
pub use plimsoll_placement::{Bytes, Device, Settings};
pub use plimsoll_text::{Chat, Event, Message, Prompt, Tokenizer};
pub use plimsoll_vision::{Image, Picture, is_image_token, limits as image_limits};
pub use probe::{Listing, Survey};
pub use sampling::{Sampler, Sampling, likeliest, log_normalizer};
pub use self_check::{DeviceCheck, Rung};
pub use speculate::{DraftCounts, Speculator};
pub use stream::StreamCounts;
pub use text::Text;

/// The result of a call to the engine.
pub type Result<T, E = Error> = std::result::Result<T, E>;

#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod bandwidth;
mod blueprint;
mod credit;
mod cut;
mod devices;
mod draft;
mod engine;
mod error;
mod estimate;
mod extent;
mod files;
mod generate;
mod handover;
mod home;
mod host;
mod layout;
mod load;
mod loan;
mod locate;
mod lookup;
mod member;
mod pages;
mod price;
mod probe;
mod program;
mod sampling;
mod schedule;
mod speculate;
mod stock;
mod stream;
mod text;
mod upload;

pub use engine::{Allocated, Engine, Feed, Logits};
pub use error::Error;
pub use files::Files;
pub use generate::{Completion, Generator, Stop};
pub use home::Home;
pub use host::{Admission, Host, hold_name};
pub use plimsoll_backend_api::host::Plugins;
pub use plimsoll_gguf::Gguf;
pub use plimsoll_guard::Plan;
pub use plimsoll_placement::Settings;
pub use plimsoll_text::{Message, Tokenizer};
pub use probe::Survey;
pub use sampling::{Sampler, Sampling, likeliest, log_normalizer};
pub use speculate::{DraftCounts, Speculator};
pub use stream::StreamCounts;
pub use text::Text;

type Result<T> = std::result::Result<T, Error>;

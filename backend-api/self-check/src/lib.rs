#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]
#![warn(missing_debug_implementations, unreachable_pub)]

mod compare;
mod data;
mod layers;
mod measure;
mod rig;
mod run;
mod trial;

pub use layers::usual_trials;
pub use measure::{Measured, measure};
pub use trial::{Trial, trials};

/// Why a device did not pass.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// A call failed: a kernel did not compile, say, or the device was lost.
    #[error(transparent)]
    Device(#[from] plimsoll_backend_api::Error),
    /// A result is wrong.
    #[error("{op} {how} in a step of {tokens} at position {position}")]
    Wrong {
        /// The op that made it.
        op: &'static str,
        /// How it is wrong.
        how: String,
        /// The tokens in the step.
        tokens: usize,
        /// The position of the first.
        position: u32,
    },
}

//! Why the engine could not do what it was asked.

mod input;
mod request;

use std::io;
use std::sync::Arc;

use plimsoll_guard::{Note, Plan};
use plimsoll_placement::SettingsError;
use plimsoll_resolve::ErrorKind;

pub use input::{ImageError, OptionError, StepError, TaskError, VocabularyMismatch};
pub use request::{InvalidRequest, Problem, Size};

/// Why the engine could not do what it was asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The settings are wrong, or name what is not here.
    #[error(transparent)]
    Settings(#[from] SettingsError),
    /// The settings do not suit the GPUs that are left after some failed.
    #[error("{error} ({})", Vec::from_iter(notes.iter().map(Note::to_string)).join("; "))]
    LeftOut {
        /// What is wrong now.
        error: SettingsError,
        /// What failed.
        notes: Vec<Note>,
    },
    /// A backend that is needed has no plugin, or cannot start.
    #[error("the {name} backend cannot be used: {reason}")]
    NoBackend {
        /// The backend.
        name: String,
        /// Why.
        reason: String,
    },
    /// The load does not fit. The plan says why, and what would.
    #[error("{}", .0.refusal.as_ref().map_or("the model does not fit", |refusal| &refusal.message))]
    Refused(Box<Plan>),
    /// The file cannot be described as graphs.
    #[error(transparent)]
    Model(#[from] plimsoll_model::Error),
    /// The file cannot even be priced.
    #[error(transparent)]
    Estimate(#[from] plimsoll_estimate::Error),
    /// A companion's file cannot be used.
    #[error("{what}: {error}")]
    Companion {
        /// Which companion.
        what: &'static str,
        /// What is wrong with it.
        error: Box<Error>,
    },
    /// No backend can run one of the model's ops.
    #[error("{what} cannot be run: {reason}")]
    Unsupported {
        /// The tensor, or the op.
        what: String,
        /// What the backend said.
        reason: String,
    },
    /// The vocabulary or the chat template cannot be used.
    #[error(transparent)]
    Text(#[from] plimsoll_text::Error),
    /// A conversation was given to a model that has no chat template.
    #[error("this model has no chat template")]
    NoTemplate,
    /// The ledger of holds cannot be read.
    #[error(transparent)]
    Holds(#[from] plimsoll_holds::Error),
    /// Reading the model's weights, or writing what is stored, failed. Damaged weights have the kind
    /// [`InvalidData`](io::ErrorKind::InvalidData), and a [`plimsoll_gguf::Error`] inside.
    #[error("{file}: {error}")]
    Io {
        /// The file.
        file: String,
        /// What went wrong.
        error: io::Error,
    },
    /// A device failed.
    #[error("{device}: {error}")]
    Device {
        /// Its id.
        device: String,
        /// What its backend said.
        error: plimsoll_backend_api::Error,
    },
    /// The KV pool has no room for the tokens.
    #[error("{needed} tokens do not fit in a context of {context}")]
    ContextFull {
        /// The length that a sequence would reach.
        needed: usize,
        /// Tokens in the pool.
        context: u32,
    },
    /// The tokens, sequences or rows of a step are out of range.
    #[error(transparent)]
    Step(#[from] StepError),
    /// The model's task does not allow what was asked of it.
    #[error(transparent)]
    Task(#[from] TaskError),
    /// An image, or its tokens in a prompt, cannot be used.
    #[error(transparent)]
    Image(#[from] ImageError),
    /// An option of a load or of a generation cannot be used.
    #[error(transparent)]
    Option(#[from] OptionError),
    /// The draft model's token ids do not mean what the main model's do.
    #[error("the draft model has another vocabulary: {0}")]
    DraftVocabulary(VocabularyMismatch),
    /// The projector was made for another model.
    #[error("the projector cannot be used: {0}")]
    WrongProjector(plimsoll_model::Error),
    /// A request cannot be run as it is.
    #[error(transparent)]
    Request(#[from] InvalidRequest),
    /// A constrained answer has come to a place from which it cannot go on.
    #[error("the answer cannot keep to its format: {0}")]
    OffFormat(plimsoll_grammar::Error),
    /// A model's name cannot be resolved, or its files cannot be fetched.
    #[error(transparent)]
    Resolve(#[from] plimsoll_resolve::Error),
    /// The thread of a [`Model`](crate::Model) cannot be started.
    #[error("the model's thread cannot be started: {0}")]
    Thread(io::Error),
    /// A [`Model`](crate::Model) has met this fault and has freed its memory. Every request to it now fails so.
    #[error("the model has stopped: {0}")]
    Stopped(Arc<Error>),
    /// The model's output is not a number.
    #[error("the model gave logits that are not finite numbers, so its weights are damaged")]
    NotFinite,
}

/// What an [`Error`] is to be blamed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// The caller's settings or input.
    Request,
    /// Memory: the load does not fit, or a hold forbids it.
    Memory,
    /// A model's file, which is damaged or cannot be run.
    Model,
    /// A device, a disk or a download, or a constrained answer that cannot go on.
    Machine,
}

impl Error {
    /// What it is to be blamed on.
    pub fn blame(&self) -> Cause {
        use plimsoll_model::Error::{Adapter, CacheType, Mismatch, NoMtp};
        use plimsoll_text::Error::{Invalid, Refused, TooLarge};
        match self {
            Self::Companion { error, .. } => error.blame(),
            Self::Stopped(error) => error.blame(),
            Self::Request(InvalidRequest {
                problem: Problem::Template(Refused(_) | TooLarge { .. }),
                ..
            }) => Cause::Request,
            Self::Request(InvalidRequest {
                problem: Problem::Encoder | Problem::Reranker | Problem::Template(_),
                ..
            }) => Cause::Model,
            Self::Resolve(error) => match error.kind() {
                ErrorKind::Invalid => Cause::Request,
                ErrorKind::Unreadable => Cause::Model,
                ErrorKind::OutOfMemory => Cause::Memory,
                ErrorKind::Failed => Cause::Machine,
            },
            Self::Refused(_) => Cause::Memory,
            Self::Settings(_)
            | Self::LeftOut { .. }
            | Self::NoBackend { .. }
            | Self::ContextFull { .. }
            | Self::Step(_)
            | Self::Task(_)
            | Self::Image(_)
            | Self::Option(_)
            | Self::DraftVocabulary(_)
            | Self::WrongProjector(_)
            | Self::Request(_)
            | Self::NoTemplate
            | Self::Model(NoMtp | CacheType(_) | Mismatch(_))
            | Self::Text(Refused(_) | Invalid { .. } | TooLarge { .. }) => Cause::Request,
            Self::Model(Adapter { problem, .. }) if problem.is_mismatch() => Cause::Request,
            Self::Estimate(error) if error.is_bad_setting() => Cause::Request,
            Self::Model(_)
            | Self::Estimate(_)
            | Self::Unsupported { .. }
            | Self::Text(_)
            | Self::NotFinite => Cause::Model,
            Self::Io { error, .. } if error.kind() == io::ErrorKind::InvalidData => Cause::Model,
            Self::Holds(_) | Self::Thread(_) | Self::OffFormat(_) | Self::Io { .. } | Self::Device { .. } => {
                Cause::Machine
            }
        }
    }

    /// Whether the model is sound, and only this engine cannot run it. Such a model still gets an estimate.
    pub(crate) fn leaves_an_estimate(&self) -> bool {
        match self {
            Self::Companion { error, .. } => error.leaves_an_estimate(),
            Self::Unsupported { .. } | Self::NoBackend { .. } => true,
            Self::Model(error) => error.is_unsupported(),
            _ => false,
        }
    }

    /// Names the companion whose file is at fault.
    pub(crate) fn of(what: &'static str, error: impl Into<Self>) -> Self {
        Self::Companion { what, error: Box::new(error.into()) }
    }

    /// Names the device in its backend's errors.
    pub(crate) fn on(device: &str) -> impl Fn(plimsoll_backend_api::Error) -> Self {
        move |error| Self::Device { device: device.into(), error }
    }
}

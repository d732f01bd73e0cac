//! What the program around the server knows: how a name becomes a model, and how it lists devices.

use std::path::PathBuf;

use plimsoll_engine::{Gguf, Host, Survey};
use plimsoll_guard::Hold;
use serde::{Deserialize, Serialize};

use crate::Result;

/// A model as a user names it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Source {
    /// A path, a repository or a URL.
    pub name: String,
    /// Whether it is a repository even if a folder has the same name.
    pub on_hub: bool,
}

impl Source {
    /// A path, or else a repository.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: name.into(), on_hub: false }
    }

    /// A repository, even if a folder has the same name.
    pub fn on_hub(name: impl Into<String>) -> Self {
        Self { name: name.into(), on_hub: true }
    }
}

/// A model whose header has been read.
#[non_exhaustive]
pub struct Found {
    /// The header of the model as it will run.
    pub header: Gguf,
    /// What all names of this model and quant have in common, and no other has.
    pub origin: String,
    /// Its GGUF file, if that takes no download and no conversion.
    pub file: Option<PathBuf>,
    /// The quants that its repository offers.
    pub quants: Vec<String>,
}

impl Found {
    /// A model that has no file yet, and comes in no other quants.
    pub fn new(header: Gguf, origin: String) -> Self {
        Self { header, origin, file: None, quants: Vec::new() }
    }
}

/// Finds models for a worker process. Its calls may block, and come from several threads.
pub trait Library: Sync {
    /// Reads a model's header. No weight is read, downloaded or converted.
    fn open(&self, source: &Source) -> Result<Found>;

    /// Downloads and converts whatever is not cached. `progress` gets the stage, bytes done and their total.
    fn fetch(&self, source: &Source, progress: &dyn Fn(&str, u64, u64)) -> Result<()>;

    /// The text of a chat template's file.
    fn read_template(&self, path: &str) -> Result<String> {
        std::fs::read_to_string(path)
            .map_err(|error| crate::Kind::Invalid.because(format_args!("{path}: {error}")))
    }

    /// The document that lists plugins, devices and holds.
    fn devices(&self, host: &Host, survey: &Survey, holds: &[Hold]) -> serde_json::Value;
}

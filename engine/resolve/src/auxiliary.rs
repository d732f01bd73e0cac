//! The draft model and the projector that settings name.

use std::fmt;
use std::path::PathBuf;

use plimsoll_gguf::Gguf;
use plimsoll_placement::Settings;

use crate::{Error, OnProgress, Resolved, Resolver, Result, has_weights};

/// What an auxiliary model is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// `Settings::draft_model`, for speculative decoding.
    DraftModel,
    /// `Settings::mmproj`, for images.
    Projector,
    /// One of `Settings::lora`.
    Adapter,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::DraftModel => "the draft model",
            Self::Projector => "the projector",
            Self::Adapter => "the adapter",
        })
    }
}

/// The models that are loaded beside the main one, each with its header.
#[derive(Debug)]
pub struct Auxiliary(Vec<Entry>);

#[derive(Debug)]
struct Entry {
    role: Role,
    resolved: Resolved,
    header: Gguf,
}

impl Auxiliary {
    pub(crate) fn resolve(resolver: &Resolver, settings: &Settings) -> Result<Self> {
        let mut entries = Vec::new();
        for (role, name) in [(Role::DraftModel, &settings.draft_model), (Role::Projector, &settings.mmproj)] {
            let Some(name) = name.as_deref().filter(|name| !name.is_empty()) else { continue };
            let resolver =
                if role == Role::Projector { resolver.for_projectors() } else { resolver.for_drafts() };
            let entry = resolver
                .resolve(name)
                .and_then(|resolved| Ok(Entry { role, header: resolved.header()?, resolved }));
            entries.push(entry.map_err(|error| Error::Auxiliary { role, error: error.into() })?);
        }
        Ok(Self(entries))
    }

    /// The draft model's header, or after [`fetch`](Self::fetch) its file.
    pub fn draft_model(&self) -> Option<&Gguf> {
        self.get(Role::DraftModel)
    }

    /// The projector's header, or after [`fetch`](Self::fetch) its file.
    pub fn projector(&self) -> Option<&Gguf> {
        self.get(Role::Projector)
    }

    /// As [`Resolved::files`].
    pub fn files(&self) -> Vec<PathBuf> {
        self.0.iter().flat_map(|entry| entry.resolved.files()).collect()
    }

    /// Whether nothing is left to download or convert.
    pub fn have_weights(&self) -> bool {
        self.0.iter().all(|entry| has_weights(&entry.header))
    }

    /// Downloads and converts those that are only headers.
    pub fn fetch(&mut self, progress: OnProgress<'_>) -> Result<()> {
        for entry in self.0.iter_mut().filter(|entry| !has_weights(&entry.header)) {
            entry.header = entry.resolved.open(progress)?;
        }
        Ok(())
    }

    fn get(&self, role: Role) -> Option<&Gguf> {
        self.0.iter().find(|entry| entry.role == role).map(|entry| &entry.header)
    }
}

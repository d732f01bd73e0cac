//! A model on the Hugging Face hub: its GGUF of the wanted quant, or else its safetensors, converted.

use std::path::{Path, PathBuf};

use plimsoll_convert::{FileType, is_input_file, preview};
use plimsoll_gguf::Gguf;
use plimsoll_hub::{Hub, Listing, Quant, RemoteFile, RepoName};

use super::converted::Converted;
use super::stand_in::StandIn;
use super::{DEFAULT_TYPE, Watcher, previews, remote_header, watch};
use crate::{Result, Status};

pub(crate) struct Repository {
    hub: Hub,
    name: RepoName,
    listing: Listing,
}

impl Repository {
    pub(super) fn open(hub: Hub, name: RepoName) -> Result<Self> {
        Ok(Self { listing: hub.list(&name)?, hub, name })
    }

    /// The quant in its name, if that is a type that can be converted to.
    pub(super) fn named_type(&self) -> Option<FileType> {
        self.name.quant()?.parse().ok()
    }

    /// Whether it has no GGUF of the wanted quant.
    pub(super) fn needs_converting(&self) -> bool {
        self.listing.gguf(&self.name).is_none()
    }

    /// The type to convert the safetensors to.
    fn file_type(&self) -> Result<FileType> {
        let wanted = self.name.quant().map_or(Ok(DEFAULT_TYPE), str::parse).ok();
        wanted.filter(|_| self.listing.has_safetensors()).ok_or_else(|| {
            let (repo, choices) = (self.name.repo(), self.choices());
            match self.name.quant().filter(|_| !choices.is_empty()) {
                Some(quant) => Status::Unreadable
                    .because(format_args!("{repo} has no {quant}; the choices are {}", choices.join(", "))),
                None => {
                    Status::Unreadable.because(format_args!("{repo} has neither GGUF files nor safetensors"))
                }
            }
        })
    }

    /// Its quants, and the types that its safetensors can be converted to.
    pub(super) fn choices(&self) -> Vec<String> {
        let converted =
            FileType::ALL.iter().filter(|_| self.listing.has_safetensors()).map(ToString::to_string);
        self.listing.quants().into_iter().map(|quant| quant.name).chain(converted).collect()
    }

    pub(super) fn origin(&self) -> Result<String> {
        let quant = match self.listing.gguf(&self.name) {
            Some(quant) => quant.name,
            None => self.file_type()?.to_string(),
        };
        Ok(format!("{}@{}:{quant}", self.name.repo().to_lowercase(), self.name.revision()))
    }

    fn converted(&self) -> Result<Converted> {
        let repo = self.name.repo();
        Converted::new(
            repo,
            format!("{repo}@{}", self.name.revision()).as_bytes(),
            self.listing.commit(),
            self.file_type()?,
        )
    }

    fn checkpoint(&self) -> Vec<RemoteFile> {
        self.listing.files().iter().filter(|file| is_input_file(&file.path)).cloned().collect()
    }

    fn cached(&self, quant: &Quant) -> Option<PathBuf> {
        Some(self.hub.cached(&self.listing, &quant.files)?.join(&quant.files.first()?.path))
    }

    pub(super) fn at_hand(&self) -> Result<Option<PathBuf>> {
        self.listing
            .gguf(&self.name)
            .map_or_else(|| Ok(self.converted()?.existing()), |quant| Ok(self.cached(&quant)))
    }

    pub(super) fn original(&self, watcher: Watcher<'_>) -> Result<PathBuf> {
        let quant = self.listing.gguf(&self.name);
        let files = quant
            .as_ref()
            .map_or_else(|| self.file_type().map(|_| self.checkpoint()), |quant| Ok(quant.files.clone()))?;
        let folder = watch(watcher, "downloading", self.name.repo(), |progress| {
            self.hub.download(&self.listing, &files, progress)
        })?;
        Ok(files
            .first()
            .filter(|_| quant.is_some())
            .map_or_else(|| folder.clone(), |first| folder.join(&first.path)))
    }

    pub(super) fn fetch(&self, watcher: Watcher<'_>) -> Result<PathBuf> {
        if self.needs_converting() {
            self.converted()?.make(watcher, || self.original(watcher))
        } else {
            self.original(watcher)
        }
    }

    pub(super) fn open_whole(&self) -> Result<Gguf> {
        let original = self.original(None)?;
        if self.needs_converting() { self.converted()?.open(&original) } else { Ok(Gguf::open(original)?) }
    }

    pub(super) fn header(&self) -> Result<Gguf> {
        match self.listing.gguf(&self.name) {
            Some(quant) => self.quant_header(&quant),
            None => self
                .file_type()
                .and_then(|file_type| self.with_checkpoint(|folder| Ok(preview(folder, file_type)?))),
        }
    }

    pub(super) fn quants(&self) -> Result<Vec<(String, Result<Gguf>)>> {
        let quants = self.listing.quants();
        if quants.is_empty() {
            return self.file_type().and_then(|_| self.with_checkpoint(|folder| Ok(previews(folder))));
        }
        Ok(quants.iter().map(|quant| (quant.name.clone(), self.quant_header(quant))).collect())
    }

    fn quant_header(&self, quant: &Quant) -> Result<Gguf> {
        match self.cached(quant) {
            Some(path) => Ok(Gguf::open(path)?),
            None => remote_header(&self.hub, &self.hub.file_url(&self.listing, &quant.files[0])),
        }
    }

    /// Calls `read` with the checkpoint's folder if it is cached, or else with a stand-in whose weights are holes.
    pub(super) fn with_checkpoint<T>(&self, read: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
        let files = self.checkpoint();
        match self.hub.cached(&self.listing, &files) {
            Some(folder) => read(&folder),
            None => StandIn::fetch(&self.hub, &self.listing, &files)?.read(self.name.repo(), read),
        }
    }
}

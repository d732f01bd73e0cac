//! A model on the Hugging Face hub: its GGUF of the wanted quant, or else its safetensors, converted.

use std::cell::Cell;
use std::path::{Path, PathBuf};

use plimsoll_convert::{FileType, is_input_file, preview};
use plimsoll_gguf::{FileError, Gguf};
use plimsoll_hub::{Hub, Listing, Quant, RemoteFile, RepoName};

use super::converted::Converted;
use super::stand_in::StandIn;
use super::{DEFAULT_TYPE, Watcher, header_failure, previews, watch};
use crate::{Result, Status};

pub(crate) struct Repository {
    hub: Hub,
    name: RepoName,
    listing: Listing,
    /// The GGUF that the name means. Without one, the safetensors are converted.
    quant: Option<Quant>,
    /// Its header as it was read to choose it, until that is asked for.
    first_header: Cell<Option<std::result::Result<Gguf, FileError>>>,
}

impl Repository {
    pub(super) fn open(hub: Hub, name: RepoName) -> Result<Self> {
        let listing = hub.list(&name)?;
        let (quant, header) = hub.choose(&listing, &name).map(|choice| (choice.quant, choice.header)).unzip();
        Ok(Self { hub, name, listing, quant, first_header: header.into() })
    }

    /// The quant in its name, if that is a type that can be converted to.
    pub(super) fn named_type(&self) -> Option<FileType> {
        self.name.quant()?.parse().ok()
    }

    /// Whether it has no GGUF of the wanted quant.
    pub(super) fn needs_converting(&self) -> bool {
        self.quant.is_none()
    }

    /// The type to convert the safetensors to.
    fn file_type(&self) -> Result<FileType> {
        let wanted = self.name.quant().map_or(Ok(DEFAULT_TYPE), str::parse).ok();
        wanted.filter(|_| self.listing.has_safetensors()).ok_or_else(|| {
            let (repo, choices) = (self.name.repo(), self.choices());
            Status::Unreadable.because(match self.name.quant() {
                _ if choices.is_empty() => {
                    format!("{repo} has neither GGUF files nor safetensors")
                }
                Some(quant) if choices.iter().any(|own| !own.eq_ignore_ascii_case(quant)) => {
                    let others =
                        Vec::from_iter(choices.into_iter().filter(|own| !own.eq_ignore_ascii_case(quant)));
                    format!("{repo} has no {quant}; the choices are {}", others.join(", "))
                }
                _ => format!(
                    "{repo} has no model, only files that accompany one; name that model's repository"
                ),
            })
        })
    }

    /// Its quants, and the types that its safetensors can be converted to.
    pub(super) fn choices(&self) -> Vec<String> {
        let converted =
            FileType::ALL.iter().filter(|_| self.listing.has_safetensors()).map(ToString::to_string);
        self.listing.quants().into_iter().map(|quant| quant.name).chain(converted).collect()
    }

    pub(super) fn origin(&self) -> Result<String> {
        let quant = match &self.quant {
            Some(quant) => quant.name.clone(),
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
        self.quant.as_ref().map_or_else(|| Ok(self.converted()?.existing()), |quant| Ok(self.cached(quant)))
    }

    /// The file or the folder as it was published, if that is cached.
    pub(super) fn cached_original(&self) -> Option<PathBuf> {
        match &self.quant {
            Some(quant) => self.cached(quant),
            None => self.hub.cached(&self.listing, &self.checkpoint()),
        }
    }

    pub(super) fn original(&self, watcher: Watcher<'_>) -> Result<PathBuf> {
        let quant = self.quant.as_ref();
        let files = quant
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
        match &self.quant {
            Some(quant) => {
                let header =
                    self.first_header.take().unwrap_or_else(|| self.hub.header(&self.listing, quant));
                header.map_err(header_failure)
            }
            None => self
                .file_type()
                .and_then(|file_type| self.with_checkpoint(|folder| Ok(preview(folder, file_type)?))),
        }
    }

    pub(super) fn quants(&self) -> Result<Vec<(String, Result<Gguf>)>> {
        let header = |quant: Quant| {
            let header = self.hub.header(&self.listing, &quant).map_err(header_failure);
            let is_other = header.as_ref().is_ok_and(|file| file.header().check_is_model().is_err());
            (!is_other).then_some((quant.name, header))
        };
        let quants = Vec::from_iter(self.listing.quants().into_iter().filter_map(header));
        if quants.is_empty() {
            return self.file_type().and_then(|_| self.with_checkpoint(|folder| Ok(previews(folder))));
        }
        Ok(quants)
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

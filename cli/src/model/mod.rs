//! What a user names as a model: its header, which is cheap, and its file, which may take a download and a
//! conversion.

mod companions;
mod converted;
mod folder;
mod repository;
mod stand_in;

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use plimsoll_convert::FileType;
use plimsoll_gguf::{Error, FileError, Gguf};
use plimsoll_hub::{Hub, RepoName};

use crate::{Failure, Result, Status, output};
pub(crate) use companions::{Companions, has_weights};
use converted::Converted;
use repository::Repository;

pub(crate) const DEFAULT_TYPE: FileType = FileType::Q8_0;

/// Who hears of a stage's bytes done and their total. Without anyone, they are drawn as a bar.
pub(crate) type Watcher<'a> = Option<&'a dyn Fn(&str, u64, u64)>;

/// Runs the `work` of a stage, whose bar would say `what` after the stage's name.
fn watch<T>(
    watcher: Watcher<'_>,
    stage: &str,
    what: &str,
    work: impl FnOnce(&mut dyn FnMut(u64, u64)) -> T,
) -> T {
    match watcher {
        Some(watcher) => work(&mut |done, total| watcher(stage, done, total)),
        None => output::with_progress(&format!("{stage} {what}"), true, work),
    }
}

/// Says what a conversion of `source` will leave out, and returns the same.
pub(crate) fn announce_notes(source: &Path) -> Result<Vec<String>> {
    let notes = plimsoll_convert::notes(source)?;
    notes.iter().for_each(|note| output::log(format_args!("note: {note}")));
    Ok(notes)
}

pub(crate) enum Model {
    File(PathBuf),
    Folder(PathBuf),
    Repository(Box<Repository>),
    Url(String),
}

impl Model {
    /// What is on disk wins over a repository of the same name.
    pub(crate) fn find(name: &OsStr) -> Result<Self> {
        let (path, text) = (Path::new(name), name.to_str().unwrap_or_default().trim());
        match path.metadata() {
            _ if name.is_empty() => Err(Status::Usage.because("the model's name is empty")),
            Ok(found) if found.is_dir() => {
                Ok(folder::only_model(path)?.map_or_else(|| Self::Folder(path.into()), Self::File))
            }
            Err(_) if RepoName::parse(text).is_some() => Self::on_hub(text).map_err(|failure| {
                // Its folder is here, so a path may have been meant.
                match path.parent().filter(|parent| parent.is_dir() && failure.status == Status::Unreadable) {
                    Some(parent) => Failure {
                        message: format!(
                            "it is not in {}, and on the hub, {}",
                            parent.display(),
                            failure.message
                        ),
                        ..failure
                    },
                    None => failure,
                }
            }),
            Err(_) if ["http://", "https://"].iter().any(|scheme| text.starts_with(scheme)) => {
                Self::at_url(text)
            }
            _ => Ok(Self::File(path.into())),
        }
    }

    /// An address on the hub's endpoint is a repository, unless the server there has only files.
    fn at_url(url: &str) -> Result<Self> {
        let hub = hub()?;
        match hub.name(url).map(|name| Repository::open(hub, name)) {
            Some(Ok(repository)) => Ok(Self::Repository(Box::new(repository))),
            Some(Err(failure)) if !url.to_ascii_lowercase().contains(".gguf") => Err(failure),
            _ => Ok(Self::Url(url.into())),
        }
    }

    pub(crate) fn on_hub(text: &str) -> Result<Self> {
        let wrong = || Status::Usage.because(format_args!("{text:?} is not of the form owner/repo[:QUANT]"));
        let hub = hub()?;
        let name = hub.name(text).ok_or_else(wrong)?;
        Ok(Self::Repository(Box::new(Repository::open(hub, name)?)))
    }

    /// The model as it will run, if that takes no download and no conversion.
    pub(crate) fn at_hand(&self) -> Result<Option<Gguf>> {
        let path = match self {
            Self::File(path) => Some(path.clone()),
            Self::Folder(folder) => {
                Converted::of_folder(folder, DEFAULT_TYPE).ok().and_then(Converted::existing)
            }
            Self::Repository(repository) => repository.at_hand()?,
            Self::Url(_) => None,
        };
        Ok(path.map(Gguf::open).transpose()?)
    }

    /// The model's header. No weight is read, downloaded or converted.
    pub(crate) fn header(&self) -> Result<Gguf> {
        if let Self::Repository(repository) = self
            && !repository.needs_converting()
        {
            return repository.header();
        }
        match (self.at_hand()?, self) {
            (Some(file), _) => Ok(file),
            (None, Self::File(path) | Self::Folder(path)) => {
                Ok(plimsoll_convert::preview(path, DEFAULT_TYPE)?)
            }
            (None, Self::Repository(repository)) => repository.header(),
            (None, Self::Url(url)) => remote_header(&hub()?, url),
        }
    }

    /// A header that has the model's vocabulary, even if its weights cannot be converted.
    pub(crate) fn vocabulary(&self) -> Result<Gguf> {
        match self {
            Self::Folder(folder) => vocabulary(folder),
            Self::Repository(repository)
                if repository.needs_converting() && repository.at_hand()?.is_none() =>
            {
                repository.with_checkpoint(vocabulary)
            }
            _ => self.header(),
        }
    }

    /// The header of each quant that the model comes in, or can be converted to.
    pub(crate) fn quants(&self) -> Result<Vec<(String, Result<Gguf>)>> {
        match self {
            Self::Folder(folder) => Ok(previews(folder)),
            Self::Repository(repository) => repository.quants(),
            Self::File(_) | Self::Url(_) => {
                Err(Status::Usage.because("--all-quants needs a repository or a folder"))
            }
        }
    }

    /// The model with its weights, for one that is not [at hand](Self::at_hand). A conversion need not be cached.
    pub(crate) fn open_whole(&self) -> Result<Gguf> {
        match self {
            Self::Folder(folder) => Converted::of_folder(folder, DEFAULT_TYPE)?.open(folder),
            Self::Repository(repository) => repository.open_whole(),
            Self::File(_) | Self::Url(_) => Ok(Gguf::open(self.original()?)?),
        }
    }

    /// Downloads and converts whatever is not cached, and returns the GGUF file.
    pub(crate) fn fetch(&self) -> Result<PathBuf> {
        self.fetch_watched(None)
    }

    pub(crate) fn fetch_watched(&self, watcher: Watcher<'_>) -> Result<PathBuf> {
        match self {
            Self::Folder(folder) => {
                Converted::of_folder(folder, DEFAULT_TYPE)?.make(watcher, || Ok(folder.clone()))
            }
            Self::Repository(repository) => repository.fetch(watcher),
            Self::File(_) | Self::Url(_) => self.original(),
        }
    }

    /// The file or the folder of safetensors as it was published, downloaded if need be.
    pub(crate) fn original(&self) -> Result<PathBuf> {
        match self {
            Self::File(path) | Self::Folder(path) => Ok(path.clone()),
            Self::Repository(repository) => repository.original(None),
            Self::Url(_) => {
                Err(Status::Usage
                    .because("a URL outside the hub serves for plan, inspect and tokenize only; download the file to use it"))
            }
        }
    }

    /// The files on this machine that it is read from, or was converted from.
    pub(crate) fn files(&self) -> Vec<PathBuf> {
        let original = match self {
            Self::File(path) | Self::Folder(path) => Some(path.clone()),
            Self::Repository(repository) => repository.cached_original(),
            Self::Url(_) => None,
        };
        let converted = self.at_hand().ok().flatten().map(|file| file.shards()[0].name().into());
        original.iter().flat_map(|path| plimsoll_convert::source_files(path)).chain(converted).collect()
    }

    /// What all names of this model and quant have in common. It fails if there is no such model.
    pub(crate) fn origin(&self) -> Result<String> {
        match self {
            Self::File(path) | Self::Folder(path) => {
                let real = path.canonicalize();
                let real = real.map_err(|error| {
                    Status::Unreadable.because(format_args!("{}: {error}", path.display()))
                })?;
                let real = real.to_string_lossy().into_owned();
                Ok(plimsoll_gguf::shard_names(&real).map_or(real, |mut shards| shards.swap_remove(0)))
            }
            Self::Repository(repository) => repository.origin(),
            Self::Url(url) => Ok(url.clone()),
        }
    }

    /// What may follow `owner/repo:`.
    pub(crate) fn quant_names(&self) -> Vec<String> {
        if let Self::Repository(repository) = self { repository.choices() } else { Vec::new() }
    }

    /// The type that `owner/repo:QUANT` names, if it is one that can be converted to.
    pub(crate) fn named_type(&self) -> Option<FileType> {
        if let Self::Repository(repository) = self { repository.named_type() } else { None }
    }
}

fn hub() -> Result<Hub> {
    Ok(Hub::from_env()?.on_rate_limit(|host, pause| {
        output::log(format_args!("note: {host} is limiting requests, so this waits for {pause:.0?}"));
    }))
}

fn vocabulary(folder: &Path) -> Result<Gguf> {
    let bytes = plimsoll_convert::convert_vocabulary(folder)?;
    Ok(Gguf::open_with(&folder.to_string_lossy(), |_| Ok(bytes.clone()))?)
}

fn previews(folder: &Path) -> Vec<(String, Result<Gguf>)> {
    let preview = |file_type: FileType| Ok(plimsoll_convert::preview(folder, file_type)?);
    FileType::ALL.iter().map(|&file_type| (file_type.to_string(), preview(file_type))).collect()
}

fn remote_header(hub: &Hub, url: &str) -> Result<Gguf> {
    Gguf::open_with(url, |url| hub.open_url(url)).map_err(header_failure)
}

fn header_failure(error: FileError) -> Failure {
    match error {
        FileError { file, error: Error::Io(error) } if file.contains("://") => {
            transfer_failure(&file, &error)
        }
        other => other.into(),
    }
}

/// A file that is not there is unreadable; anything else may work on another try.
fn transfer_failure(file: &str, error: &io::Error) -> Failure {
    let status = if error.kind() == io::ErrorKind::NotFound { Status::Unreadable } else { Status::Failed };
    let message = error.to_string();
    status.because(if message.contains(file) { message } else { format!("{file}: {message}") })
}

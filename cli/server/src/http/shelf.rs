//! Which models a client may name. On loopback, any. Otherwise those in the server's folders and caches.

use std::path::{Path, PathBuf};

use plimsoll_engine::Home;
use plimsoll_hub::RepoName;

use crate::{Error, Kind, Result, Source};

/// Longer than any path.
const NAME_BYTES: usize = 4096;

pub(super) struct Shelf {
    /// Without links in them.
    pub(super) folders: Vec<PathBuf>,
    pub(super) is_confined: bool,
}

impl Shelf {
    pub(super) fn new(folders: &[PathBuf], is_confined: bool) -> Result<Self> {
        let real = |folder: &PathBuf| {
            let real = folder.canonicalize().and_then(|real| real.read_dir().map(|_| real));
            real.map_err(|error| {
                Kind::Invalid.because(format_args!("--models-dir {}: {error}", folder.display()))
            })
        };
        Ok(Self { folders: folders.iter().map(real).collect::<Result<_>>()?, is_confined })
    }

    /// A relative path is looked for in the folders first. What lies outside them is refused whether or not it
    /// exists, so that the answer tells nothing about it.
    pub(super) fn resolve(&self, field: &str, name: &str) -> Result<Source> {
        if name.is_empty() || name.len() > NAME_BYTES || name.contains('\0') {
            return Err(Error::field(
                field,
                format_args!("expected a name of 1 to {NAME_BYTES} bytes, without NUL"),
            ));
        }
        let paths = self.folders.iter().map(|folder| folder.join(name)).chain([name.into()]);
        let mut usable = paths.filter(|path| path.exists() && self.allows(path));
        let on_disk = usable.find_map(|path| path.into_os_string().into_string().ok());
        match on_disk {
            Some(name) => Ok(Source { name, on_hub: false }),
            None if !self.is_confined => Ok(Source { name: name.into(), on_hub: false }),
            None if RepoName::parse(name).is_some() => Ok(Source { name: name.into(), on_hub: true }),
            None => Err(Kind::Forbidden.because(format_args!(
                "{name:?} is not in --models-dir or the hub's cache, and other machines can reach this server"
            ))),
        }
    }

    pub(super) fn allows(&self, path: &Path) -> bool {
        let is_within = |real: PathBuf| {
            let hub = plimsoll_hub::Config::from_env().ok().map(|hub| hub.cache);
            let caches = hub.into_iter().chain(Home::from_env().map(|home| home.models()));
            let mut roots =
                self.folders.iter().cloned().chain(caches.filter_map(|cache| cache.canonicalize().ok()));
            roots.any(|root| real.starts_with(root))
        };
        !self.is_confined || path.canonicalize().is_ok_and(is_within)
    }
}

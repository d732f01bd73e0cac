//! The cache of models that were converted from safetensors.
//!
//! A file's name is `<model>-<type>.<origin>.v<revision>-<state>.gguf`. The origin stands for the folder or the
//! repository, the revision is the converter's, and the state stands for the content. So a stale file is never taken
//! for a fresh one.

use std::fmt::Display;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use plimsoll_convert::{FileType, REVISION, convert, input_files};
use plimsoll_engine::{Gguf, Home};

use super::{Watcher, announce_notes, watch};
use crate::{Failure, Result, Status, output};

pub(super) struct Converted {
    folder: PathBuf,
    /// The name up to the revision.
    stem: String,
    state: String,
    file_type: FileType,
}

/// FNV-1a, which unlike the standard library's hash is the same in every release.
fn digest(bytes: &[u8]) -> String {
    let hash = bytes.iter().fold(0xcbf2_9ce4_8422_2325_u64, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    });
    format!("{hash:016x}")
}

impl Converted {
    /// `origin` says where the model is from, and `state` changes whenever its content does.
    pub(super) fn new(model: &str, origin: &[u8], state: impl Display, file_type: FileType) -> Result<Self> {
        let home = Home::from_env().ok_or_else(Failure::no_home)?;
        let model: String = model
            .chars()
            .take(80)
            .map(|c| if c.is_ascii_alphanumeric() || c == '.' { c } else { '-' })
            .collect();
        let stem = format!("{model}-{file_type}.{}.", digest(origin));
        Ok(Self { folder: home.models(), stem, state: digest(state.to_string().as_bytes()), file_type })
    }

    pub(super) fn of_folder(folder: &Path, file_type: FileType) -> Result<Self> {
        let unreadable = |error| Status::Unreadable.because(format_args!("{}: {error}", folder.display()));
        let folder = folder.canonicalize().map_err(unreadable)?;
        let state = |(name, path): (String, PathBuf)| {
            let file = path.metadata().ok()?;
            let changed = file.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
            Some(format!("{name} {} {}", file.len(), changed.unwrap_or_default().as_nanos()))
        };
        let mut files = Vec::from_iter(input_files(&folder).filter_map(state));
        files.sort();
        let model = folder.file_name().unwrap_or_default().to_string_lossy();
        Self::new(&model, folder.as_os_str().as_encoded_bytes(), files.join("\n"), file_type)
    }

    fn path(&self) -> PathBuf {
        self.folder.join(format!("{}v{REVISION}-{}.gguf", self.stem, self.state))
    }

    pub(super) fn existing(self) -> Option<PathBuf> {
        Some(self.path()).filter(|path| path.is_file())
    }

    /// The file, converted from the folder that `source` gives if it is not there yet. It replaces older states.
    pub(super) fn make(
        &self,
        watcher: Watcher<'_>,
        source: impl FnOnce() -> Result<PathBuf>,
    ) -> Result<PathBuf> {
        let path = self.path();
        if path.is_file() {
            return Ok(path);
        }
        fs::create_dir_all(&self.folder).map_err(|error| Failure::unwritable(&self.folder, &error))?;
        let source = source()?;
        let _turn = self.take_turn();
        if !path.is_file() {
            self.write(watcher, &source, &path)?;
            self.delete_older();
        }
        Ok(path)
    }

    /// As [`make`](Self::make), and opens it. If the cache cannot take it, it goes to a temporary file, which lasts
    /// for as long as it is open.
    pub(super) fn open(&self, source: &Path) -> Result<Gguf> {
        let failure = match self.make(None, || Ok(source.into())) {
            Err(failure) if failure.status == Status::Failed => failure,
            made => return Ok(Gguf::open(made?)?),
        };
        output::log(format_args!("note: {}; converting to a temporary file instead", failure.message));
        // Only a name is made, so an interrupted conversion leaves nothing.
        let name = tempfile::Builder::new().prefix("plimsoll-").rand_bytes(16).make(|_| Ok(()));
        let file = name.map_err(|error| Failure::unwritable(&std::env::temp_dir(), &error))?;
        self.write(None, source, file.path()).map_err(|second| second.about(&failure.message))?;
        Ok(Gguf::open(file.path())?)
    }

    fn write(&self, watcher: Watcher<'_>, source: &Path, path: &Path) -> Result {
        announce_notes(source)?;
        let label = format!("to {}", self.file_type);
        watch(watcher, "converting", &label, |progress| convert(source, path, self.file_type, progress))?;
        Ok(())
    }

    /// Waits for any other process that converts this model. Without a lock, both do, and the result is the same.
    fn take_turn(&self) -> Option<File> {
        let locks = self.folder.join(".locks");
        fs::create_dir_all(&locks).ok()?;
        let lock = File::create(locks.join(format!("{}lock", self.stem))).ok()?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            output::log("note: waiting for another process that is converting this model");
            lock.lock().ok()?;
        }
        Some(lock)
    }

    /// What a later revision of the converter made is left for the program that uses it.
    fn delete_older(&self) {
        let revision =
            |name: &str| name.strip_prefix(&self.stem)?.strip_prefix('v')?.split_once('-')?.0.parse().ok();
        for entry in self.folder.read_dir().into_iter().flatten().flatten() {
            let is_older =
                entry.file_name().to_str().and_then(revision).is_some_and(|own: u32| own <= REVISION);
            if is_older && entry.path() != self.path() {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

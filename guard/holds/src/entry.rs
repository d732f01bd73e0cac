//! One lease's files, and whether their holder lives.
//!
//! That is decided from the files' name and lock, never from their contents, so it is known even of a record
//! that is damaged or in a later format.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::UNIX_EPOCH;

use crate::Error;
use crate::process::Identity;
use crate::record::Record;

const PREFIX: &str = "hold-";
const LOCK: &str = "lock";
const RECORD: &str = "json";
const DRAFT: &str = "tmp";

/// What an observer can tell of a holder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Holder {
    /// It runs, and has this pid if the observer shares its pids.
    Live(Option<u32>),
    /// It has ended.
    Dead,
    /// A job whose process cannot be seen from here and whose lock is gone. It has ended, or has closed its
    /// descriptors. It does not count, but its files are left for those who can see it.
    OutOfSight,
}

#[derive(Debug)]
pub(crate) struct Entry {
    folder: PathBuf,
    name: String,
}

impl Entry {
    /// An entry for this process, with a name that has never been used. No file is made.
    pub(crate) fn new(folder: &Path) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let holder =
            Identity::own().map_or_else(|| format!("unknown{}", std::process::id()), |own| own.name());
        // The serial starts again after `exec`, which keeps the identity.
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        Self { folder: folder.into(), name: format!("{holder}-{now}-{serial}") }
    }

    /// The entries in `folder`, in a stable order.
    pub(crate) fn list(folder: &Path) -> Result<Vec<Self>, Error> {
        let files = match fs::read_dir(folder) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                return Ok(Vec::new());
            }
            files => files.map_err(Error::reading(folder))?,
        };
        // A listing may miss a record that is being replaced, but not the lock file beside it.
        let mut names = BTreeSet::new();
        for file in files {
            let file = file.map_err(Error::reading(folder))?.file_name();
            if let Some((name, LOCK | RECORD | DRAFT)) =
                file.to_str().and_then(|file| file.strip_prefix(PREFIX)?.rsplit_once('.'))
            {
                names.insert(name.to_owned());
            }
        }
        Ok(names.into_iter().map(|name| Self { folder: folder.into(), name }).collect())
    }

    fn path(&self, extension: &str) -> PathBuf {
        self.folder.join(format!("{PREFIX}{}.{extension}", self.name))
    }

    /// Makes the lock file, and locks it for as long as the result is open.
    pub(crate) fn claim(&self) -> Result<File, Error> {
        let path = self.path(LOCK);
        File::create_new(&path).and_then(|file| file.lock().map(|()| file)).map_err(Error::writing(&path))
    }

    pub(crate) fn read(&self) -> Result<Option<Record>, Error> {
        Record::read(&self.path(RECORD))
    }

    pub(crate) fn write(&self, record: &Record) -> Result<(), Error> {
        record.write(&self.path(DRAFT), &self.path(RECORD))
    }

    /// Whether the record exists. Once it does, the lock has been taken, so a verdict of dead is final.
    pub(crate) fn is_recorded(&self) -> bool {
        self.path(RECORD).exists()
    }

    /// Removes the files. One that stays is judged again by the next reader.
    pub(crate) fn remove(&self) {
        for extension in [RECORD, DRAFT, LOCK] {
            let _ = fs::remove_file(self.path(extension));
        }
    }

    pub(crate) fn holder(&self, observer: Option<&Identity>) -> Result<Holder, Error> {
        let holder = Identity::from_name(&self.name);
        let same_boot = match (&holder, observer) {
            // A lock is the poorer witness: a job can close it, and a daemon can inherit it.
            (Some(holder), Some(observer)) if holder.shares_pids_with(observer) => {
                return Ok(if holder.runs() { Holder::Live(Some(holder.pid)) } else { Holder::Dead });
            }
            (Some(holder), Some(observer)) => holder.boot == observer.boot,
            (holder, _) => holder.is_some(),
        };
        if self.is_locked()? {
            return Ok(Holder::Live(None));
        }
        let may_be_job = || self.read().map_or(true, |record| record.is_some_and(|record| record.job));
        Ok(if same_boot && may_be_job() { Holder::OutOfSight } else { Holder::Dead })
    }

    fn is_locked(&self) -> Result<bool, Error> {
        let path = self.path(LOCK);
        // The probe is shared, so that two readers do not take each other for the holder.
        match File::open(&path).map_err(TryLockError::Error).and_then(|file| file.try_lock_shared()) {
            Ok(()) => Ok(false),
            Err(TryLockError::WouldBlock) => Ok(true),
            Err(TryLockError::Error(error)) if error.kind() == ErrorKind::NotFound => Ok(false),
            Err(TryLockError::Error(error)) => Err(Error::Read { path, error }),
        }
    }
}

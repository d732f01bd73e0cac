//! What can go wrong with the ledger.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use crate::record::VERSION;

/// Why the ledger could not be read or written. Each message is one whole line.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The folder, or the file of a hold that may be live, cannot be read.
    #[error("cannot tell what memory is held, because {path:?} is unreadable: {error}")]
    Read {
        /// The folder or the file.
        path: PathBuf,
        /// What is wrong with it.
        error: io::Error,
    },
    /// A live hold was recorded by a later version of this crate.
    #[error(
        "cannot tell what memory is held, because {path:?} has format {version}, and only {VERSION} is known"
    )]
    Version {
        /// The file.
        path: PathBuf,
        /// Its format.
        version: u64,
    },
    /// The folder or a file in it cannot be created, locked or replaced.
    #[error("cannot record holds in {path:?}: {error}")]
    Write {
        /// The folder or the file.
        path: PathBuf,
        /// What went wrong.
        error: io::Error,
    },
    /// A lease was told of memory on a device where it holds none.
    #[error("this lease holds nothing on {0:?}")]
    NotHeld(String),
    /// A job could not be started.
    #[error("cannot run {program:?}: {error}")]
    Exec {
        /// The program.
        program: OsString,
        /// Why not.
        error: io::Error,
    },
}

impl Error {
    /// Whether the folder is read-only or cannot be created. A full disk is neither.
    pub fn is_unwritable(&self) -> bool {
        use io::ErrorKind::{AlreadyExists, NotADirectory, NotFound, PermissionDenied, ReadOnlyFilesystem};
        let Self::Write { error, .. } = self else { return false };
        matches!(
            error.kind(),
            PermissionDenied | ReadOnlyFilesystem | NotADirectory | NotFound | AlreadyExists
        )
    }

    pub(crate) fn reading(path: &Path) -> impl Fn(io::Error) -> Self {
        |error| Self::Read { path: path.into(), error }
    }

    pub(crate) fn writing(path: &Path) -> impl Fn(io::Error) -> Self {
        |error| Self::Write { path: path.into(), error }
    }
}

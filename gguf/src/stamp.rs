//! Tells one state of one file from any other.

use std::fs::Metadata;
use std::time::SystemTime;

/// What differs between two files, and once a file has been written to. Renaming or deleting it changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// The device and the inode, or on Windows the time of creation.
    identity: (u64, u64),
    size: u64,
    modified: Option<SystemTime>,
}

impl From<Metadata> for Stamp {
    fn from(file: Metadata) -> Self {
        #[cfg(unix)]
        let identity = {
            use std::os::unix::fs::MetadataExt;
            (file.dev(), file.ino())
        };
        #[cfg(windows)]
        let identity = (0, std::os::windows::fs::MetadataExt::creation_time(&file));
        Self { identity, size: file.len(), modified: file.modified().ok() }
    }
}

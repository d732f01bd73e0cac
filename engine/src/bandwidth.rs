//! The read bandwidths that were measured on this machine, kept for the planner.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::path::Path;

use plimsoll_placement::{Bytes, Device};
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Bandwidths {
    version: u32,
    /// By device id, product name and threads, so that a figure is used only for what it was measured on.
    bytes_per_second: BTreeMap<String, Bytes>,
}

fn key(device: &Device, threads: u32) -> String {
    format!("{} {}, {threads} threads", device.id, device.name)
}

impl Bandwidths {
    /// A file that is absent or damaged holds no figures, and the planner uses its defaults.
    pub(crate) fn read(path: &Path) -> Self {
        fs::read(path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
    }

    pub(crate) fn of(&self, device: &Device, threads: u32) -> Option<Bytes> {
        self.bytes_per_second.get(&key(device, threads)).copied().filter(|_| self.version == VERSION)
    }

    pub(crate) fn store(
        path: &Path,
        device: &Device,
        threads: u32,
        bytes_per_second: Bytes,
    ) -> io::Result<()> {
        let mut all = Self::read(path);
        if all.version > VERSION {
            return Err(io::Error::other("a later version of plimsoll wrote it"));
        }
        all.version = VERSION;
        all.bytes_per_second.insert(key(device, threads), bytes_per_second);
        let folder = path.parent().unwrap_or(Path::new("."));
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&serde_json::to_vec_pretty(&all)?)?;
        file.persist(path).map(drop).map_err(|failed| failed.error)
    }
}

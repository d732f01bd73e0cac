//! What is in use on each card: by this process, and by those that share a folder with it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{env, fs, process};

static OWN: Mutex<BTreeMap<String, u64>> = Mutex::new(BTreeMap::new());

fn folder() -> Option<PathBuf> {
    env::var_os("PLIMSOLL_SIMULATED_SHARED").map(Into::into)
}

/// Bytes on a card, until this is dropped.
pub(crate) struct Tally {
    card: String,
    bytes: u64,
}

impl Tally {
    pub(crate) fn new(card: &str, bytes: u64) -> Self {
        change(card, |used| used + bytes);
        Self { card: card.into(), bytes }
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        change(&self.card, |used| used - self.bytes);
    }
}

/// The figure is the length of a sparse file, so a reader never sees half of it.
fn change(card: &str, update: impl FnOnce(u64) -> u64) {
    let mut own = OWN.lock().expect("nothing panics under the lock");
    let used = own.entry(card.into()).or_default();
    *used = update(*used);
    if let Some(folder) = folder() {
        let path = folder.join(format!("{card}.{}", process::id()));
        let _ = fs::File::options().create(true).append(true).open(path).and_then(|file| file.set_len(*used));
    }
}

pub(crate) fn used(card: &str) -> u64 {
    let Some(folder) = folder() else {
        return OWN.lock().expect("nothing panics under the lock").get(card).copied().unwrap_or(0);
    };
    let of_live_process = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        // A process that has ended has no program, even before it is waited for.
        fs::read_link(Path::new("/proc").join(name.strip_prefix(card)?.strip_prefix('.')?).join("exe"))
            .ok()?;
        Some(entry.metadata().ok()?.len())
    };
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(of_live_process).sum()
}

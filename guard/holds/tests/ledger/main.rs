//! The ledger, through its public interface, with real processes.

mod children;
mod files;
#[cfg(target_os = "linux")]
mod jobs;
mod leases;

use std::fs;
use std::path::{Path, PathBuf};

use plimsoll_guard::Hold;
use plimsoll_holds::{Lease, Ledger};
use plimsoll_placement::Bytes;
use tempfile::TempDir;

fn ledger() -> (TempDir, Ledger) {
    let folder = TempDir::new().unwrap();
    let ledger = Ledger::new(folder.path().into());
    (folder, ledger)
}

fn hold(label: &str) -> Hold {
    Hold::new("CPU", Bytes::gib(1), label)
}

fn record(ledger: &Ledger, label: &str) -> Lease {
    ledger.lock().unwrap().record(&[hold(label)]).unwrap()
}

/// Records a hold, unless there is one already.
fn compete(ledger: &Ledger) -> Option<Lease> {
    let locked = ledger.lock().unwrap();
    let free = locked.holds().unwrap().is_empty();
    // Long enough for every rival to see the same, were the lock not exclusive.
    std::thread::sleep(std::time::Duration::from_millis(3));
    free.then(|| locked.record(&[hold("winner")]).unwrap())
}

fn labels(ledger: &Ledger) -> Vec<String> {
    let mut labels: Vec<String> = ledger.holds().unwrap().into_iter().map(|hold| hold.label).collect();
    labels.sort();
    labels
}

/// The files of leases, in order: a record comes before its lock.
fn lease_files(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|file| file.unwrap().path());
    let mut paths: Vec<PathBuf> = paths.filter(|path| !path.ends_with("ledger.lock")).collect();
    paths.sort();
    paths
}

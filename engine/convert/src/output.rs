//! A file that appears whole or not at all.
//!
//! On Linux it is written without a name, so nothing is left however the process ends. Where that cannot be done,
//! and for a moment at the end, it has a hidden name beside its destination. The writer holds a
//! lock on it, which the system drops however the process ends. So a partial file that is not
//! locked is abandoned, and the next one made in that folder deletes it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use same_file::is_same_file;
use tempfile::{NamedTempFile, TempPath};

use crate::Error;

const PREFIX: &str = ".plimsoll-convert-";
const SUFFIX: &str = ".partial";

/// A file that appears whole or not at all. Dropping it before [`publish`](Self::publish) deletes what was written.
#[derive(Debug)]
pub struct Output {
    file: File,
    /// `None` while it has no name.
    hidden: Option<TempPath>,
    destination: PathBuf,
}

impl Output {
    /// Fails if `path` is one of `inputs`, by its name or through a symbolic or a hard link. `inputs` is called only
    /// if there is a file at `path`.
    pub fn check_is_no_input(path: &Path, inputs: impl FnOnce() -> Vec<PathBuf>) -> Result<(), Error> {
        // Comparing opens both, which a pipe would block.
        let is_same = |input: &PathBuf| input.is_file() && is_same_file(input, path).unwrap_or(false);
        match path.is_file().then(inputs).into_iter().flatten().find(is_same) {
            Some(input) => Err(Error::OutputIsInput { path: path.into(), input }),
            None => Ok(()),
        }
    }

    /// Starts a file out of sight beside `path`, and deletes any that ended processes left there.
    pub fn create(path: &Path) -> io::Result<Self> {
        let destination = match path.metadata() {
            // A link is written through, as by any other program.
            Ok(existing) if existing.is_file() => path.canonicalize()?,
            // Renaming would replace a device or a pipe rather than write to it.
            Ok(_) => return Err(io::Error::new(io::ErrorKind::InvalidInput, "not a regular file")),
            Err(error) if error.kind() == io::ErrorKind::NotFound => std::path::absolute(path)?,
            Err(error) => return Err(error),
        };
        let folder = destination.parent().ok_or(io::ErrorKind::InvalidInput)?;
        delete_abandoned(folder);
        let (file, hidden) = match unnamed::create(folder) {
            Some(file) => (file, None),
            None => create_hidden(folder).map(|(file, hidden)| (file, Some(hidden)))?,
        };
        Ok(Self { file, hidden, destination })
    }

    /// Puts the file in place, once it would survive a power cut.
    pub fn publish(self) -> io::Result<()> {
        self.file.sync_all()?;
        // A link cannot replace a file, and renaming can.
        let hidden = match self.hidden {
            Some(hidden) => hidden,
            None => {
                let folder = self.destination.parent().ok_or(io::ErrorKind::InvalidInput)?;
                hide(folder, |path| unnamed::link(&self.file, path))?.into_temp_path()
            }
        };
        hidden.persist(&self.destination).map_err(|failure| failure.error)
    }
}

/// Has `make` create a file under a new hidden name.
fn hide<T>(folder: &Path, make: impl FnMut(&Path) -> io::Result<T>) -> io::Result<NamedTempFile<T>> {
    tempfile::Builder::new().prefix(PREFIX).suffix(SUFFIX).make_in(folder, make)
}

fn create_hidden(folder: &Path) -> io::Result<(File, TempPath)> {
    loop {
        // `create_new` gives the usual permissions, where a temporary file would be private.
        let (file, hidden) = hide(folder, |path| File::create_new(path))?.into_parts();
        // Where locks do not work, nobody can take one to delete the file either.
        let _ = file.lock();
        // Another process may have taken it for abandoned just before it was locked.
        if hidden.try_exists()? {
            return Ok((file, hidden));
        }
    }
}

#[cfg(target_os = "linux")]
mod unnamed {
    use std::os::fd::AsRawFd;

    use rustix::fs::{AtFlags, CWD, Mode, OFlags};

    use super::{File, Path, PathBuf, io};

    fn handle(file: &File) -> PathBuf {
        format!("/proc/self/fd/{}", file.as_raw_fd()).into()
    }

    /// `None` if the file system has no such files, or there would be no way to name it.
    pub(super) fn create(folder: &Path) -> Option<File> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(folder, flags, Mode::from_raw_mode(0o666)).ok()?);
        let _ = file.lock();
        handle(&file).exists().then_some(file)
    }

    pub(super) fn link(file: &File, path: &Path) -> io::Result<()> {
        Ok(rustix::fs::linkat(CWD, handle(file), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
    }
}

#[cfg(not(target_os = "linux"))]
mod unnamed {
    use super::{File, Path, io};

    pub(super) fn create(_: &Path) -> Option<File> {
        None
    }

    pub(super) fn link(_: &File, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// This is only tidying, so whatever cannot be listed, opened or deleted is left alone.
fn delete_abandoned(folder: &Path) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let ours = entry.file_name().to_str().is_some_and(|n| n.starts_with(PREFIX) && n.ends_with(SUFFIX));
        if ours
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && let Ok(file) = File::options().write(true).open(entry.path())
            && file.try_lock().is_ok()
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hidden_file_is_spared_while_it_is_locked_and_deleted_once_it_is_not() {
        let folder = tempfile::tempdir().unwrap();
        let (file, hidden) = create_hidden(folder.path()).unwrap();
        let abandoned = create_hidden(folder.path()).map(|(file, hidden)| (file.unlock(), hidden)).unwrap().1;
        let destination = folder.path().join("out");
        drop(Output::create(&destination).unwrap());
        assert!(hidden.exists() && !abandoned.exists());

        let mut output = Output { file, hidden: Some(hidden), destination: destination.clone() };
        output.write_all(b"whole").unwrap();
        output.publish().unwrap();
        assert_eq!(fs::read(destination).unwrap(), b"whole");
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }
}

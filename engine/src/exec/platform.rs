//! The calls on files that differ between Unix and Windows.

use std::fs::{DirBuilder, File, Metadata, OpenOptions};
use std::io;
#[cfg(unix)]
pub(crate) use std::os::unix::fs::FileExt;
#[cfg(unix)]
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
#[cfg(windows)]
use std::os::windows::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

/// What tells a file from any other and from its earlier contents, even after a reboot, which may renumber devices.
/// The time of its last change is there because a copy can keep the time of modification.
#[cfg(unix)]
pub(crate) fn identity(file: &Metadata) -> [i64; 5] {
    [file.ino() as i64, file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()]
}

#[cfg(windows)]
pub(crate) fn identity(file: &Metadata) -> [u64; 2] {
    [file.creation_time(), file.last_write_time()]
}

/// Says that part of a file is about to be read. It is only a hint, and only Linux is given it.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub(crate) fn will_need(file: &File, offset: u64, len: u64) {
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fadvise(file, offset, len.try_into().ok(), rustix::fs::Advice::WillNeed);
}

/// Opens a file to read and write, without following a link or waiting for a pipe. A new one is its owner's alone.
pub(crate) fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true);
    #[cfg(unix)]
    options
        .mode(0o600)
        .custom_flags((rustix::fs::OFlags::NOFOLLOW | rustix::fs::OFlags::NONBLOCK).bits() as i32);
    // FILE_FLAG_OPEN_REPARSE_POINT
    #[cfg(windows)]
    options.custom_flags(0x0020_0000);
    options
}

/// Makes sure that `path` is a folder, and not a link, that only this user can enter. On Windows it has its parent's
/// permissions.
pub(crate) fn make_private_folder(path: &Path) -> io::Result<()> {
    let found = path.symlink_metadata().or_else(|_| {
        let mut builder = DirBuilder::new();
        #[cfg(unix)]
        builder.mode(0o700);
        builder.recursive(true).create(path).and_then(|()| path.symlink_metadata())
    })?;
    if !found.is_dir() {
        return Err(io::Error::other(format!("{} is not a folder", path.display())));
    }
    #[cfg(unix)]
    if found.uid() != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other(format!("{} belongs to another user", path.display())));
    } else if found.mode() & 0o077 != 0 {
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o700))?;
    }
    Ok(())
}

/// Reads at an offset, from any number of threads at once.
#[cfg(windows)]
pub(crate) trait FileExt {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let mut done = 0;
        while done < buffer.len() {
            match self.read_at(&mut buffer[done..], offset + done as u64)? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => done += count,
            }
        }
        Ok(())
    }
}

#[cfg(windows)]
impl FileExt for File {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        std::os::windows::fs::FileExt::seek_read(self, buffer, offset)
    }
}

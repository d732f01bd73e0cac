//! Compiled modules and the results of self-checks, kept from one run to the next.
//!
//! Nothing here can fail a load: what cannot be read, or is damaged, is made again.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::PathBuf;
use std::{env, fs};

use plimsoll_backend_api::{Error, ErrorKind, Result};
use plimsoll_gpu_kernels::{CompileError, Compiled, Module, fingerprint};

/// Starts each file, and ends in the format's version. A checksum and the contents follow.
const MAGIC: &[u8] = b"plimsoll kernels 1\n";

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// One file, if there is a folder for it.
pub(crate) struct Entry(Option<PathBuf>);

impl Entry {
    /// The file for a module of today's kernels, and for whatever else `key` names.
    pub(crate) fn new(module: Module, key: impl Hash, extension: &str) -> Self {
        let home = env::var_os("PLIMSOLL_HOME").filter(|home| !home.is_empty()).map(PathBuf::from);
        let folder = home.or_else(|| Some(dirs::cache_dir()?.join("plimsoll")));
        let name = format!("{module}-{:016x}.{extension}", hash((fingerprint(), key)));
        Self(folder.map(|folder| folder.join("kernels").join(name)))
    }

    pub(crate) fn read(&self) -> Option<Vec<u8>> {
        let bytes = fs::read(self.0.as_ref()?).ok()?;
        let (checksum, contents) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
        (u64::from_le_bytes(*checksum) == hash(contents)).then(|| contents.to_vec())
    }

    pub(crate) fn write(&self, contents: &[u8]) {
        let Some((path, folder)) = self.0.as_ref().and_then(|path| Some((path, path.parent()?))) else {
            return;
        };
        let write = || -> io::Result<()> {
            fs::create_dir_all(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(&[MAGIC, &hash(contents).to_le_bytes(), contents].concat())?;
            file.persist(path).map(drop).map_err(io::Error::from)
        };
        let _ = write();
    }
}

/// The image of a module from an earlier run, or else from `compile`. `target` names the compiler and the card.
pub fn compiled(
    module: Module,
    target: &str,
    compile: impl FnOnce() -> Result<Compiled, CompileError>,
) -> Result<Vec<u8>> {
    let entry = Entry::new(module, target, "image");
    if let Some(image) = entry.read() {
        return Ok(image);
    }
    let image = compile().map_err(|error| Error::new(ErrorKind::DEVICE, error.to_string()))?.image;
    entry.write(&image);
    Ok(image)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_or_foreign_file_is_not_read() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/core.image");
        let entry = Entry(Some(path.clone()));
        assert_eq!(entry.read(), None);
        entry.write(b"code");
        assert_eq!(entry.read().unwrap(), b"code");

        let good = fs::read(&path).unwrap();
        for index in 0..good.len() {
            let mut changed = good.clone();
            changed[index] ^= 1;
            for bytes in [&changed, &good[..index]] {
                fs::write(&path, bytes).unwrap();
                assert_eq!(entry.read(), None);
            }
        }
    }
}

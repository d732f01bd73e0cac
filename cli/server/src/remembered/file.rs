//! The one versioned file of remembered settings. A fuzz target compiles it alone, so it uses no other module.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use plimsoll_placement::Settings;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

const VERSION: u64 = 1;

#[derive(Default, Serialize, Deserialize)]
struct Contents {
    version: u64,
    models: BTreeMap<String, Map<String, Value>>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("it has version {0}, and this plimsoll reads up to {VERSION}")]
    Newer(u64),
    #[error("it is damaged: {}", .0.to_string().replace(char::is_control, " "))]
    Damaged(#[from] serde_json::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub(crate) struct Remembered {
    pub(crate) path: PathBuf,
}

impl Remembered {
    fn read(&self) -> Result<Contents, Fault> {
        let bytes = match fs::read(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Contents::default()),
            bytes => bytes?,
        };
        // An editor may have added a byte order mark.
        let document: Value = serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes))?;
        match document["version"].as_u64() {
            Some(version) if version > VERSION => Err(Fault::Newer(version)),
            _ => Ok(Contents::deserialize(document)?),
        }
    }

    pub(crate) fn get(&self, key: &str) -> Result<Settings, Fault> {
        let fields = self.read()?.models.remove(key).unwrap_or_default();
        Ok(Settings::deserialize(Value::Object(fields))?)
    }

    /// A name for a damaged file that no earlier one has: `settings.damaged`, then `settings.damaged.2`, and so on.
    fn aside(&self) -> PathBuf {
        let (mut path, mut number) = (self.path.with_extension("damaged"), 1);
        while path.symlink_metadata().is_ok() {
            number += 1;
            path = self.path.with_extension(format!("damaged.{number}"));
        }
        path
    }

    /// Keeps `fields`, or forgets the key if there are none. A newer file is left alone, and a damaged one is
    /// moved aside.
    pub(crate) fn put_fields(&self, key: &str, fields: Map<String, Value>) -> Result<(), Fault> {
        let fields = Some(fields).filter(|fields| !fields.is_empty());
        if self.read().is_ok_and(|contents| contents.models.get(key) == fields.as_ref()) {
            return Ok(());
        }
        let folder = self.path.parent().unwrap_or(".".as_ref());
        fs::create_dir_all(folder)?;
        // Servers that share the file take turns, so that neither undoes the other's change.
        let turn =
            File::options().create(true).read(true).append(true).open(self.path.with_extension("lock"))?;
        turn.lock()?;
        let mut contents = match self.read() {
            Err(Fault::Damaged(_)) => {
                fs::rename(&self.path, self.aside())?;
                Contents::default()
            }
            contents => contents?,
        };
        contents.version = VERSION;
        contents.models.remove(key);
        contents.models.extend(fields.map(|fields| (key.into(), fields)));
        let next = self.path.with_extension("next");
        let write = || {
            let mut file = File::create(&next)?;
            file.write_all(&serde_json::to_vec_pretty(&contents)?)?;
            file.sync_data()?;
            fs::rename(&next, &self.path)
        };
        Ok(write().inspect_err(|_| drop(fs::remove_file(&next)))?)
    }
}

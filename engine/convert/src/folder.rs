//! The files in a checkpoint's folder, and reading the small ones.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::Error;

pub const CONFIG: &str = "config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const SENTENCEPIECE: &str = "tokenizer.model";
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub const ADDED_TOKENS: &str = "added_tokens.json";
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub const PROCESSOR_TEMPLATE: &str = "chat_template.json";
pub const NAMED_TEMPLATES: &str = "additional_chat_templates";
pub const WEIGHTS: &str = "model.safetensors";
pub const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

/// The most that is read into memory from one file. The largest real tokenizers are an eighth of this.
pub const SMALL_FILE_BYTES: u64 = 256 << 20;

/// The largest size in a configuration, so that the products of sizes cannot overflow.
const MAX_SIZE: u32 = 1 << 22;

/// Whether a conversion reads the file of this name, at the top of a model's repository.
pub fn is_input_file(name: &str) -> bool {
    let settings = [CONFIG, GENERATION_CONFIG, CHAT_TEMPLATE, PROCESSOR_TEMPLATE];
    let tokenizer = [TOKENIZER, TOKENIZER_CONFIG, SENTENCEPIECE, SPECIAL_TOKENS, ADDED_TOKENS];
    let is_shard = ["model-", "model_", "model.safetensors-"].iter().any(|start| name.starts_with(start))
        && name.contains("-of-")
        && name.ends_with(".safetensors")
        && is_plain_name(name);
    let template = name.strip_prefix(NAMED_TEMPLATES).and_then(|rest| rest.strip_prefix('/'));
    // Some models have the layer that predicts further tokens in a shard of its own.
    is_shard
        || template.is_some_and(|name| name.ends_with(".jinja") && is_plain_name(name))
        || [WEIGHTS, WEIGHTS_INDEX, "mtp.safetensors"]
            .iter()
            .chain(&settings)
            .chain(&tokenizer)
            .any(|known| *known == name)
}

/// Whether `name` stays inside the folder that it is joined to.
pub fn is_plain_name(name: &str) -> bool {
    Path::new(name).file_name().is_some_and(|last| last == name) && !name.contains(char::is_control)
}

/// Whether `path` is, or links to, a file that the conversion of `folder` reads.
pub fn holds_input(folder: &Path, path: &Path) -> bool {
    let (Ok(path), Ok(entries)) = (path.canonicalize(), folder.read_dir()) else { return false };
    let mut inputs = entries.flatten().filter(|entry| entry.file_name().to_str().is_some_and(is_input_file));
    inputs.any(|entry| entry.path().canonicalize().is_ok_and(|input| input == path))
}

/// Opens a regular file, and gives its size.
pub fn open(path: &Path) -> io::Result<(File, u64)> {
    // Checked first, because opening a pipe would block.
    let metadata = path.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "not a regular file"));
    }
    Ok((File::open(path)?, metadata.len()))
}

/// Refuses the stand-in that a clone without Git LFS has for a large file.
pub fn refuse_pointer(path: &Path, start: &[u8]) -> Result<(), Error> {
    if start.starts_with(b"version https://git-lfs") {
        return Err(Error::invalid(path, "it is a Git LFS pointer; `git lfs pull` fetches the file itself"));
    }
    Ok(())
}

/// The bytes of a file, if it exists.
pub fn read(path: &Path) -> Result<Option<Vec<u8>>, Error> {
    let (mut file, size) = match open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        opened => opened.map_err(|error| Error::read(path, error))?,
    };
    if size > SMALL_FILE_BYTES {
        return Err(Error::invalid(
            path,
            format!("it has {size} bytes, and the limit is {SMALL_FILE_BYTES}"),
        ));
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).map_err(|error| Error::read(path, error))?;
    refuse_pointer(path, &bytes)?;
    Ok(Some(bytes))
}

/// The text of a file, if it exists, without any byte order mark.
pub fn read_text(path: &Path) -> Result<Option<String>, Error> {
    let Some(bytes) = read(path)? else { return Ok(None) };
    let mut text = String::from_utf8(bytes).map_err(|_| Error::invalid(path, "it is not UTF-8 text"))?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(Some(text))
}

/// The contents of a JSON file, if it exists.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    let Some(text) = read_text(path)? else { return Ok(None) };
    serde_json::from_str(&text).map(Some).map_err(|error| Error::invalid(path, format!("bad JSON: {error}")))
}

/// A JSON object whose errors name the file and the key. A null counts as absent.
#[derive(Clone)]
pub struct Json {
    pub path: PathBuf,
    entries: Map<String, Value>,
}

impl Json {
    pub fn read(folder: &Path, name: &str) -> Result<Self, Error> {
        let path = folder.join(name);
        let absent =
            || Error::invalid(folder, format!("there is no {name}, so this is not a model's folder"));
        Ok(Self { entries: read_json(&path)?.ok_or_else(absent)?, path })
    }

    pub fn read_or_empty(folder: &Path, name: &str) -> Result<Self, Error> {
        let path = folder.join(name);
        Ok(Self { entries: read_json(&path)?.unwrap_or_default(), path })
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Error> {
        let value = self.entries.get(key).filter(|value| !value.is_null());
        value.map(T::deserialize).transpose().map_err(|error| self.invalid(format!("{key}: {error}")))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T, Error> {
        self.get(key)?.ok_or_else(|| self.invalid(format!("{key} is missing")))
    }

    /// A finite number above zero. Without a default, it is required.
    pub fn positive(&self, key: &str, default: Option<f32>) -> Result<f32, Error> {
        let number: f32 = self.get(key)?.or(default).map_or_else(|| self.require(key), Ok)?;
        if number > 0.0 && number.is_finite() {
            return Ok(number);
        }
        Err(self.invalid(format!("{key} is {number}, but must be a finite number above 0")))
    }

    /// An integer above zero. Without a default, it is required.
    pub fn count(&self, key: &str, default: Option<u32>) -> Result<u32, Error> {
        match self.get(key)?.or(default).map_or_else(|| self.require(key), Ok)? {
            0 => Err(self.invalid(format!("{key} is 0, but must be at least 1"))),
            count => Ok(count),
        }
    }

    /// A required count of layers, heads, rows or the like.
    pub fn size(&self, key: &str) -> Result<u64, Error> {
        match self.count(key, None)? {
            size @ ..=MAX_SIZE => Ok(size.into()),
            size => Err(self.invalid(format!("{key} is {size}, and the limit is {MAX_SIZE}"))),
        }
    }

    /// A size, or `absent` if there is none.
    pub fn size_or(&self, key: &str, absent: u64) -> Result<u64, Error> {
        if self.has(key) { self.size(key) } else { Ok(absent) }
    }

    /// A size that may be 0, as it is if absent.
    pub fn size_or_zero(&self, key: &str) -> Result<u64, Error> {
        if self.get::<u32>(key)?.unwrap_or(0) == 0 { Ok(0) } else { self.size(key) }
    }

    /// A switch that is off if absent.
    pub fn flag(&self, key: &str) -> Result<bool, Error> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    pub fn has(&self, key: &str) -> bool {
        self.entries.get(key).is_some_and(|value| !value.is_null())
    }

    /// Which of a key's two names to read: `first` if it is there.
    pub fn either<'k>(&self, first: &'k str, second: &'k str) -> &'k str {
        if self.has(first) { first } else { second }
    }

    /// Refuses a setting that is there and has another value than the only one that GGUF can record.
    pub fn only(&self, key: &str, supported: impl Into<Value>) -> Result<(), Error> {
        let supported = supported.into();
        let same = |value: &Value| {
            *value == supported || (value.is_number() && value.as_f64() == supported.as_f64())
        };
        match self.get::<Value>(key)?.filter(|value| !same(value)) {
            Some(value) => {
                Err(Error::unsupported(&self.path, format!("{key} = {value}"), &[&supported.to_string()]))
            }
            None => Ok(()),
        }
    }

    /// An object with no entries, whose errors name the same file.
    pub fn emptied(&self) -> Self {
        Self { path: self.path.clone(), entries: Map::new() }
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.entries.insert(key.into(), value.into());
    }

    /// Adds the entries whose keys are missing. A null stays, as it does in Python.
    pub fn add_defaults(&mut self, defaults: Map<String, Value>) {
        for (key, value) in defaults {
            self.entries.entry(key).or_insert(value);
        }
    }

    /// The object under `key`.
    pub fn section(&self, key: &str) -> Result<Option<Self>, Error> {
        Ok(self.get(key)?.map(|entries| Self { path: self.path.clone(), entries }))
    }

    pub fn invalid(&self, problem: String) -> Error {
        Error::invalid(&self.path, problem)
    }
}

//! What to write, and where each value comes from. A recipe is made from headers alone, so a source
//! that is wrong in anything but its weights is refused before the output is touched.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use plimsoll_gguf::{Encoding, Gguf, Metadata};

use crate::architecture::Architecture;
use crate::folder::{CONFIG, Json};
use crate::{Error, vocabulary};

pub struct Recipe {
    pub metadata: Metadata,
    pub tensors: Vec<Tensor>,
}

/// One tensor of the output, before its encoding is chosen.
pub struct Tensor {
    pub name: String,
    /// In GGUF's order: the length of a row comes first.
    pub shape: Vec<u64>,
    /// The encoding to use if the file type does not apply to this tensor.
    pub exact: Encoding,
    pub values: Values,
}

/// Where a tensor's values come from.
pub enum Values {
    /// These spans, one after another.
    Joined(Vec<Span>),
    /// A span of attention heads, each of `rows` rows of `row` values. Transformers rotates row `i`
    /// with row `i + rows / 2`, and GGUF's `llama` rotates neighbours, so the halves are interleaved.
    Interleaved { span: Span, rows: usize, row: usize },
    /// Values that follow from the configuration.
    Computed(Vec<f32>),
}

/// A run of values in a file, known to lie inside it.
#[derive(Clone)]
pub struct Span {
    pub input: Arc<Input>,
    /// The source's name for the tensor, for messages.
    pub tensor: Arc<str>,
    pub offset: u64,
    pub encoding: Encoding,
    pub values: u64,
}

impl Span {
    /// The part with `values` values from `start` on. Both are whole blocks.
    pub fn part(&self, start: u64, values: u64) -> Self {
        debug_assert!(start + values <= self.values);
        Self { offset: self.offset + self.size_of(start), values, ..self.clone() }
    }

    /// Reads the stored bytes. They are not mapped, so they never count as this process's memory.
    pub fn read(&self) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; self.size_of(self.values) as usize];
        self.input.read_at(self.offset, &mut bytes).map_err(|error| Error::read(&self.input.path, error))?;
        Ok(bytes)
    }

    fn size_of(&self, values: u64) -> u64 {
        values / self.encoding.block_values() as u64 * self.encoding.block_bytes() as u64
    }
}

/// A file of weights. It stays open, so replacing it does not disturb a conversion.
pub struct Input {
    pub path: PathBuf,
    file: Mutex<File>,
}

impl Input {
    pub fn new(path: &Path, file: File) -> Arc<Self> {
        Arc::new(Self { path: path.into(), file: Mutex::new(file) })
    }

    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(offset))?;
        file.read_exact(bytes)
    }
}

impl Recipe {
    pub fn from_folder(folder: &Path) -> Result<Self, Error> {
        let config = Json::read(folder, CONFIG)?;
        let mut recipe = Architecture::of(&config)?.describe(folder, &config)?;
        vocabulary::describe(folder, &config, &mut recipe.metadata)?;
        Ok(recipe)
    }

    /// The same model in one file, however many shards it had.
    pub fn from_gguf(path: &Path) -> Result<Self, Error> {
        let model = Gguf::open(path)?;
        let mut metadata = Metadata::new();
        for (key, value) in model.header().metadata().filter(|(key, _)| !key.starts_with("split.")) {
            metadata.copy(key, value);
        }
        let mut inputs = Vec::new();
        for shard in model.shards() {
            let (path, mapping) = (Path::new(shard.name()), shard.mapping().expect("it was opened by path"));
            inputs.push(Input::new(
                path,
                mapping.file().try_clone().map_err(|error| Error::read(path, error))?,
            ));
        }
        let tensors = model.tensors().iter().map(|tensor| Tensor {
            name: tensor.name().into(),
            shape: tensor.shape().into(),
            exact: tensor.encoding(),
            values: Values::Joined(vec![Span {
                input: inputs[tensor.shard()].clone(),
                tensor: tensor.name().into(),
                offset: tensor.range().start,
                encoding: tensor.encoding(),
                values: tensor.values(),
            }]),
        });
        Ok(Self { metadata, tensors: tensors.collect() })
    }
}

//! The tensor table of a safetensors checkpoint, in one file or in shards.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use plimsoll_gguf::Encoding;
use safetensors::Dtype;
use serde::Deserialize;

use crate::Error;
use crate::folder::{self, WEIGHTS, WEIGHTS_INDEX};
use crate::recipe::{Input, Span};

/// The tensors that have not been taken yet. An architecture must take them all, so none is lost unnoticed.
#[derive(Default)]
pub struct Checkpoint {
    tensors: BTreeMap<String, Stored>,
}

struct Stored {
    input: Arc<Input>,
    offset: u64,
    dtype: Dtype,
    shape: Vec<u64>,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Checkpoint {
    /// Reads the headers. As in transformers, a single file wins over an index.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let mut checkpoint = Self::default();
        if folder.join(WEIGHTS).exists() {
            checkpoint.add_file(&folder.join(WEIGHTS))?;
            return Ok(checkpoint);
        }
        let index_path = folder.join(WEIGHTS_INDEX);
        let Some(Index { weight_map }) = folder::read_json(&index_path)? else {
            return Err(Error::invalid(folder, format!("there is no {WEIGHTS} and no {WEIGHTS_INDEX}")));
        };
        for name in weight_map.values().collect::<BTreeSet<_>>() {
            if !folder::is_plain_name(name) {
                return Err(Error::invalid(&index_path, format!("{name:?} is not a file in this folder")));
            }
            checkpoint.add_file(&folder.join(name))?;
        }
        Ok(checkpoint)
    }

    /// A file is a 64-bit length, a JSON header of that length, and the data.
    fn add_file(&mut self, path: &Path) -> Result<(), Error> {
        let unreadable = |error| Error::read(path, error);
        let foreign = |why: String| Error::invalid(path, format!("not a valid safetensors file: {why}"));
        let (file, size) = folder::open(path).map_err(unreadable)?;
        let need = |needed: u64| match needed <= size {
            true => Ok(()),
            false => {
                Err(Error::invalid(path, format!("the file is truncated: it has {size} of {needed} bytes")))
            }
        };

        let mut head = Vec::new();
        (&file).take(32).read_to_end(&mut head).map_err(unreadable)?;
        folder::refuse_pointer(path, &head)?;
        let header_bytes = head.first_chunk().map_or(0, |length| u64::from_le_bytes(*length));
        if header_bytes > folder::SMALL_FILE_BYTES {
            return Err(foreign("it does not start with the length of a header".into()));
        }
        let data = 8 + header_bytes;
        need(data)?;
        (&file).take(data.saturating_sub(head.len() as u64)).read_to_end(&mut head).map_err(unreadable)?;
        let header = head.get(8..data as usize).unwrap_or_default();
        // Parsing also checks that each tensor's size suits its shape, and that they follow one another.
        let table: safetensors::tensor::Metadata =
            serde_json::from_slice(header).map_err(|error| foreign(error.to_string()))?;
        need(data.saturating_add(table.data_len() as u64))?;

        let input = Input::new(path, file);
        for (name, info) in table.tensors().into_iter().collect::<BTreeMap<_, _>>() {
            if let Some(earlier) = self.tensors.get(&name) {
                let earlier = earlier.input.path.display();
                return Err(Error::invalid(path, format!("tensor {name:?} is also in {earlier}")));
            }
            let shape = info.shape.iter().map(|&n| n as u64).collect();
            let offset = data + info.data_offsets.0 as u64;
            self.tensors.insert(name, Stored { input: input.clone(), offset, dtype: info.dtype, shape });
        }
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// Takes a tensor that must have `shape`, in PyTorch's order: the length of a row comes last.
    pub fn take(&mut self, name: &str, shape: &[u64]) -> Result<Span, Error> {
        let stored = self.tensors.remove(name).ok_or_else(|| Error::MissingTensor(name.into()))?;
        let encoding = match stored.dtype {
            Dtype::F32 => Encoding::F32,
            Dtype::F16 => Encoding::F16,
            Dtype::BF16 => Encoding::BF16,
            other => {
                let what = format!("the type {other:?} of tensor {name:?}");
                return Err(Error::unsupported(&stored.input.path, what, &["F32", "F16", "BF16"]));
            }
        };
        if stored.shape != shape {
            return Err(Error::Shape { tensor: name.into(), found: stored.shape, expected: shape.into() });
        }
        let values = shape.iter().product();
        Ok(Span { input: stored.input, tensor: name.into(), offset: stored.offset, encoding, values })
    }

    /// Drops the tensors that the model does not need.
    pub fn discard(&mut self, unneeded: impl Fn(&str) -> bool) {
        self.tensors.retain(|name, _| !unneeded(name));
    }

    /// Checks that nothing is left.
    pub fn finish(self) -> Result<(), Error> {
        self.tensors.into_keys().next().map_or(Ok(()), |name| Err(Error::UnexpectedTensor(name)))
    }
}

//! The header of one file: its metadata and its tensor table.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;

use crate::parse::Cursor;
use crate::{ALIGNMENT_KEY, DEFAULT_ALIGNMENT, limits};
use crate::{Error, FromValue, Kind, MetadataError, Source, Tensor, Value};

/// A parsed header. Values stay in the source's bytes, so a vocabulary is walked once and never copied.
pub struct Header {
    source: Box<dyn Source>,
    version: u32,
    entries: Vec<(String, Kind, Range<usize>)>,
    by_key: HashMap<String, usize>,
    tensors: Vec<Tensor>,
}

impl Header {
    /// Parses the header, and checks that every tensor is aligned, inside the file and apart from the others.
    pub fn read(source: impl Source + 'static) -> Result<Self, Error> {
        let mut source: Box<dyn Source> = Box::new(source);
        let mut cursor = Cursor::new(&mut *source);
        let version = cursor.version()?;
        let tensor_count = cursor.count("tensors", limits::TENSORS)?;
        let key_count = cursor.count("metadata keys", limits::KEYS)?;

        let (mut entries, mut by_key) = (Vec::new(), HashMap::new());
        for _ in 0..key_count {
            let (key, kind, start) = (cursor.name()?, cursor.kind()?, cursor.position());
            cursor.skip_value(kind, 0)?;
            if by_key.insert(key.clone(), entries.len()).is_some() {
                return Err(Error::Malformed(format!("the metadata key {key:?} appears twice")));
            }
            entries.push((key, kind, start..cursor.position()));
        }
        let tensors = (0..tensor_count).map(|_| cursor.tensor()).collect::<Result<_, _>>()?;
        let end = cursor.position() as u64;

        let mut header = Self { source, version, entries, by_key, tensors };
        header.locate_tensors(end)?;
        Ok(header)
    }

    fn locate_tensors(&mut self, header_end: u64) -> Result<(), Error> {
        let alignment = checked_alignment(self.get(ALIGNMENT_KEY)?)?;
        let (data, size) = (header_end.next_multiple_of(alignment), self.source.size());
        let mut in_order: Vec<&mut Tensor> = self.tensors.iter_mut().collect();
        in_order.sort_by_key(|tensor| (tensor.offset, tensor.bytes()));
        let mut needed = 0;
        for tensor in in_order {
            let broken = |how: &str| Err(Error::Malformed(format!("tensor {:?} {how}", tensor.name())));
            let start = data.checked_add(tensor.offset);
            let Some((start, end)) = start.and_then(|at| Some((at, at.checked_add(tensor.bytes())?))) else {
                return broken("has an impossible offset");
            };
            if !start.is_multiple_of(alignment) {
                return broken(&format!("is not aligned to {alignment} bytes"));
            }
            if start < needed {
                return broken("overlaps the tensor before it");
            }
            (tensor.offset, needed) = (start, end);
        }
        if needed > size {
            return Err(Error::Truncated { what: "its tensor data".into(), needed, size });
        }
        Ok(())
    }

    /// The format version: 2 or 3.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// The size of the whole file.
    pub fn file_size(&self) -> u64 {
        self.source.size()
    }

    /// Every key and value, in the file's order.
    pub fn metadata(&self) -> impl Iterator<Item = (&str, Value<'_>)> {
        (0..self.entries.len()).filter_map(|index| Some((self.entries[index].0.as_str(), self.at(index)?)))
    }

    /// The value of `key`, if it is there. A value of another type is an error.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>, MetadataError> {
        let Some(value) = self.by_key.get(key).and_then(|&index| self.at(index)) else { return Ok(None) };
        let mismatch =
            || MetadataError::Mismatch { key: key.into(), expected: T::EXPECTED, found: value.to_string() };
        value.to().map(Some).ok_or_else(mismatch)
    }

    /// The value of `key`, which must be there.
    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T, MetadataError> {
        self.get(key)?.ok_or_else(|| MetadataError::Missing(key.into()))
    }

    /// The tensors of this file alone, in the table's order.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    fn at(&self, index: usize) -> Option<Value<'_>> {
        let (_, kind, range) = &self.entries[index];
        Value::whole(*kind, self.source.head().get(range.clone())?)
    }
}

pub(crate) fn checked_alignment(stated: Option<u32>) -> Result<u64, Error> {
    let alignment = u64::from(stated.unwrap_or(DEFAULT_ALIGNMENT));
    if !alignment.is_power_of_two() {
        return Err(Error::Malformed(format!("{ALIGNMENT_KEY} is {alignment}, which is not a power of two")));
    }
    Error::check_limit("bytes of alignment", alignment, limits::ALIGNMENT)
}

impl fmt::Debug for Header {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GGUF v{} ({} keys, {} tensors)", self.version, self.entries.len(), self.tensors.len())
    }
}

//! The header of one file: its metadata and its tensor table.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use crate::parse::{Cursor, Entry};
use crate::{ALIGNMENT_KEY, DEFAULT_ALIGNMENT, forks, limits};
use crate::{Error, FromValue, Metadata, MetadataError, Source, Tensor, Value};

/// A parsed header. Keys and values stay in the source's bytes, so a vocabulary is walked once and never copied.
#[derive(Clone)]
pub struct Header {
    source: Arc<dyn Source>,
    version: u32,
    entries: Vec<Entry>,
    /// The entries' indices, in the order of their keys.
    by_key: Vec<usize>,
    tensors: Vec<Tensor>,
    /// Keys that are read in place of the file's, and those of the file that are not read.
    pub(crate) added: Metadata,
    removed: HashSet<String>,
}

/// What the shards that have been read count towards their model's limits.
#[derive(Default)]
pub(crate) struct Totals {
    bytes: u64,
    keys: u64,
    tensors: u64,
}

impl Header {
    /// Parses the header, and checks that every tensor is aligned, inside the file and apart from the others.
    pub fn read(source: impl Source + 'static) -> Result<Self, Error> {
        Self::read_shard(Box::new(source), &mut Totals::default())
    }

    pub(crate) fn read_shard(mut source: Box<dyn Source>, totals: &mut Totals) -> Result<Self, Error> {
        let mut cursor = Cursor::new(&mut *source, totals.bytes);
        let version = cursor.version()?;
        let tensor_count = cursor.count("tensors", totals.tensors, limits::TENSORS)?;
        let key_count = cursor.count("metadata keys", totals.keys, limits::KEYS)?;
        let entries = (0..key_count).map(|_| cursor.entry()).collect::<Result<_, _>>()?;
        let tensors = (0..tensor_count).map(|_| cursor.tensor()).collect::<Result<_, _>>()?;
        let end = cursor.position();
        source.trim(end);
        totals.bytes += end as u64;
        totals.keys += key_count;
        totals.tensors += tensor_count;

        let mut header = Self {
            source: source.into(),
            version,
            entries,
            by_key: Vec::new(),
            tensors,
            added: Metadata::new(),
            removed: HashSet::new(),
        };
        header.index_keys()?;
        header.locate_tensors(end as u64)?;
        Ok(header)
    }

    fn index_keys(&mut self) -> Result<(), Error> {
        let mut by_key = Vec::from_iter(0..self.entries.len());
        by_key.sort_unstable_by_key(|&index| self.key(index));
        if let Some(pair) = by_key.windows(2).find(|pair| self.key(pair[0]) == self.key(pair[1])) {
            let key = String::from_utf8_lossy(self.key(pair[0]));
            return Err(Error::Malformed(format!("the metadata key {key:?} appears twice")));
        }
        self.by_key = by_key;
        Ok(())
    }

    fn locate_tensors(&mut self, header_end: u64) -> Result<(), Error> {
        let alignment = checked_alignment(self.get(ALIGNMENT_KEY)?)?;
        let data = header_end.next_multiple_of(alignment);
        let size = self.source.size();
        let mut in_order: Vec<&mut Tensor> = self.tensors.iter_mut().collect();
        in_order.sort_by_key(|tensor| (tensor.offset, tensor.bytes()));
        forks::check_spans(&in_order, size.saturating_sub(data), alignment)?;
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
            tensor.offset = start;
            needed = end;
        }
        if needed > size {
            return Err(Error::Truncated { what: "its tensor data", needed, size });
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
        let written = (0..self.entries.len())
            .filter_map(|index| Some((str::from_utf8(self.key(index)).ok()?, self.value(index)?)));
        let added = self.added.entries.iter().filter_map(|(key, ..)| Some((&key[..], self.added.get(key)?)));
        written.filter(|(key, _)| !self.removed.contains(*key) && self.added.get(key).is_none()).chain(added)
    }

    /// Whether `key` is there.
    pub fn has(&self, key: &str) -> bool {
        self.find(key).is_some()
    }

    fn find(&self, key: &str) -> Option<Value<'_>> {
        self.added.get(key).or_else(|| {
            let place = self.by_key.binary_search_by_key(&key.as_bytes(), |&index| self.key(index)).ok()?;
            self.value(self.by_key[place]).filter(|_| !self.removed.contains(key))
        })
    }

    /// Has `key` read as `value`, or as absent.
    pub(crate) fn amend(&mut self, key: &str, value: Option<Value<'_>>) {
        match value {
            Some(value) => self.added.copy(key, value),
            None => self.added.remove(key),
        };
        self.removed.insert(key.into());
    }

    /// Has `to` read as `from` does, with at most `len` elements if that is an array.
    pub(crate) fn copy(&mut self, from: &str, to: &str, len: usize) {
        let mut one = Metadata::new();
        match self.find(from) {
            Some(Value::Array(array)) => one.copy(to, Value::Array(array.first(len))),
            Some(value) => one.copy(to, value),
            None => return,
        };
        self.amend(to, one.get(to));
    }

    /// The value of `key`, if it is there. A value of another type is an error.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>, MetadataError> {
        let Some(value) = self.find(key) else { return Ok(None) };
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

    fn key(&self, index: usize) -> &[u8] {
        self.source.head().get(self.entries[index].key.clone()).unwrap_or_default()
    }

    fn value(&self, index: usize) -> Option<Value<'_>> {
        let Entry { kind, value, .. } = &self.entries[index];
        Value::whole(*kind, self.source.head().get(value.clone())?)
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

//! Many short byte strings in one allocation.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

/// Byte strings, numbered in the order in which they were added.
///
/// Offsets are 32 bits wide, which is enough for all that is derived from one header.
#[derive(Default)]
pub(crate) struct Texts {
    bytes: Vec<u8>,
    ends: Vec<u32>,
}

impl Texts {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// The string with this number, or an empty one if there is none.
    pub fn get(&self, id: u32) -> &[u8] {
        let Some(&end) = self.ends.get(id as usize) else { return &[] };
        let start = id.checked_sub(1).map_or(0, |before| self.ends[before as usize]);
        &self.bytes[start as usize..end as usize]
    }

    /// Adds the string that `write` appends, and returns its number.
    pub fn push_with(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> u32 {
        write(&mut self.bytes);
        self.ends.push(self.bytes.len() as u32);
        self.ends.len() as u32 - 1
    }
}

/// [`Texts`] that can also be found by their contents.
pub(crate) struct Index {
    texts: Texts,
    ids: HashTable<u32>,
    hasher: DefaultHashBuilder,
}

impl Index {
    pub fn with_capacity(count: usize) -> Self {
        Self { texts: Texts::default(), ids: HashTable::with_capacity(count), hasher: Default::default() }
    }

    pub fn get(&self, id: u32) -> &[u8] {
        self.texts.get(id)
    }

    pub fn find(&self, text: &[u8]) -> Option<u32> {
        self.ids.find(self.hasher.hash_one(text), |&id| self.texts.get(id) == text).copied()
    }

    /// Gives `text` the next number. Of two equal strings, the later one is found.
    pub fn push(&mut self, text: &[u8]) -> u32 {
        let id = self.texts.push_with(|bytes| bytes.extend_from_slice(text));
        let Self { texts, ids, hasher } = self;
        ids.entry(
            hasher.hash_one(text),
            |&old| texts.get(old) == text,
            |&old| hasher.hash_one(texts.get(old)),
        )
        .insert(id);
        id
    }

    /// The number of `text`, which is added if it is new.
    pub fn intern(&mut self, text: &[u8]) -> u32 {
        self.find(text).unwrap_or_else(|| self.push(text))
    }
}

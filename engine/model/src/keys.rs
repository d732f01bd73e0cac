//! The metadata keys under one architecture's name, read with their ranges.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;
use std::ops::RangeInclusive;

use plimsoll_gguf::{Array, FromValue, Header, MetadataError, Value};

use crate::{Error, Result};

/// The keys of a file that have been read.
pub(crate) type Reads = RefCell<HashSet<String>>;

/// Reading a key is a promise to honour it: one that is never read [refuses the file](crate::unread).
#[derive(Clone, Copy)]
pub(crate) struct Keys<'a> {
    pub(crate) header: &'a Header,
    pub(crate) architecture: &'a str,
    pub(crate) reads: &'a Reads,
}

impl<'a> Keys<'a> {
    fn name(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    pub(crate) fn find<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        let name = self.name(key);
        let value = self.header.get(&name)?;
        self.reads.borrow_mut().extend(value.is_some().then_some(name));
        Ok(value)
    }

    pub(crate) fn require<T: FromValue<'a>>(&self, key: &str) -> Result<T> {
        Ok(self.find(key)?.ok_or_else(|| MetadataError::Missing(self.name(key)))?)
    }

    /// The keys of the same file under another prefix.
    pub(crate) fn under(self, prefix: &'a str) -> Self {
        Self { architecture: prefix, ..self }
    }

    /// Takes the key's whole name.
    pub(crate) fn was_read(&self, name: &str) -> bool {
        self.reads.borrow().contains(name)
    }

    /// One layer's flag, if the key is an array of flags or of 0 and 1.
    pub(crate) fn flag_of_layer(&self, key: &str, layer: u32) -> Result<Option<bool>> {
        let Some(Value::Array(flags)) = self.find(key)? else { return Ok(None) };
        Ok(Some(match flags.iter().nth(layer as usize).and_then(Value::to) {
            Some(flag) => flag,
            None => self.of_layer(key, layer, None, 0..=1)? == 1,
        }))
    }

    pub(crate) fn wrong(&self, key: &str, value: impl Display, expected: String) -> Error {
        Error::Range { key: self.name(key), value: value.to_string(), expected }
    }

    /// A key that must be there unless it has a default.
    pub(crate) fn get<T>(&self, key: &str, default: Option<T>, range: RangeInclusive<T>) -> Result<T>
    where
        T: FromValue<'a> + PartialOrd + Display,
    {
        let value = self.find(key)?.or(default).map_or_else(|| self.require(key), Ok)?;
        if !range.contains(&value) {
            return Err(self.wrong(key, value, format!("from {} to {}", range.start(), range.end())));
        }
        Ok(value)
    }

    /// A count that is given once for all layers, or as an array with one for each.
    pub(crate) fn of_layer(
        &self,
        key: &str,
        layer: u32,
        default: Option<u32>,
        range: RangeInclusive<u32>,
    ) -> Result<u32> {
        let Some(Value::Array(array)) = self.find(key)? else { return self.get(key, default, range) };
        let count =
            array.iter().nth(layer as usize).and_then(Value::to).filter(|count| range.contains(count));
        let expected = || format!("from {} to {} for layer {layer}", range.start(), range.end());
        count.ok_or_else(|| self.wrong(key, Value::Array(array), expected()))
    }

    /// A factor that is given once for all layers, or as an array with one for each. 0 means "not stated".
    pub(crate) fn factor_of_layer(&self, key: &str, layer: u32) -> Result<Option<f32>> {
        let Some(Value::Array(array)) = self.find(key)? else { return self.factor(key) };
        let factor =
            array.iter().nth(layer as usize).and_then(Value::to).filter(|x: &f32| (0.0..=1e12).contains(x));
        let wrong = || {
            self.wrong(key, Value::Array(array), format!("a number that is not negative for layer {layer}"))
        };
        Ok(Some(factor.ok_or_else(wrong)?).filter(|&factor| factor != 0.0))
    }

    /// An array of numbers, which is empty if the key is absent.
    pub(crate) fn list<T: FromValue<'a>>(&self, key: &str) -> Result<Vec<T>> {
        let Some(array) = self.find::<Array<'a>>(key)? else { return Ok(Vec::new()) };
        let wrong =
            || self.wrong(key, Value::Array(array), format!("an array where each is {}", T::EXPECTED));
        array.iter().map(Value::to).collect::<Option<_>>().ok_or_else(wrong)
    }

    /// A factor, for which 0 also means "not stated".
    pub(crate) fn factor(&self, key: &str) -> Result<Option<f32>> {
        Ok(Some(self.get(key, Some(0.0), 0.0..=1e12)?).filter(|&factor| factor != 0.0))
    }
}

//! The metadata keys under one architecture's name, read with their ranges.

use std::fmt::Display;
use std::ops::RangeInclusive;

use plimsoll_gguf::{FromValue, Header, Value};

use crate::{Error, Result};

#[derive(Clone, Copy)]
pub(crate) struct Keys<'a> {
    pub(crate) header: &'a Header,
    pub(crate) architecture: &'a str,
}

impl<'a> Keys<'a> {
    fn name(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    pub(crate) fn find<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        Ok(self.header.get(&self.name(key))?)
    }

    pub(crate) fn wrong(&self, key: &str, value: impl Display, expected: String) -> Error {
        Error::Range { key: self.name(key), value: value.to_string(), expected }
    }

    /// A key that must be there unless it has a default.
    pub(crate) fn get<T>(&self, key: &str, default: Option<T>, range: RangeInclusive<T>) -> Result<T>
    where
        T: FromValue<'a> + PartialOrd + Display,
    {
        let value = match self.find(key)?.or(default) {
            Some(value) => value,
            None => self.header.require(&self.name(key))?,
        };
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

    /// A factor, for which 0 also means "not stated".
    pub(crate) fn factor(&self, key: &str) -> Result<Option<f32>> {
        Ok(Some(self.get(key, Some(0.0), 0.0..=1e12)?).filter(|&factor| factor != 0.0))
    }
}

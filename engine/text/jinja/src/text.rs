//! Strings that know who wrote each of their bytes, and that count against the budget.

use std::ops::{Deref, Range};

use crate::budget::{self, Held};
use crate::{Origin, Rendered, Result};

pub struct Text {
    string: String,
    origins: Vec<Origin>,
    /// Marked by the `safe` filter. Adding a plain string to such a one escapes the plain one for HTML.
    pub markup: bool,
    held: Held,
}

impl Text {
    pub fn new() -> Result<Self> {
        let held = Held::new(size_of::<Self>())?;
        Ok(Self { string: String::new(), origins: Vec::new(), markup: false, held })
    }

    pub fn of(string: &str, origin: Origin) -> Result<Self> {
        let mut text = Self::new()?;
        text.push(string, origin)?;
        Ok(text)
    }

    pub fn push(&mut self, string: &str, origin: Origin) -> Result<()> {
        self.held.grow(string.len())?;
        self.string.push_str(string);
        self.origins.extend(std::iter::repeat_n(origin, string.len()));
        Ok(())
    }

    /// Appends what the template or the interpreter wrote.
    pub fn write(&mut self, string: &str) -> Result<()> {
        self.push(string, Origin::Template)
    }

    pub fn append(&mut self, other: &Self) -> Result<()> {
        self.append_part(other, 0..other.len())
    }

    pub fn append_part(&mut self, other: &Self, range: Range<usize>) -> Result<()> {
        self.held.grow(range.len())?;
        self.string.push_str(&other.string[range.clone()]);
        self.origins.extend_from_slice(&other.origins[range]);
        Ok(())
    }

    /// Where `part`, which is borrowed from this text, lies in it.
    pub fn range_of(&self, part: &str) -> Range<usize> {
        let start = part.as_ptr().addr() - self.string.as_ptr().addr();
        start..start + part.len()
    }

    /// A copy of `part`, which is borrowed from this text.
    pub fn part(&self, part: &str) -> Result<Self> {
        let mut text = Self::new()?;
        text.append_part(self, self.range_of(part))?;
        Ok(text)
    }

    /// Appends `other`, with each character for which `replace` has a string changed into it.
    pub fn append_mapped(
        &mut self,
        other: &Self,
        mut replace: impl FnMut(char) -> Option<String>,
    ) -> Result<()> {
        budget::spend(other.len() / 4)?;
        let mut kept = 0;
        for (at, c) in other.char_indices() {
            if let Some(replacement) = replace(c) {
                self.append_part(other, kept..at)?;
                self.push(&replacement, other.origins[at])?;
                kept = at + c.len_utf8();
            }
        }
        self.append_part(other, kept..other.len())
    }

    pub fn mapped(&self, replace: impl FnMut(char) -> Option<String>) -> Result<Self> {
        let mut text = Self::new()?;
        text.append_mapped(self, replace)?;
        Ok(text)
    }

    /// The least trusted origin of any byte.
    pub fn origin(&self) -> Origin {
        self.origins.iter().copied().max().unwrap_or(Origin::Template)
    }

    pub fn into_rendered(self) -> Rendered {
        Rendered { text: self.string, origins: self.origins }
    }
}

impl Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        &self.string
    }
}

//! A checked cursor over the start of a source.

use std::ops::Range;

use crate::identify::{TELLING_BYTES, foreign};
use crate::{Encoding, Error, Kind, MAGIC, Source, Tensor, TensorSpec, forks, limits};

/// Where a key and its value are in the source.
#[derive(Clone)]
pub(crate) struct Entry {
    pub(crate) key: Range<usize>,
    pub(crate) kind: Kind,
    pub(crate) value: Range<usize>,
}

pub(crate) struct Cursor<'a> {
    source: &'a mut dyn Source,
    position: usize,
    /// The bytes in the headers of the model's other shards.
    elsewhere: u64,
}

impl<'a> Cursor<'a> {
    pub(crate) fn new(source: &'a mut dyn Source, elsewhere: u64) -> Self {
        Self { source, position: 0, elsewhere }
    }

    pub(crate) fn position(&self) -> usize {
        self.position
    }

    fn bytes(&mut self, len: u64) -> Result<&[u8], Error> {
        let start = self.position;
        let size = self.source.size();
        let end = (start as u64).saturating_add(len);
        if end > size {
            return Err(Error::Truncated { what: "the header", needed: end, size });
        }
        Error::check_limit("bytes in the header", end.saturating_add(self.elsewhere), limits::HEADER_BYTES)?;
        self.position = end as usize;
        if self.position > self.source.head().len() {
            self.source.extend(self.position)?;
        }
        let short = || std::io::Error::from(std::io::ErrorKind::UnexpectedEof).into();
        self.source.head().get(start..self.position).ok_or_else(short)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        let mut array = [0; N];
        array.copy_from_slice(self.bytes(N as u64)?);
        Ok(array)
    }

    fn u32(&mut self) -> Result<u32, Error> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, Error> {
        self.array().map(u64::from_le_bytes)
    }

    /// Reads a count, which together with `others` must be within `limit`.
    pub(crate) fn count(&mut self, what: &'static str, others: u64, limit: u64) -> Result<u64, Error> {
        let count = self.u64()?;
        Error::check_limit(what, count.saturating_add(others), limit).map(|_| count)
    }

    /// Reads the magic number and the version.
    pub(crate) fn version(&mut self) -> Result<u32, Error> {
        let size = self.source.size();
        if self.bytes(size.min(MAGIC.len() as u64))? != MAGIC {
            self.position = 0;
            return Err(Error::Foreign(foreign(self.bytes(size.min(TELLING_BYTES))?)));
        }
        match self.u32()? {
            version @ (2 | 3) => Ok(version),
            version if (1..=3).contains(&version.swap_bytes()) => Err(Error::BigEndian),
            version => Err(Error::Version(version)),
        }
    }

    fn name(&mut self) -> Result<&str, Error> {
        let len = self.count("bytes in a name", 0, limits::NAME_BYTES)?;
        let at = self.position;
        str::from_utf8(self.bytes(len)?)
            .map_err(|_| Error::Malformed(format!("the name at byte {at} is not UTF-8")))
    }

    /// Reads one key and its value.
    pub(crate) fn entry(&mut self) -> Result<Entry, Error> {
        let len = self.name()?.len();
        let key = self.position - len..self.position;
        let kind = self.kind()?;
        let start = self.position;
        self.skip_value(kind, 0)?;
        Ok(Entry { key, kind, value: start..self.position })
    }

    fn kind(&mut self) -> Result<Kind, Error> {
        let at = self.position;
        let id = self.u32()?;
        Kind::from_id(id).ok_or_else(|| Error::Malformed(format!("unknown metadata type {id} at byte {at}")))
    }

    /// Moves past one value that is inside `depth` arrays.
    fn skip_value(&mut self, kind: Kind, depth: u64) -> Result<(), Error> {
        if kind != Kind::Array {
            let len = kind.fixed_size().map_or_else(|| self.u64(), Ok)?;
            return self.bytes(len).map(drop);
        }
        Error::check_limit("levels of nested arrays", depth + 1, limits::NESTING)?;
        let element = self.kind()?;
        let len = self.u64()?;
        match element.fixed_size() {
            Some(size) => self.bytes(len.saturating_mul(size)).map(drop),
            // Each element takes at least eight bytes, so a false length soon runs out of header.
            None => {
                let skipped = if element == Kind::String { self.skip_strings_at_hand(len) } else { 0 };
                (skipped..len).try_for_each(|_| self.skip_value(element, depth + 1))
            }
        }
    }

    /// Moves past up to `count` strings that are already read, and says how many. A vocabulary is most of a header.
    fn skip_strings_at_hand(&mut self, count: u64) -> u64 {
        let head = self.source.head();
        let head = &head[..head.len().min((limits::HEADER_BYTES - self.elsewhere) as usize)];
        let mut rest = &head[self.position..];
        let mut skipped = 0;
        while skipped < count
            && let Some((len, text)) = rest.split_first_chunk()
            && let Some(after) =
                usize::try_from(u64::from_le_bytes(*len)).ok().and_then(|len| text.get(len..))
        {
            rest = after;
            skipped += 1;
        }
        self.position = head.len() - rest.len();
        skipped
    }

    /// Reads one row of the tensor table. Its offset still counts from the start of the data.
    pub(crate) fn tensor(&mut self) -> Result<Tensor, Error> {
        let name = self.name()?.to_owned();
        let rank = Error::check_limit("dimensions in a tensor", self.u32()?.into(), limits::DIMENSIONS)?;
        let shape: Vec<u64> = (0..rank).map(|_| self.u64()).collect::<Result<_, _>>()?;
        let id = self.u32()?;
        let Some(encoding) = Encoding::from_id(id) else {
            return Err(forks::unknown_type(name, id));
        };
        Ok(Tensor {
            spec: TensorSpec::new(name, &shape, encoding)?,
            shard: 0,
            offset: self.u64()?,
            scattered: None,
        })
    }
}

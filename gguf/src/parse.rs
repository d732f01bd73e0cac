//! A checked cursor over the start of a source.

use crate::{Encoding, Error, Kind, MAGIC, Source, Tensor, TensorSpec, limits};

pub(crate) struct Cursor<'a> {
    source: &'a mut dyn Source,
    position: usize,
}

impl<'a> Cursor<'a> {
    pub(crate) fn new(source: &'a mut dyn Source) -> Self {
        Self { source, position: 0 }
    }

    pub(crate) fn position(&self) -> usize {
        self.position
    }

    fn bytes(&mut self, len: u64) -> Result<&[u8], Error> {
        let (start, size) = (self.position, self.source.size());
        let end = (start as u64).saturating_add(len);
        if end > size {
            return Err(Error::Truncated { what: "the header".into(), needed: end, size });
        }
        self.position = Error::check_limit("bytes in the header", end, limits::HEADER_BYTES)? as usize;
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

    pub(crate) fn count(&mut self, what: &'static str, limit: u64) -> Result<u64, Error> {
        Error::check_limit(what, self.u64()?, limit)
    }

    /// Reads the magic number and the version.
    pub(crate) fn version(&mut self) -> Result<u32, Error> {
        let start = self.bytes(self.source.size().min(64))?;
        if !start.starts_with(&MAGIC) {
            return Err(Error::Foreign(recognise(start)));
        }
        self.position = MAGIC.len();
        match self.u32()? {
            version @ (2 | 3) => Ok(version),
            version if (1..=3).contains(&version.swap_bytes()) => {
                Err(Error::Malformed("the file is big-endian; use the little-endian one".into()))
            }
            version => Err(Error::Version(version)),
        }
    }

    pub(crate) fn name(&mut self) -> Result<String, Error> {
        let len = self.count("bytes in a name", limits::NAME_BYTES)?;
        let at = self.position;
        let name = str::from_utf8(self.bytes(len)?);
        name.map(str::to_owned).map_err(|_| Error::Malformed(format!("the name at byte {at} is not UTF-8")))
    }

    pub(crate) fn kind(&mut self) -> Result<Kind, Error> {
        let (at, id) = (self.position, self.u32()?);
        Kind::from_id(id).ok_or_else(|| Error::Malformed(format!("unknown metadata type {id} at byte {at}")))
    }

    /// Moves past one value that is inside `depth` arrays.
    pub(crate) fn skip_value(&mut self, kind: Kind, depth: u64) -> Result<(), Error> {
        if kind != Kind::Array {
            let len = kind.fixed_size().map_or_else(|| self.u64(), Ok)?;
            return self.bytes(len).map(drop);
        }
        Error::check_limit("levels of nested arrays", depth + 1, limits::NESTING)?;
        let (element, len) = (self.kind()?, self.u64()?);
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
        let head = &head[..head.len().min(limits::HEADER_BYTES as usize)];
        let (mut rest, mut skipped) = (&head[self.position..], 0);
        while skipped < count
            && let Some((len, text)) = rest.split_first_chunk()
            && let Some(after) =
                usize::try_from(u64::from_le_bytes(*len)).ok().and_then(|len| text.get(len..))
        {
            (rest, skipped) = (after, skipped + 1);
        }
        self.position = head.len() - rest.len();
        skipped
    }

    /// Reads one row of the tensor table. Its offset still counts from the start of the data.
    pub(crate) fn tensor(&mut self) -> Result<Tensor, Error> {
        let name = self.name()?;
        let rank = Error::check_limit("dimensions in a tensor", self.u32()?.into(), limits::DIMENSIONS)?;
        let shape: Vec<u64> = (0..rank).map(|_| self.u64()).collect::<Result<_, _>>()?;
        let id = self.u32()?;
        let Some(encoding) = Encoding::from_id(id) else {
            return Err(Error::UnknownEncoding { tensor: name, id });
        };
        Ok(Tensor { spec: TensorSpec::new(name, &shape, encoding)?, shard: 0, offset: self.u64()? })
    }
}

/// Says what a file that is not GGUF appears to be, from its first bytes.
fn recognise(start: &[u8]) -> &'static str {
    match start {
        [] => "it is empty",
        _ if start.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer; `git lfs pull` fetches the model itself"
        }
        _ if [b"lmgg", b"fmgg", b"tjgg"].iter().any(|magic| start.starts_with(*magic)) => {
            "it is in the old GGML format; use a GGUF version of the model"
        }
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => "it looks like safetensors; name the folder that holds it",
        _ if start.trim_ascii_start().starts_with(b"<") => {
            "it looks like a saved web page; download the model itself"
        }
        _ => "it does not start with the bytes \"GGUF\"",
    }
}

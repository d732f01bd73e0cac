//! Metadata values, as views into the header's bytes.

use std::fmt;

/// The type of a metadata value. The discriminant is its number in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is the type that it names")]
pub enum Kind {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    F32,
    Bool,
    String,
    Array,
    U64,
    I64,
    F64,
}

impl Kind {
    pub(crate) fn from_id(id: u32) -> Option<Self> {
        use Kind::*;
        [U8, I8, U16, I16, U32, I32, F32, Bool, String, Array, U64, I64, F64].get(id as usize).copied()
    }

    /// The size of a value, for the types that have only one.
    pub(crate) fn fixed_size(self) -> Option<u64> {
        match self {
            Self::U8 | Self::I8 | Self::Bool => Some(1),
            Self::U16 | Self::I16 => Some(2),
            Self::U32 | Self::I32 | Self::F32 => Some(4),
            Self::U64 | Self::I64 | Self::F64 => Some(8),
            Self::String | Self::Array => None,
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// One metadata value. Strings are bytes, because real vocabularies hold some that are not UTF-8.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is the type that it names")]
pub enum Value<'a> {
    U8(u8),
    I8(i8),
    U16(u16),
    I16(i16),
    U32(u32),
    I32(i32),
    F32(f32),
    Bool(bool),
    String(&'a [u8]),
    Array(Array<'a>),
    U64(u64),
    I64(i64),
    F64(f64),
}

/// An array whose elements are decoded as they are visited.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Array<'a> {
    pub(crate) kind: Kind,
    pub(crate) len: usize,
    pub(crate) bytes: &'a [u8],
}

impl<'a> Array<'a> {
    /// The type of the elements.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The elements, in order.
    pub fn iter(&self) -> impl Iterator<Item = Value<'a>> + use<'a> {
        let Self { kind, len, mut bytes } = *self;
        (0..len).map_while(move |_| Value::take(kind, &mut bytes))
    }

    /// At most `count` of the first elements.
    pub(crate) fn first(self, count: usize) -> Self {
        let mut rest = self.bytes;
        let len = (0..self.len.min(count)).map_while(|_| Value::take(self.kind, &mut rest)).count();
        Self { len, bytes: &self.bytes[..self.bytes.len() - rest.len()], ..self }
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (first, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*first)
}

fn take_len(bytes: &mut &[u8]) -> Option<usize> {
    usize::try_from(u64::from_le_bytes(take(bytes)?)).ok()
}

impl<'a> Value<'a> {
    /// Decodes a value that is exactly `bytes`, without walking an array to find its end.
    pub(crate) fn whole(kind: Kind, mut bytes: &'a [u8]) -> Option<Self> {
        if kind != Kind::Array {
            return Self::take(kind, &mut bytes);
        }
        let kind = Kind::from_id(u32::from_le_bytes(take(&mut bytes)?))?;
        let len = take_len(&mut bytes)?;
        Some(Self::Array(Array { kind, len, bytes }))
    }

    /// Decodes the value at the front of `bytes`, and moves past it.
    fn take(kind: Kind, bytes: &mut &'a [u8]) -> Option<Self> {
        Some(match kind {
            Kind::U8 => Self::U8(u8::from_le_bytes(take(bytes)?)),
            Kind::I8 => Self::I8(i8::from_le_bytes(take(bytes)?)),
            Kind::U16 => Self::U16(u16::from_le_bytes(take(bytes)?)),
            Kind::I16 => Self::I16(i16::from_le_bytes(take(bytes)?)),
            Kind::U32 => Self::U32(u32::from_le_bytes(take(bytes)?)),
            Kind::I32 => Self::I32(i32::from_le_bytes(take(bytes)?)),
            Kind::F32 => Self::F32(f32::from_le_bytes(take(bytes)?)),
            Kind::U64 => Self::U64(u64::from_le_bytes(take(bytes)?)),
            Kind::I64 => Self::I64(i64::from_le_bytes(take(bytes)?)),
            Kind::F64 => Self::F64(f64::from_le_bytes(take(bytes)?)),
            Kind::Bool => Self::Bool(take::<1>(bytes)? != [0]),
            Kind::String => {
                let len = take_len(bytes)?;
                Self::String(bytes.split_off(..len)?)
            }
            Kind::Array => {
                let Self::Array(open) = Self::whole(kind, bytes)? else { return None };
                *bytes = open.bytes;
                for _ in 0..open.len {
                    Self::take(open.kind, bytes)?;
                }
                Self::Array(Array { bytes: &open.bytes[..open.bytes.len() - bytes.len()], ..open })
            }
        })
    }

    /// The value's type.
    pub fn kind(&self) -> Kind {
        match self {
            Self::U8(_) => Kind::U8,
            Self::I8(_) => Kind::I8,
            Self::U16(_) => Kind::U16,
            Self::I16(_) => Kind::I16,
            Self::U32(_) => Kind::U32,
            Self::I32(_) => Kind::I32,
            Self::F32(_) => Kind::F32,
            Self::Bool(_) => Kind::Bool,
            Self::String(_) => Kind::String,
            Self::Array(_) => Kind::Array,
            Self::U64(_) => Kind::U64,
            Self::I64(_) => Kind::I64,
            Self::F64(_) => Kind::F64,
        }
    }

    /// The value as a `T`. Integers convert between widths when they are in range.
    pub fn to<T: FromValue<'a>>(self) -> Option<T> {
        T::from_value(self)
    }

    fn integer(self) -> Option<i128> {
        Some(match self {
            Self::U8(n) => n.into(),
            Self::I8(n) => n.into(),
            Self::U16(n) => n.into(),
            Self::I16(n) => n.into(),
            Self::U32(n) => n.into(),
            Self::I32(n) => n.into(),
            Self::U64(n) => n.into(),
            Self::I64(n) => n.into(),
            _ => return None,
        })
    }
}

/// One short line that is safe on a terminal: strings are escaped and cut, and arrays show only their size.
impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 60;
        match *self {
            Self::F32(x) => write!(f, "{x:?}"),
            Self::F64(x) => write!(f, "{x:?}"),
            Self::Bool(x) => write!(f, "{x}"),
            Self::String(text) if text.len() <= SHOWN => write!(f, "{:?}", String::from_utf8_lossy(text)),
            Self::String(text) => write!(f, "{}… ({} bytes)", Self::String(&text[..SHOWN]), text.len()),
            Self::Array(array) => write!(f, "[{} × {}]", array.len, array.kind),
            other => write!(f, "{}", other.integer().unwrap_or_default()),
        }
    }
}

/// A Rust type that a metadata value can be read as.
pub trait FromValue<'a>: Sized {
    /// The type in words, for error messages.
    const EXPECTED: &'static str;

    /// Converts the value, if it has this type and is in range.
    fn from_value(value: Value<'a>) -> Option<Self>;
}

macro_rules! from_value {
    ($($type:ty, $expected:literal, |$value:ident| $body:expr;)*) => {$(
        impl<'a> FromValue<'a> for $type {
            const EXPECTED: &'static str = $expected;

            fn from_value($value: Value<'a>) -> Option<Self> {
                $body
            }
        }
    )*};
}

from_value! {
    u32, "an integer from 0 to 4294967295", |value| value.integer()?.try_into().ok();
    i32, "a 32-bit integer", |value| value.integer()?.try_into().ok();
    u64, "an integer that is not negative", |value| value.integer()?.try_into().ok();
    i64, "a 64-bit integer", |value| value.integer()?.try_into().ok();
    f32, "a number", |value| match value {
        Value::F32(x) => Some(x),
        Value::F64(x) => Some(x as f32),
        _ => value.integer().map(|n| n as f32),
    };
    bool, "true or false", |value| if let Value::Bool(x) = value { Some(x) } else { None };
    &'a [u8], "a string", |value| if let Value::String(x) = value { Some(x) } else { None };
    &'a str, "UTF-8 text", |value| str::from_utf8(value.to()?).ok();
    Array<'a>, "an array", |value| if let Value::Array(x) = value { Some(x) } else { None };
    Value<'a>, "a value", |value| Some(value);
}

//! A graph as it crosses the ABI: a list of records, each an integer code with tagged attributes.
//!
//! A code, a tag or a value that the reader does not know makes the graph unsupported. It is never ignored.

use abi_stable::StableAbi;
use abi_stable::std_types::RVec;

use super::{Activation, Cache, CacheId, Element, Graph, Op, RowCount, ValueId, Weight, WeightId};
use crate::{Encoding, Error, Result};

const WEIGHT: u32 = 0x1_0000;
const CACHE: u32 = 0x1_0001;
const OUTPUTS: u32 = 0x1_0002;

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, StableAbi)]
pub(crate) struct Attribute {
    tag: u32,
    bits: u64,
}

#[repr(C)]
#[derive(Clone, Debug, PartialEq, Eq, Hash, StableAbi)]
pub(crate) struct Record {
    pub(super) code: u32,
    attributes: RVec<Attribute>,
}

impl Record {
    pub(super) fn new(code: u32) -> Self {
        Self { code, attributes: RVec::new() }
    }

    pub(super) fn put(&mut self, tag: u32, field: &impl Field) {
        self.attributes.extend(field.items().iter().map(|item| Attribute { tag, bits: item.to_bits() }));
    }

    pub(super) fn get<F: Field>(&self, tag: u32) -> Result<F> {
        let found = self.attributes.iter().filter(|attribute| attribute.tag == tag);
        let items: Option<Vec<F::Item>> = found.map(|attribute| Scalar::from_bits(attribute.bits)).collect();
        let code = self.code;
        let unknown = || Error::unsupported(format!("attribute {tag} of op {code} is absent or unknown"));
        items.and_then(F::from_items).ok_or_else(unknown)
    }

    pub(super) fn only(&self, tags: &[u32]) -> Result<()> {
        match self.attributes.iter().find(|attribute| !tags.contains(&attribute.tag)) {
            Some(extra) => {
                Err(Error::unsupported(format!("op {} has no attribute {}", self.code, extra.tag)))
            }
            None => Ok(()),
        }
    }
}

pub(super) enum Operand<'a> {
    Value(&'a mut ValueId),
    Weight(&'a mut WeightId),
    Cache(&'a mut CacheId),
}

/// What fits in one attribute.
pub(super) trait Scalar: Copy {
    fn to_bits(self) -> u64;
    fn from_bits(bits: u64) -> Option<Self>;
    fn operand(&mut self) -> Option<Operand<'_>>;
}

macro_rules! scalars {
    ($($type:ty: |$this:ident| $to:expr, |$bits:ident| $from:expr $(, $operand:ident)?;)*) => {$(
        impl Scalar for $type {
            fn to_bits(self) -> u64 {
                let $this = self;
                u64::from($to)
            }

            fn from_bits(bits: u64) -> Option<Self> {
                let $bits = u32::try_from(bits).ok()?;
                $from
            }

            fn operand(&mut self) -> Option<Operand<'_>> {
                None$(.or(Some(Operand::$operand(self))))?
            }
        }

        impl Field for $type {
            type Item = Self;

            fn items(&self) -> &[Self] {
                std::slice::from_ref(self)
            }

            fn items_mut(&mut self) -> &mut [Self] {
                std::slice::from_mut(self)
            }

            fn from_items(items: Vec<Self>) -> Option<Self> {
                Option::from_items(items)?
            }
        }
    )*};
}

scalars! {
    u32: |n| n, |bits| Some(bits);
    f32: |x| x.to_bits(), |bits| Some(f32::from_bits(bits));
    bool: |flag| flag, |bits| [false, true].get(bits as usize).copied();
    Encoding: |encoding| encoding.id(), |bits| Encoding::from_id(bits);
    RowCount: |rows| rows as u32, |bits| [RowCount::Tokens, RowCount::Outputs].get(bits as usize).copied();
    Element: |element| element as u32, |bits| [Element::Float, Element::Choice, Element::Index].get(bits as usize).copied();
    Activation: |activation| activation as u32, |bits| Activation::ALL.get(bits as usize).copied();
    ValueId: |id| id.0, |bits| Some(ValueId(bits)), Value;
    WeightId: |id| id.0, |bits| Some(WeightId(bits)), Weight;
    CacheId: |id| id.0, |bits| Some(CacheId(bits)), Cache;
}

/// A field of a record: one attribute, at most one, or any number with the same tag.
pub(super) trait Field: Sized {
    type Item: Scalar;

    fn items(&self) -> &[Self::Item];
    fn items_mut(&mut self) -> &mut [Self::Item];
    fn from_items(items: Vec<Self::Item>) -> Option<Self>;

    fn visit(&mut self, visitor: &mut dyn FnMut(Operand<'_>)) {
        self.items_mut().iter_mut().filter_map(Scalar::operand).for_each(visitor);
    }
}

impl<T: Scalar> Field for Option<T> {
    type Item = T;

    fn items(&self) -> &[T] {
        self.as_slice()
    }

    fn items_mut(&mut self) -> &mut [T] {
        self.as_mut_slice()
    }

    fn from_items(items: Vec<T>) -> Option<Self> {
        (items.len() <= 1).then(|| items.first().copied())
    }
}

impl<T: Scalar> Field for Vec<T> {
    type Item = T;

    fn items(&self) -> &[T] {
        self
    }

    fn items_mut(&mut self) -> &mut [T] {
        self
    }

    fn from_items(items: Vec<T>) -> Option<Self> {
        Some(items)
    }
}

/// Defines a struct whose fields have tags, with its conversions to and from a record.
macro_rules! record {
    ($(#[$doc:meta])* pub struct $name:ident { $($(#[$about:meta])* $tag:literal $field:ident: $type:ty,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub struct $name { $($(#[$about])* pub $field: $type,)* }

        impl $name {
            /// A line for each field, with its tag, name and type. A record may gain optional ones.
            #[cfg(test)]
            fn schema(code: u32) -> Vec<String> {
                vec![$(wire::line(code, stringify!($name), &[($tag, stringify!($field), stringify!($type))])),*]
            }

            fn encode(&self, code: u32) -> wire::Record {
                let mut record = wire::Record::new(code);
                $(record.put($tag, &self.$field);)*
                record
            }

            fn decode(record: &wire::Record) -> Result<Self> {
                record.only(&[$($tag),*])?;
                Ok(Self { $($field: record.get($tag)?,)* })
            }
        }
    };
}
pub(super) use record;

/// Defines `Op` from a table of codes and tags.
macro_rules! ops {
    ($(
        $(#[$doc:meta])* $code:literal $name:ident { $($(#[$about:meta])* $tag:literal $field:ident: $type:ty,)* }
    )*) => {
        /// One step of a graph. A backend must answer "unsupported" to any that it does not know.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Op { $($(#[$doc])* $name { $($(#[$about])* $field: $type,)* },)* }

        impl Op {
            /// The op's name, such as `MatMul`.
            pub fn name(&self) -> &'static str {
                match self { $(Self::$name { .. } => stringify!($name),)* }
            }

            /// A line for each op, with its code and each field's tag, name and type.
            #[cfg(test)]
            pub(crate) fn schema() -> Vec<String> {
                vec![$(super::wire::line($code, stringify!($name), &[$(($tag, stringify!($field), stringify!($type))),*])),*]
            }

            pub(super) fn encode(&self) -> super::wire::Record {
                match self {$(Self::$name { $($field),* } => {
                    let mut record = super::wire::Record::new($code);
                    $(record.put($tag, $field);)*
                    record
                })*}
            }

            pub(super) fn decode(record: &super::wire::Record) -> crate::Result<Self> {
                match record.code {
                    $($code => {
                        record.only(&[$($tag),*])?;
                        Ok(Self::$name { $($field: record.get($tag)?,)* })
                    })*
                    code => Err(crate::Error::unsupported(format!("op {code} is unknown"))),
                }
            }

            pub(super) fn visit(&mut self, visitor: &mut dyn FnMut(Operand<'_>)) {
                match self {$(Self::$name { $($field),* } => { $(super::wire::Field::visit($field, visitor);)* })*}
            }
        }
    };
}
pub(super) use ops;

pub(crate) fn encode_weight(weight: &Weight) -> Record {
    weight.encode(WEIGHT)
}

pub(crate) fn decode_weight(record: &Record) -> Result<Weight> {
    Weight::decode(record).and_then(|weight| weight.check().map(|()| weight))
}

pub(crate) fn encode(graph: &Graph) -> Vec<Record> {
    let mut outputs = Record::new(OUTPUTS);
    outputs.put(1, &graph.outputs);
    let weights = graph.weights.iter().map(encode_weight);
    let caches = graph.caches.iter().map(|cache| cache.encode(CACHE));
    weights.chain(caches).chain(graph.ops.iter().map(Op::encode)).chain([outputs]).collect()
}

pub(crate) fn decode(records: &[Record]) -> Result<Graph> {
    let mut graph = Graph::new();
    for record in records {
        match record.code {
            WEIGHT => graph.weight(Weight::decode(record)?).map(drop)?,
            CACHE => graph.cache(Cache::decode(record)?).map(drop)?,
            OUTPUTS => {
                record.only(&[1])?;
                record.get::<Vec<ValueId>>(1)?.into_iter().try_for_each(|value| graph.output(value))?;
            }
            _ => graph.push(Op::decode(record)?).map(drop)?,
        }
    }
    Ok(graph)
}

#[cfg(test)]
pub(super) fn line(code: u32, name: &str, fields: &[(u32, &str, &str)]) -> String {
    let field = |(tag, name, kind): &(u32, &str, &str)| format!("{tag} {name}: {}", kind.replace(' ', ""));
    format!("record {code:2} {name} {{ {} }}", Vec::from_iter(fields.iter().map(field)).join(", "))
}

/// Every number that a graph is written in, a line each.
#[cfg(test)]
pub(crate) fn schema() -> Vec<String> {
    fn values<T: Scalar + std::fmt::Debug>(name: &str) -> Vec<String> {
        let known = (0..256).filter_map(T::from_bits);
        known.map(|value| format!("{name} {value:?} = {}", value.to_bits())).collect()
    }
    let records = [Weight::schema(WEIGHT), Cache::schema(CACHE), vec![format!("record {OUTPUTS} outputs")]];
    let numbers = [
        values::<RowCount>("RowCount"),
        values::<Element>("Element"),
        values::<Activation>("Activation"),
        values::<Encoding>("Encoding"),
    ];
    [Op::schema(), records.concat(), numbers.concat()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;
    use crate::graph::Shape;

    fn sample() -> Graph {
        let mut graph = Graph::new();
        let x = graph.input(Shape::floats(RowCount::Tokens, 64)).unwrap();
        let weight = graph.weight(Weight::matrix(Encoding::Q8_0, 64, 64)).unwrap();
        let y = graph.push(Op::MatMul { x, weight, scale: 0.5, bias: None }).unwrap();
        let keys = graph.cache(Cache::paged(2, Encoding::F16, 2, 32)).unwrap();
        let v = None;
        let values = None;
        let window = Some(9);
        let z = graph.push(Op::Attention {
            q: x,
            k: y,
            v,
            keys,
            values,
            value_size: 32,
            scale: 1.0,
            window,
            sinks: None,
            ahead: None,
        });
        let sum = graph.push(Op::Sum { parts: vec![x, y, z.unwrap()] }).unwrap();
        graph.output(sum).unwrap();
        graph
    }

    #[test]
    fn a_graph_survives_the_crossing() {
        assert_eq!(decode(&encode(&sample())).unwrap(), sample());
    }

    #[test]
    fn the_numbers_on_the_wire_are_fixed() {
        let numbers = |record: &Record| {
            (record.code, record.attributes.iter().map(|a| (a.tag, a.bits)).collect::<Vec<_>>())
        };
        let records = encode(&sample());
        assert_eq!(numbers(&records[0]), (0x1_0000, vec![(1, 8), (2, 64), (3, 64), (4, 0), (5, 1)]));
        assert_eq!(numbers(&records[3]), (4, vec![(1, 0), (2, 0), (3, 0x3f00_0000)]));
        assert_eq!(numbers(&records[5]), (13, vec![(1, 0), (1, 1), (1, 2)]));
    }

    #[test]
    fn whatever_is_unknown_is_unsupported() {
        let changes: [fn(&mut Vec<Record>); 3] = [
            |records| records[3].code = 999,
            |records| records[3].put(77, &1u32),
            |records| records[0].attributes[0].bits = 999,
        ];
        for change in changes {
            let mut records = encode(&sample());
            change(&mut records);
            assert_eq!(decode(&records).unwrap_err().kind(), ErrorKind::UNSUPPORTED);
        }
    }

    #[test]
    fn wrong_numbers_never_panic_the_reader() {
        let mut rng = fastrand::Rng::with_seed(2);
        let mut refused = 0;
        for _ in 0..3000 {
            let mut records = encode(&sample());
            let record = &mut records[rng.usize(0..7)];
            let index = rng.usize(0..record.attributes.len());
            record.attributes[index].bits =
                [0, 1, 3, 33, 1 << 22, u32::MAX.into(), u64::MAX][rng.usize(0..7)];
            refused += usize::from(decode(&records).is_err());
        }
        assert!(refused > 2000, "{refused}");
    }
}

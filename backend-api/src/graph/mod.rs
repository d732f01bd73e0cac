//! A graph of coarse ops: plain data, and valid by construction.
//!
//! Each op makes one value, a matrix with a row for every token of a step. Shapes are inferred as ops are
//! added, on both sides of the ABI, so a backend never sees a graph whose shapes disagree.

mod activation;
mod attending;
mod op;
mod shape;
mod stateful;
pub(crate) mod wire;

use std::ops::Index;

pub use activation::Activation;
pub use attending::Attending;
pub use op::Op;
pub use shape::{Element, RowCount, Shape};

use crate::error::ensure;
use crate::{Encoding, PAGE_TOKENS, Result};
use wire::{Operand, record};

/// The most values in a row, or rows in a matrix. It keeps every size far from overflow.
pub const MAX_DIMENSION: u32 = 1 << 22;

/// The most experts in a weight.
pub const MAX_EXPERTS: u32 = 1 << 12;

/// The most entries that [`Op::Index`] chooses for a token.
pub const MAX_SELECTED: u32 = 1 << 12;

/// The [index](Element::Index) that names nothing.
pub const NO_INDEX: u32 = u32::MAX;

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident in $list:ident: $item:ty;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(u32);

        impl $name {
            /// The position in the graph's list.
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl Index<$name> for Graph {
            type Output = $item;

            fn index(&self, id: $name) -> &$item {
                &self.$list[id.index()]
            }
        }
    )*};
}

ids! {
    /// The value that an op makes. Its index is the op's.
    ValueId in shapes: Shape;
    /// A weight of a graph.
    WeightId in weights: Weight;
    /// A cache of a graph.
    CacheId in caches: Cache;
}

record! {
    /// A constant matrix, or one for each expert. It may be a whole tensor, or a shard of one's rows or columns.
    pub struct Weight {
        /// The encoding in which its rows are loaded.
        1 encoding: Encoding,
        /// The values in a row.
        2 columns: u32,
        /// The rows in a matrix.
        3 rows: u32,
        /// The number of experts; 0 for a plain weight. Experts lie in slots, and are found through a table.
        4 experts: u32,
        /// Whether some graph multiplies by it, so that the backend may lay it out for that.
        5 multiplied: bool,
    }
}

impl Weight {
    /// A weight that is only looked up: a norm's gains, a bias, or an embedding that is not tied.
    pub fn table(encoding: Encoding, columns: u32, rows: u32) -> Self {
        Self { encoding, columns, rows, experts: 0, multiplied: false }
    }

    /// A matrix to multiply by.
    pub fn matrix(encoding: Encoding, columns: u32, rows: u32) -> Self {
        Self { multiplied: true, ..Self::table(encoding, columns, rows) }
    }

    /// One matrix for each expert.
    pub fn routed(encoding: Encoding, columns: u32, rows: u32, experts: u32) -> Self {
        Self { experts, ..Self::matrix(encoding, columns, rows) }
    }

    /// The size of one row in its encoding.
    pub fn row_bytes(&self) -> usize {
        self.columns as usize / self.encoding.block_values() * self.encoding.block_bytes()
    }

    pub(crate) fn check(&self) -> Result<()> {
        let sizes = [self.columns, self.rows, self.experts.max(1)];
        let values = sizes.iter().map(|&n| u128::from(n)).product::<u128>();
        let sane = sizes.iter().all(|n| (1..=MAX_DIMENSION).contains(n)) && values < 1 << 44;
        ensure!(sane && self.experts <= MAX_EXPERTS, "{self:?} is empty or too large");
        ensure!(self.encoding.bytes_for(self.columns.into()).is_some(), "{self:?} is not whole blocks");
        Ok(())
    }
}

record! {
    /// Memory that lasts from step to step: keys or values in pages, or each sequence's recurrent state.
    pub struct Cache {
        /// How the values are stored.
        1 encoding: Encoding,
        /// The heads of each position, or the rows of each sequence's state.
        2 heads: u32,
        /// The values in a head or row.
        3 width: u32,
        /// The pool whose page tables address it; `None` for recurrent state.
        4 pool: Option<u32>,
        /// In a compressed cache, the positions for each entry: a power of two, above 1. An op stores the row of
        /// the last token of each such block, in that token's page. A token sees the entries that end at it or before.
        5 stride: Option<u32>,
    }
}

impl Cache {
    /// Keys or values, in pages.
    pub fn paged(pool: u32, encoding: Encoding, heads: u32, width: u32) -> Self {
        Self { encoding, heads, width, pool: Some(pool), stride: None }
    }

    /// One head for every `stride` positions, in pages.
    pub fn compressed(pool: u32, encoding: Encoding, width: u32, stride: u32) -> Self {
        Self { stride: Some(stride).filter(|&stride| stride != 1), ..Self::paged(pool, encoding, 1, width) }
    }

    /// Recurrent state, in `f32`.
    pub fn state(rows: u32, width: u32) -> Self {
        Self { encoding: Encoding::F32, heads: rows, width, pool: None, stride: None }
    }

    /// The entries that a page has room for, or 1 for a sequence's state. A stride past a page's positions leaves
    /// the room of most pages unused.
    pub fn unit_entries(&self) -> u32 {
        self.pool.map_or(1, |_| PAGE_TOKENS.div_ceil(self.stride.unwrap_or(1)))
    }

    fn check(&self) -> Result<()> {
        let Self { encoding, heads, width, pool, stride } = *self;
        let is_sound =
            |stride: u32| pool.is_some() && stride.is_power_of_two() && (2..=1 << 12).contains(&stride);
        ensure!(stride.is_none_or(is_sound), "{self:?} has an impossible stride");
        let values = u64::from(heads) * u64::from(width);
        ensure!((1..=MAX_DIMENSION.into()).contains(&values), "{self:?} is empty or too large");
        let block = encoding.block_values();
        ensure!(
            encoding.bytes_for(width.into()).is_some(),
            "a {encoding} cache needs a head size that is a multiple of {block}, and this one is {width}"
        );
        Ok(())
    }
}

/// Ops in the order in which they run, with the weights and caches that they use.
///
/// An id belongs to the graph that made it. Indexing another graph with it may panic, as may [`op`](Self::op).
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    weights: Vec<Weight>,
    caches: Vec<Cache>,
    /// Each cache that an op uses, with the window in which it does. Steps are checked against these, so no op can
    /// be left out of that.
    cache_uses: Vec<(CacheId, Option<u32>)>,
    ops: Vec<Op>,
    shapes: Vec<Shape>,
    outputs: Vec<ValueId>,
}

/// Part of a graph as a graph of its own. Each list gives, for the part's items, their ids in the whole.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Segment {
    /// The part.
    pub graph: Graph,
    /// The values that it takes from earlier ops.
    pub inputs: Vec<ValueId>,
    /// The values that later ops, or the whole graph's caller, take from it.
    pub outputs: Vec<ValueId>,
    /// Its weights.
    pub weights: Vec<WeightId>,
    /// Its caches.
    pub caches: Vec<CacheId>,
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// Declares a weight.
    pub fn weight(&mut self, weight: Weight) -> Result<WeightId> {
        weight.check()?;
        self.weights.push(weight);
        Ok(WeightId(self.weights.len() as u32 - 1))
    }

    /// Declares a cache.
    pub fn cache(&mut self, cache: Cache) -> Result<CacheId> {
        cache.check()?;
        self.caches.push(cache);
        Ok(CacheId(self.caches.len() as u32 - 1))
    }

    /// Declares an input.
    pub fn input(&mut self, shape: Shape) -> Result<ValueId> {
        self.push(Op::Input { rows: shape.rows, width: shape.width, element: shape.element })
    }

    /// Appends an op, if its operands exist and their shapes agree.
    pub fn push(&mut self, mut op: Op) -> Result<ValueId> {
        let mut known = true;
        op.visit(&mut |operand| {
            known &= match operand {
                Operand::Value(id) => id.index() < self.ops.len(),
                Operand::Weight(id) => id.index() < self.weights.len(),
                Operand::Cache(id) => id.index() < self.caches.len(),
            }
        });
        ensure!(known, "{op:?} names something that is not in the graph");
        self.shapes.push(shape::infer(self, &op)?);
        for cache in op.caches() {
            self.cache_uses.push((cache, self.window(&op, cache)));
        }
        self.ops.push(op);
        Ok(ValueId(self.ops.len() as u32 - 1))
    }

    /// Makes a computed value the graph's next output.
    pub fn output(&mut self, value: ValueId) -> Result<()> {
        ensure!(self.computes(value) && !self.outputs.contains(&value), "{value:?} cannot be an output");
        self.outputs.push(value);
        Ok(())
    }

    fn computes(&self, value: ValueId) -> bool {
        self.ops.get(value.index()).is_some_and(|op| !op.is_input())
    }

    /// The ops, in order.
    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    /// Each op with the value that it makes.
    pub fn nodes(&self) -> impl Iterator<Item = (ValueId, &Op)> {
        (0..).map(ValueId).zip(&self.ops)
    }

    /// The op that makes `value`.
    pub fn op(&self, value: ValueId) -> &Op {
        &self.ops[value.index()]
    }

    /// The weights.
    pub fn weights(&self) -> &[Weight] {
        &self.weights
    }

    /// The caches.
    pub fn caches(&self) -> &[Cache] {
        &self.caches
    }

    pub(crate) fn cache_uses(&self) -> &[(CacheId, Option<u32>)] {
        &self.cache_uses
    }

    /// The inputs, in order.
    pub fn inputs(&self) -> impl Iterator<Item = ValueId> {
        self.nodes().filter(|(_, op)| op.is_input()).map(|(id, _)| id)
    }

    /// The outputs, in order.
    pub fn outputs(&self) -> &[ValueId] {
        &self.outputs
    }

    /// The ops that read `value`.
    pub fn readers(&self, value: ValueId) -> impl Iterator<Item = ValueId> {
        self.nodes().filter(move |(_, op)| op.values().contains(&value)).map(|(id, _)| id)
    }

    /// Cuts out the ops that make `members`, which are in the graph's order and are not inputs.
    pub fn segment(&self, members: &[ValueId]) -> Result<Segment> {
        let computed = members.iter().all(|&member| self.computes(member));
        ensure!(
            computed && members.is_sorted_by(|a, b| a < b),
            "{members:?} are not ops of the graph, in order"
        );
        let mut part = Segment::default();
        let mut renamed: Vec<Option<ValueId>> = vec![None; self.ops.len()];
        for &member in members {
            let mut op = self.op(member).clone();
            for value in op.values() {
                if renamed[value.index()].is_none() {
                    renamed[value.index()] = Some(part.graph.input(self[value])?);
                    part.inputs.push(value);
                }
            }
            op.visit(&mut |operand| match operand {
                Operand::Value(id) => *id = renamed[id.index()].unwrap_or(*id),
                Operand::Weight(id) => id.0 = intern(&mut part.weights, *id),
                Operand::Cache(id) => id.0 = intern(&mut part.caches, *id),
            });
            part.graph.weights = part.weights.iter().map(|&id| self[id]).collect();
            part.graph.caches = part.caches.iter().map(|&id| self[id]).collect();
            let value = part.graph.push(op)?;
            renamed[member.index()] = Some(value);
            if self.outputs.contains(&member) || self.readers(member).any(|op| !members.contains(&op)) {
                part.graph.output(value)?;
                part.outputs.push(member);
            }
        }
        Ok(part)
    }
}

/// The index of `item` in `list`, where it is added if it is new.
fn intern<T: PartialEq>(list: &mut Vec<T>, item: T) -> u32 {
    let index = list.iter().position(|other| *other == item).unwrap_or(list.len());
    if index == list.len() {
        list.push(item);
    }
    index as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_segment_of_inputs_strangers_or_ops_out_of_order_is_an_error() {
        let mut graph = Graph::new();
        let x = graph.input(Shape::floats(RowCount::Tokens, 8)).unwrap();
        let y = graph.push(Op::SoftCap { x, cap: 1.0 }).unwrap();
        let z = graph.push(Op::SoftCap { x: y, cap: 1.0 }).unwrap();
        assert_eq!(graph.segment(&[y, z]).unwrap().inputs, [x]);
        for members in [&[x][..], &[z, y], &[y, y], &[ValueId(3)]] {
            assert_eq!(graph.segment(members).unwrap_err().kind(), crate::ErrorKind::INVALID);
        }
    }
}

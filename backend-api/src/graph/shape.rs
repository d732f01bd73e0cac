//! The shape of each op's result, and the rules that its operands must keep.

use super::{Graph, MAX_DIMENSION, MAX_EXPERTS, Op, ValueId, WeightId};
use crate::error::ensure;
use crate::{Error, Limits, Result};

/// How many rows a value has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RowCount {
    /// One for each token of the step.
    Tokens,
    /// One for each token whose output is wanted. There may be none.
    Outputs,
}

/// What a value is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Element {
    /// An `f32`.
    Float,
    /// An expert's number as a `u32`, then its weight as an `f32`.
    Choice,
}

/// The shape of a value. An input or an output is stored row after row, with no gaps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    /// How many rows it has.
    pub rows: RowCount,
    /// The elements in a row.
    pub width: u32,
    /// What the elements are.
    pub element: Element,
}

impl Shape {
    /// Rows of `f32`.
    pub fn floats(rows: RowCount, width: u32) -> Self {
        Self { rows, width, element: Element::Float }
    }

    /// The size of one row.
    pub fn row_bytes(&self) -> u64 {
        let element = match self.element {
            Element::Float => 4,
            Element::Choice => 8,
        };
        u64::from(self.width) * element
    }

    /// The size in the largest step.
    pub fn bytes(&self, limits: &Limits) -> u64 {
        self.row_bytes() * u64::from(limits.rows(self.rows))
    }
}

pub(super) fn infer(graph: &Graph, op: &Op) -> Result<Shape> {
    let checked = Operands(graph).result(op).and_then(|shape| {
        ensure!((1..=MAX_DIMENSION).contains(&shape.width), "its result is empty or too wide");
        Ok(shape)
    });
    checked.map_err(|error| Error::invalid(format!("{}: {error}", op.name())))
}

struct Operands<'a>(&'a Graph);

impl Operands<'_> {
    fn floats(&self, value: ValueId) -> Result<Shape> {
        ensure!(self.0[value].element == Element::Float, "{value:?} is not made of floats");
        Ok(self.0[value])
    }

    /// The width of a value that must have a row for each token.
    fn per_token(&self, value: ValueId) -> Result<u32> {
        ensure!(self.floats(value)?.rows == RowCount::Tokens, "{value:?} lacks a row for each token");
        Ok(self.0[value].width)
    }

    /// The number of choices for each row of `x`.
    fn choices(&self, choices: ValueId, x: Shape) -> Result<u32> {
        let Shape { rows, width, element } = self.0[choices];
        ensure!(element == Element::Choice && rows == x.rows, "{choices:?} is not a choice for each row");
        Ok(width)
    }

    fn alike(&self, values: &[ValueId]) -> Result<Shape> {
        let Some(&first) = values.first() else { return Err(Error::invalid("it has no operands")) };
        ensure!(values.iter().all(|&value| self.0[value] == self.0[first]), "its operands differ in shape");
        self.floats(first)
    }

    /// The length of a weight that must be a single row to look up.
    fn vector(&self, id: WeightId) -> Result<u32> {
        let weight = self.0[id];
        ensure!(weight.rows == 1 && !weight.multiplied && weight.experts == 0, "{id:?} is not a vector");
        Ok(weight.columns)
    }

    fn result(&self, op: &Op) -> Result<Shape> {
        let graph = self.0;
        Ok(match *op {
            Op::Input { rows, width, element } => Shape { rows, width, element },
            Op::Embed { table, .. } => {
                ensure!(graph[table].experts == 0, "the table has experts");
                Shape::floats(RowCount::Tokens, graph[table].columns)
            }
            Op::RmsNorm { x, gains, .. } => {
                let (x, group) = (self.floats(x)?, self.vector(gains)?);
                ensure!(x.width.is_multiple_of(group), "{} values are not groups of {group}", x.width);
                x
            }
            Op::MatMul { x, weight, bias, .. } => {
                let (x, weight) = (self.floats(x)?, graph[weight]);
                ensure!(weight.multiplied && weight.experts == 0, "the weight is not a plain matrix");
                ensure!(x.width == weight.columns, "{} values meet rows of {}", x.width, weight.columns);
                let biases = bias.map_or(Ok(weight.rows), |bias| self.vector(bias))?;
                ensure!(biases == weight.rows, "{biases} biases meet {} results", weight.rows);
                Shape { width: weight.rows, ..x }
            }
            Op::Rope { x, head_size, rotated, factors, .. } => {
                let width = self.per_token(x)?;
                ensure!(width.is_multiple_of(head_size), "{width} values are not heads of {head_size}");
                let pairs = rotated.is_multiple_of(2) && (2..=head_size).contains(&rotated);
                ensure!(pairs, "{rotated} values of a head of {head_size} cannot be turned in pairs");
                let given = factors.map_or(Ok(rotated / 2), |factors| self.vector(factors))?;
                ensure!(given == rotated / 2, "{given} factors meet {} pairs", rotated / 2);
                graph[x]
            }
            Op::Attention { q, k, v, keys, values, value_size, window, .. } => {
                let (q, k, stored) = (self.per_token(q)?, self.per_token(k)?, graph[keys]);
                ensure!(
                    stored.pool.is_some() && k == stored.heads * stored.width,
                    "the keys misfit their cache"
                );
                ensure!(q.is_multiple_of(k), "the query heads are not a multiple of the KV heads");
                ensure!(window != Some(0), "the window is empty");
                let fits = match (v, values) {
                    (None, None) => value_size <= stored.width,
                    (Some(v), Some(values)) if values != keys => {
                        let values = graph[values];
                        (values.pool, values.heads, values.width) == (stored.pool, stored.heads, value_size)
                            && self.per_token(v)? == values.heads * values.width
                    }
                    _ => false,
                };
                ensure!(fits, "the values misfit their cache");
                Shape::floats(RowCount::Tokens, (q / stored.width).saturating_mul(value_size))
            }
            Op::SwiGlu { gate: a, up: b } | Op::Add { a, b, .. } => self.alike(&[a, b])?,
            Op::Sum { ref parts } => self.alike(parts)?,
            Op::Route { logits, count, .. } => {
                let Shape { rows, width, .. } = self.floats(logits)?;
                ensure!(
                    count <= width && width <= MAX_EXPERTS,
                    "{count} of {width} experts cannot be chosen"
                );
                Shape { rows, width: count, element: Element::Choice }
            }
            Op::ExpertMatMul { x, choices, weight } => {
                let (x, weight) = (self.floats(x)?, graph[weight]);
                let count = self.choices(choices, x)?;
                ensure!(weight.multiplied && count <= weight.experts, "the weight has too few experts");
                let fits = x.width == weight.columns || x.width == weight.columns.saturating_mul(count);
                ensure!(fits, "{} values meet rows of {}", x.width, weight.columns);
                Shape { width: weight.rows.saturating_mul(count), ..x }
            }
            Op::Mix { x, choices } => {
                let x = self.floats(x)?;
                let count = self.choices(choices, x)?;
                ensure!(x.width.is_multiple_of(count), "{} values are not {count} vectors", x.width);
                Shape { width: x.width / count, ..x }
            }
            Op::Pick { x } => Shape::floats(RowCount::Outputs, self.per_token(x)?),
            Op::ShortConv { x, taps, state } => {
                let (width, taps, state) = (self.per_token(x)?, graph[taps], graph[state]);
                ensure!(taps.rows == width && !taps.multiplied && taps.experts == 0, "the taps misfit");
                ensure!(state == super::Cache::state(taps.columns - 1, width), "the state misfits");
                graph[x]
            }
        })
    }
}

//! Builds one stage's graph, tying each weight to the part of a tensor that it is.

use std::ops::Range;

use plimsoll_backend_api::graph::{Cache, CacheId, Graph, Op, Shape, ValueId, Weight, WeightId};
use plimsoll_gguf::{Encoding, Gguf, Tensor};
use plimsoll_placement::{Role, divide};

use crate::params::Params;
use crate::{Error, Options, Result, Source, Stage};

/// A matrix of the file, or one for each expert, narrowed to the shard that is wanted.
#[derive(Clone)]
pub(crate) struct Matrix {
    source: Source,
    experts: u32,
    bias: Option<Tensor>,
}

impl Matrix {
    pub(crate) fn rows(&self, units: &Range<u32>, unit: u32) -> Self {
        let rows = units.start * unit..units.end * unit;
        Self { source: Source { rows, ..self.source.clone() }, ..self.clone() }
    }

    /// Of the shards whose products are summed, only the first has the bias.
    pub(crate) fn columns(&self, units: &Range<u32>, unit: u32) -> Self {
        let columns = units.start * unit..units.end * unit;
        let bias = self.bias.clone().filter(|_| units.start == 0);
        Self { source: Source { columns, ..self.source.clone() }, experts: self.experts, bias }
    }

    /// The fewest units of `unit` columns that are whole blocks.
    pub(crate) fn column_step(&self, unit: u32) -> u32 {
        let block = self.source.tensor.encoding().block_values() as u32;
        (1..=block).find(|count| (count * unit).is_multiple_of(block)).unwrap_or(block)
    }
}

pub(crate) struct Builder<'a> {
    file: &'a Gguf,
    pub(crate) params: &'a Params,
    pub(crate) options: &'a Options,
    /// The block's number; `None` in the input and the output.
    pub(crate) layer: Option<u32>,
    graph: Graph,
    sources: Vec<Source>,
    lanes: Vec<Option<usize>>,
    lane: Option<usize>,
}

impl<'a> Builder<'a> {
    pub(crate) fn new(file: &'a Gguf, params: &'a Params, options: &'a Options, layer: Option<u32>) -> Self {
        Self {
            file,
            params,
            options,
            layer,
            graph: Graph::new(),
            sources: Vec::new(),
            lanes: Vec::new(),
            lane: None,
        }
    }

    pub(crate) fn finish(mut self, role: Role, result: ValueId) -> Result<Stage> {
        self.graph.output(result)?;
        Ok(Stage { role, graph: self.graph, sources: self.sources, lanes: self.lanes })
    }

    pub(crate) fn shape(&self, value: ValueId) -> Shape {
        self.graph[value]
    }

    pub(crate) fn input(&mut self, shape: Shape) -> Result<ValueId> {
        self.lanes.push(None);
        Ok(self.graph.input(shape)?)
    }

    pub(crate) fn op(&mut self, op: Op) -> Result<ValueId> {
        self.lanes.push(self.lane);
        Ok(self.graph.push(op)?)
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.file.tensor(name).is_some()
    }

    /// The full name of this block's tensor `stem`, such as `blk.3.attn_q.weight`.
    pub(crate) fn name(&self, stem: &str, kind: &str) -> String {
        self.layer.map_or_else(|| format!("{stem}.{kind}"), |layer| format!("blk.{layer}.{stem}.{kind}"))
    }

    fn tensor(&self, name: &str, expected: &[u32]) -> Result<Tensor> {
        let tensor = self.file.tensor(name).ok_or_else(|| Error::MissingTensor(name.into()))?;
        // Writers may leave out trailing dimensions of 1, or add them.
        let agrees = (0..4).all(|axis| {
            tensor.shape().get(axis).copied().unwrap_or(1) == expected.get(axis).copied().unwrap_or(1).into()
        });
        if !agrees {
            return Err(Error::Shape {
                name: name.into(),
                found: tensor.shape().into(),
                expected: expected.into(),
            });
        }
        Ok(tensor.clone())
    }

    fn declare(
        &mut self,
        source: Source,
        weight: impl FnOnce(Encoding, u32, u32) -> Weight,
    ) -> Result<WeightId> {
        let id = self.graph.weight(weight(
            source.tensor.encoding(),
            source.columns.len() as u32,
            source.rows.len() as u32,
        ))?;
        self.sources.push(source);
        Ok(id)
    }

    /// A whole tensor that is looked up. `multiplied` says that another stage multiplies by it.
    pub(crate) fn table(&mut self, name: &str, shape: &[u32], multiplied: bool) -> Result<WeightId> {
        let (columns, rows) = (0..shape[0], 0..shape.get(1).copied().unwrap_or(1));
        let source = Source { tensor: self.tensor(name, shape)?, rows, columns };
        self.declare(source, if multiplied { Weight::matrix } else { Weight::table })
    }

    /// The matrix `stem`, with its bias if the file has one; or one matrix for each of `experts`.
    pub(crate) fn matrix(&self, stem: &str, columns: u32, rows: u32, experts: u32) -> Result<Matrix> {
        let shape = &[columns, rows, experts][..if experts == 0 { 2 } else { 3 }];
        let source = Source {
            tensor: self.tensor(&self.name(stem, "weight"), shape)?,
            rows: 0..rows,
            columns: 0..columns,
        };
        let bias = Some(self.name(stem, "bias")).filter(|name| self.has(name));
        if bias.is_some() && experts > 0 {
            return Err(Error::Feature("a bias on experts".into()));
        }
        Ok(Matrix { source, experts, bias: bias.map(|name| self.tensor(&name, &[rows])).transpose()? })
    }

    pub(crate) fn multiply(&mut self, x: ValueId, matrix: Matrix, scale: f32) -> Result<ValueId> {
        let columns = matrix.source.rows.clone();
        let weight = self.declare(matrix.source, Weight::matrix)?;
        let bias =
            matrix.bias.map(|tensor| self.declare(Source { tensor, rows: 0..1, columns }, Weight::table));
        self.op(Op::MatMul { x, weight, scale, bias: bias.transpose()? })
    }

    /// Multiplies by a plain matrix, or by the experts that `choices` names.
    pub(crate) fn project(
        &mut self,
        x: ValueId,
        matrix: Matrix,
        choices: Option<ValueId>,
    ) -> Result<ValueId> {
        let Some(choices) = choices else { return self.multiply(x, matrix, 1.0) };
        let routed = |encoding, columns, rows| Weight::routed(encoding, columns, rows, matrix.experts);
        let weight = self.declare(matrix.source, routed)?;
        self.op(Op::ExpertMatMul { x, choices, weight })
    }

    pub(crate) fn paged_cache(&mut self, encoding: Encoding, heads: u32, width: u32) -> Result<CacheId> {
        self.graph.cache(Cache::paged(0, encoding, heads, width)).map_err(Error::CacheType)
    }

    /// Has `part` build the work for some of `0..units` on each lane, and sums what they give.
    ///
    /// Lanes begin on multiples of `step`. Without tensor parallelism, there is one part and it has them all.
    pub(crate) fn divided(
        &mut self,
        units: u32,
        step: u32,
        mut part: impl FnMut(&mut Self, &Range<u32>) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let Some(shares) = &self.options.lanes else { return part(self, &(0..units)) };
        let mut parts = Vec::new();
        for (lane, steps) in divide(units.div_ceil(step) as usize, shares).into_iter().enumerate() {
            if !steps.is_empty() {
                self.lane = Some(lane);
                parts.push(part(self, &(steps.start as u32 * step..units.min(steps.end as u32 * step)))?);
            }
        }
        self.lane = None;
        self.op(Op::Sum { parts })
    }
}

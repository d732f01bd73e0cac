//! Builds one stage's graph, tying each weight to the part of a tensor that it is.

use std::ops::{Range, RangeInclusive};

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
        let first = self.source.rows.start;
        let rows = first + units.start * unit..first + units.end * unit;
        Self { source: Source { rows, ..self.source.clone() }, ..self.clone() }
    }

    /// Of the shards whose products are summed, only the first has the bias.
    pub(crate) fn columns(&self, units: &Range<u32>, unit: u32) -> Self {
        let columns = units.start * unit..units.end * unit;
        let bias = self.bias.clone().filter(|_| units.start == 0);
        Self { source: Source { columns, ..self.source.clone() }, experts: self.experts, bias }
    }

    pub(crate) fn height(&self) -> u32 {
        self.source.rows.len() as u32
    }

    /// The same as one matrix for each head, all of which every token uses.
    pub(crate) fn for_heads(self) -> Self {
        Self { source: Source { routed: false, ..self.source }, ..self }
    }

    pub(crate) fn with_bias(self, bias: Tensor) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// The fewest units of `unit` columns that are whole blocks.
    pub(crate) fn column_step(&self, unit: u32) -> u32 {
        let block = self.source.tensor.encoding().block_values() as u32;
        (1..=block).find(|count| (count * unit).is_multiple_of(block)).unwrap_or(block)
    }
}

pub(crate) struct Builder<'a> {
    file: &'a Gguf,
    pub(crate) params: &'a Params<'a>,
    pub(crate) options: &'a Options,
    /// The block's number; `None` in the input and the output.
    pub(crate) layer: Option<u32>,
    /// What the input stage gave to every block.
    pub(crate) side: Option<ValueId>,
    graph: Graph,
    shared_caches: Vec<Option<u32>>,
    sources: Vec<Source>,
    lanes: Vec<Option<usize>>,
    lane: Option<usize>,
}

impl<'a> Builder<'a> {
    pub(crate) fn new(
        file: &'a Gguf,
        params: &'a Params<'a>,
        options: &'a Options,
        layer: Option<u32>,
    ) -> Self {
        Self {
            file,
            params,
            options,
            layer,
            side: None,
            graph: Graph::new(),
            shared_caches: Vec::new(),
            sources: Vec::new(),
            lanes: Vec::new(),
            lane: None,
        }
    }

    pub(crate) fn finish(mut self, role: Role, results: impl IntoIterator<Item = ValueId>) -> Result<Stage> {
        // Some quantizers put a factor beside a weight. Leaving it out would give wrong text, and no error.
        let factors = self
            .sources
            .iter()
            .filter_map(|source| Some(format!("{}scale", source.tensor.name().strip_suffix("weight")?)));
        let unused =
            |name: &String| self.has(name) && self.sources.iter().all(|source| source.tensor.name() != name);
        if let Some(name) = factors.into_iter().find(unused) {
            return Err(Error::Feature(format!("the separate factor {name:?}")));
        }
        results.into_iter().try_for_each(|result| self.graph.output(result))?;
        Ok(Stage {
            role,
            graph: self.graph,
            sources: self.sources,
            lanes: self.lanes,
            shared_caches: self.shared_caches,
        })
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

    /// This block's value of a key that is given once, or for each layer.
    pub(crate) fn count(&self, key: &str, default: Option<u32>, range: RangeInclusive<u32>) -> Result<u32> {
        self.params.keys.of_layer(key, self.layer.unwrap_or(0), default, range)
    }

    pub(crate) fn tensor(&self, name: &str, expected: &[u32]) -> Result<Tensor> {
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
        let source = Source { tensor: self.tensor(name, shape)?, rows, columns, routed: false };
        self.declare(source, if multiplied { Weight::matrix } else { Weight::table })
    }

    /// The values `columns` of a vector of `len`, if the file has it.
    pub(crate) fn optional_vector(
        &mut self,
        name: &str,
        len: u32,
        columns: Range<u32>,
    ) -> Result<Option<WeightId>> {
        let tensor = self.has(name).then(|| self.tensor(name, &[len])).transpose()?;
        tensor
            .map(|tensor| self.declare(Source { tensor, rows: 0..1, columns, routed: false }, Weight::table))
            .transpose()
    }

    /// The matrix `stem`, with its bias if the file has one; or one matrix for each of `experts`.
    pub(crate) fn matrix(&self, stem: &str, columns: u32, rows: u32, experts: u32) -> Result<Matrix> {
        let shape = &[columns, rows, experts][..if experts == 0 { 2 } else { 3 }];
        let source = Source {
            tensor: self.tensor(&self.name(stem, "weight"), shape)?,
            rows: 0..rows,
            columns: 0..columns,
            routed: experts > 0,
        };
        let bias = Some(self.name(stem, "bias")).filter(|name| self.has(name));
        let bias = bias.map(|name| self.tensor(&name, &shape[1..])).transpose()?;
        Ok(Matrix { source, experts, bias })
    }

    /// Matrices with these names and heights. If the first is absent, they lie one under another in `fused`.
    pub(crate) fn matrices<const N: usize>(
        &self,
        fused: &str,
        parts: [(&str, u32); N],
        columns: u32,
        experts: u32,
    ) -> Result<[Matrix; N]> {
        let has = |stem: &str| self.has(&self.name(stem, "weight"));
        let height = parts.iter().map(|(_, rows)| rows).sum();
        let whole = (!has(parts[0].0) && has(fused))
            .then(|| self.matrix(fused, columns, height, experts))
            .transpose()?;
        let mut matrices: Vec<Matrix> = Vec::new();
        for (stem, rows) in parts {
            let first = matrices.iter().map(Matrix::height).sum();
            matrices.push(match &whole {
                Some(whole) => whole.rows(&(first..first + rows), 1),
                None => self.matrix(stem, columns, rows, experts)?,
            });
        }
        Ok(std::array::from_fn(|index| matrices[index].clone()))
    }

    fn bias(&mut self, matrix: &Matrix) -> Result<Option<WeightId>> {
        let (rows, columns) = (0..matrix.experts.max(1), matrix.source.rows.clone());
        matrix
            .bias
            .clone()
            .map(|tensor| self.declare(Source { tensor, rows, columns, routed: false }, Weight::table))
            .transpose()
    }

    pub(crate) fn multiply(&mut self, x: ValueId, matrix: Matrix, scale: f32) -> Result<ValueId> {
        let (bias, weight) = (self.bias(&matrix)?, self.declare(matrix.source, Weight::matrix)?);
        self.op(Op::MatMul { x, weight, scale, bias })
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
        let (bias, weight) = (self.bias(&matrix)?, self.declare(matrix.source, routed)?);
        self.op(Op::ExpertMatMul { x, choices, weight, bias })
    }

    pub(crate) fn state(&mut self, rows: u32, width: u32) -> Result<CacheId> {
        self.shared_caches.push(None);
        Ok(self.graph.cache(Cache::state(rows, width))?)
    }

    /// `shared` is the cache's id, if other blocks use it too.
    pub(crate) fn paged_cache(&mut self, cache: Cache, shared: Option<u32>) -> Result<CacheId> {
        self.shared_caches.push(shared);
        self.graph.cache(cache).map_err(Error::CacheType)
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

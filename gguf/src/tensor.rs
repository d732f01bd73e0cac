//! Rows of the tensor table.

use std::ops::Range;
use std::sync::Arc;

use crate::{Encoding, Error, limits};

/// A tensor's name, shape and encoding, with a size that is known to be whole blocks and not to overflow.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorSpec {
    pub(crate) name: Arc<str>,
    /// The first `rank` count, and the rest are 0.
    dimensions: [u64; limits::DIMENSIONS as usize],
    rank: u8,
    encoding: Encoding,
    bytes: u64,
}

impl TensorSpec {
    /// Checks and sizes a tensor. `shape` is in GGUF's order: the length of a row comes first.
    pub fn new(name: impl Into<String>, shape: &[u64], encoding: Encoding) -> Result<Self, Error> {
        let name = name.into();
        Error::check_limit("bytes in a name", name.len() as u64, limits::NAME_BYTES)?;
        Error::check_limit("dimensions in a tensor", shape.len() as u64, limits::DIMENSIONS)?;
        let row = shape.first().copied().unwrap_or(1);
        let block = encoding.block_values() as u64;
        if !row.is_multiple_of(block) {
            return Err(Error::Malformed(format!(
                "tensor {name:?} has rows of {row} values, which are not whole {encoding} blocks of {block}"
            )));
        }
        let values = shape.iter().try_fold(1u64, |product, &n| product.checked_mul(n));
        match values.and_then(|values| encoding.bytes_for(values)) {
            Some(bytes) => {
                let dimensions = std::array::from_fn(|index| shape.get(index).copied().unwrap_or(0));
                Ok(Self { name: name.into(), dimensions, rank: shape.len() as u8, encoding, bytes })
            }
            None => Err(Error::Malformed(format!("tensor {name:?} has the impossible shape {shape:?}"))),
        }
    }

    /// The tensor's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The dimensions, starting with the length of a row.
    pub fn shape(&self) -> &[u64] {
        &self.dimensions[..self.rank.into()]
    }

    /// How the values are stored.
    pub fn encoding(&self) -> Encoding {
        self.encoding
    }

    /// The number of values.
    pub fn values(&self) -> u64 {
        self.shape().iter().product()
    }

    /// The size of the data, without padding.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

/// A tensor and its place in a file. It dereferences to its [`TensorSpec`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    pub(crate) spec: TensorSpec,
    pub(crate) shard: usize,
    pub(crate) offset: u64,
    /// Where each matrix starts, if the file has them as tensors of their own.
    pub(crate) scattered: Option<Arc<[u64]>>,
}

impl Tensor {
    /// The index of the shard that holds the data.
    pub fn shard(&self) -> usize {
        self.shard
    }

    /// The data's bytes, counted from the start of that shard. They are known to lie inside it. Unless the tensor
    /// [is contiguous](Self::is_contiguous), other data lies among them.
    pub fn range(&self) -> Range<u64> {
        let Some(starts) = &self.scattered else { return self.offset..self.offset + self.spec.bytes };
        self.offset..starts.iter().max().unwrap_or(&self.offset) + self.matrix_bytes()
    }

    /// False for a stack of experts that the file has as one tensor each.
    pub fn is_contiguous(&self) -> bool {
        self.scattered.is_none()
    }

    /// Where one of its matrices starts, such as an expert's.
    pub fn matrix_start(&self, index: u32) -> u64 {
        let own = self.scattered.as_ref().and_then(|starts| starts.get(index as usize).copied());
        own.unwrap_or_else(|| self.offset + u64::from(index) * self.matrix_bytes())
    }

    fn matrix_bytes(&self) -> u64 {
        self.spec.bytes.checked_div(self.shape().iter().skip(2).product()).unwrap_or(0)
    }

    /// `matrices` as one tensor, if they are alike and in one shard.
    pub(crate) fn stack(name: String, matrices: &[&Self]) -> Option<Self> {
        let first = matrices.first()?;
        let &[columns, rows] = first.shape() else { return None };
        let is_alike = |own: &&Self| {
            (own.shape(), own.encoding(), own.shard) == (first.shape(), first.encoding(), first.shard)
        };
        let spec = TensorSpec::new(name, &[columns, rows, matrices.len() as u64], first.encoding()).ok()?;
        let starts: Arc<[u64]> = matrices.iter().map(|own| own.offset).collect();
        let offset = *starts.iter().min()?;
        matrices.iter().all(is_alike).then_some(Self {
            spec,
            shard: first.shard,
            offset,
            scattered: Some(starts),
        })
    }

    /// The same data in another shape, if that has as many values and its rows are whole blocks.
    pub fn reshaped(&self, shape: &[u64]) -> Option<Self> {
        let spec = TensorSpec::new(self.name(), shape, self.encoding()).ok()?;
        (spec.bytes == self.spec.bytes && self.is_contiguous()).then(|| Self { spec, ..self.clone() })
    }
}

impl std::ops::Deref for Tensor {
    type Target = TensorSpec;

    fn deref(&self) -> &TensorSpec {
        &self.spec
    }
}

//! The indexer of sparse attention: small heads that score the past from a cache of their own, and choose its best part.

use plimsoll_backend_api::graph::{Cache, CacheId, MAX_SELECTED, Op, ValueId};
use plimsoll_gguf::Encoding;

use crate::builder::Builder;
use crate::params::{MOST_HEADS, Params};
use crate::rope::Rope;
use crate::{Derived, Result, Side};

/// The positions that sparse attention reads for each token.
#[derive(Clone, Copy)]
pub(crate) struct Selection {
    /// The numbers of whole blocks.
    pub(crate) blocks: ValueId,
    /// The positions in a block.
    pub(crate) block: u32,
    /// Whether it also reads the positions after the last whole block.
    pub(crate) tail: bool,
}

impl Selection {
    /// `attention` over these positions alone, where it is plain causal attention.
    pub(crate) fn restrict(self, attention: Op) -> Result<Op> {
        let Self { blocks: selection, block, tail } = self;
        match attention {
            Op::Attention {
                q,
                k,
                v,
                keys,
                values,
                value_size,
                scale,
                window: None,
                sinks: None,
                ahead: None,
            } => Ok(Op::SparseAttention { q, k, v, keys, values, value_size, scale, selection, block, tail }),
            _ => Err(crate::Error::Feature("sparse attention with a window, sinks or no causal mask".into())),
        }
    }
}

/// The shape of a model's indexers.
#[derive(Clone, Copy)]
pub(crate) struct Indexer {
    pub(crate) heads: u32,
    pub(crate) size: u32,
    /// How many entries they choose.
    pub(crate) count: u32,
}

impl Indexer {
    /// The positions for each entry, as `key` gives them. They must divide a page.
    pub(crate) fn stride(params: &Params<'_>, key: &str, stride: u32) -> Result<u32> {
        let fits = stride == 0 || stride.is_power_of_two();
        fits.then_some(stride).ok_or_else(|| params.keys.wrong(key, stride, "a power of two".into()))
    }

    /// The model's top-k counts `block` for each entry.
    pub(crate) fn read(b: &Builder<'_>, block: u32) -> Result<Self> {
        const TOP_K: &str = "attention.indexer.top_k";
        let keys = b.params.keys;
        let top_k = keys.get(TOP_K, None, 1..=MAX_SELECTED * block)?;
        if !top_k.is_multiple_of(block) {
            return Err(keys.wrong(TOP_K, top_k, format!("a multiple of {block}")));
        }
        Ok(Self {
            heads: keys.get("attention.indexer.head_count", None, 1..=MOST_HEADS)?,
            size: keys.get("attention.indexer.key_length", None, 2..=MOST_HEADS)?,
            count: top_k / block,
        })
    }

    /// A cache of one key for every `stride` positions. It is never quantized: it is small, and a wrong choice costs more
    /// than a rounded score does.
    pub(crate) fn cache(&self, b: &mut Builder<'_>, stride: u32, shared: Option<u8>) -> Result<CacheId> {
        let encoding = if b.options.keys == Encoding::F32 { Encoding::F32 } else { Encoding::F16 };
        b.paged_cache(Cache::compressed(0, encoding, self.size, stride), shared)
    }

    /// DeepSeek's lightning indexer has queries from attention's low-rank ones, and weights for its heads from the
    /// sublayer's input.
    pub(crate) fn queries(
        &self,
        b: &mut Builder<'_>,
        x: ValueId,
        low: ValueId,
    ) -> Result<(ValueId, Option<ValueId>)> {
        Ok((
            b.linear(low, "indexer.attn_q_b", self.heads * self.size)?,
            Some(b.linear(x, "indexer.proj", self.heads)?),
        ))
    }

    /// Stores `k`, and chooses the best entries.
    pub(crate) fn op(&self, (q, weights): (ValueId, Option<ValueId>), k: ValueId, keys: CacheId) -> Op {
        Op::Index {
            q,
            weights,
            k,
            keys,
            count: self.count,
            block: None,
            candidates: None,
            candidate_block: 1,
        }
    }
}

/// RoPE for rows that each stand for a block of `stride` positions and are made at its end. They take its first position.
pub(crate) fn at_block_start(b: &mut Builder<'_>, x: ValueId, rope: &Rope, stride: u32) -> Result<ValueId> {
    let Rope { frequencies, magnitude } = rope.clone();
    let pairs = frequencies.len() as u32;
    let derived = || b.derived(Side::BlockPositions(stride), pairs, Derived::BlockPositions { stride });
    let positions = (stride > 1).then(derived).transpose()?;
    let head_size = b.shape(x).width;
    b.op(Op::Rope {
        x,
        head_size,
        frequencies,
        halves: b.params.rope_neox,
        factors: None,
        magnitude,
        positions,
    })
}

//! DeepSeek V4's attention: many heads over one KV head whose key is its value, for a short window and for compressed
//! entries of the whole past. Tensor parallelism does not split it.
//!
//! The last dimensions of a head are rotary. Values are rotated with their keys, so the result is rotated back.

use plimsoll_backend_api::graph::{Cache, MAX_DIMENSION, Op, ValueId};

use super::{at_block_start, low_rank_queries, rms_norm_groups};
use crate::builder::Builder;
use crate::params::{MOST_HEADS, Params};
use crate::rope::Rope;
use crate::{Error, Result};

/// Pools blocks of tokens into entries.
pub(crate) struct Compressor {
    pub(crate) stride: u32,
    /// Whether an entry also pools the block before its own.
    pub(crate) overlap: bool,
}

impl Compressor {
    /// Pools `x` by `gates`, with the position biases `biases` if there are any. Without gates it takes the mean.
    pub(crate) fn pool(
        &self,
        b: &mut Builder<'_>,
        x: ValueId,
        gates: Option<ValueId>,
        biases: Option<&str>,
    ) -> Result<ValueId> {
        let Self { stride, overlap } = *self;
        let width = b.shape(x).width;
        let biases = biases.map(|stem| b.floats(&b.name(stem, "weight"), [width, stride])).transpose()?;
        let state = b.state(stride << u32::from(overlap), width << u32::from(gates.is_some()))?;
        b.op(Op::Compress { x, gates, biases, state, stride, overlap })
    }

    /// Normed entries of `size` values, by the tensors whose names start with `stem`.
    pub(crate) fn entries(&self, b: &mut Builder<'_>, x: ValueId, stem: &str, size: u32) -> Result<ValueId> {
        let width = size << u32::from(self.overlap);
        let mut pooled = b.linear(x, &format!("{stem}_kv"), width)?;
        if self.stride > 1 {
            let gates = b.linear(x, &format!("{stem}_gate"), width)?;
            let biases = Some(format!("{stem}_ape")).filter(|stem| b.has(&b.name(stem, "weight")));
            pooled = self.pool(b, pooled, Some(gates), biases.as_deref())?;
        }
        rms_norm_groups(b, pooled, &format!("{stem}_norm"), size)
    }
}

/// One block's attention, up to the point where it needs its entries.
pub(crate) struct CompressedAttention {
    /// The positions for each entry; 0 in a block that has only the window.
    pub(crate) stride: u32,
    /// The low-rank queries.
    pub(crate) low: ValueId,
    q: ValueId,
    k: ValueId,
    rope: Rope,
}

impl CompressedAttention {
    /// The stride of block `layer`.
    pub(crate) fn stride(params: &Params<'_>, layer: u32) -> Result<u32> {
        params.keys.of_layer("attention.compress_ratios", layer, None, 0..=MOST_HEADS)
    }

    /// With `norms_heads`, each query head has an RMSNorm without gains.
    pub(crate) fn start(b: &mut Builder<'_>, x: ValueId, norms_heads: bool) -> Result<Self> {
        let Params { keys, key_size: size, epsilon, .. } = *b.params;
        let heads = b.count("attention.head_count", None, 1..=MOST_HEADS)?;
        let stride = Self::stride(b.params, b.layer.unwrap_or(0))?;
        // Only the blocks that see the whole past have their RoPE scaled, and YaRN's gain is left out.
        let far = keys.get("attention.compress_rope_freq_base", None, 1.0..=1e12)?;
        let mut rope = Rope { magnitude: 1.0, ..Rope::read(keys, size, Some(far))? };
        if stride == 0 {
            let base = keys.factor("rope.freq_base")?.unwrap_or(10_000.0);
            rope = Rope::plain(2 * rope.frequencies.len() as u32, base);
        }
        let low = low_rank_queries(b, x)?;
        let k = b.linear(x, "attn_kv", size)?;
        let mut q = b.linear(low, "attn_q_b", heads * size)?;
        if norms_heads {
            q = b.op(Op::RmsNorm { x: q, group: size, gains: None, epsilon })?;
        }
        let k = rms_norm_groups(b, k, "attn_kv_a_norm", size)?;
        let own = Self { stride, low, q, k, rope };
        Ok(Self { q: own.rotate(b, q, size)?, k: own.rotate(b, k, size)?, ..own })
    }

    /// RoPE on the end of each head.
    pub(crate) fn rotate(&self, b: &mut Builder<'_>, x: ValueId, head_size: u32) -> Result<ValueId> {
        self.rotate_by(b, x, head_size, 1.0)
    }

    /// Pairs with a frequency of 0 stay as they are, which spares cutting the heads up.
    fn rotate_by(&self, b: &mut Builder<'_>, x: ValueId, head_size: u32, sign: f32) -> Result<ValueId> {
        let mut frequencies = vec![0.0; self.unrotated(head_size)? as usize / 2];
        frequencies.extend(self.rope.frequencies.iter().map(|frequency| sign * frequency));
        b.op(Op::Rope {
            x,
            head_size,
            frequencies,
            halves: false,
            factors: None,
            magnitude: 1.0,
            positions: None,
        })
    }

    fn unrotated(&self, head_size: u32) -> Result<u32> {
        let rotary = 2 * self.rope.frequencies.len() as u32;
        let rest = head_size.checked_sub(rotary).filter(|rest| rest.is_multiple_of(2));
        rest.ok_or_else(|| {
            Error::Feature(format!("RoPE on the last {rotary} of a head's {head_size} dimensions"))
        })
    }

    /// RoPE on the end of each entry.
    pub(crate) fn rotate_entries(&self, b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
        let size = b.shape(x).width;
        let rest = self.unrotated(size)?;
        let end = b.columns(x, rest..size)?;
        let end = at_block_start(b, end, &self.rope, self.stride)?;
        if rest == 0 {
            return Ok(end);
        }
        let start = b.columns(x, 0..rest)?;
        b.op(Op::Join { a: start, b: end, groups: 1 })
    }

    /// Attends to the window and to `compressed`, and projects the result in groups of heads. `shared` is the id of the
    /// entries' cache, if other blocks use it too.
    pub(crate) fn finish(
        self,
        b: &mut Builder<'_>,
        compressed: Option<ValueId>,
        selection: Option<ValueId>,
        shared: Option<u8>,
    ) -> Result<ValueId> {
        let Params { keys: stated, width, key_size: size, attention_scale: scale, .. } = *b.params;
        let Self { stride, q, k, .. } = self;
        let all = b.shape(q).width;
        let window = stated.get("attention.sliding_window", None, 1..=u32::MAX)?;
        let sinks = Some(b.floats(&b.name("attn_sinks", "weight"), [all / size, 1])?);
        let keys = b.paged_cache(Cache::paged(1, b.options.keys, 1, size), None)?;
        let op = match compressed {
            Some(compressed) => {
                let entries = b.paged_cache(Cache::compressed(0, b.options.keys, size, stride), shared)?;
                Op::CompressedAttention { q, k, keys, window, compressed, entries, selection, scale, sinks }
            }
            None => {
                let window = Some(window);
                Op::Attention {
                    q,
                    k,
                    v: None,
                    keys,
                    values: None,
                    value_size: size,
                    scale,
                    window,
                    sinks,
                    ahead: None,
                }
            }
        };
        let heads = b.op(op)?;
        let heads = self.rotate_by(b, heads, size, -1.0)?;
        let groups = stated.get("attention.output_group_count", None, 1..=all / size)?;
        let rank = stated.get("attention.output_lora_rank", None, 1..=MAX_DIMENSION)?;
        let each = b.op(Op::Heads { count: groups })?;
        let low = b.project(heads, b.grouped("attn_output_a", all / groups, rank, groups)?, Some(each))?;
        b.linear(low, "attn_output_b", width)
    }
}

//! What all the attention ops have in common.

use super::{CacheId, Graph, Op, ValueId};

/// The operands that every attention op has, as [`Op::Attention`] names them.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Attending {
    /// The queries.
    pub q: ValueId,
    /// The new keys.
    pub k: ValueId,
    /// The new values, unless the keys serve as those.
    pub v: Option<ValueId>,
    /// The keys so far.
    pub keys: CacheId,
    /// The values so far.
    pub values: Option<CacheId>,
    /// The width of each head of the result.
    pub value_size: u32,
    /// Multiplies the scores.
    pub scale: f32,
    /// The sliding window over those caches.
    pub window: Option<u32>,
}

impl Graph {
    /// The common operands of one of its ops, if that is attention of any kind.
    pub fn attending(&self, op: &Op) -> Option<Attending> {
        Some(match *op {
            Op::Attention { q, k, v, keys, values, value_size, scale, window, .. } => {
                Attending { q, k, v, keys, values, value_size, scale, window }
            }
            Op::SparseAttention { q, k, v, keys, values, value_size, scale, .. } => {
                Attending { q, k, v, keys, values, value_size, scale, window: None }
            }
            Op::CompressedAttention { q, k, keys, window, scale, .. } => {
                let value_size = self[keys].width;
                Attending { q, k, v: None, keys, values: None, value_size, scale, window: Some(window) }
            }
            Op::BiasedAttention { q, k, v, keys, values, scale, window, .. } => {
                let value_size = self[values].width;
                Attending { q, k, v: Some(v), keys, values: Some(values), value_size, scale, window }
            }
            _ => return None,
        })
    }

    /// The sliding window within which `op` reads one of its caches; `None` if it may read every position.
    pub fn window(&self, op: &Op, cache: CacheId) -> Option<u32> {
        self.attending(op).filter(|own| own.keys == cache || own.values == Some(cache))?.window
    }
}

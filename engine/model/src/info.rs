//! Answers questions about a model: its task, its trained context, its layers, its experts and its caches.

use std::collections::HashSet;

use plimsoll_gguf::{Gguf, Header, Tensor, Value};
use plimsoll_placement::Role;

use crate::{Model, Options, architectures, describe, pooling, unread};

/// What a model does with a text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Task {
    /// It predicts the next token, and keeps the past in a KV cache or in recurrent state.
    Causal,
    /// It reads its whole input at once with bidirectional attention, and gives embeddings or scores.
    Encoder,
    /// It reads its whole text at each step, and predicts many tokens at once.
    Diffusion,
}

impl Task {
    /// The task of the model in `file`; `None` if its architecture cannot be run. No graph is built for this.
    pub fn of(file: &Gguf) -> Option<Self> {
        let (name, architecture) = architectures::find(architecture_name(file.header()))?;
        Some(architecture.task.as_stated(file.header(), name))
    }

    /// A file can turn a causal architecture's mask off.
    pub(crate) fn as_stated(self, header: &Header, architecture: &str) -> Self {
        match (self, header.get(&format!("{architecture}.attention.causal"))) {
            (Self::Causal, Ok(Some(false))) => {
                let has_diffusion_keys = header.metadata().any(|(key, _)| key.starts_with("diffusion."));
                if has_diffusion_keys { Self::Diffusion } else { Self::Encoder }
            }
            _ => self,
        }
    }
}

/// One cache that lasts from step to step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheShape {
    /// The keys or the values of each token. MLA has one such cache for both, with one head.
    Kv {
        /// The KV heads.
        heads: u32,
        /// The values in each.
        head_size: u32,
        /// The sliding window, in an SWA layer.
        window: Option<u32>,
    },
    /// One head for every few tokens: the keys of an indexer, or compressed KV.
    Compressed {
        /// The values in it.
        head_size: u32,
        /// The tokens for each.
        stride: u32,
    },
    /// Recurrent state.
    Recurrent {
        /// The `f32` values for each sequence.
        values: u32,
    },
}

/// The facts about a model that do not depend on how it is loaded.
///
/// Any file has them. A figure that its header lacks, or gives in the wrong type, is 0.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ModelInfo {
    /// The value of `general.architecture`; empty unless that is a short name that is safe to print.
    pub architecture: String,
    /// What it does. For an architecture that cannot be run, this is only what its keys say.
    pub task: Task,
    /// The context that it was trained for.
    pub trained_context: u32,
    /// The longest input that its authors use: the trained context, unless the file states a shorter `max_seq_length`.
    pub usual_input: u32,
    /// Whether it has an embedding for each position, and so can take no more than its trained context.
    pub has_learned_positions: bool,
    /// Whether it scores a query and a document, and gives no embeddings.
    pub is_reranker: bool,
    /// Its blocks, or layers, the MTP blocks included.
    pub blocks: u32,
    /// Those of them that are MTP blocks, which come last.
    pub mtp_blocks: u32,
    /// Those of them that have routed experts.
    pub moe_blocks: u32,
    /// The routed experts in an MoE block.
    pub experts: u32,
    /// The router's top-k, or the largest if it differs by layer.
    pub experts_used: u32,
    /// The caches of each block but the MTP blocks; `None` if the model cannot be run. A shared KV layer has none.
    pub caches: Option<Vec<Vec<CacheShape>>>,
}

impl ModelInfo {
    /// Reads the header of `file`.
    pub fn read(file: &Gguf) -> Self {
        Self::new(file, describe(file, &Options::default()).ok().as_ref())
    }

    /// The same, for a caller that has already described `file` as `model`, without tensor parallelism.
    pub fn of(file: &Gguf, model: &Model) -> Self {
        Self::new(file, Some(model))
    }

    fn new(file: &Gguf, model: Option<&Model>) -> Self {
        let header = file.header();
        let name = architecture_name(header);
        let number = |key: &str| header.get(&format!("{name}.{key}")).ok().flatten().unwrap_or(0);
        let is_experts =
            |tensor: &&Tensor| tensor.shape().len() == 3 && tensor.name().ends_with("exps.weight");
        let experts = file.tensors().iter().filter(is_experts);
        let moe_blocks: HashSet<u32> =
            experts.filter_map(|tensor| Some(unread::in_block(tensor.name())?.0)).collect();
        let trained_context: u32 = number("context_length");
        Self {
            architecture: name.into(),
            task: Task::of(file).unwrap_or_else(|| Task::Causal.as_stated(header, name)),
            trained_context,
            usual_input: match number("max_seq_length") {
                0 => trained_context,
                stated => stated.min(trained_context),
            },
            has_learned_positions: file.tensor(architectures::POSITIONS).is_some(),
            is_reranker: pooling::is_reranker(file),
            blocks: number("block_count"),
            // Some files state MTP blocks that they neither have nor count.
            mtp_blocks: model.map_or(number("nextn_predict_layers"), |model| {
                number("block_count").saturating_sub(model.stages.len() as u32 - 2)
            }),
            moe_blocks: moe_blocks.len() as u32,
            experts: number("expert_count"),
            experts_used: match header.get(&format!("{name}.expert_used_count")) {
                Ok(Some(Value::Array(each))) => each.iter().filter_map(Value::to).max().unwrap_or(0),
                _ => number("expert_used_count"),
            },
            caches: model.map(caches),
        }
    }

    /// Whether it has SWA layers or recurrent state, so that a sequence can go back only to a checkpoint.
    pub fn needs_checkpoints(&self) -> bool {
        self.caches.iter().flatten().flatten().any(|cache| {
            !matches!(cache, CacheShape::Kv { window: None, .. } | CacheShape::Compressed { .. })
        })
    }
}

fn architecture_name(header: &Header) -> &str {
    let name: Option<&str> = header.get("general.architecture").ok().flatten();
    name.filter(|name| name.len() <= 64 && !name.contains(char::is_control)).unwrap_or_default()
}

fn caches(model: &Model) -> Vec<Vec<CacheShape>> {
    let mut shared_ids = HashSet::new();
    let blocks = model.stages.iter().filter(|stage| stage.role == Role::Block);
    let each = blocks.map(|block| {
        let caches = block.graph.caches().iter().zip(&block.shared_caches);
        let own = caches.filter(|(_, shared)| shared.is_none_or(|id| shared_ids.insert(id)));
        let shapes = own.filter_map(|(cache, _)| match cache.pool.map(|pool| model.pools[pool as usize]) {
            Some(pool) if pool.transient => None,
            Some(pool) => Some(match cache.stride {
                Some(stride) => CacheShape::Compressed { head_size: cache.width, stride },
                None => CacheShape::Kv { heads: cache.heads, head_size: cache.width, window: pool.window },
            }),
            None => Some(CacheShape::Recurrent { values: cache.heads * cache.width }),
        });
        shapes.collect()
    });
    each.collect()
}

//! The table of architectures. Each supplies its task, its input, its blocks and its head.

mod bert;
mod deepseek2;
mod deepseek4;
mod deepseek41;
mod diffusion;
mod gemma2;
mod gemma3;
mod gemma4;
mod glm4_moe;
mod glm5;
mod gpt_oss;
mod granite_hybrid;
mod inkling2;
mod lfm2;
mod llama;
mod minimax_m2;
mod mistral3;
mod muse_glimmer;
mod nemotron_h;
mod qwen;
mod qwen35;
mod qwen3_next;
mod qwen4;
mod smollm3;

use plimsoll_backend_api::graph::ValueId;

pub(crate) use bert::POSITIONS;
pub use diffusion::{Canvas, Diffusion};

use crate::blocks::{decoder_block, decoder_head, token_embeddings};
use crate::builder::Builder;
use crate::params::Params;
use crate::{Block, Output, Result, Task, unread};

/// What the output stage gives.
pub(crate) type Outputs = Vec<(Output, ValueId)>;

/// All that sets one family of models apart. Most change a few fields of [`DECODER`].
pub(crate) struct Architecture {
    /// Only a causal one keeps a KV cache.
    pub(crate) task: Task,
    /// The key that has its norms' epsilon.
    pub(crate) epsilon_key: &'static str,
    /// Sets the hyperparameters that its files leave unstated, and reads its own keys.
    pub(crate) configure: fn(&mut Params<'_>) -> Result<()>,
    /// From token ids to the hidden states that the first block takes.
    pub(crate) input: fn(&mut Builder<'_>) -> Result<ValueId>,
    /// The block whose number the builder has.
    pub(crate) block: Block,
    /// From the last block's hidden states to logits, final hidden states, or both.
    pub(crate) head: fn(&mut Builder<'_>, ValueId) -> Result<Outputs>,
    /// The block inside its MTP module, if that is known.
    pub(crate) mtp_block: Option<Block>,
    /// Whether a tensor that no graph uses is meant to be left out.
    pub(crate) is_spare: fn(&Params<'_>, &str) -> bool,
}

/// A pre-norm transformer decoder with RMSNorm, GQA, NeoX-style RoPE and a SwiGLU FFN or MoE.
pub(crate) const DECODER: Architecture = Architecture {
    task: Task::Causal,
    epsilon_key: "attention.layer_norm_rms_epsilon",
    configure: |_| Ok(()),
    input: token_embeddings,
    block: decoder_block,
    head: decoder_head,
    mtp_block: None,
    is_spare: unread::is_spare,
};

/// By the value of `general.architecture`.
pub(crate) const ARCHITECTURES: &[(&str, Architecture)] = &[
    ("bert", bert::BERT),
    ("deepseek2", deepseek2::DEEPSEEK2),
    ("deepseek4", deepseek4::DEEPSEEK4),
    ("deepseek41", deepseek41::DEEPSEEK41),
    ("diffusion-gemma", diffusion::DIFFUSION_GEMMA),
    ("dream", diffusion::DREAM),
    ("gemma-embedding", gemma3::GEMMA_EMBEDDING),
    ("gemma2", gemma2::GEMMA2),
    ("gemma3", gemma3::GEMMA3),
    ("gemma4", gemma4::GEMMA4),
    ("glm-dsa", glm5::GLM_DSA),
    ("glm4moe", glm4_moe::GLM4_MOE),
    ("glm5-next", glm5::GLM5_NEXT),
    ("glm5next", glm5::GLM5_NEXT),
    ("gpt-oss", gpt_oss::GPT_OSS),
    ("granite", llama::GRANITE),
    ("granitehybrid", granite_hybrid::GRANITE_HYBRID),
    ("granitemoe", llama::GRANITE),
    ("inkling2", inkling2::INKLING2),
    ("lfm2", lfm2::LFM2),
    ("lfm2moe", lfm2::LFM2),
    ("llada", diffusion::LLADA),
    ("llada-moe", diffusion::LLADA_MOE),
    ("llama", llama::LLAMA),
    ("minimax-m2", minimax_m2::MINIMAX_M2),
    ("mistral3", mistral3::MISTRAL3),
    ("modern-bert", bert::MODERN_BERT),
    ("muse-glimmer", muse_glimmer::MUSE_GLIMMER),
    ("nemotron_h", nemotron_h::NEMOTRON_H),
    ("nemotron_h_moe", nemotron_h::NEMOTRON_H),
    ("nomic-bert", bert::NOMIC_BERT),
    ("phi3", llama::PHI3),
    ("qwen2", qwen::QWEN2),
    ("qwen2vl", qwen::QWEN2),
    ("qwen3", qwen::QWEN3),
    ("qwen35", qwen35::QWEN35),
    ("qwen35moe", qwen35::QWEN35),
    ("qwen3moe", qwen::QWEN3),
    ("qwen3next", qwen3_next::QWEN3_NEXT),
    ("qwen3vl", qwen::QWEN3),
    ("qwen3vlmoe", qwen::QWEN3),
    ("qwen4exp", qwen4::QWEN4),
    ("rnd1", diffusion::DREAM),
    ("smollm3", smollm3::SMOLLM3),
];

/// The table's row for `name`.
pub(crate) fn find(name: &str) -> Option<&'static (&'static str, Architecture)> {
    ARCHITECTURES.iter().find(|(known, _)| *known == name)
}

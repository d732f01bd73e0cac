//! The table of architectures. Each changes some hyperparameters, and names the function that builds its blocks.

mod deepseek2;
mod diffusion;
mod gemma3;
mod gemma4;
mod glm4_moe;
mod gpt_oss;
mod lfm2;
mod llama;
mod qwen35;

pub use diffusion::{Canvas, Diffusion};

use crate::blocks::transformer;
use crate::params::Params;
use crate::{Block, Result};

type Tune = fn(&mut Params<'_>) -> Result<()>;

/// For the architectures that differ from one another only in their tensors and metadata.
const USUAL: Tune = |_| Ok(());

pub(crate) const ARCHITECTURES: &[(&str, Tune, Block)] = &[
    ("deepseek2", deepseek2::tune, deepseek2::block),
    ("diffusion-gemma", diffusion::tune_gemma, diffusion::gemma_block),
    ("dream", diffusion::tune_dream, transformer),
    ("gemma3", gemma3::tune, gemma3::block),
    ("gemma4", gemma4::tune, gemma4::block),
    ("glm4moe", glm4_moe::tune, transformer),
    ("gpt-oss", gpt_oss::tune, transformer),
    ("granite", llama::tune_granite, transformer),
    ("granitemoe", llama::tune_granite, transformer),
    ("lfm2", lfm2::tune, lfm2::block),
    ("llada", diffusion::tune_llada, transformer),
    ("llada-moe", diffusion::tune_llada_moe, transformer),
    ("llama", llama::tune, transformer),
    ("mistral3", llama::tune_mistral3, transformer),
    ("phi3", |params| params.read_uniform_window(), transformer),
    ("qwen2", USUAL, transformer),
    ("qwen3", USUAL, transformer),
    ("qwen35", qwen35::tune, qwen35::block),
    ("qwen35moe", qwen35::tune, qwen35::block),
    ("qwen3moe", USUAL, transformer),
    ("qwen3vl", USUAL, transformer),
    ("qwen3vlmoe", USUAL, transformer),
    ("rnd1", diffusion::tune_dream, transformer),
];

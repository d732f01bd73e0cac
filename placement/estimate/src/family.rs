//! What is true of an architecture though its files need not say so. Any other is taken at its header's word.

/// What a model does with its last hidden state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Task {
    /// It predicts the next token, and keeps the past in caches.
    #[default]
    Causal,
    /// It reads all of its input at once, and has no logits unless it has an LM head.
    Encoder,
    /// It reads all of its input at each step, and predicts every position.
    Diffusion,
}

/// Defaults for absent keys.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Family {
    pub(crate) task: Task,
    /// One layer in this many has full attention, and the others have sliding window attention (SWA).
    pub(crate) period: Option<u64>,
    /// Whether that layer comes first in its period, and not last.
    pub(crate) full_first: bool,
    /// The sliding window.
    pub(crate) window: Option<u64>,
    /// One layer in this many attends, and the others are recurrent.
    pub(crate) interval: Option<u64>,
    /// The layers from this one on are shared KV layers, which read the caches of earlier ones.
    pub(crate) first_shared_kv_layer: Option<usize>,
    /// Whether it has DeepSeek V4's attention, where each key is its value and compressed entries join the window. Its
    /// files count an MTP block only if they have it.
    pub(crate) compresses: bool,
}

impl Family {
    pub(crate) fn of(architecture: &str) -> Self {
        let plain = Self::default();
        let windowed = |period, window| Self { period: Some(period), window, ..plain };
        match architecture {
            "bert" | "eurobert" | "gemma-embedding" | "jina-bert-v2" | "jina-bert-v3" | "modern-bert"
            | "neo-bert" | "nomic-bert" | "nomic-bert-moe" | "t5encoder" | "wavtokenizer-dec" => {
                Self { task: Task::Encoder, ..plain }
            }
            "diffusion-gemma" | "diffusion_gemma" | "dream" | "llada" | "llada-moe" | "rnd1" => {
                Self { task: Task::Diffusion, ..plain }
            }
            "qwen35" | "qwen35moe" | "qwen3next" | "qwen4exp" => Self { interval: Some(4), ..plain },
            "gemma2" => windowed(2, Some(4096)),
            "deepseek4" | "deepseek41" => Self { compresses: true, ..windowed(0, None) },
            "gpt-oss" => windowed(2, None),
            "afmoe" | "cohere2" | "exaone-moe" | "exaone4" | "muse-glimmer" | "olmo2" => windowed(4, None),
            "llama4" => windowed(4, Some(8192)),
            "smallthinker" => Self { full_first: true, ..windowed(4, None) },
            "gemma3n" => Self { first_shared_kv_layer: Some(20), ..windowed(5, None) },
            "gemma3" => windowed(6, None),
            "plamo3" => windowed(8, None),
            _ => plain,
        }
    }
}

//! The choices that change a model's graphs.

use plimsoll_gguf::Encoding;

use crate::{Adapter, Side};

/// The choices that change a model's graphs.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Options {
    /// How keys are stored.
    pub keys: Encoding,
    /// How values are stored.
    pub values: Encoding,
    /// For tensor parallelism, each rank's share of the heads and of the FFN's columns. They sum to 1.
    pub tensor_split: Option<Vec<f64>>,
    /// The longest context that will be used, if that is less than the trained one. Within the original context,
    /// LongRoPE needs no [second set of factors](crate::LongRope).
    pub context: Option<u32>,
    /// Whether the output stage also gives [`Output::AllStates`](crate::Output::AllStates).
    pub all_states: bool,
    /// The sides that it gives for a [draft head](crate::head_features), as far as it has them.
    pub features: Vec<Side>,
    /// How it takes images.
    pub images: ImageOptions,
    /// The LoRA adapters to apply. [`Source::adapter`](crate::Source::adapter) is an index of this list.
    pub adapters: Vec<Adapter>,
}

/// What a language model does for a projector's tokens, beside taking their embeddings. The default is nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ImageOptions {
    /// Whether there is a projector. A model whose input stage goes on from the embeddings is then fed
    /// [`Side::ImageEmbeddings`](crate::Side::ImageEmbeddings) and [`Side::IsText`](crate::Side::IsText).
    pub has_projector: bool,
    /// M-RoPE: whether each rotary pair rotates by time (0), by the row (1) or by the column (2). Unless there are
    /// none, the model is fed [`Side::Positions`](crate::Side::Positions).
    pub mrope_axes: Vec<usize>,
    /// Whether an image's tokens all attend to one another. The model is then fed
    /// [`Side::Lookahead`](crate::Side::Lookahead).
    pub bidirectional: bool,
    /// Whether that holds in its SWA layers alone.
    pub only_in_swa_layers: bool,
    /// How many of its first blocks are fed [`Side::Features`](crate::Side::Features).
    pub deepstack_layers: u32,
}

impl ImageOptions {
    /// Whether an image's tokens attend to later ones in a layer that has this sliding window.
    pub(crate) fn looks_ahead(&self, window: Option<u32>) -> bool {
        self.bidirectional && (window.is_some() || !self.only_in_swa_layers)
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            keys: Encoding::F16,
            values: Encoding::F16,
            tensor_split: None,
            context: None,
            all_states: false,
            features: Vec::new(),
            images: ImageOptions::default(),
            adapters: Vec::new(),
        }
    }
}

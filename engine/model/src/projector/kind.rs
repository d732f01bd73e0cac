//! The types of projector, and the text that surrounds an image in each one's prompts.

/// A value of `clip.projector_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// SigLIP, with average pooling.
    Gemma3,
    /// Gemma's own blocks with 2D RoPE, and average pooling.
    Gemma4,
    /// SigLIP on tiles, with a pixel shuffle: Idefics3 and SmolVLM.
    Idefics3,
    /// Llama's blocks with 2D RoPE and window attention, and an MLP.
    Qwen25,
    /// SigLIP with 2D RoPE, an MLP, and perhaps DeepStack.
    Qwen3,
}

pub(super) const KINDS: [(&str, Kind); 5] = [
    ("gemma3", Kind::Gemma3),
    ("gemma4v", Kind::Gemma4),
    ("idefics3", Kind::Idefics3),
    ("qwen2.5vl_merger", Kind::Qwen25),
    ("qwen3vl_merger", Kind::Qwen3),
];

/// What Idefics3 puts before each tile, and around the overview.
const SEPARATOR: &str = "<fake_token_around_image>";

impl Kind {
    pub(super) fn is_qwen(self) -> bool {
        matches!(self, Self::Qwen25 | Self::Qwen3)
    }

    /// The architectures of the language models that are trained with it.
    pub(super) fn architectures(self) -> &'static [&'static str] {
        match self {
            Self::Gemma3 => &["gemma3"],
            Self::Gemma4 => &["gemma4"],
            Self::Idefics3 => &["llama"],
            Self::Qwen25 => &["qwen2vl"],
            Self::Qwen3 => &["qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe", "qwen4exp"],
        }
    }

    /// Whether its blocks have LayerNorm and a plain FFN, and not RMSNorm and a gated one.
    pub(super) fn is_siglip(self) -> bool {
        matches!(self, Self::Gemma3 | Self::Idefics3 | Self::Qwen3)
    }

    /// The key that has the patches along a side of a token, and their number if it is absent.
    pub(super) fn merge(self) -> (&'static str, Option<u32>) {
        const FACTOR: &str = "projector.scale_factor";
        match self {
            Self::Gemma3 => (FACTOR, Some(4)),
            Self::Gemma4 => (FACTOR, Some(3)),
            Self::Idefics3 => (FACTOR, None),
            Self::Qwen25 | Self::Qwen3 => ("spatial_merge_size", Some(2)),
        }
    }

    /// The usual base of its 2D RoPE, if it has one.
    pub(super) fn rope_base(self) -> Option<f32> {
        match self {
            Self::Gemma3 | Self::Idefics3 => None,
            Self::Gemma4 => Some(100.0),
            Self::Qwen25 | Self::Qwen3 => Some(10_000.0),
        }
    }

    pub(super) fn frame(self) -> Frame {
        let [placeholder, before, after] = match self {
            Self::Gemma3 => ["<start_of_image>", "\n\n<start_of_image>", "<end_of_image>\n\n"],
            Self::Gemma4 => ["<|image|>", "<|image>", "<image|>"],
            Self::Idefics3 => ["<image>", "<fake_token_around_image><global-img>", SEPARATOR],
            Self::Qwen25 | Self::Qwen3 => {
                ["<|vision_start|><|image_pad|><|vision_end|>", "<|vision_start|>", "<|vision_end|>"]
            }
        };
        Frame { placeholder, before, after }
    }
}

/// The text around an image's tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    /// What the model's own chat template writes for an image. The frame takes its place.
    pub placeholder: &'static str,
    before: &'static str,
    after: &'static str,
}

impl Frame {
    /// The text before each tile of an image, that before the whole image, and that after it. Most images have no tiles.
    pub fn texts(&self, rows: usize, columns: usize) -> Vec<String> {
        let before_tile = |tile: usize| {
            let row = tile / columns;
            let column = tile % columns;
            let line_end = if column == 0 && row > 0 { "\n" } else { "" };
            format!("{line_end}{SEPARATOR}<row_{}_col_{}>", row + 1, column + 1)
        };
        let gap = if rows > 0 { "\n\n" } else { "" };
        (0..rows * columns)
            .map(before_tile)
            .chain([format!("{gap}{}", self.before), self.after.into()])
            .collect()
    }
}

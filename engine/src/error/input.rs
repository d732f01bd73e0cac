//! What can be wrong with the tokens, images and companions that a caller gives. All are blamed on the request.

use plimsoll_placement::CacheType;

/// The tokens, sequences or rows of a step are out of range.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StepError {
    /// The plan has no such sequence.
    #[error("there is no sequence {sequence}: the plan has {sequences}")]
    NoSequence {
        /// The sequence that was named.
        sequence: u32,
        /// The plan's `parallel`.
        sequences: u32,
    },
    /// The vocabulary has no such token.
    #[error("there is no token {token}: the model has {vocabulary}")]
    NoToken {
        /// The token's id.
        token: u32,
        /// The number of ids.
        vocabulary: u32,
    },
    /// No tokens were given.
    #[error("there are no tokens")]
    Empty,
    /// A sequence's feed has no tokens, or the step has two feeds for it.
    #[error("sequence {sequence} is fed nothing, or is fed twice")]
    EmptyOrRepeatedFeed {
        /// The sequence.
        sequence: u32,
    },
    /// The step has more tokens, or asks for more rows of logits, than the plan allows.
    #[error("a step of this plan takes at most {most_tokens} tokens and gives {most_rows} rows")]
    TooLarge {
        /// The step's tokens.
        tokens: usize,
        /// The rows that it asks for.
        rows: usize,
        /// The plan's `ubatch`.
        most_tokens: u32,
        /// The rows that the plan has room for.
        most_rows: u32,
    },
    /// The last step gave no such row of logits.
    #[error("the last step gave {rows} rows of logits")]
    NoLogits {
        /// The row that was asked for.
        row: usize,
        /// The rows that there are.
        rows: usize,
    },
    /// A diffusion pass asks for logits past the end of its text.
    #[error("a text of {tokens} tokens has no position {position}")]
    NoPosition {
        /// The position.
        position: u32,
        /// The text's tokens.
        tokens: usize,
    },
    /// A table that is read on the host has no such row.
    #[error("{tensor} has no row {row}")]
    NoTableRow {
        /// The table's name.
        tensor: String,
        /// The row.
        row: u32,
    },
    /// The MoE router chose an expert that the layer does not have.
    #[error("expert {expert} was chosen, and does not exist")]
    NoExpert {
        /// The expert's index.
        expert: u32,
    },
}

/// The model's task does not allow what was asked of it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TaskError {
    /// A diffusion model was given a causal step.
    #[error("a diffusion model reads a whole text at once, and cannot do this")]
    IsDiffusion,
    /// Another model was given a diffusion pass.
    #[error("this is not a diffusion model")]
    NotDiffusion,
    /// A reranker was asked for an embedding.
    #[error("this model is a reranker, so it gives no embeddings")]
    IsReranker,
    /// An encoder was named as the draft model.
    #[error("an encoder cannot be a draft model")]
    EncoderAsDraft,
    /// A diffusion model was named as the draft model.
    #[error("a diffusion model cannot be a draft model")]
    DiffusionAsDraft,
}

/// How a draft model's vocabulary differs from the main model's.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum VocabularyMismatch {
    /// The sizes differ by more than padding explains.
    #[error("it has {draft} tokens, and the model {model}")]
    Size {
        /// The draft model's tokens.
        draft: usize,
        /// The main model's.
        model: usize,
    },
    /// An id stands for different text.
    #[error("its token {id} is {draft:.40?}, and the model's is {model:.40?}")]
    Token {
        /// The first such id.
        id: usize,
        /// Its text in the draft model.
        draft: String,
        /// Its text in the main model.
        model: String,
    },
}

/// An image, or its tokens in a prompt, cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ImageError {
    /// The largest image that the settings allow has more patches than a step can take.
    #[error("an image of {tokens} tokens has {patches} patches, and the limit is {most}")]
    TooManyPatches {
        /// The image's tokens.
        tokens: u32,
        /// Its patches.
        patches: u32,
        /// The most rows in a step.
        most: u32,
    },
    /// An image has more tokens than the context.
    #[error("an image of {tokens} tokens is past the context")]
    PastContext {
        /// The image's tokens.
        tokens: u32,
        /// The most that the plan's projector gives.
        most: u32,
    },
    /// Another token comes before the image's last.
    #[error("an image of {tokens} tokens ends after {fed}")]
    Truncated {
        /// The image's tokens.
        tokens: u32,
        /// Those that were fed.
        fed: u32,
    },
    /// A step ends inside an image whose tokens attend to one another.
    #[error("an image of {tokens} tokens must end in its step")]
    SplitAcrossSteps {
        /// The image's tokens.
        tokens: u32,
    },
    /// The token's picture has been dropped, or was sized for another projector.
    #[error("token {token} stands for no image that this plan can take")]
    Unknown {
        /// The token's id.
        token: u32,
    },
    /// The prompt's markers and the images differ in number.
    #[error("the prompt has places for {places} images, and {images} were given")]
    Count {
        /// The markers, or image parts.
        places: usize,
        /// The images.
        images: usize,
    },
}

/// An option of a load or of a generation cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum OptionError {
    /// A KV cache type is none of GGUF's encodings.
    #[error("{0} is not an encoding")]
    CacheType(CacheType),
    /// The settings name a draft model, and [`Files`](crate::Files) has none.
    #[error("the settings name a draft model, and its file was not given")]
    NoDraftModelFile,
    /// `--mtp` came with a draft model that is no MTP head.
    #[error("--mtp must be off beside this draft model: only Gemma 4's assistant stands in for an MTP block")]
    MtpWithDraftModel,
    /// The settings name a projector, and [`Files`](crate::Files) has none.
    #[error("the settings name a projector, and its file was not given")]
    NoProjectorFile,
    /// [`Files`](crate::Files) does not have one file for each adapter that the settings name.
    #[error("the settings name {named} adapters, and the files of {given} were given")]
    AdapterFiles {
        /// The adapters in the settings.
        named: usize,
        /// The files.
        given: usize,
    },
}

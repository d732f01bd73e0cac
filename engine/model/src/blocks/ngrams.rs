//! Hashed n-gram embeddings, which some blocks add to the residual streams through a gate. Their table can be a third of
//! a model, and a token reads a few rows of it, so it stays in the file.

use plimsoll_backend_api::graph::{Activation, MAX_DIMENSION, Op, ValueId};
use plimsoll_placement::RowCache;

use super::streams;
use crate::builder::Builder;
use crate::params::Params;
use crate::{Derived, Error, NGrams, Result, Side};

const TABLE: &str = "per_layer_token_embd.weight";

/// The most tokens in an n-gram.
pub(crate) fn longest(params: &Params<'_>) -> Result<u32> {
    params.keys.get("ple.ngram_size", None, 2..=RowCache::HISTORY as u32)
}

/// This block's embeddings, if it has any. The hash constants of all such blocks lie end to end.
pub(crate) fn embeddings(b: &mut Builder<'_>) -> Result<Option<ValueId>> {
    let Params { keys, blocks, vocabulary, .. } = *b.params;
    let layer = b.layer.unwrap_or(0);
    let layers: Vec<u32> = keys.list("ple.layers")?;
    if !layers.is_sorted_by(|a, b| a < b) || layers.iter().any(|&layer| layer >= blocks) {
        return Err(keys.wrong("ple.layers", format!("{layers:?}"), format!("rising, and below {blocks}")));
    }
    let Some(module) = layers.iter().position(|&other| other == layer) else { return Ok(None) };
    let own = |key: &str, each: u32| {
        let all: Vec<u64> = keys.list(key)?;
        let own = all.get(module * each as usize..(module + 1) * each as usize).map(<[u64]>::to_vec);
        own.ok_or_else(|| {
            keys.wrong(key, format!("{all:?}"), format!("{each} numbers for each n-gram layer"))
        })
    };
    let size = longest(b.params)?;
    let count = (size - 1) * keys.get("ple.heads_per_ngram", None, 1..=256)?;
    let width = keys.get("embedding_length_per_layer_input", None, 1..=MAX_DIMENSION / count)?;
    let height = b.height(TABLE).unwrap_or(1);
    let table = b.tensor(TABLE, &[width, height])?;
    if table.encoding().decoder().is_none() {
        return Err(Error::Feature(format!("the tensor {TABLE:?} in {}", table.encoding())));
    }
    let sizes = own("ple.head_vocab_sizes", count)?;
    let heads =
        Vec::from_iter(own("ple.head_offsets", count)?.into_iter().zip(sizes.clone()).map(Into::into));
    if heads
        .iter()
        .any(|&[first, count]: &[u64; 2]| count == 0 || first.saturating_add(count) > height.into())
    {
        let expected = format!("above 0, and within the {height} rows of {TABLE:?}");
        return Err(keys.wrong("ple.head_vocab_sizes", format!("{sizes:?}"), expected));
    }

    // Engram hashes classes of tokens, and pads only a text's start. Qwen's padding also parts documents.
    let classes: Vec<u32> = keys.list("engram.token_map")?;
    let padding_restarts = classes.is_empty();
    if !classes.is_empty() && classes.len() < vocabulary as usize {
        let found = format!("{} numbers", classes.len());
        return Err(keys.wrong("engram.token_map", found, format!("one for each of {vocabulary} tokens")));
    }
    let padding = keys.get(
        if padding_restarts { "ple.eos_token_id" } else { "engram.pad_token_id" },
        None,
        0..=vocabulary - 1,
    )?;
    let image_token = match keys.get("ple.image_token_id", Some(0), 0..=vocabulary - 1)? {
        0 => padding,
        stated => stated,
    };
    let classes = (!padding_restarts).then(|| classes.into());
    let multipliers = own("ple.layer_multipliers", size)?;
    let ngrams = NGrams { table, image_token, multipliers, heads, classes, padding, padding_restarts };
    b.derived(Side::NGramEmbeddings(layer), count * width, Derived::NGrams(ngrams)).map(Some)
}

/// `value` for each stream, as far as that stream's query and key agree.
pub(crate) fn gated(b: &mut Builder<'_>, [query, key, value]: [ValueId; 3]) -> Result<ValueId> {
    let group = b.params.width;
    let gate = b.op(Op::Dot { a: query, b: key, group, scale: 1.0 / (group as f32).sqrt() })?;
    let weights = b.op(Op::Gate { gate, up: None, activation: Activation::RootSigmoid })?;
    streams::blend(b, value, Some(weights), streams::count(b)?, 1.0)
}

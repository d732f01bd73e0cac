//! A transformer's hyperparameters, read and range-checked.

use std::fmt::Display;
use std::ops::RangeInclusive;

use plimsoll_backend_api::graph::{MAX_DIMENSION, MAX_EXPERTS};
use plimsoll_gguf::{FromValue, Gguf, Header};
use plimsoll_placement::Table;

use crate::blocks::EMBEDDING;
use crate::{Error, Result};

/// With this many heads of this size at most, their product cannot overflow.
const MOST_HEADS: u32 = 1 << 12;

pub(crate) struct Params {
    pub(crate) blocks: u32,
    pub(crate) trained_context: u32,
    pub(crate) vocabulary: u32,
    pub(crate) width: u32,
    pub(crate) hidden: u32,
    pub(crate) heads: u32,
    pub(crate) kv_heads: u32,
    pub(crate) key_size: u32,
    pub(crate) value_size: u32,
    pub(crate) epsilon: f32,
    pub(crate) rotated: u32,
    pub(crate) rope_base: f32,
    pub(crate) position_scale: f32,
    /// 0 in a dense model.
    pub(crate) experts: u32,
    pub(crate) experts_used: u32,
    /// The hidden size of an expert that every token uses; 0 if there is none.
    pub(crate) shared_hidden: u32,
    pub(crate) embedding_scale: f32,
    pub(crate) attention_scale: f32,
    pub(crate) residual_scale: f32,
    pub(crate) logit_scale: f32,
}

/// The keys under one architecture's name.
struct Keys<'a>(&'a Header, &'a str);

impl<'a> Keys<'a> {
    fn get<T>(&self, key: &str, default: Option<T>, range: RangeInclusive<T>) -> Result<T>
    where
        T: FromValue<'a> + PartialOrd + Display,
    {
        let key = format!("{}.{key}", self.1);
        let value = match default {
            Some(default) => self.0.get(&key)?.unwrap_or(default),
            None => self.0.require(&key)?,
        };
        if !range.contains(&value) {
            let expected = format!("from {} to {}", range.start(), range.end());
            return Err(Error::Range { key, value: value.to_string(), expected });
        }
        Ok(value)
    }

    /// A factor, for which 0 also means "not stated".
    fn factor(&self, key: &str) -> Result<Option<f32>> {
        Ok(Some(self.get(key, Some(0.0), 0.0..=1e12)?).filter(|&factor| factor != 0.0))
    }

    fn position_scale(&self) -> Result<f32> {
        let factor = self.factor("rope.scaling.factor")?.or(self.factor("rope.scale_linear")?).unwrap_or(1.0);
        match self.0.get::<&str>(&format!("{}.rope.scaling.type", self.1))? {
            Some("none") => Ok(1.0),
            None | Some("linear") => Ok(1.0 / factor),
            Some(other) => Err(Error::Feature(format!("rope scaling of the type {other:?}"))),
        }
    }
}

impl Params {
    pub(crate) fn read(file: &Gguf, architecture: &str) -> Result<Self> {
        let keys = Keys(file.header(), architecture);
        let width = keys.get("embedding_length", None, 1..=MAX_DIMENSION)?;
        let heads = keys.get("attention.head_count", None, 1..=MOST_HEADS)?;
        let key_size = keys.get("attention.key_length", Some(width / heads), 2..=MOST_HEADS)?;
        let experts = keys.get("expert_count", Some(0), 0..=MAX_EXPERTS)?;
        let embedding = file.tensor(EMBEDDING).ok_or_else(|| Error::MissingTensor(EMBEDDING.into()))?;
        Ok(Self {
            blocks: keys.get("block_count", None, 1..=Table::MOST_BLOCKS as u32)?,
            trained_context: keys.get("context_length", None, 1..=u32::MAX)?.min(1 << 26),
            // A count past the limit becomes a mismatch of shapes.
            vocabulary: embedding
                .shape()
                .get(1)
                .map_or(1, |&rows| rows.clamp(1, MAX_DIMENSION.into()) as u32),
            width,
            hidden: keys.get("feed_forward_length", None, 1..=MAX_DIMENSION)?,
            heads,
            kv_heads: keys.get("attention.head_count_kv", Some(heads), 1..=heads)?,
            key_size,
            value_size: keys.get("attention.value_length", Some(width / heads), 1..=MOST_HEADS)?,
            epsilon: keys.get("attention.layer_norm_rms_epsilon", None, 0.0..=1.0)?,
            rotated: keys.get("rope.dimension_count", Some(key_size), 2..=key_size)?,
            rope_base: keys.factor("rope.freq_base")?.unwrap_or(10_000.0),
            position_scale: keys.position_scale()?,
            experts,
            experts_used: keys.get("expert_used_count", Some(0), experts.min(1)..=experts)?,
            shared_hidden: keys.get("expert_shared_feed_forward_length", Some(0), 0..=MAX_DIMENSION)?,
            embedding_scale: keys.factor("embedding_scale")?.unwrap_or(1.0),
            attention_scale: keys.factor("attention.scale")?.unwrap_or(1.0 / (key_size as f32).sqrt()),
            residual_scale: keys.factor("residual_scale")?.unwrap_or(1.0),
            logit_scale: 1.0 / keys.factor("logit_scale")?.unwrap_or(1.0),
        })
    }
}

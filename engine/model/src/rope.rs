//! Works RoPE's settings out into the frequency of each pair, so that backends need not know of YaRN.

use std::f64::consts::TAU;

use plimsoll_gguf::Tensor;

use crate::keys::Keys;
use crate::{Error, Result};

#[derive(Clone)]
pub(crate) struct Rope {
    pub(crate) frequencies: Vec<f32>,
    pub(crate) magnitude: f32,
}

/// LongRoPE in a context that can pass the original one. As in transformers, a sequence of more than `original`
/// tokens has the long factors at all of its positions, and any other has the short ones.
///
/// The graphs divide by the short factors and are fed [`Side::Positions`](crate::Side::Positions), so a long
/// sequence's positions must be multiplied by `short / long`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LongRope {
    /// The context that the model was trained for before its RoPE was scaled.
    pub original: u32,
    /// One frequency factor for each pair, in a sequence within that context.
    pub short: Tensor,
    /// The same for a longer one.
    pub long: Tensor,
}

/// The context that the model was trained for before its RoPE was scaled.
pub(crate) fn original_context(keys: Keys<'_>) -> Result<u32> {
    let stated = keys.get("rope.scaling.original_context_length", Some(0), 0..=u32::MAX)?;
    if stated > 0 { Ok(stated) } else { keys.get("context_length", None, 1..=u32::MAX) }
}

/// YaRN's settings, which a file may also state for a RoPE that does not use them.
struct Yarn {
    /// The weight of the ramp. With 0, all pairs are interpolated alike.
    ramp: Option<f32>,
    fast: f32,
    slow: f32,
    truncates: bool,
    log_multiplier: f32,
    attention_factor: Option<f32>,
}

impl Yarn {
    fn read(keys: Keys<'_>) -> Result<Self> {
        Ok(Self {
            // llama.cpp writes "not stated" as -1.
            ramp: Some(keys.get("rope.scaling.yarn_ext_factor", Some(-1.0), -1.0..=1.0)?)
                .filter(|&x| x >= 0.0),
            fast: keys.factor("rope.scaling.yarn_beta_fast")?.unwrap_or(32.0),
            slow: keys.factor("rope.scaling.yarn_beta_slow")?.unwrap_or(1.0),
            // llama.cpp always rounds the ramp to whole pairs. gpt-oss was trained without, which `convert` records.
            truncates: keys.find("rope.scaling.yarn_truncate")?.unwrap_or(true),
            log_multiplier: keys.factor("rope.scaling.yarn_log_multiplier")?.unwrap_or(0.0),
            attention_factor: keys.factor("rope.scaling.yarn_attn_factor")?,
        })
    }

    fn magnitude(&self, factor: f32) -> f32 {
        let gain = |weight: f32| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        // Converters write two settings under this one key. Transformers' `attention_factor` is the whole gain, and
        // so is above 1. Qwen's `attn_factor` takes from the usual gain.
        match self.attention_factor {
            Some(whole) if whole > 1.0 => whole,
            share => share.unwrap_or(1.0) * gain(1.0) / gain(self.log_multiplier),
        }
    }
}

/// How many times longer the context has become.
pub(crate) fn scale(keys: Keys<'_>) -> Result<f32> {
    let factor = keys.factor("rope.scaling.factor")?.or(keys.factor("rope.scale_linear")?);
    Ok(factor.filter(|_| keys.find("rope.scaling.type").ok() != Some(Some("none"))).unwrap_or(1.0))
}

impl Rope {
    /// `rotary` dimensions with no scaling.
    pub(crate) fn plain(rotary: u32, base: f32) -> Self {
        let frequency = |pair: u32| f64::from(base).powf(-2.0 * f64::from(pair) / f64::from(rotary)) as f32;
        Self { frequencies: (0..rotary / 2).map(frequency).collect(), magnitude: 1.0 }
    }

    /// The model's RoPE, unless it states that it has no rotary dimensions.
    pub(crate) fn read_if_any(keys: Keys<'_>, head_size: u32) -> Result<Option<Self>> {
        if keys.find("rope.dimension_count")? == Some(0u32) {
            return keys.factor("rope.freq_base").map(|_| None);
        }
        Self::read(keys, head_size, None).map(Some)
    }

    /// The model's RoPE, with another `base` if there is one.
    pub(crate) fn read(keys: Keys<'_>, head_size: u32, base: Option<f32>) -> Result<Self> {
        let rotary = keys.get("rope.dimension_count", Some(head_size), 2..=head_size)?;
        let base = base.or(keys.factor("rope.freq_base")?).unwrap_or(10_000.0);
        let factor = scale(keys)?;
        let yarn = Yarn::read(keys)?;
        let mut rope = Self::plain(rotary, base);
        rope.magnitude = keys.factor("rope.scaling.attn_factor")?.unwrap_or(1.0);
        let ramp = match keys.find::<&str>("rope.scaling.type")? {
            Some("yarn") => yarn.ramp.unwrap_or(1.0),
            None | Some("none" | "linear" | "longrope") => yarn.ramp.unwrap_or(0.0),
            Some(other) => return Err(Error::Feature(format!("rope scaling of the type {other:?}"))),
        };
        if ramp == 0.0 {
            rope.frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
            return Ok(rope);
        }

        // Pairs that rotate often within the original context stay, slow ones are interpolated, and a ramp joins them.
        let context = f64::from(original_context(keys)?);
        let pairs = rope.frequencies.len() as f64;
        let pair_that_rotates =
            |times: f32| pairs * (context / (f64::from(times) * TAU)).ln() / f64::from(base).ln();
        let mut start = pair_that_rotates(yarn.fast);
        let mut end = pair_that_rotates(yarn.slow);
        if yarn.truncates {
            start = start.floor();
            end = end.ceil();
        }
        let start = start.max(0.0);
        let end = end.min(2.0 * pairs - 1.0);
        for (pair, frequency) in (0..).zip(&mut rope.frequencies) {
            let along = ((f64::from(pair) - start) / (end - start).max(0.001)).clamp(0.0, 1.0) as f32;
            let stretched = along * ramp + (1.0 - ramp);
            *frequency *= 1.0 - stretched + stretched / factor;
        }
        rope.magnitude *= yarn.magnitude(factor);
        Ok(rope)
    }
}

//! Works rope's settings out into the frequency of each pair, so that backends need not know of YaRN.

use std::f64::consts::TAU;

use crate::keys::Keys;
use crate::{Error, Result};

#[derive(Clone)]
pub(crate) struct Rope {
    pub(crate) frequencies: Vec<f32>,
    pub(crate) magnitude: f32,
}

/// The context that the model was trained for before its rope was scaled.
pub(crate) fn original_context(keys: Keys<'_>) -> Result<u32> {
    keys.get("rope.scaling.original_context_length", keys.find("context_length")?, 1..=u32::MAX)
}

impl Rope {
    /// `rotated` values with no scaling.
    pub(crate) fn plain(rotated: u32, base: f32) -> Self {
        let frequency = |pair: u32| f64::from(base).powf(-2.0 * f64::from(pair) / f64::from(rotated)) as f32;
        Self { frequencies: (0..rotated / 2).map(frequency).collect(), magnitude: 1.0 }
    }

    pub(crate) fn read(keys: Keys<'_>, head_size: u32) -> Result<Self> {
        let rotated = keys.get("rope.dimension_count", Some(head_size), 2..=head_size)?;
        let base = keys.factor("rope.freq_base")?.unwrap_or(10_000.0);
        let factor = keys.factor("rope.scaling.factor")?.or(keys.factor("rope.scale_linear")?).unwrap_or(1.0);
        let mut rope = Self::plain(rotated, base);
        rope.magnitude = keys.factor("rope.scaling.attn_factor")?.unwrap_or(1.0);
        match keys.find::<&str>("rope.scaling.type")? {
            Some("none") => {}
            None | Some("linear" | "longrope") => {
                rope.frequencies.iter_mut().for_each(|frequency| *frequency /= factor)
            }
            Some("yarn") => rope.apply_yarn(keys, base, factor)?,
            Some(other) => return Err(Error::Feature(format!("rope scaling of the type {other:?}"))),
        }
        Ok(rope)
    }

    /// Pairs that turn often within the original context stay, slow ones are stretched, and a ramp joins them.
    fn apply_yarn(&mut self, keys: Keys<'_>, base: f32, factor: f32) -> Result<()> {
        let (context, pairs) = (f64::from(original_context(keys)?), self.frequencies.len() as f64);
        let pair_that_turns =
            |times: f32| pairs * (context / (f64::from(times) * TAU)).ln() / f64::from(base).ln();
        let mut start = pair_that_turns(keys.factor("rope.scaling.yarn_beta_fast")?.unwrap_or(32.0));
        let mut end = pair_that_turns(keys.factor("rope.scaling.yarn_beta_slow")?.unwrap_or(1.0));
        // llama.cpp always rounds the ramp to whole pairs. gpt-oss was trained without, which `convert` records.
        if keys.find("rope.scaling.yarn_truncate")?.unwrap_or(true) {
            (start, end) = (start.floor(), end.ceil());
        }
        let (start, end) = (start.max(0.0), end.min(2.0 * pairs - 1.0));
        for (pair, frequency) in (0..).zip(&mut self.frequencies) {
            let stretched = ((f64::from(pair) - start) / (end - start).max(0.001)).clamp(0.0, 1.0) as f32;
            *frequency *= 1.0 - stretched + stretched / factor;
        }
        let gain = |weight: f32| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        self.magnitude *= gain(1.0) / gain(keys.factor("rope.scaling.yarn_log_multiplier")?.unwrap_or(0.0));
        Ok(())
    }
}

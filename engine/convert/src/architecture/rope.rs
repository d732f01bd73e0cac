//! Rotary position settings, from `rope_parameters` or the older `rope_theta` and `rope_scaling`.

use std::f64::consts::TAU;

use crate::Error;
use crate::folder::Json;

pub struct Rope {
    pub theta: f32,
    pub scaling: Scaling,
}

#[derive(Clone, Copy)]
pub enum Scaling {
    None,
    Linear { factor: f32 },
    Llama3(Bands),
}

/// Llama 3 slows a frequency by `factor` if it turns fewer than `low` times in the context that the
/// model was first trained on, leaves it alone above `high` turns, and blends the two in between.
#[derive(Clone, Copy)]
pub struct Bands {
    factor: f64,
    low: f64,
    high: f64,
    context: f64,
}

impl Rope {
    pub fn read(config: &Json, default_theta: f32) -> Result<Self, Error> {
        let sections = [config.section("rope_parameters")?, config.section("rope_scaling")?];
        let mut rope = Self { theta: default_theta, scaling: Scaling::None };
        for settings in [config].into_iter().chain(sections.iter().flatten()) {
            rope.theta = settings.positive("rope_theta", Some(rope.theta))?;
            let share = settings.positive("partial_rotary_factor", Some(1.0))?;
            if share != 1.0 {
                return Err(Error::unsupported(
                    &config.path,
                    format!("a partial_rotary_factor of {share}"),
                    &["1"],
                ));
            }
        }
        for section in sections.iter().flatten() {
            let kind: Option<String> = section.get("rope_type")?.or(section.get("type")?);
            rope.scaling = match kind.as_deref() {
                None | Some("default") => continue,
                Some("linear") => Scaling::Linear { factor: section.positive("factor", None)? },
                Some("llama3") => Scaling::Llama3(Bands::read(section)?),
                Some(other) => {
                    let what = format!("the rope scaling {other:?}");
                    return Err(Error::unsupported(&config.path, what, &["default", "linear", "llama3"]));
                }
            };
        }
        Ok(rope)
    }
}

impl Bands {
    fn read(section: &Json) -> Result<Self, Error> {
        let number = |key| section.positive(key, None).map(f64::from);
        let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
        if high < low {
            return Err(section.invalid(format!("high_freq_factor {high} is below low_freq_factor {low}")));
        }
        Ok(Self {
            factor: number("factor")?,
            low,
            high,
            context: number("original_max_position_embeddings")?,
        })
    }

    /// What to divide each pair's frequency by.
    pub fn divisors(&self, theta: f32, head_size: u64) -> Vec<f32> {
        let divisor = |pair: u64| {
            let turns = self.context * f64::from(theta).powf(-2.0 * pair as f64 / head_size as f64) / TAU;
            let kept =
                if turns >= self.high { 1.0 } else { ((turns - self.low) / (self.high - self.low)).max(0.0) };
            (1.0 / (kept + (1.0 - kept) / self.factor)) as f32
        };
        (0..head_size / 2).map(divisor).collect()
    }
}

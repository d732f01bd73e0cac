//! Chooses the next token from a row of logits.

use crate::{Error, Result};

/// How tokens are chosen. The steps apply in the order of the fields, as they do in llama.cpp.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// How many of the latest tokens the penalties look at.
    pub penalty_window: usize,
    /// Divides the positive logit of a token that was seen, and multiplies a negative one; 1 is off.
    pub repeat_penalty: f32,
    /// Is taken from the logit of a token that was seen.
    pub presence_penalty: f32,
    /// Is taken from it once for each time.
    pub frequency_penalty: f32,
    /// Keeps this many of the likeliest tokens; 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest whose probabilities reach this sum.
    pub top_p: f32,
    /// Keeps those that are at least this many times as likely as the likeliest.
    pub min_p: f32,
    /// Divides the logits; 0 always takes the likeliest.
    pub temperature: f32,
    /// The same seed gives the same choices. Without one, they differ from run to run.
    pub seed: Option<u64>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            penalty_window: 64,
            repeat_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            temperature: 0.8,
            seed: None,
        }
    }
}

impl Sampling {
    /// Checks that each setting is in its range.
    pub fn check(&self) -> Result<()> {
        let ranges = [
            ("the temperature", self.temperature, 0.0..=1e3),
            ("top-p", self.top_p, 0.0..=1.0),
            ("min-p", self.min_p, 0.0..=1.0),
            ("the repeat penalty", self.repeat_penalty, 1e-3..=1e3),
            ("the presence penalty", self.presence_penalty, -1e3..=1e3),
            ("the frequency penalty", self.frequency_penalty, -1e3..=1e3),
        ];
        match ranges.into_iter().find(|(_, value, range)| !range.contains(value)) {
            Some((name, value, range)) => Err(Error::Input(format!(
                "{name} cannot be {value}: expected {} to {}",
                range.start(),
                range.end()
            ))),
            None => Ok(()),
        }
    }
}

/// [`Sampling`] with its random state.
#[derive(Debug)]
pub struct Sampler {
    sampling: Sampling,
    rng: fastrand::Rng,
    /// Tokens with their logits, and later with their weights.
    candidates: Vec<(u32, f32)>,
}

impl Sampler {
    /// A sampler at the start of its seed.
    pub fn new(sampling: Sampling) -> Self {
        let rng = sampling.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed);
        Self { sampling, rng, candidates: Vec::new() }
    }

    /// Chooses the token to follow `history`. Of equally likely tokens, the lower id ranks first.
    ///
    /// # Panics
    /// If there are no logits.
    pub fn sample(&mut self, logits: &[f32], history: &[u32]) -> u32 {
        let Sampling { top_k, top_p, min_p, temperature, .. } = self.sampling;
        self.candidates.clear();
        self.candidates.extend((0..).zip(logits.iter().copied()));
        self.penalize(history);

        let candidates = &mut self.candidates;
        let rank = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        let keep = if temperature == 0.0 { 1 } else { top_k };
        if (1..candidates.len()).contains(&keep) {
            candidates.select_nth_unstable_by(keep - 1, rank);
            candidates.truncate(keep);
        }
        candidates.sort_unstable_by(rank);
        let max = candidates[0].1;
        let weight = |logit: f32, temperature: f32| f64::from((logit - max) / temperature).exp();

        let enough = f64::from(top_p) * candidates.iter().map(|&(_, logit)| weight(logit, 1.0)).sum::<f64>();
        let mut before = 0.0;
        let likely = |&&(_, logit): &&(u32, f32)| {
            let own = weight(logit, 1.0);
            before += own;
            (top_p >= 1.0 || before - own < enough) && own >= min_p.into()
        };
        let kept = candidates.iter().take_while(likely).count();
        if kept <= 1 {
            return candidates[0].0;
        }
        let mut weights = candidates[..kept].iter().map(|&(_, logit)| weight(logit, temperature));
        let mut left = self.rng.f64() * weights.clone().sum::<f64>();
        let chosen = weights.position(|weight| {
            left -= weight;
            left < 0.0
        });
        candidates[chosen.unwrap_or(0)].0
    }

    fn penalize(&mut self, history: &[u32]) {
        let Sampling { penalty_window, repeat_penalty, presence_penalty, frequency_penalty, .. } =
            self.sampling;
        let mut recent = history[history.len().saturating_sub(penalty_window)..].to_vec();
        recent.sort_unstable();
        for same in recent.chunk_by(|a, b| a == b) {
            if let Some((_, logit)) = self.candidates.get_mut(same[0] as usize) {
                *logit = if *logit > 0.0 { *logit / repeat_penalty } else { *logit * repeat_penalty };
                *logit -= presence_penalty + frequency_penalty * same.len() as f32;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OPEN: Sampling = Sampling {
        penalty_window: 64,
        repeat_penalty: 1.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        temperature: 1.0,
        seed: Some(1),
    };

    /// How often each token of a 10%, 40%, 20%, 30% distribution is drawn.
    fn assert_shares(sampling: Sampling, expected: [f64; 4]) {
        let (mut sampler, mut shares) = (Sampler::new(sampling), [0.0; 4]);
        for _ in 0..10_000 {
            shares[sampler.sample(&[0.1f32, 0.4, 0.2, 0.3].map(f32::ln), &[]) as usize] += 1e-4;
        }
        for (share, expected) in shares.into_iter().zip(expected) {
            assert!((share - expected).abs() < 0.015 && (share == 0.0) == (expected == 0.0), "{shares:?}");
        }
    }

    #[test]
    fn each_filter_keeps_what_it_should() {
        assert_shares(OPEN, [0.1, 0.4, 0.2, 0.3]);
        assert_shares(Sampling { top_k: 2, ..OPEN }, [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0]);
        assert_shares(Sampling { top_p: 0.75, ..OPEN }, [0.0, 4.0 / 9.0, 2.0 / 9.0, 3.0 / 9.0]);
        assert_shares(Sampling { top_p: 0.0, ..OPEN }, [0.0, 1.0, 0.0, 0.0]);
        assert_shares(Sampling { min_p: 0.6, ..OPEN }, [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0]);
        assert_shares(
            Sampling { temperature: 0.5, ..OPEN },
            [1.0 / 30.0, 16.0 / 30.0, 4.0 / 30.0, 9.0 / 30.0],
        );
        assert_shares(Sampling { temperature: 0.0, ..OPEN }, [0.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn penalties_look_at_their_window() {
        let greedy = |sampling: Sampling, logits: &[f32], history: &[u32]| {
            Sampler::new(Sampling { temperature: 0.0, ..sampling }).sample(logits, history)
        };
        assert_eq!(greedy(OPEN, &[1.0, 3.0, 3.0], &[1]), 1);
        assert_eq!(greedy(Sampling { repeat_penalty: 2.0, ..OPEN }, &[2.0, 3.0], &[1]), 0);
        assert_eq!(greedy(Sampling { repeat_penalty: 2.0, ..OPEN }, &[-3.0, -2.0], &[1]), 0);
        assert_eq!(
            greedy(Sampling { repeat_penalty: 2.0, penalty_window: 1, ..OPEN }, &[2.0, 3.0, 0.0], &[1, 2]),
            1
        );
        assert_eq!(greedy(Sampling { presence_penalty: 0.6, ..OPEN }, &[2.0, 3.0], &[1, 1]), 1);
        assert_eq!(greedy(Sampling { frequency_penalty: 0.6, ..OPEN }, &[2.0, 3.0], &[1, 1]), 0);
    }

    #[test]
    fn a_setting_out_of_range_is_named() {
        let error = Sampling { top_p: f32::NAN, ..OPEN }.check().unwrap_err();
        assert_eq!(error.to_string(), "top-p cannot be NaN: expected 0 to 1");
    }
}

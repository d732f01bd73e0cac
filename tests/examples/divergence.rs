//! Prints the mean KL divergence of each file of logits from the first: `divergence VOCABULARY BASE OTHER...`.

use std::{env, fs};

use plimsoll_tests::floats;

fn log_softmax(logits: &[f32]) -> Vec<f64> {
    let max = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
    let total = max + logits.iter().map(|&logit| (f64::from(logit) - max).exp()).sum::<f64>().ln();
    logits.iter().map(|&logit| f64::from(logit) - total).collect()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [vocabulary, base, others @ ..] = &arguments[..] else {
        return Err("usage: divergence VOCABULARY BASE OTHER...".into());
    };
    let (vocabulary, base) = (vocabulary.parse::<std::num::NonZeroUsize>()?.get(), floats(&fs::read(base)?));
    for path in others {
        let other = floats(&fs::read(path)?);
        if other.len() != base.len() || !base.len().is_multiple_of(vocabulary) {
            return Err(format!("{path} and the base are not the same whole number of rows").into());
        }
        let row = |(p, q): (&[f32], &[f32])| {
            log_softmax(p).iter().zip(log_softmax(q)).map(|(p, q)| p.exp() * (p - q)).sum::<f64>()
        };
        let total: f64 = base.chunks(vocabulary).zip(other.chunks(vocabulary)).map(row).sum();
        println!("{:.6} {path}", total / (base.len() / vocabulary) as f64);
    }
    Ok(())
}

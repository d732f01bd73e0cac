//! How far rounding takes a quantized model from exact arithmetic on its decoded weights.

use std::fs::File;
use std::path::Path;

use plimsoll_gguf::{Encoding, Error, TensorSpec, Writer};

use crate::{Contents, encode};

/// The most KL divergence from exact arithmetic that a GPU may have, where the CPU has `cpu`.
pub fn allowed_divergence(cpu: f64) -> f64 {
    1.3 * cpu + 0.002
}

/// The mean KL divergence of the rows of logits `found` from those of `base`, in nats. It is NaN if any logit is.
///
/// # Panics
/// Unless both have the same whole number of rows.
pub fn divergence(base: &[f32], found: &[f32], vocabulary: usize) -> f64 {
    assert!(base.len() == found.len() && base.len().is_multiple_of(vocabulary));
    let row = |(p, q): (&[f32], &[f32])| {
        log_softmax(p).iter().zip(log_softmax(q)).map(|(p, q)| p.exp() * (p - q)).sum::<f64>()
    };
    base.chunks(vocabulary).zip(found.chunks(vocabulary)).map(row).sum::<f64>()
        / (base.len() / vocabulary) as f64
}

fn log_softmax(logits: &[f32]) -> Vec<f64> {
    let max = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
    let total = max + logits.iter().map(|&logit| (f64::from(logit) - max).exp()).sum::<f64>().ln();
    logits.iter().map(|&logit| f64::from(logit) - total).collect()
}

impl Contents {
    /// Writes the model with each weight decoded to F32, in which the CPU rounds no activation.
    ///
    /// # Panics
    /// If an encoding has no codec.
    pub fn write_decoded(&self, path: &Path) -> Result<(), Error> {
        let widen = |tensor: &TensorSpec| TensorSpec::new(tensor.name(), tensor.shape(), Encoding::F32);
        let tensors = self.tensors.iter().map(widen).collect::<Result<Vec<_>, _>>()?;
        let mut writer = Writer::new(File::create(path)?, &self.metadata, &tensors)?;
        for tensor in &self.tensors {
            writer.write_data(&encode(Encoding::F32, &self.decoded(tensor)))?;
        }
        writer.finish().map(drop)
    }

    /// The values of one tensor as its encoding holds them.
    pub(crate) fn decoded(&self, tensor: &TensorSpec) -> Vec<f32> {
        let mut values = self.values(tensor);
        if let Some(decoder) = tensor.encoding().decoder() {
            decoder.decode(&encode(tensor.encoding(), &values), &mut values);
        }
        values
    }
}

//! Seeded LoRA adapters, and the models that merging them gives.

use std::fs::File;
use std::path::Path;

use plimsoll_gguf::{Encoding, Error, Metadata, TensorSpec, Writer};

use crate::{Contents, encode};

/// An adapter's alpha over its rank. Its change to a matrix is then about this share of the matrix.
const STRENGTH: f32 = 0.4;

/// The shape of an adapter of every matrix and every embedding table.
#[derive(Clone, Copy, Debug)]
pub struct AdapterSpec {
    /// The inner dimension of its factors.
    pub rank: u64,
    /// The encoding of each factor whose rows are whole blocks. The others are in F16.
    pub encoding: Encoding,
    /// Decides the weights.
    pub seed: u64,
}

fn is_table(name: &str) -> bool {
    name.ends_with("token_embd.weight")
}

/// Parts of the names of weights that no adapter changes.
const NOT_MATRICES: [&str; 11] = [
    "conv1d",
    ".conv.",
    "_conv.",
    "norm.",
    "_ape.",
    "rel_bias.",
    "tid2eid.",
    "res_query.",
    "_clip.",
    "engram_gate.",
    "attn_output_a.",
];

impl AdapterSpec {
    /// In F32, with a rank that is a multiple of nothing.
    pub const ODD: Self = Self { rank: 5, encoding: Encoding::F32, seed: 7 };

    /// The header of the adapter for `model`. It also changes a tied LM head, apart from its table.
    ///
    /// # Panics
    /// If the model has no architecture.
    pub fn contents(self, model: &Contents) -> Contents {
        let mut metadata = Metadata::new();
        metadata.copy("general.architecture", model.metadata.get("general.architecture").expect("a model"));
        metadata.set("general.type", "adapter").set("adapter.type", "lora");
        metadata.set("adapter.lora.alpha", STRENGTH * self.rank as f32);
        let mut tensors = Vec::new();
        for (tensor, _) in model.untied() {
            let name = tensor.name();
            let shapes = match *tensor.shape() {
                _ if model.is_unread(name) => continue,
                _ if !name.ends_with(".weight") => continue,
                _ if NOT_MATRICES.iter().any(|part| name.contains(part)) => continue,
                [width, tokens] if is_table(name) => [vec![self.rank, tokens], vec![self.rank, width]],
                [columns] if name.contains("gate_inp_shexp") => {
                    [vec![columns, self.rank], vec![self.rank, 1]]
                }
                [columns, rows, ref experts @ ..] => {
                    [[&[columns, self.rank], experts].concat(), [&[self.rank, rows], experts].concat()]
                }
                _ => continue,
            };
            for (letter, shape) in ['a', 'b'].into_iter().zip(shapes) {
                let spec = |encoding| TensorSpec::new(format!("{name}.lora_{letter}"), &shape, encoding);
                tensors.extend(spec(self.encoding).or_else(|_| spec(Encoding::F16)));
            }
        }
        Contents { metadata, tensors, seed: self.seed }
    }
}

impl Contents {
    /// Each tensor and the one whose values it has, with an LM head of its own if that is tied.
    fn untied(&self) -> Vec<(TensorSpec, &TensorSpec)> {
        let mut all = Vec::from_iter(self.tensors.iter().map(|tensor| (tensor.clone(), tensor)));
        if let Some(table) = self.find("token_embd.weight").filter(|_| self.find("output.weight").is_none()) {
            all.extend(
                TensorSpec::new("output.weight", table.shape(), table.encoding()).map(|head| (head, table)),
            );
        }
        all
    }

    /// Gemma 4 has key and value weights even in its shared KV layers. A table of n-grams is read on the host.
    fn is_unread(&self, name: &str) -> bool {
        if name.starts_with("per_layer_token_embd") && self.find("per_layer_model_proj.weight").is_none() {
            return true;
        }
        let count =
            |key: &str| self.metadata.get(&format!("gemma4.{key}")).and_then(|own| own.to()).unwrap_or(0u32);
        let mut shared = count("block_count") - count("attention.shared_kv_layers")..count("block_count");
        shared
            .any(|block| ["k", "v"].iter().any(|letter| name == format!("blk.{block}.attn_{letter}.weight")))
    }

    fn find(&self, name: &str) -> Option<&TensorSpec> {
        self.tensors.iter().find(|tensor| tensor.name() == name)
    }

    /// Writes the model in F32, with each of `adapters` added to its weights at its scale.
    pub fn write_merged(&self, adapters: &[(&Self, f32)], path: &Path) -> Result<(), Error> {
        let mut untied = self.untied();
        if adapters.iter().all(|(adapter, _)| adapter.find("output.weight.lora_a").is_none()) {
            untied.truncate(self.tensors.len());
        }
        let wide =
            |own: &TensorSpec| if own.encoding() == Encoding::I32 { Encoding::I32 } else { Encoding::F32 };
        let widened = untied.iter().map(|(own, _)| TensorSpec::new(own.name(), own.shape(), wide(own)));
        let mut writer =
            Writer::new(File::create(path)?, &self.metadata, &widened.collect::<Result<Vec<_>, _>>()?)?;
        for (tensor, source) in &untied {
            let mut values = self.decoded(source);
            for (adapter, scale) in adapters {
                self.merge(tensor, &mut values, adapter, STRENGTH * scale);
            }
            writer.write_data(&encode(wide(tensor), &values))?;
        }
        writer.finish().map(drop)
    }

    fn merge(&self, tensor: &TensorSpec, values: &mut [f32], adapter: &Self, scale: f32) {
        let name = tensor.name();
        let [Some(a), Some(b)] = ['a', 'b'].map(|letter| adapter.find(&format!("{name}.lora_{letter}")))
        else {
            return;
        };
        let rank = b.shape()[0] as usize;
        let [a, b] = [a, b].map(|factor| adapter.decoded(factor));
        let [columns, rows] =
            [0, 1].map(|axis| tensor.shape().get(axis).map_or(1, |&length| length as usize));
        // A matrix that has a factor beside it is stored divided by that. Gemma 4's scales are its router's.
        let is_gemma = self.find("blk.0.post_ffw_norm.weight").is_some();
        let factors =
            self.find(&name.replace(".weight", ".scale")).filter(|_| !is_gemma).map(|own| self.values(own));
        for (index, value) in values.iter_mut().enumerate() {
            let row = index / columns;
            let column = index % columns;
            let expert = row / rows;
            let term = |inner: usize| match is_table(name) {
                true => a[row * rank + inner] * b[column * rank + inner],
                false => b[row * rank + inner] * a[(expert * rank + inner) * columns + column],
            };
            *value +=
                scale * (0..rank).map(term).sum::<f32>() / factors.as_ref().map_or(1.0, |all| all[expert]);
        }
    }
}

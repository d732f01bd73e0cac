//! The dimensions and metadata of real models: whole, to plan, and cut to a few layers of random weights, to time.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;

use plimsoll_gguf::Encoding::{self, F32, Q4_K, Q6_K, Q8_0};
use plimsoll_gguf::{Error, Metadata, TensorSpec, Writer};

use crate::architectures::{self, FAMILIES};
use crate::{Contents, set_keys};

/// A tensor is drawn from this many distinct runs of blocks, which is far quicker than encoding all of it.
const POOL: usize = 1024;
/// The least values in such a run.
const RUN: usize = 32;

/// A real model's header. Its tensors follow from its keys, by the code that gives a seeded model's.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// What the `shapes` example calls it.
    pub name: &'static str,
    pub(crate) architecture: &'static str,
    pub(crate) vocabulary: u32,
    /// Whether the embedding is also the LM head.
    pub(crate) tied: bool,
    /// The keys under the architecture's name, as [`set_keys`] takes them.
    pub(crate) keys: &'static str,
    /// The keys that differ in the model for timing, which has a few layers and fits in about a gigabyte.
    pub(crate) cut: &'static str,
}

/// The encodings of a model's matrices.
#[derive(Clone, Copy, Debug)]
pub struct Mix {
    most: Encoding,
    /// That of the values and of the FFN's down projection in every other layer, and of the output.
    finer: Encoding,
}

impl Mix {
    /// Q4_K, with Q6_K where it is finer.
    pub const Q4_K_M: Self = Self { most: Q4_K, finer: Q6_K };

    /// One encoding by its name, or `q4_k_m`.
    pub fn named(name: &str) -> Option<Self> {
        let only = Encoding::ALL.iter().find(|encoding| encoding.name().eq_ignore_ascii_case(name));
        let only = only.map(|&most| Self { most, finer: most });
        if name == "q4_k_m" { Some(Self::Q4_K_M) } else { only }
    }

    fn of(self, name: &str) -> Encoding {
        let parts = Vec::from_iter(name.split('.'));
        let is_finer = match parts[..] {
            ["blk", block, stem, ..] => {
                block.ends_with(['1', '3', '5', '7', '9'])
                    && (["attn_v", "attn_qkv"].contains(&stem) || stem.starts_with("ffn_down"))
            }
            _ => parts[0] == "output",
        };
        if is_finer { self.finer } else { self.most }
    }
}

impl Shape {
    /// The flags that plan for a CPU alone, for a CUDA card and for a Vulkan one. Each has room for any shape.
    pub const MACHINES: [&str; 3] =
        ["--ram 2000G -dev none", "--ram 2000G --gpu cuda:2000G", "--ram 2000G --gpu vulkan:2000G"];

    /// Every family's shapes.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        FAMILIES.iter().flat_map(|family| family.shapes)
    }

    /// The whole model's header, for [`Contents::write_sparse`].
    pub fn whole(&self, mix: Mix) -> Contents {
        self.contents("", self.vocabulary, mix)
    }

    /// Writes a few layers. The vocabulary is cut in proportion, so that the LM head keeps its share of the work.
    pub fn write_cut(&self, mix: Mix, path: &Path) -> Result<(), Error> {
        let per_layer = (self.vocabulary / self.layers() + 4) / 8 * 8;
        write_random(&self.contents(self.cut, per_layer * self.layers_with(self.cut), mix), path)
    }

    /// The whole model's blocks, less the MTP blocks that it states.
    pub fn layers(&self) -> u32 {
        self.layers_with("")
    }

    fn layers_with(&self, cut: &str) -> u32 {
        let mut metadata = Metadata::new();
        set_keys(&mut metadata, "", &format!("{} {cut}", self.keys));
        let count = |key: &str| metadata.get(key).and_then(|count| count.to()).unwrap_or(0u32);
        count("block_count") - count("nextn_predict_layers")
    }

    fn contents(&self, cut: &str, vocabulary: u32, mix: Mix) -> Contents {
        let (mut metadata, mut tensors) = architectures::shape_header(self, cut, vocabulary);
        let special = ["<unk>", "<s>", "</s>"].map(|text| (text.to_owned(), 3));
        let bytes = (0..=255).map(|byte| (format!("<0x{byte:02X}>"), 6));
        let words = (0..).map(|number| (format!("▁{number}"), 1));
        let (tokens, kinds): (Vec<String>, Vec<i32>) =
            special.into_iter().chain(bytes).chain(words).take(vocabulary as usize).unzip();
        metadata.set("tokenizer.ggml.model", "llama").set("tokenizer.ggml.scores", vec![0f32; tokens.len()]);
        metadata.set("tokenizer.ggml.tokens", tokens).set("tokenizer.ggml.token_type", kinds);
        for tensor in tensors.iter_mut().filter(|tensor| tensor.encoding() == architectures::SHAPE_MATRICES) {
            // gpt-oss is published with only its experts in four bits.
            let is_plain = self.architecture == "gpt-oss" && !tensor.name().contains("_exps");
            let wanted = if is_plain { Q8_0 } else { mix.of(tensor.name()) };
            let encoded = [wanted, fallback(wanted), Q8_0]
                .into_iter()
                .find_map(|encoding| TensorSpec::new(tensor.name(), tensor.shape(), encoding).ok());
            *tensor = encoded.unwrap_or_else(|| tensor.clone());
        }
        Contents { metadata, tensors, seed: 1 }
    }
}

/// What quantizers give a matrix whose rows are not whole blocks of `encoding`.
fn fallback(encoding: Encoding) -> Encoding {
    match encoding {
        Q4_K => Encoding::Q5_0,
        Encoding::Q5_K => Encoding::Q5_1,
        Q6_K => Q8_0,
        _ => Encoding::IQ4_NL,
    }
}

fn write_random(contents: &Contents, path: &Path) -> Result<(), Error> {
    let mut writer = Writer::new(File::create(path)?, &contents.metadata, &contents.tensors)?;
    let mut rng = fastrand::Rng::with_seed(contents.seed);
    let mut pools = HashMap::new();
    for tensor in &contents.tensors {
        let name = tensor.name();
        let encoding = tensor.encoding();
        let count = tensor.values() as usize;
        let mut bytes = Vec::with_capacity(tensor.bytes() as usize);
        if encoding == F32 {
            let (centre, size) = match name {
                _ if name.ends_with("norm.weight") => (1.0, 0.1),
                _ if name.ends_with("ssm_a") => (-0.25, 0.05),
                _ if name.contains("conv") => (0.0, 0.5),
                _ => (0.0, 0.02),
            };
            bytes.extend((0..count).flat_map(|_| (centre + size * bell(&mut rng)).to_le_bytes()));
        } else if encoding == Encoding::I32 {
            bytes = crate::encode(encoding, &contents.values(tensor));
        } else {
            // Large embeddings keep tokens distinct, and so spread them over the experts.
            let embedding = name.starts_with("token_embd");
            let pool: &Vec<Vec<u8>> = pools.entry((encoding, embedding)).or_insert_with(|| {
                (0..POOL).map(|_| run(&mut rng, encoding, if embedding { 1.0 } else { 0.01 })).collect()
            });
            (0..count / encoding.block_values().max(RUN))
                .for_each(|_| bytes.extend(&pool[rng.usize(..POOL)]));
        }
        writer.write_data(&bytes)?;
    }
    writer.finish().map(drop)
}

/// Roughly normal, with a deviation of one.
fn bell(rng: &mut fastrand::Rng) -> f32 {
    2.0 * (rng.f32() + rng.f32() + rng.f32()) - 3.0
}

/// Valid blocks whose values have a deviation of about `size`.
fn run(rng: &mut fastrand::Rng, encoding: Encoding, size: f32) -> Vec<u8> {
    let mut values: Vec<f32> = (0..encoding.block_values().max(RUN)).map(|_| size * bell(rng)).collect();
    let mut bytes = vec![0; values.len() / encoding.block_values() * encoding.block_bytes()];
    if let Some(codec) = encoding.codec() {
        codec.encode(&values, &mut bytes);
        return bytes;
    }
    // Without an encoder, bytes are drawn until they decode to that size.
    loop {
        rng.fill(&mut bytes);
        encoding.decoder().expect("a decoder").decode(&bytes, &mut values);
        let deviation = (values.iter().map(|x| x * x).sum::<f32>() / values.len() as f32).sqrt();
        if (0.7..1.4).contains(&(deviation / size)) {
            return bytes;
        }
    }
}

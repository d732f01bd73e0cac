//! Small models with seeded weights.

use std::fs::File;
use std::path::{Path, PathBuf};

use plimsoll_gguf::{Encoding, Error, Metadata, TensorSpec, Writer};

use crate::{architectures, encode, noise};

/// Five special tokens, 256 bytes and six words: not a multiple of anything that a kernel likes.
pub const VOCABULARY: u64 = 267;

const TEMPLATE: &str =
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}</s>{% endfor %}<|assistant|>";

/// The shape of a model.
#[derive(Clone, Debug)]
pub struct Spec {
    /// The value of `general.architecture`. One that is unknown gets Llama's tensors.
    pub architecture: &'static str,
    /// Repeating layers.
    pub blocks: u32,
    /// The size of the residual stream.
    pub width: u32,
    /// Query heads, which divide the width.
    pub heads: u32,
    /// KV heads.
    pub kv_heads: u32,
    /// The FFN size, of one expert if there are any.
    pub hidden: u32,
    /// Experts in each layer, of which a token uses two; 0 in a dense model.
    pub experts: u32,
    /// Whether the embedding is also the LM head.
    pub tied: bool,
    /// Whether it has its architecture's optional parts, such as biases, RoPE scaling or fused tensors.
    pub extras: bool,
    /// Whether each matrix of its blocks has a separate factor, as in NVFP4 files.
    pub factors: bool,
    /// Whether DeepSeek's matrices for keys and values are one, as in older files.
    pub unsplit: bool,
    /// The encoding of the matrices.
    pub encoding: Encoding,
    /// The trained context.
    pub context: u32,
    /// Decides the weights.
    pub seed: u64,
}

/// A model's header, which a test may damage before writing it.
#[derive(Clone, Debug)]
pub struct Contents {
    /// The keys.
    pub metadata: Metadata,
    /// The tensors.
    pub tensors: Vec<TensorSpec>,
    pub(crate) seed: u64,
}

impl Spec {
    /// A dense Llama of about 600,000 weights.
    pub fn llama() -> Self {
        let architecture = "llama";
        let encoding = Encoding::F32;
        let blocks = 4;
        let width = 128;
        let heads = 4;
        let kv_heads = 2;
        let hidden = 192;
        Self {
            architecture,
            blocks,
            width,
            heads,
            kv_heads,
            hidden,
            experts: 0,
            tied: false,
            extras: false,
            factors: false,
            unsplit: false,
            encoding,
            context: 512,
            seed: 1,
        }
    }

    /// A Llama with experts.
    pub fn mixtral() -> Self {
        Self { experts: 6, hidden: 96, ..Self::llama() }
    }

    /// Granite's mixture of experts, with a tied embedding.
    pub fn granite() -> Self {
        Self { architecture: "granitemoe", tied: true, ..Self::mixtral() }
    }

    /// One model for each path through the architectures, by name.
    pub fn gallery() -> Vec<(String, Self)> {
        let dense =
            ["llama", "granite", "mistral3", "phi3", "qwen2", "qwen3", "qwen35", "gemma3", "gemma4", "lfm2"];
        let routed =
            ["llama", "granitemoe", "qwen3moe", "qwen35moe", "gemma4", "gpt-oss", "glm4moe", "deepseek2"];
        let bases = dense
            .map(|name| (name, "", Self::llama()))
            .into_iter()
            .chain(routed.map(|name| (name, "-moe", Self::mixtral())));
        let both = |(architecture, kind, base): (&'static str, &str, Self)| {
            [("", false), ("-extras", true)].map(|(suffix, extras)| {
                // llama.cpp does not tie gpt-oss, and with the usual seed its router has a tie that rounding decides.
                let (tied, seed) = if architecture == "gpt-oss" { (false, 2) } else { (extras, 1) };
                (
                    format!("{architecture}{kind}{suffix}"),
                    Self { architecture, extras, tied, seed, ..base.clone() },
                )
            })
        };
        let rare = [
            ("qwen3-factors", Self { architecture: "qwen3", factors: true, ..Self::llama() }),
            ("qwen35moe-factors", Self { architecture: "qwen35moe", factors: true, ..Self::mixtral() }),
            ("deepseek2-unsplit", Self { architecture: "deepseek2", unsplit: true, ..Self::mixtral() }),
        ];
        let families = architectures::FAMILIES.iter().flat_map(|family| (family.models)());
        bases.flat_map(both).chain(rare.map(|(name, spec)| (name.into(), spec))).chain(families).collect()
    }

    /// One model for each kind of vision projector, by name.
    pub fn vision_gallery() -> Vec<(String, Self)> {
        let of = |architecture, extras, base| Self { architecture, extras, tied: extras, ..base };
        let models = [
            ("gemma3", of("gemma3", false, Self::llama())),
            ("gemma3-extras", of("gemma3", true, Self::llama())),
            // Only its last block has full attention, where llama.cpp's other mask for images changes no logit.
            ("gemma4", of("gemma4", false, Self { blocks: 2, ..Self::llama() })),
            ("gemma4-extras", of("gemma4", true, Self::llama())),
            ("idefics3", Self::llama()),
            ("qwen2vl", of("qwen2vl", false, Self::llama())),
            ("qwen2vl-extras", of("qwen2vl", true, Self::llama())),
            ("qwen35-extras", of("qwen35", true, Self::llama())),
            ("qwen4exp", of("qwen4exp", false, Self::mixtral())),
            ("qwen3vl", of("qwen3vl", false, Self::llama())),
            ("qwen3vlmoe", of("qwen3vlmoe", false, Self::mixtral())),
        ];
        models.map(|(name, spec)| (name.into(), spec)).into()
    }

    /// One model for each path through the encoders, by name. With extras, `bert` and `modern-bert` are rerankers.
    pub fn encoder_gallery() -> Vec<(String, Self)> {
        let of =
            |architecture, extras| Self { architecture, extras, tied: true, kv_heads: 4, ..Self::llama() };
        let models = [
            ("bert", of("bert", false)),
            ("bert-reranker", of("bert", true)),
            ("nomic-bert", of("nomic-bert", false)),
            ("modern-bert", of("modern-bert", false)),
            ("modern-bert-reranker", of("modern-bert", true)),
            ("gemma-embedding", Self { kv_heads: 2, ..of("gemma-embedding", false) }),
            ("gemma-embedding-dense", Self { kv_heads: 1, ..of("gemma-embedding", true) }),
        ];
        models.map(|(name, spec)| (name.into(), spec)).into()
    }

    /// The model of [`encoder_gallery`](Self::encoder_gallery) that has this name.
    ///
    /// # Panics
    /// If none has.
    pub fn encoder(name: &str) -> Self {
        Self::encoder_gallery().into_iter().find(|(own, _)| own == name).expect("an encoder's name").1
    }

    /// A diffusion model. DiffusionGemma has a canvas of 8 tokens, and a window of 24.
    pub fn diffusion(architecture: &'static str) -> Self {
        let base = if ["llada", "dream"].contains(&architecture) { Self::llama() } else { Self::mixtral() };
        let is_gemma = architecture == "diffusion-gemma";
        Self { architecture, extras: is_gemma, tied: is_gemma, ..base }
    }

    /// The header.
    ///
    /// # Panics
    /// If the sizes are not whole blocks of the encoding.
    pub fn contents(&self) -> Contents {
        self.contents_with("")
    }

    /// The same with further keys, which a family's tensors follow.
    pub(crate) fn contents_with(&self, keys: &str) -> Contents {
        let (mut metadata, tensors) = architectures::header(self, keys);
        let special = ["<unk>", "<s>", "</s>", "<|user|>", "<|assistant|>"].map(|text| (text.to_owned(), 3));
        let bytes = (0..=255).map(|byte| (format!("<0x{byte:02X}>"), 6));
        let words = ["▁", "a", "b", "▁a", "ab", "é"].map(|text| (text.to_owned(), 1));
        let (tokens, kinds): (Vec<String>, Vec<i32>) = special.into_iter().chain(bytes).chain(words).unzip();
        metadata.set("tokenizer.ggml.model", "llama").set("tokenizer.ggml.scores", vec![0f32; tokens.len()]);
        metadata.set("tokenizer.ggml.tokens", tokens).set("tokenizer.ggml.token_type", kinds);
        if self.architecture.ends_with("bert") || self.architecture == "gemma-embedding" {
            metadata.set("tokenizer.ggml.add_eos_token", true);
        } else {
            metadata.set("tokenizer.chat_template", TEMPLATE);
        }
        Contents { metadata, tensors, seed: self.seed }
    }
}

impl Contents {
    /// The values of one tensor. They depend on its name, and not on its place in a file.
    pub fn values(&self, tensor: &TensorSpec) -> Vec<f32> {
        let seed = tensor
            .name()
            .bytes()
            .fold(self.seed, |seed, byte| seed.wrapping_mul(131).wrapping_add(byte.into()));
        // Hash routing gives each token consecutive experts of the first six.
        if let (Encoding::I32, &[used, _]) = (tensor.encoding(), tensor.shape()) {
            return (0..tensor.values()).map(|at| ((at / used * 5 + at % used) % 6) as f32).collect();
        }
        if tensor.name() == "d2t" {
            return (0..tensor.values()).map(|logit| ((8 * logit + 3) % VOCABULARY) as f32).collect();
        }
        let (size, centre) = match tensor.shape() {
            _ if tensor.name().ends_with("_clip.weight") => (0.5, 1.0),
            _ if ["_ape.", "engram_gate.", "_res_query."].iter().any(|part| tensor.name().contains(part)) => {
                (1.5, 0.0)
            }
            _ if tensor.name().ends_with(".bias") => (0.3, 0.0),
            _ if tensor.name().ends_with(".ssm_a") => (0.2, -0.25),
            _ if tensor.name().ends_with(".input_min") => (0.3, -1.4),
            _ if tensor.name().ends_with(".input_max") => (0.3, 1.6),
            _ if tensor.name().ends_with(".output_min") => (0.4, -1.5),
            _ if tensor.name().ends_with(".output_max") => (0.4, 1.5),
            // Gemma 4 does not scale its scores, so its gains do.
            [_] if tensor.name().contains("attn_q_norm") => (0.1, 0.3),
            [_] => (0.5, 1.0),
            _ if tensor.name().ends_with("norm.weight") => (0.5, 1.0),
            _ if tensor.name() == "v.position_embd.weight" => (1.0, 0.0),
            [rows, columns, channels, _] => ((3.0 / (rows * columns * channels) as f32).sqrt(), 0.0),
            shape => ((3.0 / shape[0] as f32).sqrt(), 0.0),
        };
        noise(&mut fastrand::Rng::with_seed(seed), tensor.values() as usize, size)
            .iter()
            .map(|x| x + centre)
            .collect()
    }

    /// Writes the whole model.
    pub fn write(&self, path: &Path) -> Result<(), Error> {
        self.write_with(path, |tensor| self.values(tensor))
    }

    /// The same with other values.
    pub fn write_with(&self, path: &Path, values: impl Fn(&TensorSpec) -> Vec<f32>) -> Result<(), Error> {
        let mut writer = Writer::new(File::create(path)?, &self.metadata, &self.tensors)?;
        for tensor in &self.tensors {
            writer.write_data(&encode(tensor.encoding(), &values(tensor)))?;
        }
        writer.finish().map(drop)
    }

    /// Writes the header, and leaves the tensors as a hole that takes no disk.
    pub fn write_sparse(&self, path: &Path) -> Result<(), Error> {
        let file = File::create(path)?;
        Ok(file.set_len(Writer::new(&file, &self.metadata, &self.tensors)?.file_size())?)
    }

    /// The model as `count` shards with their names. The first has the metadata and no tensors.
    pub fn shards(&self, stem: &Path, count: u16) -> Vec<(PathBuf, Self)> {
        let parts = [&[][..]]
            .into_iter()
            .chain(self.tensors.chunks(self.tensors.len().div_ceil(usize::from(count) - 1)));
        let shard = |(index, tensors): (u16, &[TensorSpec])| {
            let mut metadata = if index == 0 { self.metadata.clone() } else { Metadata::new() };
            metadata
                .set("split.no", index)
                .set("split.count", count)
                .set("split.tensors.count", self.tensors.len() as i32);
            let path = format!("{}-{:05}-of-{count:05}.gguf", stem.display(), index + 1);
            (path.into(), Self { metadata, tensors: tensors.to_vec(), seed: self.seed })
        };
        (0..).zip(parts).map(shard).collect()
    }
}

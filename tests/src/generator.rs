//! Small models with seeded weights.

use std::fs::File;
use std::path::{Path, PathBuf};

use plimsoll_gguf::{Encoding, Error, Metadata, TensorSpec, Writer};

use crate::{encode, noise};

/// Five special tokens, 256 bytes and six words: not a multiple of anything that a kernel likes.
pub const VOCABULARY: u64 = 267;

const TEMPLATE: &str =
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}</s>{% endfor %}<|assistant|>";

/// The shape of a model.
#[derive(Clone, Debug)]
pub struct Spec {
    /// `llama` or `granitemoe`.
    pub architecture: &'static str,
    /// Repeating layers.
    pub blocks: u32,
    /// The size of the residual stream.
    pub width: u32,
    /// Query heads, which divide the width.
    pub heads: u32,
    /// KV heads.
    pub kv_heads: u32,
    /// The feed-forward size, of one expert if there are any.
    pub hidden: u32,
    /// Experts in each layer, of which a token uses two; 0 in a dense model.
    pub experts: u32,
    /// Whether the embedding also gives the logits.
    pub tied: bool,
    /// Whether it has the optional parts: biases, rope factors and rope scaling, or a shared expert.
    pub extras: bool,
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
    seed: u64,
}

impl Spec {
    /// A dense Llama of about 600,000 weights.
    pub fn llama() -> Self {
        let (architecture, encoding) = ("llama", Encoding::F32);
        let (blocks, width, heads, kv_heads, hidden) = (4, 128, 4, 2, 192);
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
    pub fn gallery() -> [(&'static str, Self); 5] {
        [
            ("llama", Self::llama()),
            ("llama-extras", Self { tied: true, extras: true, ..Self::llama() }),
            ("mixtral", Self::mixtral()),
            ("granite", Self::granite()),
            ("granite-shared", Self { extras: true, ..Self::granite() }),
        ]
    }

    /// The header.
    ///
    /// # Panics
    /// If the sizes are not whole blocks of the encoding.
    pub fn contents(&self) -> Contents {
        let mut contents = Contents { metadata: self.metadata(), tensors: Vec::new(), seed: self.seed };
        let [width, hidden, experts] = [self.width, self.hidden, self.experts].map(u64::from);
        let (head, llama) = (width / u64::from(self.heads), self.architecture == "llama");
        let mut add = |name: String, shape: &[u64]| {
            let plain = shape.len() == 1 || name.contains("gate_inp");
            contents.tensors.push(
                TensorSpec::new(name, shape, if plain { Encoding::F32 } else { self.encoding })
                    .expect("whole blocks"),
            );
        };
        add("token_embd.weight".into(), &[width, VOCABULARY]);
        add("output_norm.weight".into(), &[width]);
        if !self.tied {
            add("output.weight".into(), &[width, VOCABULARY]);
        }
        if self.extras && llama {
            add("rope_freqs.weight".into(), &[head / 2]);
        }
        let kv = head * u64::from(self.kv_heads);
        for block in 0..self.blocks {
            let mut tensor = |stem: &str, shape: &[u64]| {
                add(format!("blk.{block}.{stem}.weight"), shape);
                if self.extras && llama && shape.len() == 2 && stem != "ffn_gate_inp" {
                    add(format!("blk.{block}.{stem}.bias"), &shape[1..]);
                }
            };
            for (stem, rows) in [("attn_q", width), ("attn_k", kv), ("attn_v", kv), ("attn_output", width)] {
                tensor(stem, &[width, rows]);
            }
            tensor("attn_norm", &[width]);
            tensor("ffn_norm", &[width]);
            let networks =
                [("", 2, experts == 0), ("_exps", 3, experts > 0), ("_shexp", 2, self.extras && !llama)];
            for (suffix, rank, _) in networks.into_iter().filter(|network| network.2) {
                tensor(&format!("ffn_gate{suffix}"), &[width, hidden, experts][..rank]);
                tensor(&format!("ffn_up{suffix}"), &[width, hidden, experts][..rank]);
                tensor(&format!("ffn_down{suffix}"), &[hidden, width, experts][..rank]);
            }
            if experts > 0 {
                tensor("ffn_gate_inp", &[width, experts]);
            }
        }
        contents
    }

    fn metadata(&self) -> Metadata {
        let (mut metadata, key) = (Metadata::new(), |name: &str| format!("{}.{name}", self.architecture));
        metadata.set("general.architecture", self.architecture);
        metadata.set(key("block_count"), self.blocks).set(key("context_length"), self.context);
        metadata.set(key("embedding_length"), self.width).set(key("feed_forward_length"), self.hidden);
        metadata
            .set(key("attention.head_count"), self.heads)
            .set(key("attention.head_count_kv"), self.kv_heads);
        metadata.set(key("attention.layer_norm_rms_epsilon"), 1e-5f32).set(key("rope.freq_base"), 500f32);
        if self.experts > 0 {
            metadata.set(key("expert_count"), self.experts).set(key("expert_used_count"), 2u32);
        }
        if self.architecture == "granitemoe" {
            metadata.set(key("embedding_scale"), 3f32).set(key("attention.scale"), 0.1f32);
            metadata.set(key("residual_scale"), 0.6f32).set(key("logit_scale"), 2f32);
            metadata.set(key("expert_shared_feed_forward_length"), if self.extras { self.hidden } else { 0 });
        } else if self.extras {
            metadata.set(key("rope.scaling.type"), "linear").set(key("rope.scaling.factor"), 2f32);
        }

        let special = ["<unk>", "<s>", "</s>", "<|user|>", "<|assistant|>"].map(|text| (text.to_owned(), 3));
        let bytes = (0..=255).map(|byte| (format!("<0x{byte:02X}>"), 6));
        let words = ["▁", "a", "b", "▁a", "ab", "é"].map(|text| (text.to_owned(), 1));
        let (tokens, kinds): (Vec<String>, Vec<i32>) = special.into_iter().chain(bytes).chain(words).unzip();
        metadata.set("tokenizer.ggml.model", "llama").set("tokenizer.ggml.scores", vec![0f32; tokens.len()]);
        metadata.set("tokenizer.ggml.tokens", tokens).set("tokenizer.ggml.token_type", kinds);
        metadata.set("tokenizer.chat_template", TEMPLATE);
        metadata
    }
}

impl Contents {
    /// The values of one tensor. They depend on its name, and not on its place in a file.
    pub fn values(&self, tensor: &TensorSpec) -> Vec<f32> {
        let seed = tensor
            .name()
            .bytes()
            .fold(self.seed, |seed, byte| seed.wrapping_mul(131).wrapping_add(byte.into()));
        let (size, centre) = match tensor.shape() {
            [_] if tensor.name().ends_with(".bias") => (0.3, 0.0),
            [_] => (0.5, 1.0),
            shape => ((3.0 / shape[0] as f32).sqrt(), 0.0),
        };
        noise(&mut fastrand::Rng::with_seed(seed), tensor.values() as usize, size)
            .iter()
            .map(|x| x + centre)
            .collect()
    }

    /// Writes the whole model.
    pub fn write(&self, path: &Path) -> Result<(), Error> {
        let mut writer = Writer::new(File::create(path)?, &self.metadata, &self.tensors)?;
        for tensor in &self.tensors {
            writer.write_data(&encode(tensor.encoding(), &self.values(tensor)))?;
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

//! The parts that decoder-only transformers share: sizes, embeddings, attention and the output.
//!
//! Shapes are given in PyTorch's order, as the checkpoint has them, and reversed for GGUF.

use std::path::Path;

use plimsoll_gguf::{Encode, Encoding, Metadata};

use super::Architecture;
use super::rope::{Rope, Scaling};
use crate::Error;
use crate::checkpoint::Checkpoint;
use crate::folder::Json;
use crate::recipe::{Recipe, Span, Tensor, Values};

const EMBEDDINGS: &str = "model.embed_tokens.weight";
const OUTPUT: &str = "lm_head.weight";

/// A recipe under construction, and the checkpoint that it draws on.
pub struct Decoder<'a> {
    pub config: &'a Json,
    pub layers: u32,
    pub width: u64,
    pub feed_forward: u64,
    head_size: u64,
    heads: u64,
    kv_heads: u64,
    vocabulary: u64,
    rope: Rope,
    name: &'static str,
    checkpoint: Checkpoint,
    recipe: Recipe,
}

impl<'a> Decoder<'a> {
    pub fn open(architecture: &Architecture, folder: &Path, config: &'a Json) -> Result<Self, Error> {
        refuse_variants(config)?;
        let Architecture { name, defaults, .. } = architecture;
        let layers = config.count("num_hidden_layers", None)?;
        let width = config.count("hidden_size", None)?;
        let feed_forward = config.count("intermediate_size", None)?;
        let vocabulary = config.count("vocab_size", None)?;
        let heads = config.count("num_attention_heads", None)?;
        let kv_heads = config.count("num_key_value_heads", Some(heads))?;
        let head_size = config.count("head_dim", Some(width / heads))?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(config.invalid(format!("{heads} attention heads cannot share {kv_heads} key heads")));
        }
        if !head_size.is_multiple_of(2) {
            return Err(config.invalid(format!("heads of {head_size} values cannot be rotated in pairs")));
        }
        let context = config.count("max_position_embeddings", Some(defaults.context))?;
        let norm_epsilon = config.positive("rms_norm_eps", Some(defaults.norm_epsilon))?;

        let mut decoder = Self {
            config,
            layers,
            width: width.into(),
            feed_forward: feed_forward.into(),
            head_size: head_size.into(),
            heads: heads.into(),
            kv_heads: kv_heads.into(),
            vocabulary: vocabulary.into(),
            rope: Rope::read(config, defaults.rope_theta)?,
            name,
            checkpoint: Checkpoint::open(folder)?,
            recipe: Recipe { metadata: Metadata::new(), tensors: Vec::new() },
        };
        decoder.recipe.metadata.set("general.architecture", name).set("general.type", "model");
        decoder.set("block_count", layers);
        decoder.set("context_length", context);
        decoder.set("embedding_length", width);
        decoder.set("feed_forward_length", feed_forward);
        decoder.set("vocab_size", vocabulary);
        decoder.set("attention.head_count", heads);
        decoder.set("attention.head_count_kv", kv_heads);
        decoder.set("attention.key_length", head_size);
        decoder.set("attention.value_length", head_size);
        decoder.set("attention.layer_norm_rms_epsilon", norm_epsilon);
        decoder.set("rope.dimension_count", head_size);
        decoder.set("rope.freq_base", decoder.rope.theta);
        Ok(decoder)
    }

    /// Sets a key under the architecture's name.
    pub fn set(&mut self, key: &str, value: impl Encode) {
        self.recipe.metadata.set(format!("{}.{key}", self.name), value);
    }

    /// Records how many experts a layer has and how many a token uses, and gives the former.
    pub fn experts(&mut self) -> Result<u64, Error> {
        let experts = self.config.count("num_local_experts", Some(8))?;
        let used = self.config.count("num_experts_per_tok", Some(2))?;
        if used > experts {
            return Err(self.config.invalid(format!("a token cannot use {used} of {experts} experts")));
        }
        self.set("expert_count", experts);
        self.set("expert_used_count", used);
        Ok(experts.into())
    }

    /// Takes one of a layer's tensors from the checkpoint.
    pub fn take(&mut self, layer: u32, from: &str, shape: &[u64]) -> Result<Span, Error> {
        self.checkpoint.take(&format!("model.layers.{layer}.{from}"), shape)
    }

    /// Adds one of a layer's tensors to the output.
    pub fn put(&mut self, layer: u32, to: &str, shape: &[u64], values: Values) {
        self.push(format!("blk.{layer}.{to}"), shape, values);
    }

    /// Moves one of a layer's tensors to the output unchanged.
    pub fn rename(&mut self, layer: u32, from: &str, to: &str, shape: &[u64]) -> Result<(), Error> {
        let span = self.take(layer, from, shape)?;
        self.put(layer, to, shape, Values::Joined(vec![span]));
        Ok(())
    }

    /// Moves a projection's weight, and its bias if it has one.
    pub fn linear(
        &mut self,
        layer: u32,
        from: &str,
        to: &str,
        shape: [u64; 2],
        bias: bool,
    ) -> Result<(), Error> {
        for (part, shape) in parts(&shape, bias) {
            self.rename(layer, &format!("{from}.{part}"), &format!("{to}.{part}"), shape)?;
        }
        Ok(())
    }

    /// Moves a layer's attention, with the norms before and after it.
    pub fn attention(&mut self, layer: u32) -> Result<(), Error> {
        let bias = self.config.get("attention_bias")?.unwrap_or(false);
        let (width, queries, keys) =
            (self.width, self.heads * self.head_size, self.kv_heads * self.head_size);
        self.rename(layer, "input_layernorm.weight", "attn_norm.weight", &[width])?;
        for (letter, outputs) in [('q', queries), ('k', keys)] {
            for (part, shape) in parts(&[outputs, width], bias) {
                let span = self.take(layer, &format!("self_attn.{letter}_proj.{part}"), shape)?;
                let (rows, row) = (self.head_size as usize, (span.values / outputs) as usize);
                self.put(
                    layer,
                    &format!("attn_{letter}.{part}"),
                    shape,
                    Values::Interleaved { span, rows, row },
                );
            }
        }
        self.linear(layer, "self_attn.v_proj", "attn_v", [keys, width], bias)?;
        self.linear(layer, "self_attn.o_proj", "attn_output", [width, queries], bias)?;
        self.rename(layer, "post_attention_layernorm.weight", "ffn_norm.weight", &[width])
    }

    /// Moves the embedding table, and the output projection unless it is the same table.
    pub fn embeddings(&mut self) -> Result<(), Error> {
        let shape = [self.vocabulary, self.width];
        let has_output = self.checkpoint.has(OUTPUT);
        if !self.config.get("tie_word_embeddings")?.unwrap_or(!has_output) {
            self.rename_global(EMBEDDINGS, "token_embd.weight", &shape)?;
            return self.rename_global(OUTPUT, "output.weight", &shape);
        }
        // A tied table is saved under either name, or under both.
        let saved_as = if has_output && !self.checkpoint.has(EMBEDDINGS) { OUTPUT } else { EMBEDDINGS };
        self.rename_global(saved_as, "token_embd.weight", &shape)?;
        self.checkpoint.discard(|name| name == OUTPUT);
        Ok(())
    }

    /// Adds the last norm and the rope's scaling, and checks that the whole checkpoint was used.
    pub fn finish(mut self) -> Result<Recipe, Error> {
        self.rename_global("model.norm.weight", "output_norm.weight", &[self.width])?;
        match self.rope.scaling {
            Scaling::None => {}
            Scaling::Linear { factor } => {
                self.set("rope.scaling.type", "linear");
                self.set("rope.scaling.factor", factor);
            }
            Scaling::Llama3(bands) => {
                let divisors = bands.divisors(self.rope.theta, self.head_size);
                self.push("rope_freqs.weight".into(), &[self.head_size / 2], Values::Computed(divisors));
            }
        }
        // Old checkpoints saved the rope's frequencies, which follow from the configuration.
        self.checkpoint.discard(|name| name.ends_with(".rotary_emb.inv_freq"));
        self.checkpoint.finish()?;
        Ok(self.recipe)
    }

    fn rename_global(&mut self, from: &str, to: &str, shape: &[u64]) -> Result<(), Error> {
        let span = self.checkpoint.take(from, shape)?;
        self.push(to.into(), shape, Values::Joined(vec![span]));
        Ok(())
    }

    fn push(&mut self, name: String, shape: &[u64], values: Values) {
        let shape = shape.iter().rev().copied().collect();
        self.recipe.tensors.push(Tensor { name, shape, exact: Encoding::F32, values });
    }
}

/// The suffixes and shapes of a projection's tensors.
fn parts(shape: &[u64; 2], bias: bool) -> impl Iterator<Item = (&'static str, &[u64])> {
    [("weight", &shape[..])].into_iter().chain(bias.then_some(("bias", &shape[..1])))
}

/// Refuses settings that GGUF cannot record, and that would make the model wrong if ignored.
fn refuse_variants(config: &Json) -> Result<(), Error> {
    if let Some(quantization) = config.section("quantization_config")? {
        let method: String = quantization.get("quant_method")?.unwrap_or_else(|| "another tool".into());
        let what = format!("a checkpoint quantized with {method}");
        return Err(Error::unsupported(&config.path, what, &["F32", "F16", "BF16"]));
    }
    match config.get::<String>("hidden_act")?.as_deref() {
        None | Some("silu" | "swish") => Ok(()),
        Some(other) => Err(Error::unsupported(&config.path, format!("the activation {other:?}"), &["silu"])),
    }
}

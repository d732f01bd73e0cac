//! Seeded draft heads, each with a model that it fits.

use std::path::Path;

use plimsoll_backend_api::host::{Plugin, Plugins};
use plimsoll_engine::{Files, Gguf, Host, Settings};
use plimsoll_gguf::{Encode, Encoding, TensorSpec};

use crate::{Contents, Spec, VOCABULARY, relative_error};

/// The width of the seeded models, and the size of their attention heads.
const WIDTH: u64 = 128;
const HEAD: u64 = 32;
/// The logits of a head that drafts from a part of the vocabulary.
const SOME_TOKENS: u64 = 100;

/// A draft head and its target.
#[derive(Clone, Debug)]
pub struct HeadPair {
    /// The model.
    pub target: Contents,
    /// The head.
    pub head: Contents,
    architecture: &'static str,
    width: u64,
}

impl HeadPair {
    /// The names of [`seeded`](Self::seeded): one for each path through the heads.
    pub const NAMES: [&str; 9] = [
        "assistant",
        "assistant-extras",
        "eagle3",
        "eagle3-extras",
        "eagle3-last",
        "dflash",
        "dflash-swa",
        "dflash-gemma",
        "dflash-streams",
    ];

    /// The pair with this name.
    ///
    /// # Panics
    /// If it is none of the [`NAMES`](Self::NAMES).
    pub fn seeded(name: &str) -> Self {
        let of = |architecture, extras| Spec { architecture, extras, tied: extras, ..Spec::llama() };
        let mut pair;
        match name {
            "assistant" => pair = Self::assistant(&of("gemma4", false), 64),
            "assistant-extras" => pair = Self::assistant(&of("gemma4", true), 64),
            "eagle3" => pair = Self::eagle3(&Spec::llama(), WIDTH, [0, 2, 3]),
            "eagle3-extras" => {
                pair = Self::eagle3(&of("qwen35", true), 96, [3, 1, 2]);
                pair.key("norm_before_residual", true).key("norm_before_fc", true);
                pair.weight("enc.output_norm", &[3 * WIDTH]).weight("rope_freqs", &[HEAD / 2]);
                pair.weight("token_embd", &[96, VOCABULARY]).some_tokens();
            }
            "eagle3-last" => {
                let target = Spec { architecture: "gpt-oss", seed: 2, ..Spec::mixtral() };
                pair = Self::eagle3(&target, WIDTH, [1, 2, 4]);
            }
            "dflash" => pair = Self::dflash(&of("qwen3", true), 2, &["attn_v"]),
            "dflash-swa" => {
                pair = Self::dflash(&of("qwen35", true), 2, &["attn_v"]);
                pair.window(12).some_tokens().key("attention.causal", false);
            }
            "dflash-gemma" => {
                let parts = ["post_attention_norm", "post_ffw_norm", "layer_output_scale", "attn_sinks"];
                pair = Self::dflash(&of("gemma4", true), 2, &parts);
                pair.window(20).key("attention.causal", true).key("hidden_activation", "gelu_pytorch_tanh");
                pair.key("embedding_scale", 11f32).key("attention.scale", 0.5f32);
            }
            "dflash-streams" => {
                pair = Self::dflash(&Spec { architecture: "deepseek4", ..Spec::mixtral() }, 2, &["attn_v"]);
            }
            _ => panic!("no head is called {name}"),
        }
        pair
    }

    /// Writes the target as `m.gguf` and the head as `d.gguf`.
    ///
    /// # Panics
    /// If they cannot be written.
    pub fn write(&self, folder: &Path) {
        self.target.write(&folder.join("m.gguf")).unwrap();
        self.head.write(&folder.join("d.gguf")).unwrap();
    }

    /// Sets one of the head's keys.
    pub fn key(&mut self, name: &str, value: impl Encode) -> &mut Self {
        self.head.metadata.set(format!("{}.{name}", self.architecture), value);
        self
    }

    /// Adds a tensor to the head.
    ///
    /// # Panics
    /// If it has too many dimensions.
    pub fn weight(&mut self, stem: &str, shape: &[u64]) -> &mut Self {
        self.head.tensors.push(TensorSpec::new(format!("{stem}.weight"), shape, Encoding::F32).unwrap());
        self
    }

    /// The head has its target's tokenizer, and an FFN in each block.
    fn new(architecture: &'static str, target: &Spec, blocks: u32, width: u64) -> Self {
        let target = target.contents();
        let mut head = Contents { tensors: Vec::new(), seed: target.seed + 1, ..target.clone() };
        head.metadata.set("general.architecture", architecture);
        let mut pair = Self { target, head, architecture, width };
        pair.key("block_count", blocks).key("context_length", 512u32).key("embedding_length", width as u32);
        pair.key("feed_forward_length", WIDTH as u32).key("attention.head_count", 4u32);
        pair.key("attention.key_length", HEAD as u32).key("attention.value_length", HEAD as u32);
        pair.key("attention.layer_norm_rms_epsilon", 1e-5f32).key("rope.freq_base", 500f32);
        pair.weight("output_norm", &[width]);
        for block in 0..blocks {
            pair.in_block(block, &["attn_norm", "ffn_norm"], &[width]);
            pair.in_block(block, &["ffn_gate", "ffn_up"], &[width, WIDTH]);
            pair.in_block(block, &["ffn_down"], &[WIDTH, width]);
        }
        pair
    }

    fn in_block(&mut self, block: u32, stems: &[&str], shape: &[u64]) {
        for stem in stems {
            self.weight(&format!("blk.{block}.{stem}"), shape);
        }
    }

    fn some_tokens(&mut self) -> &mut Self {
        self.head.tensors.push(TensorSpec::new("d2t", &[SOME_TOKENS], Encoding::I64).unwrap());
        self.weight("output", &[self.width, SOME_TOKENS])
    }

    /// The first of two blocks has it.
    fn window(&mut self, window: u32) -> &mut Self {
        self.key("attention.sliding_window", window)
            .key("attention.sliding_window_pattern", vec![true, false])
    }

    /// Gemma 4's assistant, with two SWA layers and a full one.
    pub fn assistant(target: &Spec, width: u64) -> Self {
        let mut pair = Self::new("gemma4-assistant", target, 3, width);
        pair.key("embedding_length_out", WIDTH as u32).key("attention.head_count_kv", vec![2u32, 2, 1]);
        pair.key("nextn_predict_layers", 3u32).key("attention.shared_kv_layers", 3u32);
        pair.key("attention.sliding_window", 12u32).key("rope.freq_base_swa", 100f32);
        pair.key("attention.sliding_window_pattern", vec![true, true, false]);
        pair.key("embedding_length_per_layer_input", 0u32);
        for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"] {
            pair.key(key, 2 * HEAD as u32).key(&format!("{key}_swa"), HEAD as u32);
        }
        pair.weight("token_embd", &[width, VOCABULARY]).weight("rope_freqs", &[HEAD]);
        pair.weight("nextn.pre_projection", &[2 * WIDTH, width])
            .weight("nextn.post_projection", &[width, WIDTH]);
        for (block, head) in (0..).zip([HEAD, HEAD, 2 * HEAD]) {
            pair.in_block(block, &["attn_q"], &[width, 4 * head]);
            pair.in_block(block, &["attn_q_norm"], &[head]);
            pair.in_block(block, &["attn_output"], &[4 * head, width]);
            pair.in_block(block, &["post_attention_norm", "post_ffw_norm"], &[width]);
            pair.in_block(block, &["layer_output_scale"], &[1]);
        }
        pair
    }

    /// An EAGLE-3 head that reads `layers`, and borrows its target's embedding and LM head.
    pub fn eagle3(target: &Spec, width: u64, layers: [i32; 3]) -> Self {
        let mut pair = Self::new("eagle3", target, 1, width);
        pair.key("target_layers", layers.to_vec()).key("target_hidden_size", WIDTH as u32);
        pair.key("attention.head_count_kv", 2u32).key("rope.dimension_count", HEAD as u32);
        pair.weight("fc", &[3 * WIDTH, width]);
        pair.in_block(0, &["attn_norm_2"], &[width]);
        pair.in_block(0, &["attn_q"], &[2 * width, 4 * HEAD]);
        pair.in_block(0, &["attn_k", "attn_v"], &[2 * width, 2 * HEAD]);
        pair.in_block(0, &["attn_output"], &[4 * HEAD, width]);
        pair
    }

    /// A DFlash head of two blocks, each of which has the optional tensors `parts`. It drafts up to 7 tokens.
    pub fn dflash(target: &Spec, kv_heads: u32, parts: &[&str]) -> Self {
        let mut pair = Self::new("dflash", target, 2, WIDTH);
        pair.head.metadata.set("tokenizer.ggml.mask_token_id", VOCABULARY as u32 - 1);
        pair.key("target_layers", vec![1i32, 3])
            .key("block_size", 8u32)
            .key("attention.head_count_kv", kv_heads);
        pair.weight("fc", &[2 * WIDTH, WIDTH]).weight("enc.output_norm", &[WIDTH]);
        let kv = [WIDTH, u64::from(kv_heads) * HEAD];
        for block in 0..2 {
            pair.in_block(block, &["attn_q", "attn_output"], &[WIDTH, WIDTH]);
            pair.in_block(block, &["attn_k"], &kv);
            pair.in_block(block, &["attn_q_norm", "attn_k_norm"], &[HEAD]);
            for &part in parts {
                let shape: &[u64] = match part {
                    "attn_v" => &kv,
                    "attn_sinks" => &[4],
                    "layer_output_scale" => &[1],
                    _ => &[WIDTH],
                };
                pair.in_block(block, &[part], shape);
            }
        }
        pair
    }
}

/// Checks that a seeded head of each kind gives the CPU's logits when it and its target are on a plugin's `device`,
/// with allocated equal to planned and no op left to the CPU.
///
/// # Panics
/// If one does not.
pub fn assert_heads_agree(plugin: &Plugin, device: &str) {
    let mut plugins = Plugins::search(&[], &[plimsoll_cpu::table()], &[]);
    plugins.loaded.push(plugin.clone());
    let host = Host::new(plugins, None);
    let tokens = Vec::from_iter(20..55);
    for name in ["assistant", "eagle3", "dflash-gemma", "dflash"] {
        let folder = tempfile::tempdir().unwrap();
        HeadPair::seeded(name).write(folder.path());
        let [model, head] = ["m.gguf", "d.gguf"].map(|name| Gguf::open(folder.path().join(name)).unwrap());
        let mut files = Files::from(&model);
        files.draft_model = Some(&head);
        let [expected, found] = [("--backend", "cpu"), ("-dev", device)].map(|place| {
            let mut settings = Settings::default();
            for (flag, value) in [place, ("-md", "d"), ("-c", "64"), ("-ngl", "99"), ("-fitt", "0")] {
                settings.set(flag, value).unwrap();
            }
            let mut engine = host.admit(files, &settings).unwrap().load(&mut |_, _| ()).unwrap();
            tokens[..34].chunks(33).for_each(|tokens| engine.advance(0, tokens).unwrap());
            let count = if name.starts_with("dflash") { 3 } else { 1 };
            assert_eq!(engine.draft(0, &tokens, count).unwrap().len(), count, "{name}");
            let allocated = Vec::from_iter(engine.allocated().unwrap().iter().map(|device| device.total));
            let plan = engine.plan();
            assert_eq!(allocated, Vec::from_iter(plan.devices.iter().map(|device| device.total)), "{name}");
            assert!(plan.cpu_ops.is_empty(), "{name}: {:?}", plan.cpu_ops);
            assert_eq!(plan.companions.iter().any(|own| own.device == device), place.1 == device, "{name}");
            Vec::from_iter((0..count).flat_map(|row| engine.draft_logits(row).unwrap()))
        });
        let error = relative_error(&found, &expected);
        eprintln!("{name}: {:.3}%", 100.0 * error);
        assert!(error < 0.02, "{name}: {error}");
    }
}

//! The keys and tensors of each architecture, as llama.cpp's converter writes them.

mod bert;
mod deepseek4;
mod family;
mod gemma;
mod glm5;
mod inkling2;
mod lfm2;
mod llama;
mod mamba;
mod qwen;
mod qwen4;
mod streams;

use plimsoll_gguf::{Encode, Encoding, Metadata, TensorSpec};

use self::family::Family;
pub use self::family::set_keys;
pub(crate) use self::family::{FAMILIES, SHAPE_MATRICES, shape_header};
use crate::{Spec, VOCABULARY};

/// The size of a Gated DeltaNet head, and how many key heads and value heads there are.
const DELTA: [u32; 3] = [32, 2, 4];

/// MLA's latent size (`kv_lora_rank`), its rotary dimensions, and the rank of its queries.
const MLA: [u32; 3] = [64, 32, 96];

struct Header<'a> {
    spec: &'a Spec,
    vocabulary: u32,
    /// The size of an attention head.
    head: u32,
    metadata: Metadata,
    tensors: Vec<TensorSpec>,
    /// The block whose tensors are being added.
    block: u32,
    /// What the names of the tensors start with.
    prefix: String,
}

/// `keys` are set before the architecture's own.
pub(crate) fn header(spec: &Spec, keys: &str) -> (Metadata, Vec<TensorSpec>) {
    let mut header = Header::new(spec);
    header.common_keys();
    header.keys(keys);
    if header.is("bert nomic-bert modern-bert") {
        header.bert();
        return (header.metadata, header.tensors);
    }
    (Family::of(spec.architecture).keys)(&mut header);
    header.finish()
}

impl<'a> Header<'a> {
    fn new(spec: &'a Spec) -> Self {
        let mut metadata = Metadata::new();
        metadata.set("general.architecture", spec.architecture);
        let vocabulary = VOCABULARY as u32;
        let head = spec.width / spec.heads;
        Self { spec, vocabulary, head, metadata, tensors: Vec::new(), block: 0, prefix: String::new() }
    }

    /// Adds the tensors, once the keys are set.
    fn finish(mut self) -> (Metadata, Vec<TensorSpec>) {
        let family = Family::of(self.spec.architecture);
        (family.ends)(&mut self);
        for block in 0..self.spec.blocks {
            self.block = block;
            self.prefix = format!("blk.{block}.");
            (family.block)(&mut self);
        }
        (self.metadata, self.tensors)
    }

    fn is(&self, names: &str) -> bool {
        let like = match self.spec.architecture {
            "dream" | "qwen2vl" => "qwen2",
            "qwen3vl" => "qwen3",
            "qwen3vlmoe" | "llada-moe" | "rnd1" => "qwen3moe",
            "diffusion-gemma" => "gemma4",
            "gemma-embedding" => "gemma3",
            "lfm2moe" => "lfm2",
            other => other,
        };
        names.split(' ').any(|name| name == self.spec.architecture || name == like)
    }

    fn has_extras(&self, names: &str) -> bool {
        self.spec.extras && self.is(names)
    }

    /// The width of a block's own embedding. Only the dense Gemma 4 with extras has it, and shares KV too.
    fn layer_input(&self) -> u32 {
        if self.has_extras("gemma4") && self.spec.experts == 0 { 32 } else { 0 }
    }

    fn key(&mut self, name: &str, value: impl Encode) -> &mut Self {
        self.metadata.set(format!("{}.{name}", self.spec.architecture), value);
        self
    }

    fn tensor(&mut self, name: &str, shape: &[u32]) {
        let plain = shape.len() == 1
            || !name.ends_with(".weight")
            || ["gate_inp", "norm", "conv1d", ".conv."].iter().any(|part| name.contains(part));
        let encoding = if plain { Encoding::F32 } else { self.spec.encoding };
        let shape = shape.iter().map(|&n| n.into());
        let tensor =
            TensorSpec::new(format!("{}{name}", self.prefix), &shape.collect::<Vec<u64>>(), encoding);
        self.tensors.push(tensor.expect("whole blocks"));
    }

    fn weight(&mut self, stem: &str, shape: &[u32], biased: bool) {
        self.tensor(&format!("{stem}.weight"), shape);
        if biased {
            self.tensor(&format!("{stem}.bias"), &shape[1..]);
        }
        let multiplied = shape.len() > 1 && !["ffn_gate_inp", "ssm_conv1d"].contains(&stem);
        if self.spec.factors && multiplied && !self.prefix.is_empty() {
            self.tensor(&format!("{stem}.scale"), &[shape.get(2).copied().unwrap_or(1)]);
        }
    }

    fn common_keys(&mut self) {
        let spec = self.spec;
        self.key("block_count", spec.blocks).key("context_length", spec.context);
        self.key("embedding_length", spec.width).key("feed_forward_length", spec.hidden);
        self.key("attention.head_count", spec.heads).key("attention.head_count_kv", spec.kv_heads);
        self.key("attention.layer_norm_rms_epsilon", 1e-5f32).key("rope.freq_base", 500f32);
        if spec.experts > 0 {
            self.key("expert_count", spec.experts).key("expert_used_count", 2u32);
        }
    }

    fn own_keys(&mut self) {
        let spec = self.spec;
        let head = self.head;
        if self.is("granite granitemoe") {
            self.key("embedding_scale", 3f32).key("attention.scale", 0.1f32);
            self.key("residual_scale", 0.6f32).key("logit_scale", 2f32);
        }
        if self.has_extras("granitemoe") || self.is("qwen35moe") {
            self.key("expert_shared_feed_forward_length", spec.hidden);
        }
        if self.is("qwen3moe qwen35moe gpt-oss glm4moe") {
            self.key("expert_feed_forward_length", spec.hidden);
        }
        if self.has_extras("llama gemma3") {
            self.key("rope.scaling.type", "linear").key("rope.scaling.factor", 2f32);
        }
        if self.has_extras("mistral3 qwen2 qwen3 gpt-oss") {
            self.key("rope.scaling.type", "yarn").key("rope.scaling.factor", 8f32);
            self.key("rope.scaling.original_context_length", if self.is("mistral3") { 16u32 } else { 256 });
        }
        if self.has_extras("mistral3") {
            self.key("attention.temperature_scale", 0.3f32).key("rope.scaling.yarn_log_multiplier", 0.7f32);
            self.key("rope.scaling.yarn_beta_fast", 2f32).key("rope.scaling.yarn_beta_slow", 0.1f32);
        }
        if self.has_extras("phi3") {
            // Every rotated position then has the long factors, so a batch and single tokens give the same logits.
            self.key("rope.scaling.original_context_length", 1u32).key("rope.scaling.attn_factor", 1.2f32);
        }
        if self.is("gemma3 gpt-oss") {
            self.key("attention.sliding_window", 12u32);
        }
        if self.is("gemma3") {
            self.key("attention.sliding_window_pattern", if spec.extras { 3u32 } else { 4 });
        }
        if self.is("gemma4") {
            self.gemma4_keys();
        }
        if self.is("deepseek2") {
            self.deepseek_keys();
        }
        if self.is("qwen35 qwen35moe glm4moe") {
            self.key("rope.dimension_count", head / 2);
        }
        if self.is("qwen35 qwen35moe") {
            let [size, key_heads, heads] = DELTA;
            self.key("rope.dimension_sections", vec![3, 3, 2, 0])
                .key("full_attention_interval", 2 + 2 * u32::from(!spec.extras));
            self.key("ssm.conv_kernel", 4u32).key("ssm.state_size", size).key("ssm.inner_size", size * heads);
            self.key("ssm.group_count", key_heads).key("ssm.time_step_rank", heads);
        }
        if self.is("glm4moe") {
            self.key("leading_dense_block_count", 1u32).key("expert_shared_count", 1u32);
            self.key("expert_weights_norm", spec.extras).key("expert_weights_scale", 1.5f32);
        }
        if self.is("qwen2vl") {
            self.key("rope.dimension_sections", vec![4, 6, 6, 0]);
        }
        if self.is("qwen3vl qwen3vlmoe") {
            self.key("rope.dimension_sections", vec![6, 5, 5, 0]).key("n_deepstack_layers", 2u32);
        }
        if self.is("dream llada llada-moe rnd1 diffusion-gemma") {
            self.diffusion_keys();
        }
        if self.is("gemma-embedding") {
            self.key("pooling_type", if spec.extras { 1u32 } else { 3 }).key("attention.causal", false);
        }
        if self.has_extras("gemma-embedding") {
            self.key("dense_2_feat_in", spec.width).key("dense_2_feat_out", spec.hidden);
            self.key("dense_3_feat_in", spec.hidden).key("dense_3_feat_out", spec.width);
            self.weight("dense_2", &[spec.width, spec.hidden], false);
            self.weight("dense_3", &[spec.hidden, spec.width], false);
        }
        if self.is("lfm2") {
            let counts: Vec<u32> = (0..spec.blocks).map(|block| spec.kv_heads * (block % 2)).collect();
            self.key("attention.head_count_kv", counts).key("shortconv.l_cache", 3u32);
        }
    }

    fn diffusion_keys(&mut self) {
        self.key("attention.causal", false);
        self.metadata.set("tokenizer.ggml.mask_token_id", 0u32);
        if self.is("llada llada-moe diffusion-gemma") {
            self.metadata.set("diffusion.shift_logits", false);
        }
        if self.is("diffusion-gemma") {
            self.key("attention.sliding_window", 24u32);
            self.metadata.set("diffusion.canvas_length", 8u32).set("diffusion.eb_max_steps", 6u32);
        }
    }

    /// Odd blocks have full attention, with half as many KV heads of twice the size.
    fn gemma4_keys(&mut self) {
        let spec = self.spec;
        let head = self.head;
        let own = self.layer_input();
        self.key("attention.sliding_window", 12u32).key("embedding_length_per_layer_input", own);
        self.key("attention.shared_kv_layers", if own > 0 { spec.blocks.saturating_sub(2) } else { 0 });
        self.key(
            "attention.sliding_window_pattern",
            Vec::from_iter((0..spec.blocks).map(|block| block % 2 == 0)),
        );
        self.key(
            "attention.head_count_kv",
            Vec::from_iter((0..spec.blocks).map(|block| spec.kv_heads >> (block % 2))),
        );
        for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"] {
            self.key(key, 2 * head).key(&format!("{key}_swa"), head);
        }
        self.key("rope.freq_base_swa", 100f32)
            .key("final_logit_softcapping", 3f32)
            .key("expert_feed_forward_length", spec.hidden);
    }

    /// With extras it is like V3, and without them like V2-Lite.
    fn deepseek_keys(&mut self) {
        let [latent, rotary, rank] = MLA;
        let spec = self.spec;
        let head = self.head;
        self.key("vocab_size", VOCABULARY as u32).key("rope.dimension_count", rotary);
        if spec.unsplit {
            self.key("attention.head_count_kv", spec.heads);
            self.key("attention.key_length", head + rotary).key("attention.value_length", head);
        } else {
            self.key("attention.head_count_kv", 1u32);
            self.key("attention.key_length", latent + rotary).key("attention.value_length", latent);
            self.key("attention.key_length_mla", head + rotary).key("attention.value_length_mla", head);
        }
        self.key("attention.kv_lora_rank", latent)
            .key("attention.q_lora_rank", if spec.extras { rank } else { 0 });
        self.key("leading_dense_block_count", 1u32)
            .key("expert_shared_count", 1u32)
            .key("expert_feed_forward_length", spec.hidden);
        self.key("rope.scaling.type", "yarn").key("rope.scaling.factor", 8f32);
        self.key("rope.scaling.original_context_length", 256u32)
            .key("rope.scaling.yarn_log_multiplier", 0.0707f32);
        if spec.extras {
            self.key("expert_gating_func", 2u32)
                .key("expert_weights_norm", true)
                .key("expert_weights_scale", 1.5f32);
            self.key("expert_group_count", 2u32).key("expert_group_used_count", 1u32);
        }
    }

    fn mla(&mut self) {
        let [latent, rotary, rank] = MLA;
        let &Spec { width, heads, extras, .. } = self.spec;
        let head = self.head;
        if extras {
            self.weight("attn_q_a", &[width, rank], false);
            self.weight("attn_q_a_norm", &[rank], false);
        }
        let (stem, columns) = if extras { ("attn_q_b", rank) } else { ("attn_q", width) };
        self.weight(stem, &[columns, heads * (head + rotary)], false);
        self.weight("attn_kv_a_mqa", &[width, latent + rotary], false);
        self.weight("attn_kv_a_norm", &[latent], false);
        if self.spec.unsplit {
            self.weight("attn_kv_b", &[latent, heads * 2 * head], false);
        } else {
            self.weight("attn_k_b", &[head, latent, heads], false);
            self.weight("attn_v_b", &[latent, head, heads], false);
        }
        self.weight("attn_output", &[width, width], false);
    }

    fn gemma4_block(&mut self, block: u32) {
        let Spec { width, heads, kv_heads, hidden, experts, extras, .. } = *self.spec;
        let head = self.head << (block % 2);
        let kv = self.head * kv_heads;
        self.weight("attn_q", &[width, heads * head], false);
        self.weight("attn_k", &[width, kv], false);
        self.weight("attn_output", &[heads * head, width], false);
        if block.is_multiple_of(2) || !extras {
            self.weight("attn_v", &[width, kv], false);
        }
        ["attn_q_norm", "attn_k_norm"].into_iter().for_each(|stem| self.weight(stem, &[head], false));
        self.weight("layer_output_scale", &[1], false);
        if self.is("diffusion-gemma") {
            self.weight("enc_layer_output_scale", &[1], false);
        }
        if let own @ 1.. = self.layer_input() {
            self.weight("inp_gate", &[width, own], false);
            self.weight("proj", &[own, width], false);
            self.weight("post_norm", &[width], false);
        }
        self.ffn("", &[width, hidden], None, false);
        let norms = [
            "attn_norm",
            "post_attention_norm",
            "ffn_norm",
            "post_ffw_norm",
            "pre_ffw_norm_2",
            "post_ffw_norm_1",
            "post_ffw_norm_2",
        ];
        norms[..if experts > 0 { 7 } else { 4 }].iter().for_each(|stem| self.weight(stem, &[width], false));
        if experts > 0 {
            self.weight("ffn_gate_inp", &[width, experts], false);
            self.tensor("ffn_gate_inp.scale", &[width]);
            self.ffn("_exps", &[width, hidden, experts], Some("ffn_gate_up_exps"), false);
            self.tensor("ffn_down_exps.scale", &[experts]);
        }
    }

    fn ends(&mut self) {
        let width = self.spec.width;
        let vocabulary = self.vocabulary;
        let pairs = self.head / 2;
        self.weight("token_embd", &[width, vocabulary], false);
        self.weight(if self.is("lfm2") { "token_embd_norm" } else { "output_norm" }, &[width], false);
        if !self.spec.tied {
            self.weight("output", &[width, vocabulary], false);
        }
        if self.has_extras("llama") || self.is("gemma4") {
            self.weight("rope_freqs", &[if self.is("gemma4") { 2 * pairs } else { pairs }], false);
        }
        if let own @ 1.. = self.layer_input() {
            self.weight("per_layer_token_embd", &[own * self.spec.blocks, vocabulary], false);
            self.weight("per_layer_model_proj", &[width, own * self.spec.blocks], false);
            self.weight("per_layer_proj_norm", &[own], false);
        }
        if self.is("diffusion-gemma") {
            let hidden = self.spec.hidden;
            self.weight("self_cond_pre_norm", &[width], false);
            self.weight("self_cond_gate", &[width, hidden], false);
            self.weight("self_cond_up", &[width, hidden], false);
            self.weight("self_cond_down", &[hidden, width], false);
        }
        if self.has_extras("phi3") {
            ["rope_factors_long", "rope_factors_short"]
                .into_iter()
                .for_each(|stem| self.weight(stem, &[pairs], false));
        }
    }

    fn block(&mut self, block: u32) {
        let Spec { width, hidden, experts, extras, .. } = *self.spec;
        let recurrent = !(block + 1).is_multiple_of(if extras || self.is("lfm2") { 2 } else { 4 });
        if recurrent && self.is("lfm2") {
            self.short_conv();
        } else if recurrent && self.is("qwen35 qwen35moe") {
            self.delta_rule();
        } else if self.is("deepseek2") {
            self.mla();
        } else {
            self.attention();
        }
        self.weight("attn_norm", &[width], false);
        let norms: &[&str] = match self.spec.architecture {
            "gemma3" | "gemma-embedding" => &["post_attention_norm", "ffn_norm", "post_ffw_norm"],
            "qwen35" | "qwen35moe" | "gpt-oss" | "glm4moe" => &["post_attention_norm"],
            _ => &["ffn_norm"],
        };
        norms.iter().for_each(|stem| self.weight(stem, &[width], false));

        if experts == 0 || (self.is("glm4moe deepseek2") && block == 0) {
            let fused = self.is("phi3").then_some("ffn_up");
            return self.ffn("", &[width, hidden], fused, self.has_extras("llama"));
        }
        let fused = self.has_extras("qwen35moe").then_some("ffn_gate_up_exps");
        self.ffn("_exps", &[width, hidden, experts], fused, self.is("gpt-oss"));
        if self.has_extras("granitemoe") || self.is("qwen35moe glm4moe deepseek2") {
            self.ffn("_shexp", &[width, hidden], None, false);
        }
        self.weight("ffn_gate_inp", &[width, experts], self.is("gpt-oss"));
        if self.is("qwen35moe") {
            self.weight("ffn_gate_inp_shexp", &[width], false);
        }
        if self.is("glm4moe") || self.has_extras("deepseek2") {
            self.tensor("exp_probs_b.bias", &[experts]);
        }
    }

    fn attention(&mut self) {
        let width = self.spec.width;
        let head = self.head;
        let kv = head * self.spec.kv_heads;
        let inner = head * self.spec.heads;
        let queries = if self.is("qwen35 qwen35moe qwen3next") { 2 * inner } else { inner };
        let biased = self.is("qwen2 gpt-oss") || self.has_extras("llama glm4moe");
        let parts: &[(&str, u32)] = if self.is("phi3") {
            &[("attn_qkv", queries + 2 * kv)]
        } else {
            &[("attn_q", queries), ("attn_k", kv), ("attn_v", kv)]
        };
        parts.iter().for_each(|&(stem, rows)| self.weight(stem, &[width, rows], biased));
        self.weight("attn_output", &[inner, width], self.is("gpt-oss") || self.has_extras("llama"));
        if self.is("qwen3 qwen3moe qwen35 qwen35moe qwen3next gemma3 lfm2 muse-glimmer")
            || self.has_extras("glm4moe")
        {
            ["attn_q_norm", "attn_k_norm"].into_iter().for_each(|stem| self.weight(stem, &[head], false));
        }
        if self.is("gpt-oss") {
            self.weight("attn_sinks", &[self.spec.heads], false);
        }
    }

    fn short_conv(&mut self) {
        let width = self.spec.width;
        self.weight("shortconv.in_proj", &[width, 3 * width], false);
        self.weight("shortconv.conv", &[self.size("shortconv.l_cache"), width], false);
        self.weight("shortconv.out_proj", &[width, width], false);
    }

    /// The channels of its convolution, those of them that are values, and the value heads.
    fn delta_rule_sizes(&self) -> [u32; 3] {
        let inner = self.size("ssm.inner_size");
        [
            inner + 2 * self.size("ssm.group_count") * self.size("ssm.state_size"),
            inner,
            self.size("ssm.time_step_rank"),
        ]
    }

    fn delta_rule(&mut self) {
        let [channels, inner, heads] = self.delta_rule_sizes();
        for (stem, rows) in
            [("attn_qkv", channels), ("attn_gate", inner), ("ssm_alpha", heads), ("ssm_beta", heads)]
        {
            self.weight(stem, &[self.spec.width, rows], false);
        }
        self.delta_rule_core();
    }

    /// All that follows its input projections.
    fn delta_rule_core(&mut self) {
        let [channels, inner, heads] = self.delta_rule_sizes();
        self.weight("ssm_conv1d", &[self.size("ssm.conv_kernel"), channels], false);
        self.weight("ssm_norm", &[inner / heads], false);
        self.weight("ssm_out", &[inner, self.spec.width], false);
        ["ssm_a", "ssm_dt.bias"].into_iter().for_each(|name| self.tensor(name, &[heads]));
    }

    /// `shape` is the width, the hidden size, and the experts if there are any.
    fn ffn(&mut self, suffix: &str, shape: &[u32], fused: Option<&str>, biased: bool) {
        match fused {
            Some(stem) => self.weight(stem, &[&[shape[0], 2 * shape[1]], &shape[2..]].concat(), biased),
            None => ["gate", "up"]
                .into_iter()
                .for_each(|part| self.weight(&format!("ffn_{part}{suffix}"), shape, biased)),
        }
        self.weight(&format!("ffn_down{suffix}"), &[&[shape[1], shape[0]], &shape[2..]].concat(), biased);
    }
}

//! Every way in which Ollama's files differ from llama.cpp's, so that nothing else needs to know of them.
//!
//! Ollama has a converter of its own, and had an engine of its own, with other names and other defaults. No key says
//! who wrote a file, so each rule either suits any file or waits for something that only that converter writes.

mod mtp;
mod tokenizer;
mod vision;

use crate::amend::{Editor, respelled};
use crate::{Array, Gguf, Value};

/// Its names of architectures, and the usual ones.
const ARCHITECTURES: [(&str, &str); 2] = [("gptoss", "gpt-oss"), ("glm4moelite", "deepseek2")];

/// Its names of keys in any architecture, and the usual ones.
const KEYS: [(&str, &str); 11] = [
    (".rope.global.freq_base", ".rope.freq_base"),
    (".rope.local.freq_base", ".rope.freq_base_swa"),
    (".rope.scaling.beta_fast", ".rope.scaling.yarn_beta_fast"),
    (".rope.scaling.beta_slow", ".rope.scaling.yarn_beta_slow"),
    (".rope.scaling.extrapolation_factor", ".rope.scaling.yarn_ext_factor"),
    (".rope.scaling.mscale_all_dim", ".rope.scaling.yarn_log_multiplier"),
    (".rope.scaling_beta", ".attention.temperature_scale"),
    (".rope.mrope_section", ".rope.dimension_sections"),
    (".mrope_sections", ".rope.dimension_sections"),
    (".norm_top_k_prob", ".expert_weights_norm"),
    (".attention.head_dim", ".attention.key_length"),
];

/// Its names of a block's tensors in any architecture, and the usual ones.
const TENSORS: [(&str, &str); 4] = [
    ("attn_out", "attn_output"),
    ("attn_sinks", "attn_sinks.weight"),
    ("exp_probs_b", "exp_probs_b.bias"),
    ("ssm_dt", "ssm_dt.bias"),
];

const GEMMA4_TENSORS: [(&str, &str); 8] = [
    ("attn_post_norm", "post_attention_norm"),
    ("ffn_pre_norm", "ffn_norm"),
    ("ffn_pre_norm_2", "pre_ffw_norm_2"),
    ("ffn_post_norm", "post_ffw_norm"),
    ("ffn_post_norm_1", "post_ffw_norm_1"),
    ("ffn_post_norm_2", "post_ffw_norm_2"),
    ("ffn_gate_inp.per_expert_scale", "ffn_down_exps.scale"),
    ("layer_scalar", "layer_output_scale.weight"),
];

/// Whether a tensor is of another model that is bundled in a language model's file: a vision or audio tower, its
/// projector, or a drafter.
pub fn is_bundled_tensor(name: &str) -> bool {
    let prefixes = ["v.", "a.", "mm.", "resampler.", "model.vision_tower.", "mtp.", "nextn.", "draft."];
    prefixes.iter().any(|prefix| name.starts_with(prefix))
}

/// Whether a key describes such a model. It is given without the architecture's name.
pub fn is_bundled_key(key: &str) -> bool {
    let prefixes = ["vision.", "vision_", "audio.", "mm.", "draft.", "image_token_", "video_token_"];
    key == "spatial_merge_size" || prefixes.iter().any(|prefix| key.starts_with(prefix))
}

/// Gives `file` the usual spellings. One that has them already is not changed.
pub(crate) fn respell(file: &mut Gguf) {
    let Some(mut editor) = Editor::new(file) else { return };
    let file = &mut editor;
    match file.architecture.as_str() {
        "gptoss" => gpt_oss(file),
        "glm4moelite" => glm_flash(file),
        "gemma2" if tokenizer::MARKS.iter().any(|key| file.has(key)) => tokenizer::gemma(file),
        "gemma3" if file.has_tensor_with("dense.0.") => file.rename_architecture("gemma-embedding"),
        "gemma3" => gemma3(file),
        "gemma4" => file.rename_in_blocks(&GEMMA4_TENSORS),
        "lfm2" | "lfm2moe" => lfm2(file),
        "llama" => llama(file),
        "mistral3" => mistral3(file),
        "nemotron_h" | "nemotron_h_moe" => nemotron(file),
        "phi3" => phi3(file),
        "qwen3next" | "qwen35" | "qwen35moe" => qwen35(file),
        "qwen3vl" | "qwen3vlmoe" => qwen3_vl(file),
        "deepseek2" | "gpt-oss" | "qwen2" | "qwen3" | "qwen3moe" => {}
        _ => return,
    }
    tokenizer::respell(file);
    if let Some((_, usual)) = ARCHITECTURES.iter().find(|(own, _)| *own == file.architecture) {
        file.rename_architecture(usual);
    }
    KEYS.iter().for_each(|(from, to)| file.rename(from, to));
    file.rename_in_blocks(&TENSORS);
    file.remove_if(".rope.scaling.type", |kind| matches!(kind.to(), Some("" | "default")));
    if let Some(hidden) =
        file.dimension("blk.0.ffn_down_exps.weight", 0).filter(|_| file.architecture != "llama")
    {
        file.fill(".expert_feed_forward_length", hidden);
    }
}

fn gpt_oss(file: &mut Editor<'_>) {
    file.fill(".rope.scaling.type", "yarn");
    file.rename_in_blocks(&[("ffn_norm", "post_attention_norm")]);
    // Its first files have gates and ups in alternate rows, under the name of a tensor that has all gates first.
    file.rename_in_blocks(&[("ffn_gate_up_exps", "ffn_interleaved_gate_up_exps")]);
}

/// GLM-4.7-Flash has the sizes of a head and those of the MLA cache under each other's keys.
fn glm_flash(file: &mut Editor<'_>) {
    let sizes = file.get::<u32>(".attention.kv_lora_rank").zip(file.get::<u32>(".rope.dimension_count"));
    let Some((latent, rotary)) = sizes.filter(|_| file.has_tensor_with("blk.0.attn_k_b.")) else { return };
    for (length, cached) in [("key_length", latent.saturating_add(rotary)), ("value_length", latent)] {
        let key = format!(".attention.{length}");
        if let Some(head) = file.get::<u32>(&key) {
            file.set(&format!("{key}_mla"), head);
            file.set(&key, cached);
        }
    }
    file.set(".attention.head_count_kv", 1u32);
}

/// Its engine knew Gemma 3's constants, so its files leave them out.
fn gemma3(file: &mut Editor<'_>) {
    /// The blocks of the 1B model, and of those whose RoPE is scaled.
    const SIZES: (u32, [u32; 3]) = (26, [34, 48, 62]);
    const EPSILON: &str = ".attention.layer_norm_rms_epsilon";
    let marks =
        [".rope.global.freq_base", ".rope.local.freq_base", ".mm.tokens_per_image", ".vision.block_count"];
    let is_marked = marks.iter().chain(&tokenizer::MARKS).any(|key| file.has(key));
    if !is_marked && file.has(EPSILON) && !file.has_tensor_with("v.") {
        return;
    }
    let blocks = file.get(".block_count").unwrap_or(0);
    // An early converter gave every text model the cap of Gemma 2. Gemma 3 has none.
    if file.has(".rope.global.freq_base") || blocks == SIZES.0 {
        file.remove_if(".final_logit_softcapping", |cap| cap.to() == Some(30f32));
    }
    file.rename(".rope.global.freq_base", ".rope.freq_base");
    file.fill(".rope.freq_base", 1e6f32);
    file.fill(EPSILON, 1e-6f32);
    let is_scaled = SIZES.1.contains(&blocks) || file.get::<u32>(".context_length") >= Some(131_072);
    if is_scaled && !file.has(".rope.scaling.factor") {
        file.fill(".rope.scaling.type", "linear");
        file.set(".rope.scaling.factor", 8f32);
    }
    tokenizer::gemma3(file);
}

fn lfm2(file: &mut Editor<'_>) {
    // Embeddings have unit length here in any case.
    file.remove(".normalize_embeddings");
    if file.has_tensor_with("output_norm.") && !file.has_tensor_with("token_embd_norm.") {
        file.file.rename_tensors(|name| respelled(name, &[("output_norm", "token_embd_norm")]));
        // It states the size from before the model's own rounding.
        if let Some(hidden) = file.dimension("blk.0.ffn_gate.weight", 1) {
            file.set(".feed_forward_length", hidden);
        }
    }
}

/// It counts the rotary dimensions from the model's width, even where a head has another size.
fn llama(file: &mut Editor<'_>) {
    if let Some(head) = file.get::<u32>(".attention.head_dim") {
        file.set(".rope.dimension_count", head);
        file.fill(".attention.value_length", head);
    }
}

/// YaRN's gain is that of `mscale` over that of `mscale_all_dim`. The usual keys take the first to be 1.
fn mistral3(file: &mut Editor<'_>) {
    let stated = |key: &str| file.get::<f32>(key).filter(|&number| number != 0.0);
    let weights = stated(".rope.scaling.mscale").zip(stated(".rope.scaling.mscale_all_dim"));
    if let Some(((weight, _), factor)) = weights.zip(stated(".rope.scaling.factor")) {
        let gain = |weight: f32| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        file.fill(".rope.scaling.attn_factor", gain(weight) / gain(1.0));
    }
    file.remove_if(".rope.scaling.mscale", |weight| weight.to::<f32>().is_some());
}

/// It does not state the width of latent experts.
fn nemotron(file: &mut Editor<'_>) {
    file.rename_in_blocks(&[("ffn_latent_in", "ffn_latent_down"), ("ffn_latent_out", "ffn_latent_up")]);
    let first = file.file.tensors().iter().find(|tensor| tensor.name().ends_with(".ffn_latent_down.weight"));
    if let Some(latent) = first.and_then(|tensor| file.dimension(tensor.name(), 1)) {
        file.fill(".moe_latent_size", latent);
    }
}

/// It writes LongRoPE's factors even where there are none, and knows of no partial rotary dimensions.
fn phi3(file: &mut Editor<'_>) {
    let heads = file.get::<u32>(".attention.head_count");
    let head =
        file.get::<u32>(".embedding_length").zip(heads).and_then(|(all, heads)| all.checked_div(heads));
    match file.dimension("rope_factors_short.weight", 0).map(|pairs| pairs.saturating_mul(2)) {
        Some(0) => {
            file.file.retain_tensors(|tensor| !tensor.name().starts_with("rope_") || tensor.bytes() > 0)
        }
        Some(rotary) if head > Some(rotary) && file.get(".rope.dimension_count") == head => {
            file.set(".rope.dimension_count", rotary);
        }
        _ => {}
    }
}

fn qwen35(file: &mut Editor<'_>) {
    const KV_HEADS: &str = ".attention.head_count_kv";
    // These hold in every other file. One that differs keeps its key, and is refused by it.
    let is_reordered = file.architecture != "qwen3next";
    file.remove_if(".ssm.v_head_reordered", |flag| flag == Value::Bool(is_reordered));
    file.remove_if(".rope.mrope_interleaved", |flag| flag == Value::Bool(true));
    // A recurrent layer has 0 there.
    let counts = file.get::<Array<'_>>(KV_HEADS).and_then(|all| all.iter().map(Value::to).collect());
    let counts: Vec<u32> = counts.unwrap_or_default();
    if let Some(&most) = counts.iter().max().filter(|_| counts.contains(&0)) {
        file.fill(".attention.recurrent_layers", Vec::from_iter(counts.iter().map(|&count| count == 0)));
        file.set(KV_HEADS, most);
    }
    mtp::respell(file);
}

fn qwen3_vl(file: &mut Editor<'_>) {
    for key in [".rope.mrope_section", ".mrope_sections"] {
        file.remove_if(key, |sections| sections.to::<Array<'_>>().is_some_and(|all| all.is_empty()));
        file.rename(key, ".rope.dimension_sections");
    }
    file.fill(".rope.dimension_sections", vec![24, 20, 20, 0]);
    if let Some(taps) = file.get::<Array<'_>>(vision::DEEPSTACK).map(|blocks| blocks.len()) {
        file.fill(".n_deepstack_layers", taps as u32);
    }
}

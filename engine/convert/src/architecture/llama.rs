//! Llama, Mistral, Ministral and SmolLM3, and Mixtral, which GGUF treats as a Llama with experts.

use super::attention::{Attention, note_window};
use super::ffn::{Experts, Ffn, NUMBERED};
use super::rope::{self, Rope};
use super::{Class, Decoder};
use crate::Error;

pub(crate) const LLAMA_DEFAULTS: &str = r#"{"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
    "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6}"#;
const MISTRAL_DEFAULTS: &str =
    r#"{"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}"#;

pub(crate) const LLAMA: Class = Class {
    class: "LlamaForCausalLM",
    model_type: "llama",
    name: "llama",
    defaults: &[LLAMA_DEFAULTS],
    layers: dense,
};

pub(crate) const MISTRAL: Class = Class {
    class: "MistralForCausalLM",
    model_type: "mistral",
    defaults: &[r#"{"sliding_window": 4096}"#, MISTRAL_DEFAULTS, LLAMA_DEFAULTS],
    ..LLAMA
};

pub(crate) const MINISTRAL: Class =
    Class { class: "MinistralForCausalLM", model_type: "ministral", ..MISTRAL };

pub(crate) const MINISTRAL_3: Class = Class {
    class: "Ministral3ForCausalLM",
    model_type: "ministral3",
    name: "mistral3",
    defaults: &[
        r#"{"vocab_size": 131072, "num_hidden_layers": 34, "head_dim": 128, "max_position_embeddings": 262144,
            "rms_norm_eps": 1e-5, "rope_parameters": {"type": "yarn", "rope_theta": 1e6, "factor": 16,
            "original_max_position_embeddings": 16384, "beta_fast": 32, "beta_slow": 1, "mscale": 1,
            "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}}"#,
        MISTRAL_DEFAULTS,
        LLAMA_DEFAULTS,
    ],
    layers: ministral3,
};

pub(crate) const MIXTRAL: Class = Class {
    class: "MixtralForCausalLM",
    model_type: "mixtral",
    name: "llama",
    defaults: &[
        r#"{"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2}"#,
        MISTRAL_DEFAULTS,
        LLAMA_DEFAULTS,
    ],
    layers: mixtral,
};

pub(crate) const SMOL_LM_3: Class = Class {
    class: "SmolLM3ForCausalLM",
    model_type: "smollm3",
    name: "smollm3",
    defaults: &[
        r#"{"vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36, "num_attention_heads": 16,
            "num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6,
            "tie_word_embeddings": true}"#,
        LLAMA_DEFAULTS,
    ],
    layers: smollm3,
};

/// Moves every layer, with `ffn` for its FFN.
pub(crate) fn layers(
    model: &mut Decoder,
    ffn: impl Fn(&mut Decoder) -> Result<(), Error>,
) -> Result<(), Error> {
    model.silu()?;
    rope::describe_whole(model, rope::ANY)?;
    let attention = Attention { interleaved_rope: true, ..model.attention };
    for layer in 0..model.layers {
        model.enter(layer);
        attention.between_norms(model, "ffn_norm")?;
        ffn(model)?;
    }
    model.last_norm()
}

pub(crate) fn dense(model: &mut Decoder) -> Result<(), Error> {
    note_window(model)?;
    let ffn = Ffn::read(model)?;
    layers(model, |model| ffn.convert(model))
}

/// Its queries grow with each original context's worth of tokens.
fn ministral3(model: &mut Decoder) -> Result<(), Error> {
    let rope = Rope::read(model.config)?;
    if let Some(growth) = rope.stated("llama_4_scaling_beta")? {
        model.set("attention.temperature_scale", growth);
        model.set("rope.scaling.original_context_length", rope.original_context()?);
    }
    dense(model)
}

/// llama.cpp takes every fourth layer to have no RoPE, whatever the file says.
fn smollm3(model: &mut Decoder) -> Result<(), Error> {
    let has_rope = Vec::from_iter((1..=model.layers).map(|number| u64::from(number % 4 != 0)));
    model.config.only("no_rope_layers", has_rope)?;
    model.config.only("no_rope_layer_interval", 4)?;
    dense(model)
}

fn mixtral(model: &mut Decoder) -> Result<(), Error> {
    note_window(model)?;
    let experts = Experts::read(model, "intermediate_size", "num_local_experts", "num_experts_per_tok")?;
    layers(model, |model| {
        let module = if model.has("mlp.gate.weight") { "mlp" } else { "block_sparse_moe" };
        experts.convert(model, module, NUMBERED)
    })
}

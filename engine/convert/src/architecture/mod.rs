//! The classes of transformers that convert. Each is a row here, and a function that names its tensors.

mod attention;
mod bert;
mod decoder;
mod deepseek;
mod encoder;
mod ffn;
mod gemma3;
mod gemma4;
mod glm4_moe;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod modern_bert;
mod nomic_bert;
mod phi3;
mod projector;
mod qwen;
mod qwen35;
mod rope;
mod targets;

use std::path::Path;

use serde_json::Value;

use self::decoder::Decoder;
pub(crate) use self::encoder::{is_classifier, is_encoder};
pub(crate) use self::projector::describe_projector;
pub(crate) use self::targets::{Base, Order, Target};
use crate::json::Json;
use crate::recipe::Recipe;
use crate::{Error, pooling};

struct Class {
    /// Its name in `architectures`.
    class: &'static str,
    /// Its name in a multimodal model's `text_config`.
    model_type: &'static str,
    /// Its name in GGUF.
    name: &'static str,
    /// JSON objects of what transformers assumes for keys that config.json leaves out. An earlier one wins.
    defaults: &'static [&'static str],
    /// Adds the tensors after a decoder's embeddings, or all of an encoder's, and any metadata that not every model has.
    layers: fn(&mut Decoder) -> Result<(), Error>,
}

static CLASSES: [&Class; 27] = [
    &llama::LLAMA,
    &llama::MISTRAL,
    &llama::MINISTRAL,
    &llama::MINISTRAL_3,
    &llama::MIXTRAL,
    &llama::SMOL_LM_3,
    &qwen::QWEN_2,
    &qwen::QWEN_25_VL,
    &qwen::QWEN_3,
    &qwen::QWEN_3_VL,
    &qwen::QWEN_3_MOE,
    &qwen35::DENSE,
    &qwen35::MOE,
    &gemma3::GEMMA_3,
    &gemma4::GEMMA_4,
    &gemma4::UNIFIED,
    &phi3::PHI_3,
    &granite::DENSE,
    &granite::MOE,
    &granite::SHARED,
    &granite::HYBRID,
    &gpt_oss::GPT_OSS,
    &deepseek::V2,
    &deepseek::V3,
    &deepseek::GLM_LITE,
    &glm4_moe::GLM_4_MOE,
    &lfm2::LFM_2,
];

/// Multimodal classes, and the language model that each has unless its `text_config` names another.
static WRAPPERS: [(&str, &Class); 11] = [
    ("Idefics3ForConditionalGeneration", &llama::LLAMA),
    ("SmolVLMForConditionalGeneration", &llama::LLAMA),
    ("Qwen2_5_VLForConditionalGeneration", &qwen::QWEN_25_VL),
    ("Qwen3VLForConditionalGeneration", &qwen::QWEN_3_VL),
    ("Mistral3ForConditionalGeneration", &llama::MISTRAL),
    ("Qwen3_5ForConditionalGeneration", &qwen35::DENSE),
    ("Qwen3_5MoeForConditionalGeneration", &qwen35::MOE),
    ("Gemma3ForConditionalGeneration", &gemma3::GEMMA_3),
    ("Gemma4ForConditionalGeneration", &gemma4::GEMMA_4),
    ("Gemma4UnifiedForConditionalGeneration", &gemma4::UNIFIED),
    ("Lfm2VlForConditionalGeneration", &lfm2::LFM_2),
];

/// Classes that convert without an LM head, to embedding models and rerankers.
static HEADLESS: [(&str, &Class); 18] = [
    ("BertModel", &bert::BERT),
    ("BertForMaskedLM", &bert::BERT),
    ("BertForSequenceClassification", &bert::BERT),
    ("RobertaModel", &bert::ROBERTA),
    ("RobertaForMaskedLM", &bert::ROBERTA),
    ("RobertaForSequenceClassification", &bert::ROBERTA),
    ("XLMRobertaModel", &bert::XLM_ROBERTA),
    ("XLMRobertaForMaskedLM", &bert::XLM_ROBERTA),
    ("XLMRobertaForSequenceClassification", &bert::XLM_ROBERTA),
    ("CamembertModel", &bert::XLM_ROBERTA),
    ("CamembertForMaskedLM", &bert::XLM_ROBERTA),
    ("CamembertForSequenceClassification", &bert::XLM_ROBERTA),
    ("ModernBertModel", &modern_bert::MODERN_BERT),
    ("ModernBertForMaskedLM", &modern_bert::MODERN_BERT),
    ("ModernBertForSequenceClassification", &modern_bert::MODERN_BERT),
    ("NomicBertModel", &nomic_bert::NOMIC_BERT),
    ("Gemma3TextModel", &gemma3::GEMMA_3),
    ("Qwen3Model", &qwen::QWEN_3),
];

/// A checkpoint's language model.
pub(crate) struct Model {
    class: &'static Class,
    /// The architecture in GGUF.
    pub(crate) name: &'static str,
    /// The language model's own configuration, with its class's defaults.
    pub(crate) config: Json,
    /// Whether it is one of [`HEADLESS`].
    pub(crate) is_headless: bool,
}

impl Model {
    pub(crate) fn of(config: &Json) -> Result<Self, Error> {
        let classes: Vec<String> = config.require("architectures")?;
        let named = classes.first().ok_or_else(|| config.invalid("architectures is empty".into()))?;
        // Early checkpoints spell it "LLaMAForCausalLM".
        let plain = CLASSES.into_iter().find(|known| known.class.eq_ignore_ascii_case(named));
        let find =
            |table: &[(&str, &'static Class)]| table.iter().find(|row| row.0 == named).map(|row| row.1);
        let headless = find(&HEADLESS);
        let Some(usual) = plain.or(find(&WRAPPERS)).or(headless) else {
            let others = WRAPPERS.iter().chain(&HEADLESS).map(|(known, _)| *known);
            let known = CLASSES.map(|known| known.class).into_iter().chain(others);
            let what = format!("the architecture {named:?}");
            return Err(Error::unsupported(&config.path, what, &known.collect::<Vec<_>>()));
        };
        let (class, mut config) = match config.section("text_config")? {
            Some(text) => unwrap(config, text, usual)?,
            None if named == gemma3::EMBEDDING.class && config.flag("use_bidirectional_attention")? => {
                (&gemma3::EMBEDDING, config.clone())
            }
            None => (usual, config.clone()),
        };
        let is_headless = headless.is_some();
        if is_headless {
            config.set("tie_word_embeddings", true);
        }
        match class.name {
            "nomic-bert" => nomic_bert::add_aliases(&mut config)?,
            "modern-bert" => modern_bert::add_aliases(&mut config)?,
            _ => {}
        }
        for defaults in class.defaults {
            config.add_defaults(serde_json::from_str(defaults).expect("the defaults are JSON objects"));
        }
        // Granite 4 has one class for models with experts and without.
        let dense = class.name == granite::MOE.name && config.size_or_zero("num_local_experts")? == 0;
        Ok(Self { class, name: if dense { granite::DENSE.name } else { class.name }, config, is_headless })
    }

    /// Everything but the vocabulary.
    pub(crate) fn describe(&self, folder: &Path) -> Result<Recipe, Error> {
        let mut decoder = Decoder::open(self.name, folder, &self.config)?;
        if !is_encoder(self.name) {
            decoder.embeddings()?;
        }
        (self.class.layers)(&mut decoder)?;
        let mut recipe = decoder.finish()?;
        if pooling::is_pooled(folder, self)? {
            pooling::describe(folder, self, &mut recipe)?;
        }
        Ok(recipe)
    }
}

/// The class and the configuration of the language model inside a multimodal one.
fn unwrap(outer: &Json, mut text: Json, usual: &'static Class) -> Result<(&'static Class, Json), Error> {
    let model_type: String = text.get("model_type")?.unwrap_or_else(|| usual.model_type.into());
    let Some(class) = CLASSES.into_iter().find(|known| known.model_type == model_type) else {
        let what = format!("the language model {model_type:?}");
        return Err(Error::unsupported(&outer.path, what, &CLASSES.map(|known| known.model_type)));
    };
    for key in ["quantization_config", "vision_config", "bos_token_id", "eos_token_id", "pad_token_id"] {
        if let Some(value) = outer.get::<Value>(key)? {
            text.set(key, value);
        }
    }
    // The two levels often disagree about tying. Unless they agree that there is none, the tensors decide.
    const TIED: &str = "tie_word_embeddings";
    let stated = [outer.get::<bool>(TIED)?, text.get(TIED)?];
    let untied = stated.contains(&Some(false)) && !stated.contains(&Some(true));
    text.set(TIED, untied.then_some(false));
    text.set("tie_embedding", Value::Null);
    Ok((class, text))
}

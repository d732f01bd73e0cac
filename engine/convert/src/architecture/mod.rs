//! The architectures that convert. Each is a row here and a function that names its tensors.

mod decoder;
mod granite;
mod llama;
mod rope;

use std::path::Path;

use self::decoder::Decoder;
use crate::Error;
use crate::folder::Json;
use crate::recipe::Recipe;

pub struct Architecture {
    /// The name in config.json.
    class: &'static str,
    /// The name in GGUF.
    pub name: &'static str,
    defaults: Defaults,
    /// Adds the layers' tensors, and any metadata that not every decoder has.
    layers: fn(&mut Decoder) -> Result<(), Error>,
}

/// What transformers assumes for keys that config.json leaves out.
struct Defaults {
    context: u32,
    norm_epsilon: f32,
    rope_theta: f32,
}

const LLAMA: Defaults = Defaults { context: 2048, norm_epsilon: 1e-6, rope_theta: 1e4 };
const MISTRAL: Defaults = Defaults { context: 131_072, ..LLAMA };
const MIXTRAL: Defaults = Defaults { context: 131_072, norm_epsilon: 1e-5, rope_theta: 1e6 };

static ALL: [Architecture; 4] = [
    Architecture { class: "LlamaForCausalLM", name: "llama", defaults: LLAMA, layers: llama::dense },
    Architecture { class: "MistralForCausalLM", name: "llama", defaults: MISTRAL, layers: llama::dense },
    Architecture { class: "MixtralForCausalLM", name: "llama", defaults: MIXTRAL, layers: llama::mixtral },
    Architecture {
        class: "GraniteMoeForCausalLM",
        name: "granitemoe",
        defaults: LLAMA,
        layers: granite::moe,
    },
];

impl Architecture {
    pub fn of(config: &Json) -> Result<&'static Self, Error> {
        let classes: Vec<String> = config.require("architectures")?;
        let class = classes.first().ok_or_else(|| config.invalid("architectures is empty".into()))?;
        // Early checkpoints spell it "LLaMAForCausalLM".
        ALL.iter().find(|known| known.class.eq_ignore_ascii_case(class)).ok_or_else(|| {
            let known = ALL.each_ref().map(|known| known.class);
            Error::unsupported(&config.path, format!("the architecture {class:?}"), &known)
        })
    }

    /// Everything but the vocabulary.
    pub fn describe(&self, folder: &Path, config: &Json) -> Result<Recipe, Error> {
        let mut decoder = Decoder::open(self, folder, config)?;
        decoder.embeddings()?;
        (self.layers)(&mut decoder)?;
        decoder.finish()
    }
}

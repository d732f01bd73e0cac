//! The flags that shape an answer. They are `run`'s settings, and `serve`'s defaults for requests.

use std::str::FromStr;

use clap::Args;
use plimsoll_engine::{Gguf, Sampling};
use serde_json::{Map, Value, json};

use crate::{Result, output};

/// What -1 is in 64 bits.
const NEW_SEED: u64 = u64::MAX;

/// Reads a whole number, and -1 as `otherwise`.
pub(crate) fn count_or<T: FromStr + Copy>(
    otherwise: T,
) -> impl Fn(&str) -> std::result::Result<T, &'static str> + Clone {
    move |text| match text.trim() {
        "-1" => Ok(otherwise),
        text => text.parse().map_err(|_| "expected a whole number, or -1"),
    }
}

#[derive(Args)]
pub(crate) struct TemplateArgs {
    /// Whether a model that can think does so first [default: as its template has it]
    #[arg(long, value_name = "on|off|auto", value_parser = ["on", "off", "auto"], hide_possible_values = true)]
    reasoning: Option<String>,
    /// How hard it thinks, for templates that take that: low, medium or high
    #[arg(long, value_name = "LEVEL")]
    reasoning_effort: Option<String>,
    /// More variables for the chat template, as a JSON object
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    chat_template_kwargs: Option<Map<String, Value>>,
}

impl TemplateArgs {
    pub(crate) fn variables(&self) -> Map<String, Value> {
        let thinks = self.reasoning.as_deref().filter(|&switch| switch != "auto");
        let thinks = thinks.map(|switch| ("enable_thinking".into(), (switch == "on").into()));
        let effort = self.reasoning_effort.as_deref().map(|level| ("reasoning_effort".into(), level.into()));
        self.chat_template_kwargs.clone().into_iter().flatten().chain(thinks).chain(effort).collect()
    }
}

#[derive(Args)]
#[command(next_help_heading = "Sampling")]
pub(crate) struct SamplingArgs {
    /// The temperature; 0 always takes the likeliest token [default: the model's, or 0.8]
    #[arg(long, value_name = "T", alias = "temperature")]
    temp: Option<f32>,
    /// Keep this many of the likeliest tokens; 0 keeps all [default: the model's, or 40]
    #[arg(long, value_name = "N", value_parser = count_or::<usize>(0))]
    top_k: Option<usize>,
    /// Keep the fewest tokens whose probabilities reach this sum [default: the model's, or 0.95]
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Keep the tokens that are at least this many times as likely as the likeliest [default: the model's, or 0.05]
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Make recent tokens less likely by this factor [default: the model's, or 1]
    #[arg(long, value_name = "X")]
    repeat_penalty: Option<f32>,
    /// Take this from the logit of a recent token [default: 0]
    #[arg(long, value_name = "X")]
    presence_penalty: Option<f32>,
    /// Take this from the logit of a recent token for each time that it came [default: 0]
    #[arg(long, value_name = "X")]
    frequency_penalty: Option<f32>,
    /// How many tokens count as recent; -1 for all [default: the model's, or 64 in run and all in serve]
    #[arg(long, value_name = "N", value_parser = count_or(usize::MAX))]
    repeat_last_n: Option<usize>,
    /// Make the choices repeatable; -1 for a new seed each time
    #[arg(short, long, value_name = "S", value_parser = count_or(NEW_SEED))]
    seed: Option<u64>,
}

impl SamplingArgs {
    /// The flags that are given, over what the model recommends.
    pub(crate) fn for_model(&self, model: &Gguf) -> Result<Sampling> {
        for key in Sampling::unsupported(model.header()) {
            output::log(format_args!("note: the model recommends {key}, which is not supported"));
        }
        self.over(Sampling::default().for_model(model.header())?)
    }

    /// Refuses a flag that is out of range, which needs no model.
    pub(crate) fn check(&self) -> Result {
        self.over(Sampling::default()).map(drop)
    }

    fn over(&self, mut sampling: Sampling) -> Result<Sampling> {
        sampling.temperature = self.temp.unwrap_or(sampling.temperature);
        sampling.top_k = self.top_k.unwrap_or(sampling.top_k);
        sampling.top_p = self.top_p.unwrap_or(sampling.top_p);
        sampling.min_p = self.min_p.unwrap_or(sampling.min_p);
        sampling.repeat_penalty = self.repeat_penalty.unwrap_or(sampling.repeat_penalty);
        sampling.presence_penalty = self.presence_penalty.unwrap_or(sampling.presence_penalty);
        sampling.frequency_penalty = self.frequency_penalty.unwrap_or(sampling.frequency_penalty);
        sampling.penalty_window = self.repeat_last_n.unwrap_or(sampling.penalty_window);
        sampling.seed = self.seed.filter(|&seed| seed != NEW_SEED);
        sampling.check()?;
        Ok(sampling)
    }

    /// The flags that are given, as the fields of a request to the server.
    pub(crate) fn fields(&self) -> Result<Map<String, Value>> {
        self.check()?;
        let fields = [
            ("temperature", json!(self.temp)),
            ("top_k", json!(self.top_k)),
            ("top_p", json!(self.top_p)),
            ("min_p", json!(self.min_p)),
            ("repeat_penalty", json!(self.repeat_penalty)),
            ("presence_penalty", json!(self.presence_penalty)),
            ("frequency_penalty", json!(self.frequency_penalty)),
            ("repeat_last_n", json!(self.repeat_last_n.map(|count| i64::try_from(count).unwrap_or(-1)))),
            ("seed", json!(self.seed.map(u64::cast_signed))),
        ];
        Ok(fields
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(name, value)| (name.into(), value))
            .collect())
    }
}

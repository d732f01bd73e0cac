//! A plan in its JSON form, which is how it crosses the pipe from a worker.

use plimsoll_placement::{FLAGS, Flag, GpuId, Settings};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

/// The document of `plimsoll plan --json`. Each remedy also has `fields`, to merge into the refused request.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(value_type = Object)]
pub(crate) struct Plan(Value);

/// The fields of `settings`, with null for those that are not stated.
pub(crate) fn fields(settings: &Settings) -> Map<String, Value> {
    match serde_json::to_value(settings) {
        Ok(Value::Object(fields)) => fields,
        _ => Map::new(),
    }
}

/// The fields that `settings` states.
pub(crate) fn stated(settings: &Settings) -> Map<String, Value> {
    let unstated = fields(&Settings::default());
    fields(settings).into_iter().filter(|(name, value)| unstated.get(name) != Some(value)).collect()
}

/// What these flags would be in a request.
fn as_fields(args: &[String]) -> Option<Map<String, Value>> {
    let (mut change, mut args) = (Settings::default(), args.iter());
    while let Some(name) = args.next() {
        let is_named = |flag: &&Flag| {
            flag.short == name || name.strip_prefix("--").is_some_and(|long| flag.long.contains(&long))
        };
        let is_switch = FLAGS.iter().find(is_named)?.value.is_empty();
        change.set(name, if is_switch { "on" } else { args.next()? }).ok()?;
    }
    Some(stated(&change))
}

impl Plan {
    pub(crate) fn new(plan: &plimsoll_engine::Plan) -> Self {
        let mut json = serde_json::to_value(plan).unwrap_or_default();
        for (index, remedy) in plan.refusal.iter().flat_map(|refusal| &refusal.remedies).enumerate() {
            json["refusal"]["remedies"][index]["fields"] = as_fields(&remedy.args).into();
        }
        Self(json)
    }

    pub(crate) fn json(&self) -> &Value {
        &self.0
    }

    pub(crate) fn refusal(&self) -> Option<&str> {
        self.0["refusal"]["message"].as_str()
    }

    pub(crate) fn context(&self) -> u64 {
        self.0["context"].as_u64().unwrap_or_default()
    }

    pub(crate) fn notes(&self) -> impl Iterator<Item = &str> {
        self.0["notes"].as_array().into_iter().flatten().filter_map(Value::as_str)
    }

    /// Adds those of `notes` that it lacks.
    pub(crate) fn note(&mut self, notes: impl IntoIterator<Item = String>) {
        let Some(own) = self.0["notes"].as_array_mut() else { return };
        for note in notes.into_iter().map(Value::from) {
            if !own.contains(&note) {
                own.push(note);
            }
        }
    }

    fn used(&self) -> impl Iterator<Item = &Value> {
        self.0["devices"].as_array().into_iter().flatten().filter(|device| device["total"] != 0)
    }

    /// Each device that the plan uses, with its bytes there.
    pub(crate) fn totals(&self) -> impl Iterator<Item = (&str, u64)> {
        self.used().filter_map(|device| device["id"].as_str().zip(device["total"].as_u64()))
    }

    /// Whether both plans put the same bytes in the same places, and run them in the same way.
    pub(crate) fn same_layout(&self, other: &Self) -> bool {
        const REMARKS: [&str; 7] = [
            "devices",
            "notes",
            "predicted",
            "max_context",
            "gpu_memory_mode",
            "llama_cpp_args",
            "n_cpu_moe",
        ];
        let parts = |device: &Value| ["id", "weights", "kv", "scratch"].map(|part| device[part].clone());
        let mut own = self.0.as_object().into_iter().flatten();
        own.all(|(name, value)| REMARKS.contains(&name.as_str()) || other.0[name] == *value)
            && self.used().map(parts).eq(other.used().map(parts))
    }

    /// `settings`, with all that this plan decided for them filled in.
    pub(crate) fn effective(&self, settings: &Settings) -> Settings {
        let mut all = fields(settings);
        all.iter_mut().for_each(|(name, value)| *value = self.0.get(name).unwrap_or(value).clone());
        let mut effective = Settings::deserialize(Value::Object(all)).unwrap_or_else(|_| settings.clone());
        effective.draft_max = effective.draft_max.filter(|&most| most > 0);
        // A split and a main GPU count among the GPUs as they were picked, so then the pick stays.
        if effective.tensor_split.is_none() && effective.main_gpu.is_none() {
            let used = self.totals().map(|(id, _)| id).filter(|&id| id != "CPU");
            let mut gpus: Vec<GpuId> = used.map(|id| GpuId::Name(id.into())).collect();
            gpus.extend(gpus.is_empty().then(|| GpuId::Name("none".into())));
            effective.gpu_ids = Some(gpus);
        }
        effective
    }
}

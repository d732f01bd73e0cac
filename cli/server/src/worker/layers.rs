//! Where a load's settings come from: the request, the server's flags, the environment, and what is remembered.

use plimsoll_engine::Host;
use plimsoll_placement::{GpuId, MemoryMode, Settings};

use crate::Result;
use crate::plan::stated as stated_fields;
use crate::protocol::Question;
use crate::remembered::Remembered;

pub(super) const RECALLED: &str = "remembered from an earlier load";
const PARALLEL: u32 = 4;
/// For each sequence: one where its prompt parts from an earlier one, and one near the prompt's end.
const CHECKPOINTS: u32 = 2;

/// A request over all that is weaker than it.
pub(super) struct Layers {
    pub(super) settings: Settings,
    /// The request over what was remembered. Flags and the environment are not kept.
    pub(super) to_keep: Settings,
}

impl Layers {
    pub(super) fn merge(
        host: &Host,
        question: &Question,
        origin: &str,
        key: &str,
        notes: &mut Vec<String>,
    ) -> Result<Self> {
        let flags = match &question.flags_for {
            Some(first) if first != origin => for_any_model(&question.flags),
            _ => question.flags.clone(),
        };
        let variable = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().into());
        let stated = question.asked.clone().or(flags).or_environment(variable)?;

        let store = Remembered::at_home().filter(|_| question.remember);
        let mut kept = store.as_ref().map_or_else(Settings::default, |store| {
            store.get(key).unwrap_or_else(|fault| {
                notes.push(format!("nothing is remembered from {}: {fault}", store.path.display()));
                Settings::default()
            })
        });
        let mut usable = kept.clone();
        if stated.gpu_memory_mode == Some(MemoryMode::Auto) {
            (usable.gpu_layers, usable.n_cpu_moe) = (None, None);
        }
        if stated.gpu_ids.is_none() && usable.gpu_ids.is_some() {
            let is_final = drop_absent_gpus(host, &stated, &mut usable, notes);
            if is_final {
                kept.gpu_ids.clone_from(&usable.gpu_ids);
            }
        }

        let (own, merged) = (stated_fields(&stated), stated.or(usable));
        let recalled = stated_fields(&merged).into_iter().filter(|(name, _)| !own.contains_key(name));
        let recalled =
            Vec::from_iter(recalled.map(|(name, value)| format!("{name} {:.200}", value.to_string())));
        notes.extend((!recalled.is_empty()).then(|| format!("{RECALLED}: {}", recalled.join(", "))));

        let mut defaults = Settings::default();
        (defaults.parallel, defaults.checkpoints) = (Some(PARALLEL), Some(CHECKPOINTS));
        let to_keep = if question.remember { question.asked.clone().or(kept) } else { Settings::default() };
        Ok(Self { settings: merged.or(defaults), to_keep })
    }
}

/// The flags that describe the machine and the server, and not the model that they were typed for.
fn for_any_model(flags: &Settings) -> Settings {
    let mut general = Settings::default();
    (general.budgets, general.backend) = (flags.budgets.clone(), flags.backend.clone());
    (general.threads, general.parallel, general.fit_margin) =
        (flags.threads, flags.parallel, flags.fit_margin);
    general
}

/// Returns whether what was dropped is known to be gone. A driver that failed to answer may yet come back.
fn drop_absent_gpus(host: &Host, stated: &Settings, kept: &mut Settings, notes: &mut Vec<String>) -> bool {
    let only = |id: &GpuId| {
        let mut only = Settings::default();
        (only.backend, only.gpu_ids) = (stated.backend.clone(), Some(vec![id.clone()]));
        only
    };
    let mut ids = kept.gpu_ids.take().unwrap_or_default();
    let survey = if ids.iter().any(|id| only(id).needs_gpus()) { host.survey() } else { Default::default() };
    ids.retain(|id| {
        let is_here = only(id).named_gpus(&survey.devices).is_ok();
        let name = match id {
            GpuId::Name(name) => name.clone(),
            GpuId::Ordinal(ordinal) => ordinal.to_string(),
        };
        notes.extend((!is_here).then(|| format!("the remembered GPU {name} is not here, so it is dropped")));
        is_here
    });
    kept.gpu_ids = Some(ids).filter(|ids| !ids.is_empty());
    survey.failures.is_empty() && stated.named_backend().is_none()
}

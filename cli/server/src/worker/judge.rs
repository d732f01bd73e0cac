//! The one verdict on a request, for validating and for loading: its settings, its plan, and what must go first.

use plimsoll_engine::{Error as EngineError, Gguf, Host};
use plimsoll_guard::Basis;
use plimsoll_placement::{Bytes, Device, GpuId, MemoryMode, Settings};

use super::planner::Opened;
use crate::plan::{Plan, stated as stated_fields};
use crate::protocol::{Action, Question, Resident, Verdict};
use crate::remembered::{self, Remembered};
use crate::{Kind, Result};

const RECALLED: &str = "remembered from an earlier load";
const PARALLEL: u32 = 4;
/// For each sequence: one where its prompt parts from an earlier one, and one near the prompt's end.
const CHECKPOINTS: u32 = 2;

pub(super) fn judge(host: &Host, opened: &Opened, question: &Question) -> Result<Verdict> {
    let (header, origin) = (&opened.found.header, &opened.found.origin);
    let key = remembered::key(origin, header);
    let mut notes = Vec::new();
    let Layers { settings, to_keep } = Layers::merge(host, question, origin, &key, &mut notes)?;

    let own = question.residents.iter().find(|resident| resident.origin == *origin);
    let is_live = |own: &&Resident| {
        own.process.is_some() && opened.file.as_ref().is_some_and(|file| file.is_same(&own.file))
    };
    let live = own.filter(is_live);
    let others = question.residents.iter().filter(|resident| resident.origin != *origin);
    let (replaced, others): (Vec<&Resident>, Vec<&Resident>) =
        others.partition(|resident| question.replace.as_ref() == Some(&resident.origin));
    let mut verdict = |action, mut plan: Plan, bounded, evicted: &[&Resident], obstacle| {
        let mode = settings.gpu_memory_mode.unwrap_or(MemoryMode::Manual);
        notes.retain(|note| action != Action::Unchanged || !note.starts_with(RECALLED));
        plan.note(notes.clone());
        Verdict {
            action,
            plan,
            obstacle,
            evicts: replaced.iter().chain(evicted).map(|resident| resident.origin.clone()).collect(),
            origin: origin.clone(),
            file: opened.file.clone(),
            settings: settings.clone(),
            bounded,
            notes: std::mem::take(&mut notes),
            memory: (key.clone(), remembered::part(&to_keep, mode)),
        }
    };
    // Free memory drifts, so the same request could otherwise get another context each time.
    if let Some(own) = live.filter(|own| mean_the_same(host, &own.settings, &settings)) {
        return Ok(verdict(Action::Unchanged, own.plan.clone(), settings.clone(), &[], None));
    }

    let credited: Vec<&Resident> = own.into_iter().chain(replaced.iter().copied()).collect();
    let trial = Trial { host, header, settings: &settings, asked: &question.asked, credited, others };
    let (evicted, plan) = trial.evictions()?;
    let obstacle = match (plan.fits, plan.basis) {
        (true, Basis::Estimate) => Some(Kind::Unreadable.because(why_an_estimate(&plan))),
        (true, Basis::Exact) if live.is_none() => opened.check_vocabulary().err(),
        _ => None,
    };
    let (fits, plan) = (plan.fits, Plan::new(&plan));
    let (action, plan) = match live {
        _ if !fits || obstacle.is_some() => (Action::Refused, plan),
        Some(own)
            if own.plan.same_layout(&plan) && own.settings.override_tensor == settings.override_tensor =>
        {
            (Action::Unchanged, own.plan.clone())
        }
        Some(_) => (Action::Adjusted, plan),
        None => (Action::Loaded, plan),
    };
    Ok(verdict(action, plan, trial.bounded(&evicted), &evicted, obstacle))
}

fn why_an_estimate(plan: &plimsoll_engine::Plan) -> String {
    let note = plan.notes.first().map_or("", String::as_str);
    format!("the model cannot be run: {}", note.split_once("because ").map_or(note, |(_, why)| why))
}

/// A request over all that is weaker than it.
struct Layers {
    settings: Settings,
    /// The request over what was remembered. Flags and the environment are not kept.
    to_keep: Settings,
}

impl Layers {
    fn merge(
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
        let recalled = Vec::from_iter(recalled.map(|(name, value)| format!("{name} {value}")));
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
    let survey = ids.iter().any(|id| only(id).needs_gpus()).then(|| host.survey()).unwrap_or_default();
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

/// Whether two settings have the same normal form on this machine.
fn mean_the_same(host: &Host, one: &Settings, other: &Settings) -> bool {
    if one == other {
        return true;
    }
    // The usual change needs no driver to be seen.
    if one.context.unwrap_or(0) != other.context.unwrap_or(0) {
        return false;
    }
    let machine: Vec<Device> = match one.needs_gpus() || other.needs_gpus() {
        true => host.survey().devices,
        false => host.cpu().into_iter().collect(),
    };
    let normal = |settings: &Settings| {
        let mut request = settings.resolve(&machine).ok()?;
        request.notes.clear();
        // The normal form takes "chosen" for one thread.
        Some((request, settings.threads.filter(|&threads| threads > 0)))
    };
    normal(one).is_some_and(|one| Some(one) == normal(other))
}

/// A load beside the models that are there.
struct Trial<'a> {
    host: &'a Host,
    header: &'a Gguf,
    settings: &'a Settings,
    asked: &'a Settings,
    /// Those that go in any case.
    credited: Vec<&'a Resident>,
    others: Vec<&'a Resident>,
}

impl<'a> Trial<'a> {
    /// A budget that the request does not state is the server's, and its models share it.
    fn bounded(&self, evicted: &[&Resident]) -> Settings {
        let mut bounded = self.settings.clone();
        let stay = self.others.iter().filter(|other| !evicted.iter().any(|gone| gone.origin == other.origin));
        let taken: Vec<(&str, u64)> = stay.flat_map(|other| other.plan.totals()).collect();
        let is_shared =
            |name: &str, budget: Bytes| budget != Bytes::ZERO && !self.asked.budgets.contains_key(name);
        let mut machine = None;
        for (name, budget) in bounded.budgets.iter_mut().filter(|(name, budget)| is_shared(name, **budget)) {
            for &(id, bytes) in &taken {
                // Only a UUID or an address takes the drivers to understand.
                let is_address = name.contains([':', '-']) || name.len() >= 32;
                let mut is_alias = || {
                    let devices = machine.get_or_insert_with(|| self.host.survey().devices);
                    devices.iter().any(|device| device.id == id && device.answers_to(name))
                };
                if id.eq_ignore_ascii_case(name.trim()) || (is_address && is_alias()) {
                    // A budget of 0 would mean that it is unknown.
                    *budget = (*budget - Bytes(bytes)).max(Bytes(1));
                }
            }
        }
        bounded
    }

    fn plan(&self, evicted: &[&Resident]) -> std::result::Result<plimsoll_engine::Plan, EngineError> {
        let gone: Vec<u32> = self.credited.iter().chain(evicted).filter_map(|gone| gone.process).collect();
        self.host.validate_without(self.header, &self.bounded(evicted), &gone)
    }

    /// The idle models that must go, and the plan once they have. None goes unless that makes the load fit.
    fn evictions(&self) -> Result<(Vec<&'a Resident>, plimsoll_engine::Plan)> {
        let beside_all = self.plan(&[])?;
        let mut evicted: Vec<&Resident> = self.others.iter().copied().filter(|other| other.idle).collect();
        if beside_all.fits || evicted.is_empty() {
            return Ok((Vec::new(), beside_all));
        }
        let mut plan = self.plan(&evicted)?;
        if !plan.fits {
            return Ok((Vec::new(), beside_all));
        }
        // Each is spared if it can be, the one that was used last first.
        for index in (0..evicted.len()).rev() {
            let spared = evicted.remove(index);
            match self.plan(&evicted)? {
                smaller if smaller.fits => plan = smaller,
                _ => evicted.insert(index, spared),
            }
        }
        Ok((evicted, plan))
    }
}

//! The normal form of settings: checked against one machine, with every default filled in.

use std::ops::{Range, RangeInclusive};

use regex_lite::Regex;

use crate::pick::no_device;
use crate::{Bytes, CacheType, Companions, Device, HOST, Home, HostMemory, MemoryMode, Placing, Role};
use crate::{Settings, SettingsError, Streaming, Units, Workload};

type Result<T> = std::result::Result<T, SettingsError>;

pub(crate) const MOST_CONTEXT: u32 = 1 << 26;
/// The most tokens in a step.
const MOST_STEP: u32 = 1 << 16;
const MOST_GPUS: usize = 64;

/// Tensors whose names match go to one device.
#[derive(Clone, Debug)]
struct Pin {
    pattern: Regex,
    device: usize,
}

impl PartialEq for Pin {
    fn eq(&self, other: &Self) -> bool {
        (self.pattern.as_str(), self.device) == (other.pattern.as_str(), other.device)
    }
}

/// Settings in their normal form. Settings that mean the same on one machine give equal requests.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Request {
    /// The host, then the GPUs that may be used. Every device index refers to this list.
    pub devices: Vec<Device>,
    /// For each device, its stated budget.
    pub budgets: Vec<Option<Bytes>>,
    /// Who decides the placement.
    pub mode: MemoryMode,
    /// The stated context.
    pub context: Option<u32>,
    /// The stated number of layers on GPUs.
    pub layers: Option<u32>,
    /// How many of the first MoE layers keep their experts on the host.
    pub cpu_moe: u32,
    /// The stated share of each GPU, summing to 1.
    pub shares: Option<Vec<f64>>,
    /// Whether each layer is divided among the GPUs.
    pub tensor_parallel: bool,
    /// The index of the device that takes what tensor parallelism does not divide.
    pub main: usize,
    /// How keys are stored.
    pub cache_type_k: CacheType,
    /// How values are stored.
    pub cache_type_v: CacheType,
    /// Whether a layer's KV cache goes where the layer does.
    pub kv_offload: bool,
    /// The most tokens in one step.
    pub ubatch: u32,
    /// The most rows of logits in one step.
    pub outputs: u32,
    /// Sequences that share the KV pool.
    pub parallel: u32,
    /// For each sequence, the points that a model with windows or recurrent state can go back to.
    pub checkpoints: u32,
    /// The stated number of tokens from which a step borrows a GPU for the host's experts; 0 means never.
    pub borrow_gpu: Option<u32>,
    /// Host threads.
    pub threads: u32,
    /// What stays free on each GPU.
    pub margin: Bytes,
    /// How far an unstated context is shortened before anything spills.
    pub floor: u32,
    /// How weights on the host are held.
    pub host_memory: HostMemory,
    /// `On` if experts on the host are streamed, `Auto` if they may be should nothing else fit.
    pub streaming: Streaming,
    /// What is loaded and done beside the model.
    pub companions: Companions,
    /// What the command needs.
    pub workload: Workload,
    /// Settings that have no effect here, in words.
    pub notes: Vec<String>,
    pins: Vec<Pin>,
}

pub(crate) fn within(
    flag: &str,
    value: Option<u32>,
    default: u32,
    range: RangeInclusive<u32>,
) -> Result<u32> {
    let value = value.unwrap_or(default);
    let expected = || format!("a number from {} to {}", range.start(), range.end());
    if range.contains(&value) { Ok(value) } else { Err(SettingsError::value(flag, value, expected())) }
}

/// A count for which -1 means that it is chosen.
pub(crate) fn chosen_or(flag: &str, value: Option<i32>, expected: &str) -> Result<Option<u32>> {
    let count = |n: i32| u32::try_from(n).map_err(|_| SettingsError::value(flag, n, expected));
    value.filter(|&n| n != -1).map(count).transpose()
}

impl Settings {
    /// Whether resolving these settings needs to know the GPUs. If not, no GPU driver need be touched.
    pub fn needs_gpus(&self) -> bool {
        let cpu_only = self.named_backend().as_deref() == Some("cpu") || self.picks_none();
        let named = self.gpu_ids.as_ref().is_some_and(|ids| !ids.is_empty());
        !cpu_only && (named || self.offloads())
    }

    /// Whether anything may go to a GPU. If not, none need be opened.
    pub fn offloads(&self) -> bool {
        let to_gpu = |entry: &String| !entry.trim().to_lowercase().ends_with("=cpu");
        self.gpu_memory_mode == Some(MemoryMode::Auto)
            || self.gpu_layers != Some(0)
            || self.override_tensor.iter().any(to_gpu)
            || self.offloads_a_companion()
    }

    /// Checks these settings against `machine`, which has one host and any number of GPUs.
    pub fn resolve(&self, machine: &[Device]) -> Result<Request> {
        let mut notes = Vec::new();
        let stated_layers = chosen_or("--gpu-layers", self.gpu_layers, "a number of layers, or -1")?;
        let split = self.tensor_split.as_deref().filter(|split| !split.is_empty());
        let directed = self.is_directed();
        let mode =
            self.gpu_memory_mode.unwrap_or(if directed { MemoryMode::Manual } else { MemoryMode::Auto });
        let manual = mode == MemoryMode::Manual;
        if directed && !manual {
            notes.push("the memory mode is auto, so -ngl, -ncmoe, -ts and -ot are set aside".into());
        }
        let layers = stated_layers.filter(|_| manual).or((self.fit == Some(false)).then_some(u32::MAX));
        let cpu_moe = self.n_cpu_moe.filter(|_| manual);

        let host = machine
            .iter()
            .find(|device| device.is_host())
            .ok_or_else(|| no_device("CPU", "on this machine", machine))?;
        let mut devices = vec![host.clone()];
        let (mut shares, mut main) = (None, 0);
        // With nothing to offload the GPUs may not have been looked for, so only a named one can be missed.
        if self.offloads() {
            let mut pick = self.pick(machine, split.filter(|_| manual))?;
            if self.workload.diffusion && pick.gpus.len() > 1 {
                notes.push(format!(
                    "a diffusion model runs on one GPU, the first picked: {}",
                    pick.gpus[0].id
                ));
                (pick.gpus, pick.shares, pick.main) = (pick.gpus[..1].to_vec(), None, 0);
            }
            within("the number of GPUs", Some(pick.gpus.len() as u32), 0, 0..=MOST_GPUS as u32)?;
            main = pick.main;
            shares = pick.shares.filter(|shares| shares.len() > 1).map(|shares| normalized(&shares));
            devices.extend(pick.gpus.into_iter().cloned());
        } else {
            self.named_gpus(machine)?;
        }
        if devices.len() == 1 && manual && stated_layers.is_some_and(|layers| layers > 0) {
            notes.push("there is no GPU, so every layer is on the host".into());
        }
        let sharing = shares
            .as_ref()
            .map_or(devices.len() - 1, |shares| shares.iter().filter(|&&share| share != 0.0).count());
        let tensor_parallel = self.tensor_parallel == Some(true) && sharing > 1 && layers != Some(0);
        if self.tensor_parallel == Some(true) && !tensor_parallel {
            notes.push("tensor parallelism is off: it needs two GPUs and some layers on them".into());
        }

        let most_context = if self.workload.diffusion { MOST_STEP } else { MOST_CONTEXT };
        let context =
            Some(within("--ctx-size", self.context, 0, 0..=most_context)?).filter(|&context| context > 0);
        // Scratch is all that a diffusion model's context costs, so there is nothing for the planner to choose.
        let settled = self.workload.most_context.filter(|_| self.workload.diffusion);
        let context = context.or(settled);
        let parallel = within("--parallel", self.parallel, 1, 1..=1024)?;
        let batch = within("--batch-size", self.batch, 2048, 1..=u32::MAX)?;
        let ubatch = within("--ubatch-size", self.ubatch, 512, 1..=MOST_STEP)?;
        // Each other sequence may add a token to the step that has an image.
        let least_step = self.workload.least_step.map_or(0, |tokens| tokens.saturating_add(parallel - 1));
        let ubatch = if self.workload.diffusion { MOST_STEP } else { ubatch.min(batch).max(least_step) };
        let ubatch =
            ubatch.min(MOST_STEP).min(context.or(self.workload.most_context).unwrap_or(ubatch)).max(1);
        let streaming = match self.stream_experts.unwrap_or(Streaming::Auto) {
            Streaming::Auto if layers.is_some() || cpu_moe.is_some() => Streaming::Off,
            stated => stated,
        };
        let main = if devices.len() > 1 { main + 1 } else { HOST };
        let mut companions = self.companions(&devices, main)?;
        companions.draft_tokens = companions.draft_tokens.min(ubatch - 1);
        Ok(Request {
            budgets: self.stated_budgets(machine, &devices)?,
            pins: self
                .override_tensor
                .iter()
                .filter(|_| manual)
                .map(|entry| pin(entry, &devices))
                .collect::<Result<_>>()?,
            mode,
            context,
            layers,
            cpu_moe: cpu_moe.unwrap_or(0),
            shares,
            tensor_parallel,
            main: if tensor_parallel { main } else { usize::from(devices.len() > 1) },
            companions,
            cache_type_k: self.cache_type_k.unwrap_or(CacheType::F16),
            cache_type_v: self.cache_type_v.unwrap_or(CacheType::F16),
            kv_offload: self.kv_offload.unwrap_or(true),
            ubatch,
            outputs: self
                .workload
                .outputs
                .unwrap_or(1)
                .max(parallel)
                .max(companions.draft_tokens + 1)
                .min(ubatch),
            parallel,
            checkpoints: within("--ctx-checkpoints", self.checkpoints, 0, 0..=64)?,
            borrow_gpu: chosen_or("--borrow-gpu", self.borrow_gpu, "a number of tokens, or -1")?,
            threads: within("--threads", self.threads, 1, 0..=1024)?.max(1),
            margin: self.fit_margin.unwrap_or(Bytes::mib(512)),
            floor: within("--fit-ctx", self.fit_context, 8192, 1..=MOST_CONTEXT)?,
            host_memory: self.host_memory.unwrap_or(HostMemory::Auto),
            streaming,
            workload: self.workload,
            notes,
            devices,
        })
    }

    fn stated_budgets(&self, machine: &[Device], devices: &[Device]) -> Result<Vec<Option<Bytes>>> {
        let mut budgets = vec![None; devices.len()];
        for (name, &bytes) in &self.budgets {
            match devices.iter().position(|device| device.answers_to(name)) {
                Some(index) => budgets[index] = Some(bytes),
                None if !self.needs_gpus() || machine.iter().any(|device| device.answers_to(name)) => {}
                None => return Err(no_device(name, "for --budget", machine)),
            }
        }
        Ok(budgets)
    }
}

fn pin(entry: &str, devices: &[Device]) -> Result<Pin> {
    let wrong = |expected: String| SettingsError::value("--override-tensor", entry, expected);
    let (pattern, name) = entry.rsplit_once('=').ok_or_else(|| wrong("REGEX=DEVICE".into()))?;
    let pattern = Regex::new(pattern).map_err(|error| wrong(format!("a regular expression ({error})")))?;
    let device = devices.iter().position(|device| device.answers_to(name));
    Ok(Pin { pattern, device: device.ok_or_else(|| no_device(name, "among those picked", devices))? })
}

/// Shares that sum to 1; equal ones if all are zero.
fn normalized(shares: &[f64]) -> Vec<f64> {
    let total: f64 = shares.iter().sum();
    shares.iter().map(|share| if total > 0.0 { share / total } else { 1.0 / shares.len() as f64 }).collect()
}

/// Divides `0..units` by shares that sum to 1. Unit `i` goes to the share that covers `i / units`, as in llama.cpp.
pub fn divide(units: usize, shares: &[f64]) -> Vec<Range<usize>> {
    // Sums of shares are inexact, and a boundary that should be whole must not round up.
    const SLACK: f64 = 1e-9;
    let (mut covered, mut start) = (0.0, 0);
    let next = |share: &f64| {
        covered += share;
        let end = ((covered * units as f64 - SLACK).ceil() as usize).min(units);
        std::mem::replace(&mut start, end)..end
    };
    shares.iter().map(next).collect()
}

impl Request {
    /// The indices of the GPUs.
    pub fn gpus(&self) -> Range<usize> {
        1..self.devices.len()
    }

    /// Each GPU's share: as stated, or in proportion to its stated budget or else its free memory.
    pub fn split(&self) -> Vec<f64> {
        let room = |gpu: usize| {
            self.budgets[gpu]
                .filter(|&stated| stated != Bytes::ZERO)
                .unwrap_or(self.devices[gpu].available())
                .0 as f64
        };
        self.shares.clone().unwrap_or_else(|| normalized(&self.gpus().map(room).collect::<Vec<_>>()))
    }

    /// The units of a cache of recurrent state: one for each sequence, and then one for each checkpoint.
    pub fn states(&self) -> Units {
        Units::Fixed(self.parallel * (1 + self.all_checkpoints()))
    }

    /// Proposed tokens may be taken back, which needs one checkpoint more.
    fn all_checkpoints(&self) -> u32 {
        self.checkpoints + u32::from(self.companions.draft_tokens > 0)
    }

    /// The units of a cache in pages of `tokens` positions, whose layers look back over `window` of them.
    ///
    /// A windowed sequence holds its window and a step, and a checkpoint a window. Each may straddle a page more.
    pub fn pages(&self, tokens: u32, window: Option<u32>) -> Units {
        let covering = |positions: u32| positions.div_ceil(tokens).saturating_add(1);
        let each = |window: u32| {
            covering(window.saturating_add(self.ubatch))
                .saturating_add(covering(window).saturating_mul(self.all_checkpoints()))
        };
        Units::Pages { tokens, most: window.map(|window| each(window).saturating_mul(self.parallel)) }
    }

    /// This request without its GPUs, for pricing a companion as a whole.
    #[must_use]
    pub fn on_host(&self) -> Self {
        let (devices, budgets, pins) = (self.devices[..1].to_vec(), vec![None], Vec::new());
        let (shares, streaming) = (None, Streaming::Off);
        Self { devices, budgets, pins, shares, streaming, tensor_parallel: false, main: HOST, ..self.clone() }
    }

    /// Every way to place a stage that has `experts` expert tensors. The input stays on the host.
    pub(crate) fn placings(&self, role: Role, experts: usize) -> Vec<Placing> {
        let homes: Vec<Home> = match role {
            Role::Input => Vec::new(),
            _ if self.tensor_parallel => vec![Home::Divided],
            _ => self.gpus().map(Home::Device).collect(),
        };
        let offloaded =
            homes.into_iter().flat_map(|home| (0..=experts).map(move |spilled| Placing { home, spilled }));
        [Placing::HOST].into_iter().chain(offloaded).collect()
    }

    /// The device that an override names for `tensor`.
    pub fn pinned(&self, tensor: &str) -> Option<usize> {
        self.pins.iter().find(|pin| pin.pattern.is_match(tensor)).map(|pin| pin.device)
    }

    /// The overrides, as `REGEX=DEVICE`.
    pub fn overrides(&self) -> impl Iterator<Item = String> {
        self.pins.iter().map(|pin| format!("{}={}", pin.pattern, self.devices[pin.device].id))
    }

    /// Where a stage's work goes unless something says otherwise. Divided work names its `lane`, a GPU's
    /// place in [`split`](Self::split).
    pub fn home_device(&self, placing: Placing, lane: Option<usize>) -> usize {
        match placing.home {
            Home::Device(device) => device,
            Home::Divided => lane.map_or(self.main, |lane| self.gpus().start + lane),
        }
    }

    /// Where a tensor goes. `pinned` is what [`pinned`](Self::pinned) said of it, and `expert` is its place in
    /// its stage's order of spilling.
    pub fn tensor_device(
        &self,
        placing: Placing,
        lane: Option<usize>,
        pinned: Option<usize>,
        expert: Option<usize>,
    ) -> usize {
        let spilled = expert.is_some_and(|rank| rank < placing.spilled);
        pinned.unwrap_or(if spilled { HOST } else { self.home_device(placing, lane) })
    }

    /// Where a KV cache goes.
    pub fn cache_device(&self, placing: Placing, lane: Option<usize>) -> usize {
        if self.kv_offload { self.home_device(placing, lane) } else { HOST }
    }
}

//! A plan as users and scripts see it. The fields' names are those of the JSON form.

use plimsoll_placement::{
    Bytes, CacheType, Choice, Companion, HOST, HOST_CONTEXT, Home, HostMemory, MemoryMode, Role,
};
use serde::Serialize;

use crate::llama_cpp;
use crate::verdict::Trial;

/// How far a plan's figures can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Basis {
    /// They are what a load allocates.
    Exact,
    /// They come from the header alone: the engine cannot run this model here.
    Estimate,
}

/// What a plan puts on one device, and what the device can give.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct DevicePlan {
    /// The device's id.
    pub id: String,
    /// What the plan may use; 0 also where it is not `checked`.
    pub budget: Bytes,
    /// Weights, and the slots of streamed experts.
    pub weights: Bytes,
    /// Keys, values and recurrent state.
    pub kv: Bytes,
    /// Working memory and transfer buffers.
    pub scratch: Bytes,
    /// The three together.
    pub total: Bytes,
    /// Whether the budget is known.
    pub checked: bool,
    /// The product's name.
    pub name: String,
    /// Its free memory.
    pub free: Bytes,
    /// What the engine spends there beside the plan.
    pub reserve: Bytes,
    /// What is left free on purpose.
    pub margin: Bytes,
    /// What others hold and do not yet use.
    pub held: Bytes,
}

/// Consecutive layers that are placed alike. The output is the layer after the last block.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Layers {
    /// The first layer.
    pub first: u32,
    /// The last layer.
    pub last: u32,
    /// The device that runs them, or the GPUs among which they are divided.
    pub devices: Vec<String>,
    /// The expert tensors in each.
    pub expert_tensors: u32,
    /// How many of those are on the host although the layer is not.
    pub spilled: u32,
}

/// Slots for streamed experts of one size.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Slots {
    /// The id of the device that has them.
    pub device: String,
    /// The size of one expert of one tensor.
    pub slot_bytes: Bytes,
    /// How many there are.
    pub count: u32,
}

/// What a companion has on one device. It is part of that device's figures.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct CompanionPlan {
    /// What it is for.
    pub kind: Companion,
    /// The device's id.
    pub device: String,
    /// Its weights, caches and scratch there, with any tensors that it shares with the model.
    pub total: Bytes,
}

/// What the cost model expects.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Predicted {
    /// Tokens per second, for one sequence and an empty context.
    pub generate_tps: f64,
}

/// A change that makes a refused load fit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Remedy {
    /// Flags to append to the refused command line.
    pub args: Vec<String>,
    /// What is given up.
    pub cost: String,
}

/// Why a load is refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Refusal {
    /// The device that is short.
    pub device: String,
    /// What the load needs there.
    pub need: Bytes,
    /// What it may use there.
    pub budget: Bytes,
    /// The same in a sentence.
    pub message: String,
    /// The least costly first.
    pub remedies: Vec<Remedy>,
}

/// Where every byte would go, and whether it fits.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// Whether the load is admitted.
    pub fits: bool,
    /// How far the figures can be trusted.
    pub basis: Basis,
    /// The model's architecture.
    pub architecture: String,
    /// Tokens in the KV pool.
    pub context: u32,
    /// Layers on GPUs, with the output as one.
    pub gpu_layers: u32,
    /// How many of the first MoE layers have all their experts on the host.
    pub n_cpu_moe: u32,
    /// The host, then each GPU that could be used.
    pub devices: Vec<DevicePlan>,
    /// The bytes of the tensors that this load never stages.
    pub unstaged: Bytes,
    /// The ops of offloaded layers that their backend leaves to the CPU.
    pub cpu_ops: Vec<String>,
    /// What the cost model expects.
    pub predicted: Predicted,
    /// Why it does not fit.
    pub refusal: Option<Refusal>,
    /// The context that the model was trained for.
    pub trained_context: u32,
    /// The longest context, up to the trained one, that would fit if it were stated. Streaming stays as it is.
    pub max_context: Option<u32>,
    /// Who decided the placement.
    pub gpu_memory_mode: MemoryMode,
    /// Whether layers are divided among the GPUs.
    pub tensor_parallel: bool,
    /// How keys are stored.
    pub cache_type_k: CacheType,
    /// How values are stored.
    pub cache_type_v: CacheType,
    /// The most tokens in one step.
    pub ubatch: u32,
    /// Sequences that share the KV pool.
    pub parallel: u32,
    /// For each sequence, the points that a model with windows or recurrent state can go back to.
    pub checkpoints: u32,
    /// The fewest tokens for which a step runs the host's experts on a GPU.
    pub borrow_gpu: Option<u32>,
    /// Host threads.
    pub threads: u32,
    /// How weights on the host are held.
    pub host_memory: HostMemory,
    /// Where each layer went.
    pub layers: Vec<Layers>,
    /// The slots of streamed experts; none unless they are streamed.
    pub expert_slots: Vec<Slots>,
    /// The further models that are loaded.
    pub companions: Vec<CompanionPlan>,
    /// The most tokens that are proposed at once; 0 if nothing proposes any.
    pub draft_max: u32,
    /// What was traded away, and what had no effect.
    pub notes: Vec<String>,
    /// The flags that give the same placement in llama.cpp.
    pub llama_cpp_args: Vec<String>,
}

impl Plan {
    pub(crate) fn new(trial: &Trial<'_>, max_context: Option<u32>) -> Self {
        let Trial { request, table, placement, .. } = trial;
        let choices: Vec<&Choice> = trial.choices().collect();
        let mut cpu_ops: Vec<String> = choices.iter().flat_map(|choice| choice.cpu_ops.clone()).collect();
        cpu_ops.sort();
        cpu_ops.dedup();
        let on_host = table.slot_classes.iter().map(|class| (HOST, class)).zip(&placement.slots);
        let on_gpus =
            table.gpu_slot_classes.iter().map(|class| (class.device, &class.slots)).zip(&placement.gpu_slots);
        let slots =
            on_host.chain(on_gpus).filter(|(_, count)| **count > 0).map(|((device, class), &count)| Slots {
                device: request.devices[device].id.clone(),
                slot_bytes: class.slot,
                count,
            });
        let refusal = trial.refusal();
        let mut plan = Self {
            fits: refusal.is_none(),
            basis: if table.exact { Basis::Exact } else { Basis::Estimate },
            architecture: table.architecture.clone(),
            context: placement.context,
            gpu_layers: choices.iter().filter(|choice| choice.placing.home != Home::Device(HOST)).count()
                as u32,
            n_cpu_moe: cpu_moe(trial),
            devices: (0..request.devices.len()).map(|index| device_plan(trial, index)).collect(),
            unstaged: table.unstaged,
            cpu_ops,
            predicted: Predicted { generate_tps: placement.generate_tps },
            refusal,
            trained_context: table.trained_context,
            max_context,
            gpu_memory_mode: request.mode,
            tensor_parallel: choices.iter().any(|choice| choice.placing.home == Home::Divided),
            cache_type_k: request.cache_type_k,
            cache_type_v: request.cache_type_v,
            ubatch: request.ubatch,
            parallel: request.parallel,
            checkpoints: request.checkpoints,
            borrow_gpu: choices.iter().filter_map(|choice| choice.borrows_from).min(),
            threads: request.threads,
            host_memory: request.host_memory,
            layers: layers(trial),
            expert_slots: slots.collect(),
            companions: companions(trial),
            draft_max: request.companions.draft_tokens,
            notes: request.notes.clone(),
            llama_cpp_args: Vec::new(),
        };
        plan.llama_cpp_args = llama_cpp::args(trial, &plan);
        plan.note_trades(trial);
        plan
    }

    fn note_trades(&mut self, trial: &Trial<'_>) {
        let Trial { request, table, placement, .. } = trial;
        let (context, trained, floor) = (self.context, self.trained_context, placement.floor);
        let mut note = |applies: bool, text: String| self.notes.extend(applies.then_some(text));
        for device in &self.devices {
            note(!device.checked, format!("the budget of {} is unknown, so it was not checked", device.id));
        }
        note(
            context > trained,
            format!("the context is longer than the {trained} tokens that the model was trained for"),
        );
        if !self.fits {
            return;
        }
        if request.context.is_none()
            && context < trained.min(request.workload.most_context.unwrap_or(trained))
        {
            let why = match context {
                _ if context < floor => {
                    format!("below the floor of {floor}, since nothing else could give way")
                }
                HOST_CONTEXT if placement.usage[HOST].kv != Bytes::ZERO => {
                    "where it stops on the host unless -c says more".into()
                }
                _ => "to fit".into(),
            };
            note(true, format!("the context is {context} of the trained {trained}, {why}"));
        }
        let on_host = table.stages().len() - 1 - self.gpu_layers as usize;
        let chosen = request.layers.is_none() && !request.gpus().is_empty();
        note(chosen && on_host > 0, format!("{on_host} layers are on the host, for lack of GPU memory"));
        let spilled: u32 = self.layers.iter().map(|run| run.spilled * (run.last - run.first + 1)).sum();
        note(spilled > 0, format!("{spilled} expert tensors of layers on GPUs are on the host"));
        if let Some(tokens) = self.borrow_gpu {
            note(true, format!("a step of {tokens} tokens or more sends the host's experts to a GPU"));
        }
        note(
            request.tensor_parallel && !self.tensor_parallel,
            "tensor parallelism is off: no layer is on the GPUs".into(),
        );
        note(
            !self.expert_slots.is_empty(),
            "experts on the host are read from the file as they are needed".into(),
        );
    }
}

fn companions(trial: &Trial<'_>) -> Vec<CompanionPlan> {
    let mut plans = Vec::new();
    for (kind, charges) in trial.choices().flat_map(|choice| &choice.companions) {
        for (device, charge) in trial.request.devices.iter().zip(charges) {
            let total = charge.total(trial.placement.context);
            plans.extend((total != Bytes::ZERO).then(|| CompanionPlan {
                kind: *kind,
                device: device.id.clone(),
                total,
            }));
        }
    }
    plans
}

fn device_plan(trial: &Trial<'_>, index: usize) -> DevicePlan {
    let (device, account, usage) =
        (&trial.request.devices[index], &trial.accounts[index], trial.placement.usage[index]);
    DevicePlan {
        id: device.id.clone(),
        budget: account.budget.limit.unwrap_or(Bytes::ZERO),
        weights: usage.weights,
        kv: usage.kv,
        scratch: usage.scratch,
        total: usage.total(),
        checked: account.budget.limit.is_some(),
        name: device.name.clone(),
        free: device.available(),
        reserve: account.reserve,
        margin: account.margin,
        held: account.held,
    }
}

/// The least `-ncmoe` that covers the stated one and the leading layers that the search spilled whole.
fn cpu_moe(trial: &Trial<'_>) -> u32 {
    let moe = trial.table.stages().iter().zip(trial.choices()).filter(|(stage, _)| !stage.experts.is_empty());
    let mut count = trial.request.cpu_moe.min(trial.table.moe_layers() as u32);
    for (layers, (stage, choice)) in (1..).zip(moe) {
        if choice.placing.spilled == stage.experts.len() {
            count = count.max(layers);
        } else if choice.placing.home != Home::Device(HOST) {
            break;
        }
    }
    count
}

fn layers(trial: &Trial<'_>) -> Vec<Layers> {
    let request = trial.request;
    let mut runs: Vec<Layers> = Vec::new();
    for (layer, (stage, choice)) in (0..).zip(trial.table.stages().iter().zip(trial.choices()).skip(1)) {
        let devices = match choice.placing.home {
            Home::Divided if stage.role == Role::Block => &request.devices[request.gpus()],
            _ => std::slice::from_ref(&request.devices[request.home_device(choice.placing, None)]),
        };
        let next = Layers {
            first: layer,
            last: layer,
            devices: devices.iter().map(|device| device.id.clone()).collect(),
            expert_tensors: stage.experts.len() as u32,
            spilled: choice.placing.spilled as u32,
        };
        match runs.last_mut() {
            Some(run)
                if stage.role == Role::Block
                    && *run == (Layers { first: run.first, last: run.last, ..next.clone() }) =>
            {
                run.last = layer;
            }
            _ => runs.push(next),
        }
    }
    runs
}

//! A table's choices at one context, as sums that are cheap to combine.

use serde::Serialize;

use crate::{Budget, Bytes, Charge, HOST, Home, Request, Table};

/// The share of a device's bandwidth that generation is taken to reach.
const EFFICIENCY_PERCENT: u64 = 75;
const PICOSECONDS: u64 = 1_000_000_000_000;

/// What a placement puts on one device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Usage {
    /// Weights, and the slots of streamed experts.
    pub weights: Bytes,
    /// Keys, values and recurrent state.
    pub kv: Bytes,
    /// Working memory and transfer buffers.
    pub scratch: Bytes,
}

impl Usage {
    /// The three together.
    pub fn total(&self) -> Bytes {
        self.weights + self.kv + self.scratch
    }
}

/// Some stages' charges on one device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Load {
    pub(crate) weights: Bytes,
    pub(crate) kv: Bytes,
    pub(crate) scratch: Bytes,
    /// A bit for each shared tensor.
    pub(crate) shared: u64,
    /// A bit for each class of streamed experts; the last bit stands for all later classes too.
    pub(crate) streamed: u64,
}

impl Load {
    /// The load of both.
    pub(crate) fn and(self, other: Self) -> Self {
        Self { weights: self.weights + other.weights, kv: self.kv + other.kv, ..self.or(other) }
    }

    /// A load that is no less than either.
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            weights: self.weights.max(other.weights),
            kv: self.kv.max(other.kv),
            scratch: self.scratch.max(other.scratch),
            shared: self.shared | other.shared,
            streamed: self.streamed | other.streamed,
        }
    }

    /// Whether this can never come to more than `other`, whatever is added to both.
    pub(crate) fn within(&self, other: &Self) -> bool {
        let joined = self.or(*other);
        self.weights + self.kv <= other.weights + other.kv
            && (joined.scratch, joined.shared, joined.streamed)
                == (other.scratch, other.shared, other.streamed)
    }
}

fn class_bit(class: usize) -> u64 {
    1 << class.min(63)
}

/// The picoseconds that reading `bytes` takes.
pub(crate) fn read_time(bytes: Bytes, bandwidth: Bytes) -> u64 {
    bytes.share(PICOSECONDS, bandwidth.0).0
}

/// A table with the request and the budgets that it is placed under.
pub(crate) struct Ledger<'a> {
    pub(crate) table: &'a Table,
    pub(crate) request: &'a Request,
    pub(crate) budgets: &'a [Budget],
    /// For each device, the size of each shared tensor.
    shared: Vec<[Bytes; 64]>,
    /// For each stage and choice, the picoseconds that one token takes.
    pub(crate) times: Vec<Vec<u64>>,
    /// For each stage, the expert tensors that must spill.
    pub(crate) least_spilled: Vec<usize>,
}

impl<'a> Ledger<'a> {
    pub(crate) fn new(table: &'a Table, request: &'a Request, budgets: &'a [Budget]) -> Self {
        assert_eq!(budgets.len(), request.devices.len(), "a budget for each device");
        // A GPU counts as no slower than the host, so that one which was picked is used.
        let host = request.devices[HOST].bandwidth();
        let speeds: Vec<Bytes> =
            request.devices.iter().map(|d| d.bandwidth().max(host).share(EFFICIENCY_PERCENT, 100)).collect();
        let mut shared = vec![[Bytes::ZERO; 64]; budgets.len()];
        let mut times = Vec::new();
        for stage in table.stages() {
            let time = |choice: &crate::Choice| {
                let each = choice
                    .charges
                    .iter()
                    .zip(&speeds)
                    .map(|(charge, &speed)| read_time(charge.touched, speed));
                let host = each.clone().next().unwrap_or(0);
                let gpus = each.skip(1);
                // Divided work runs on all its GPUs at once.
                let gpus = if choice.placing.home == Home::Divided {
                    gpus.max().unwrap_or(0)
                } else {
                    gpus.fold(0, u64::saturating_add)
                };
                host.saturating_add(gpus)
            };
            times.push(stage.choices.iter().map(time).collect());
            for (sizes, charge) in stage.choices.iter().flat_map(|choice| choice.charges.iter().enumerate()) {
                charge.shared.iter().for_each(|&(id, bytes)| shared[sizes][usize::from(id)] = bytes);
            }
        }
        let mut to_spill = request.cpu_moe;
        let least_spilled = table.stages().iter().map(|stage| {
            let spills = to_spill > 0 && !stage.experts.is_empty();
            to_spill -= u32::from(spills);
            if spills { stage.experts.len() } else { 0 }
        });
        Self { table, request, budgets, shared, times, least_spilled: least_spilled.collect() }
    }

    pub(crate) fn charge(&self, stage: usize, choice: usize, device: usize) -> &Charge {
        &self.table.stages()[stage].choices[choice].charges[device]
    }

    pub(crate) fn load(&self, stage: usize, choice: usize, device: usize, context: u32) -> Load {
        let charge = self.charge(stage, choice, device);
        Load {
            weights: charge.weights,
            kv: charge.caches.iter().map(|cache| cache.at(context)).sum(),
            scratch: charge.scratch,
            shared: charge.shared.iter().fold(0, |bits, (id, _)| bits | 1 << id),
            streamed: charge.streamed.iter().fold(0, |bits, &class| bits | class_bit(class)),
        }
    }

    /// The fewest slots of each class that `load` needs.
    pub(crate) fn least_slots(&self, load: Load) -> impl Iterator<Item = u32> {
        let classes = self.table.slot_classes.iter().enumerate();
        classes.map(move |(index, class)| if load.streamed & class_bit(index) == 0 { 0 } else { class.least })
    }

    pub(crate) fn usage(&self, device: usize, load: Load) -> Usage {
        let held = (0..u64::BITS - load.shared.leading_zeros()).filter(|id| load.shared >> id & 1 == 1);
        let shared: Bytes = held.map(|id| self.shared[device][id as usize]).sum();
        let slots = self.table.slot_classes.iter().zip(self.least_slots(load));
        let slots: Bytes = slots.map(|(class, count)| class.slot * count.into()).sum();
        Usage { weights: load.weights + shared + slots, kv: load.kv, scratch: load.scratch }
    }

    /// Each device's load, given each stage's choice.
    pub(crate) fn loads(&self, choices: &[usize], context: u32) -> Vec<Load> {
        let on = |device: usize| {
            let each =
                choices.iter().enumerate().map(|(stage, &choice)| self.load(stage, choice, device, context));
            each.fold(Load::default(), Load::and)
        };
        (0..self.budgets.len()).map(on).collect()
    }

    pub(crate) fn usages(&self, choices: &[usize], context: u32) -> Vec<Usage> {
        self.loads(choices, context)
            .into_iter()
            .enumerate()
            .map(|(device, load)| self.usage(device, load))
            .collect()
    }

    /// What counts against a device's budget. The host's also covers the GPUs that share its memory.
    pub(crate) fn need(&self, usage: &[Usage], device: usize) -> Bytes {
        let draws =
            |other: &usize| *other == device || (device == HOST && self.request.devices[*other].is_unified());
        (0..usage.len()).filter(draws).map(|other| usage[other].total()).sum()
    }

    /// The first device whose budget does not hold its need, a GPU before the host.
    pub(crate) fn over(&self, usage: &[Usage]) -> Option<usize> {
        self.request
            .gpus()
            .chain([HOST])
            .find(|&device| !self.budgets[device].holds(self.need(usage, device)))
    }

    pub(crate) fn fits(&self, choices: &[usize], context: u32) -> bool {
        self.over(&self.usages(choices, context)).is_none()
    }

    pub(crate) fn time(&self, choices: &[usize]) -> u64 {
        self.times.iter().zip(choices).fold(0, |sum, (times, &choice)| sum.saturating_add(times[choice]))
    }

    /// The choice that puts `stage` on the GPU in place `lane` with `spilled` expert tensors, within its bounds.
    pub(crate) fn choice(&self, stage: usize, lane: usize, spilled: usize) -> usize {
        let entry = &self.table.stages()[stage];
        entry.on_gpu(lane).start + spilled.clamp(self.least_spilled[stage], entry.experts.len())
    }
}

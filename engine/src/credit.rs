//! The machine as it would be if some loaded models were gone.

use plimsoll_guard::Hold;
use plimsoll_holds::{Held, anonymous_memory};
use plimsoll_placement::{Bytes, Device};

/// The holds of loads that will end, and what their process has in memory beside its other loads.
pub(crate) struct Leaver {
    holds: Vec<Hold>,
    resident: Bytes,
}

/// Takes the leases of `processes` out of `leases`.
pub(crate) fn without_processes(leases: &mut Vec<Held>, processes: &[u32]) -> Vec<Leaver> {
    let leaver = |&process: &u32| {
        let own = leases.extract_if(.., |lease| lease.process == Some(process));
        Leaver { holds: Held::holds(own.collect()), resident: anonymous_memory(process) }
    };
    processes.iter().map(leaver).collect()
}

/// Takes this process's lease for `holds` out of `leases`, if it is there.
pub(crate) fn without_own(leases: &mut Vec<Held>, holds: Vec<Hold>) -> Leaver {
    let process = std::process::id();
    if let Some(index) = leases.iter().position(|lease| lease.holds == holds) {
        leases.remove(index);
    }
    let others = leases.iter().filter(|lease| lease.process == Some(process)).flat_map(|lease| &lease.holds);
    Leaver { holds, resident: anonymous_memory(process) - others.map(|hold| hold.bytes).sum() }
}

impl Leaver {
    /// Adds what it uses to the free memory of `machine`. That includes the reserves, which come off again when a
    /// budget is made.
    pub(crate) fn credit(&self, machine: &mut [Device]) {
        let pooled = |hold: &&Hold| {
            machine
                .iter()
                .any(|device| device.answers_to(&hold.device) && (device.is_host() || device.is_unified()))
        };
        let pooled: Vec<&Hold> = self.holds.iter().filter(pooled).collect();
        let used = |holds: &[&Hold]| holds.iter().map(|hold| hold.used).sum::<Bytes>();
        for device in machine {
            let own: Vec<&Hold> = self.holds.iter().filter(|hold| device.answers_to(&hold.device)).collect();
            let freed = if own.is_empty() {
                Bytes::ZERO
            } else if device.is_host() {
                // A hold does not say how much of its caches has been touched, and the process's size does.
                let most = pooled.iter().map(|hold| hold.bytes).sum::<Bytes>() + device.reserve();
                used(&pooled).max(self.resident.min(most))
            } else {
                used(&own) + device.reserve()
            };
            device.free = (device.free + freed).min(device.total);
        }
    }
}

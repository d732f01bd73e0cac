//! How much of a job's hold is in use, as a pure function of readings.
//!
//! What is counted as used is no longer protected, so every doubt is settled towards less.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};

use plimsoll_placement::{Bytes, Device};

use crate::process::Stat;
use crate::record::Record;

/// A live lease, and its holder's pid if that means anything here.
pub(crate) struct Live {
    pub(crate) pid: Option<u32>,
    pub(crate) record: Record,
}

/// One NVIDIA card, and what each pid has on it.
pub(crate) struct Card {
    pub(crate) device: Device,
    pub(crate) used: HashMap<u32, Bytes>,
}

/// Sets `used` in the holds of jobs. A reading is taken only if some hold needs it.
pub(crate) fn measure(
    leases: &mut [Live],
    processes: impl FnOnce() -> Vec<Stat>,
    anonymous: impl Fn(u32) -> Bytes,
    cards: impl FnOnce() -> Vec<Card>,
) {
    let (processes, cards) = (LazyCell::new(processes), LazyCell::new(cards));
    let holders: HashSet<u32> = leases.iter().filter_map(|lease| lease.pid).collect();
    // What no hold has been credited with yet, by job and by card. The host is `None`.
    let mut uncredited: HashMap<(u32, Option<usize>), Bytes> = HashMap::new();
    for lease in leases.iter_mut().filter(|lease| lease.record.job) {
        for hold in &mut lease.record.holds {
            hold.used = Bytes::ZERO;
            let Some(job) = lease.pid else { continue };
            let card = if hold.device.trim().eq_ignore_ascii_case("CPU") {
                None
            } else {
                let Some(card) = identify(&hold.device, &cards) else { continue };
                Some(card)
            };
            let left = uncredited.entry((job, card)).or_insert_with(|| {
                let on_card = |card: usize, pid| cards[card].used.get(&pid).copied().unwrap_or_default();
                let each = |pid| card.map_or_else(|| anonymous(pid), |card| on_card(card, pid));
                family(job, &processes, &holders).into_iter().map(each).sum()
            });
            hold.used = hold.bytes.min(*left);
            *left = *left - hold.used;
        }
    }
}

/// The card that `name` must mean. CUDA's numbering is not NVML's, so an id is enough only with one card.
fn identify(name: &str, cards: &[Card]) -> Option<usize> {
    let sole = cards.len() == 1 && name.trim().eq_ignore_ascii_case("CUDA0");
    let named = |card: &Card| !name.trim().is_empty() && card.device.answers_to(name);
    cards.iter().position(|card| sole || named(card))
}

/// `job` and its descendants, parents first. A holder among them answers for itself and for its own.
fn family(job: u32, processes: &[Stat], holders: &HashSet<u32>) -> Vec<u32> {
    let mut children: HashMap<u32, Vec<&Stat>> = HashMap::new();
    for process in processes.iter().filter(|process| !holders.contains(&process.pid)) {
        children.entry(process.parent).or_default().push(process);
    }
    let mut pending: Vec<&Stat> = processes.iter().filter(|process| process.pid == job).collect();
    let mut members = vec![job];
    while let Some(parent) = pending.pop() {
        // A child older than its parent belonged to an earlier owner of that pid.
        for child in children.remove(&parent.pid).into_iter().flatten().filter(|c| c.start >= parent.start) {
            // Between `vfork` and `exec`, a child reports its parent's memory as its own.
            if !(child.forked && child.span == parent.span) {
                members.push(child.pid);
            }
            pending.push(child);
        }
    }
    members
}

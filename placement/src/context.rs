//! Chooses a context where none was stated.

use std::cmp::Reverse;

use crate::ledger::Ledger;
use crate::search::Choices;
use crate::{Budget, Bytes, HOST, Request, Streaming, Table};

/// An unstated context whose KV is on the host stops here.
pub const HOST_CONTEXT: u32 = 32_768;
/// What lengthening an unstated context, or adding expert slots, leaves free on the host.
pub const HOST_HEADROOM: Bytes = Bytes::gib(1);
/// The shortest context that is chosen, unless the model or the command needs no more. Longer ones are multiples.
pub const LEAST_CONTEXT: u32 = 256;

/// The last of `low`, `high` and the multiples of [`LEAST_CONTEXT`] between them that passes, if `low` does.
fn longest(low: u32, high: u32, passes: impl Fn(u32) -> bool) -> Option<u32> {
    if !passes(low) {
        return None;
    }
    let at = |step: u32| step.saturating_mul(LEAST_CONTEXT).clamp(low, high.max(low));
    let (mut good, mut bad) = (0, high.div_ceil(LEAST_CONTEXT) + 1);
    while bad - good > 1 {
        let middle = good.midpoint(bad);
        if passes(at(middle)) { good = middle } else { bad = middle }
    }
    Some(at(good))
}

/// The longest context up to `most` with which the request fits, spilling as far as it allows.
pub fn longest_context(table: &Table, request: &Request, budgets: &[Budget], most: u32) -> Option<u32> {
    let ledger = Ledger::new(table, request, budgets);
    longest(ledger.least_context().min(most), most, |context| ledger.fits(&ledger.best(context), context))
}

impl Ledger<'_> {
    fn most_context(&self) -> u32 {
        let workload = self.request.workload;
        let most = self.table.trained_context.min(workload.most_context.unwrap_or(u32::MAX));
        most.max(workload.least_context.unwrap_or(1)).max(1)
    }

    fn least_context(&self) -> u32 {
        LEAST_CONTEXT.max(self.request.workload.least_context.unwrap_or(0)).min(self.most_context())
    }

    /// How far the context is shortened before anything spills.
    pub(crate) fn floor(&self) -> u32 {
        self.request.floor.clamp(self.least_context(), self.most_context())
    }

    /// The stated context, or the one that the planner prefers; the least if nothing fits.
    pub(crate) fn context(&self) -> u32 {
        if let Some(stated) = self.request.context {
            return stated;
        }
        let floor = self.floor();
        let fits = |context: u32| self.fits(&self.best(context), context);
        if !fits(floor) {
            return longest(self.least_context(), floor, fits).unwrap_or(self.least_context());
        }
        let at_floor = self.best(floor);
        let lengthened = if self.request.streaming == Streaming::On && self.table.moe_layers() > 0 {
            // What is left over goes to expert slots.
            None
        } else if self.request.layers.is_some() || at_floor.iter().all(|&choice| choice == 0) {
            self.lengthen(|_| Some(at_floor.clone()))
        } else {
            self.gpu_sets().iter().find_map(|lanes| self.lengthen(|context| self.whole(lanes, context)))
        };
        lengthened.unwrap_or(floor)
    }

    /// The longest context from the floor up at which `place` gives a placement that fits with ease.
    fn lengthen(&self, place: impl Fn(u32) -> Option<Choices>) -> Option<u32> {
        let floor = self.floor();
        longest(floor, self.most_context(), |context| {
            place(context).is_some_and(|choices| {
                let usage = self.usages(&choices, context);
                let pooled = |device: usize| device == HOST || self.request.devices[device].is_unified();
                let grows_on_host =
                    usage.iter().enumerate().any(|(device, usage)| pooled(device) && usage.kv != Bytes::ZERO);
                let at_ease = (usage[HOST].kv == Bytes::ZERO || context <= HOST_CONTEXT)
                    && (!grows_on_host || self.need(&usage, HOST) <= self.budgets[HOST].ease);
                self.over(&usage).is_none() && (at_ease || context == floor)
            })
        })
    }

    /// Sets of GPUs to try for the whole model: the fewest first, and of those the fastest before the largest.
    fn gpu_sets(&self) -> Vec<Vec<usize>> {
        let count = self.request.gpus().len();
        let room = |lane: usize| self.budgets[lane + 1].limit.unwrap_or(Bytes(u64::MAX));
        let (mut fastest, mut largest): (Vec<usize>, Vec<usize>) =
            ((0..count).collect(), (0..count).collect());
        fastest.sort_by_key(|&lane| Reverse((self.request.devices[lane + 1].bandwidth(), room(lane))));
        largest.sort_by_key(|&lane| Reverse(room(lane)));
        let mut sets: Vec<Vec<usize>> =
            (1..=count).flat_map(|size| [fastest[..size].to_vec(), largest[..size].to_vec()]).collect();
        sets.iter_mut().for_each(|set| set.sort_unstable());
        sets.dedup();
        sets
    }
}

//! The fastest placement at one context.
//!
//! The host takes the first layers, and each GPU in turn a run of the rest. Dense tensors have first claim on
//! the GPUs: while any layer is on the host, all experts are too. Otherwise each GPU spills the first few expert
//! tensors of its run. More memory only adds candidates, so it never gives a slower plan.

use crate::ledger::{Ledger, Load};
use crate::{Bytes, HOST, divide};

/// Which experts go to the host.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Spill {
    /// Only those that the request sends there.
    Stated,
    /// As few more as make each GPU fit.
    Needed,
    /// All of them.
    All,
}

/// Each stage's choice.
pub(crate) type Choices = Vec<usize>;

/// Lower is better: the time for a token, the layers on the host, the GPUs in use.
type Rank = (u64, usize, usize);

impl Ledger<'_> {
    fn stages(&self) -> usize {
        self.table.stages().len()
    }

    /// The best placement that fits. If none does, the best that only the host refuses, or else all on the host.
    pub(crate) fn best(&self, context: u32) -> Choices {
        if let Some(layers) = self.request.layers {
            let first = self.stages().saturating_sub(layers as usize).max(1);
            return self.by_shares(first, Spill::Stated, context);
        }
        let fastest = self.fastest(context, false).unwrap_or_else(|| vec![0; self.stages()]);
        if self.fits(&fastest, context) { fastest } else { self.fastest(context, true).unwrap_or(fastest) }
    }

    /// The whole model on the GPUs in `lanes`, apart from what the request sends to the host.
    pub(crate) fn whole(&self, lanes: &[usize], context: u32) -> Option<Choices> {
        let choices = if self.is_shared_out() {
            self.by_shares(1, Spill::Stated, context)
        } else {
            self.by_runs(lanes, Spill::Stated, context, true)?.1
        };
        self.fits(&choices, context).then_some(choices)
    }

    /// Whether shares decide which GPU has what.
    pub(crate) fn is_shared_out(&self) -> bool {
        self.request.shares.is_some() || self.request.tensor_parallel
    }

    /// The fastest placement that fits the GPUs, and the host too if `mind_host`.
    fn fastest(&self, context: u32, mind_host: bool) -> Option<Choices> {
        let candidates: Vec<(Rank, Choices)> = if self.request.gpus().is_empty() {
            Vec::new()
        } else if self.is_shared_out() {
            let fits = |choices: &Choices| {
                self.over(&self.usages(choices, context)).is_none_or(|device| device == HOST && !mind_host)
            };
            let starts =
                (1..=self.stages()).map(|first| (first, if first == 1 { Spill::Needed } else { Spill::All }));
            let placed = starts.map(|(first, spill)| (first, self.by_shares(first, spill, context)));
            placed
                .filter(|(_, choices)| fits(choices))
                .map(|(first, choices)| ((self.time(&choices), first, 0), choices))
                .collect()
        } else {
            let lanes: Vec<usize> = (0..self.request.gpus().len()).collect();
            [Spill::Needed, Spill::All]
                .into_iter()
                .filter_map(|spill| self.by_runs(&lanes, spill, context, mind_host))
                .collect()
        };
        candidates.into_iter().min_by_key(|(rank, _)| *rank).map(|(_, choices)| choices)
    }

    /// The stages from `first` on, shared out among the GPUs.
    fn by_shares(&self, first: usize, spill: Spill, context: u32) -> Choices {
        let shares = if self.request.tensor_parallel { vec![1.0] } else { self.request.split() };
        let mut choices = vec![0; self.stages()];
        // The steps by which each stage could spill further, first stage first.
        let mut steps: Vec<(usize, usize)> = Vec::new();
        for (lane, run) in divide(self.stages().saturating_sub(first), &shares).into_iter().enumerate() {
            for stage in run.map(|offset| first + offset) {
                let last = self.choice(stage, lane, usize::MAX);
                choices[stage] = if spill == Spill::All { last } else { self.choice(stage, lane, 0) };
                steps.extend((choices[stage]..last).map(|_| (stage, lane)));
            }
        }
        while spill == Spill::Needed
            && let Some(gpu) = self.over(&self.usages(&choices, context)).filter(|&device| device != HOST)
            && let Some(step) =
                steps.iter().position(|&(_, lane)| self.request.tensor_parallel || lane + 1 == gpu)
        {
            choices[steps.remove(step).0] += 1;
        }
        choices
    }

    /// Gives each GPU in `lanes` a run of stages, by dynamic programming over where the runs end.
    fn by_runs(
        &self,
        lanes: &[usize],
        spill: Spill,
        context: u32,
        mind_host: bool,
    ) -> Option<(Rank, Choices)> {
        let stages = self.stages();
        let mut frontier = Frontier { ledger: self, mind_host, paths: vec![Vec::new(); stages + 1] };
        let mut on_host = Cost::default();
        for first in 1..=if spill == Spill::All { stages } else { 1 } {
            on_host = on_host.and(self.cost(first - 1, 0, HOST, context));
            frontier.offer(
                first,
                Path {
                    rank: (on_host.time, first, 0),
                    host: on_host.host,
                    unified: Bytes::ZERO,
                    runs: Vec::new(),
                },
            );
        }
        for &lane in lanes {
            let gpu = Gpu::new(self, lane, context);
            let earlier = std::mem::replace(&mut frontier.paths, vec![Vec::new(); stages + 1]);
            for (start, paths) in earlier.iter().enumerate().filter(|(_, paths)| !paths.is_empty()) {
                gpu.runs(start, spill, |run, cost, need| {
                    for path in paths {
                        let rank = (
                            path.rank.0.saturating_add(cost.time),
                            path.rank.1,
                            path.rank.2 + usize::from(run.end > start),
                        );
                        let unified = path.unified
                            + if self.request.devices[lane + 1].is_unified() { need } else { Bytes::ZERO };
                        let host = path.host.and(cost.host);
                        if frontier.wants(run.end, rank, host, unified) {
                            frontier.offer(
                                run.end,
                                Path { rank, host, unified, runs: [&path.runs[..], &[run]].concat() },
                            );
                        }
                    }
                });
            }
        }
        let best = frontier.paths.pop()?.into_iter().min_by_key(|path| path.rank)?;
        let mut choices = vec![0; stages];
        for Run { lane, start, end, cursor } in best.runs {
            (start..end)
                .for_each(|stage| choices[stage] = self.choice(stage, lane, cursor.spilled_in(stage)));
        }
        Some((best.rank, choices))
    }

    fn cost(&self, stage: usize, choice: usize, device: usize, context: u32) -> Cost {
        let (own, host) =
            (self.load(stage, choice, device, context), self.load(stage, choice, HOST, context));
        Cost { own, host, time: self.times[stage][choice] }
    }
}

/// What some stages cost their GPU and the host.
#[derive(Clone, Copy, Default)]
struct Cost {
    own: Load,
    host: Load,
    time: u64,
}

impl Cost {
    fn and(self, other: Self) -> Self {
        Self {
            own: self.own.and(other.own),
            host: self.host.and(other.host),
            time: self.time.saturating_add(other.time),
        }
    }
}

/// How far spilling has got in a run: all of each earlier stage's expert tensors, and `spilled` of this one's.
#[derive(Clone, Copy)]
struct Cursor {
    stage: usize,
    spilled: usize,
}

impl Cursor {
    fn spilled_in(self, stage: usize) -> usize {
        match stage.cmp(&self.stage) {
            std::cmp::Ordering::Less => usize::MAX,
            std::cmp::Ordering::Equal => self.spilled,
            std::cmp::Ordering::Greater => 0,
        }
    }
}

#[derive(Clone, Copy)]
struct Run {
    lane: usize,
    start: usize,
    end: usize,
    cursor: Cursor,
}

/// The runs of the GPUs so far.
#[derive(Clone)]
struct Path {
    rank: Rank,
    host: Load,
    /// What GPUs that share the host's memory take of it.
    unified: Bytes,
    runs: Vec<Run>,
}

/// For each stage, the paths that end before it and that no other beats.
struct Frontier<'a> {
    ledger: &'a Ledger<'a>,
    /// Whether a slower path is worth keeping for asking less of the host.
    mind_host: bool,
    paths: Vec<Vec<Path>>,
}

impl Frontier<'_> {
    fn beats(mind_host: bool, a: (Rank, Load, Bytes), b: (Rank, Load, Bytes)) -> bool {
        a.0 <= b.0 && (!mind_host || (a.1.within(&b.1) && a.2 <= b.2))
    }

    fn wants(&self, end: usize, rank: Rank, host: Load, unified: Bytes) -> bool {
        let beaten = |path: &Path| {
            Self::beats(self.mind_host, (path.rank, path.host, path.unified), (rank, host, unified))
        };
        (!self.mind_host || self.ledger.budgets[HOST].holds(self.ledger.usage(HOST, host).total() + unified))
            && !self.paths[end].iter().any(beaten)
    }

    fn offer(&mut self, end: usize, new: Path) {
        if self.wants(end, new.rank, new.host, new.unified) {
            let key = |path: &Path| (path.rank, path.host, path.unified);
            self.paths[end].retain(|path| !Self::beats(self.mind_host, key(&new), key(path)));
            self.paths[end].push(new);
        }
    }
}

/// One GPU's costs at one context.
struct Gpu<'a> {
    ledger: &'a Ledger<'a>,
    lane: usize,
    /// For each stage, the cost with each number of expert tensors spilled. The input has none.
    costs: Vec<Vec<Cost>>,
    /// What overrides put on this GPU from the stages before each index, and from those at or after it.
    pinned_before: Vec<Load>,
    pinned_after: Vec<Load>,
}

impl<'a> Gpu<'a> {
    fn new(ledger: &'a Ledger<'a>, lane: usize, context: u32) -> Self {
        let (device, mut costs, mut pinned) = (lane + 1, Vec::new(), Vec::new());
        for (index, stage) in ledger.table.stages().iter().enumerate() {
            let spills = (0..=stage.experts.len()).filter(|_| index > 0);
            costs.push(
                spills
                    .map(|spilled| ledger.cost(index, ledger.choice(index, lane, spilled), device, context))
                    .collect(),
            );
            let elsewhere = (0..stage.choices.len()).filter(|choice| !stage.on_gpu(lane).contains(choice));
            pinned.push(
                elsewhere
                    .map(|choice| ledger.load(index, choice, device, context))
                    .fold(Load::default(), Load::or),
            );
        }
        let sums = |loads: &mut dyn Iterator<Item = &Load>| {
            loads.fold(vec![Load::default()], |mut sums, &load| {
                sums.push(sums[sums.len() - 1].and(load));
                sums
            })
        };
        let (pinned_before, mut pinned_after) = (sums(&mut pinned.iter()), sums(&mut pinned.iter().rev()));
        pinned_after.reverse();
        Self { ledger, lane, costs, pinned_before, pinned_after }
    }

    /// Visits each run from `start` that fits, with the least spilling that it needs, its cost, and its bytes here.
    fn runs(&self, start: usize, spill: Spill, mut visit: impl FnMut(Run, Cost, Bytes)) {
        let (device, stages) = (self.lane + 1, self.costs.len());
        let mut cursor = Cursor { stage: if spill == Spill::All { stages } else { start }, spilled: 0 };
        let mut cost = Cost::default();
        let of = |stage: usize, cursor: Cursor| {
            let costs = &self.costs[stage];
            costs[cursor.spilled_in(stage).min(costs.len() - 1)]
        };
        for end in start..=stages {
            if end > start {
                cost = cost.and(of(end - 1, cursor));
            }
            // A longer run never needs less spilling, so the cursor only moves on.
            loop {
                let load = cost.own.and(self.pinned_before[start]).and(self.pinned_after[end]);
                let need = self.ledger.usage(device, load).total();
                if self.ledger.budgets[device].holds(need) {
                    visit(Run { lane: self.lane, start, end, cursor }, cost, need);
                    break;
                }
                let unspilled = |stage: &usize| cursor.spilled_in(*stage) < self.costs[*stage].len() - 1;
                let Some(stage) = (cursor.stage..end).find(unspilled).filter(|_| spill == Spill::Needed)
                else {
                    return;
                };
                cursor = Cursor { stage, spilled: cursor.spilled_in(stage) + 1 };
                cost = (start..end).map(|stage| of(stage, cursor)).fold(Cost::default(), Cost::and);
            }
        }
    }
}

//! The indexer of sparse attention.
//!
//! Its inputs are small whole numbers, so a score is exact in any order of summing, and so is the selection.

use fastrand::Rng;
use plimsoll_backend_api::Encoding::{self, F16, Q8_0};
use plimsoll_backend_api::graph::{Cache, NO_INDEX, Op};

use super::attention::{CACHE_TYPES, RARE_CACHE_TYPES, crowd, long_past, rewound, short};
use super::{Cases, few_steps};
use crate::compare::Tolerance;
use crate::data::{levels, up_to};
use crate::sample::Sample;
use crate::script::{Spans, batches, ragged};
use crate::subject::{Checked, Subject, require};

#[derive(Clone, Copy)]
pub(super) struct Indexer {
    heads: u32,
    size: u32,
    keys: Encoding,
    stride: u32,
    weighted: bool,
    count: u32,
    block: Option<u32>,
    /// A token has up to the first number of blocks, from among the second, each of the third's entries.
    candidates: Option<[u32; 3]>,
}

impl Indexer {
    pub(super) const PLAIN: Self = Self {
        heads: 3,
        size: 32,
        keys: F16,
        stride: 1,
        weighted: true,
        count: 5,
        block: None,
        candidates: None,
    };

    pub(super) fn op(self, sample: &mut Sample) -> Op {
        let k = sample.input(self.size, levels(self.keys));
        let keys = sample.cache(Cache::compressed(0, self.keys, self.size, self.stride));
        let stored = Op::Index {
            q: k,
            weights: None,
            k,
            keys,
            count: 1,
            block: None,
            candidates: None,
            candidate_block: 1,
        };
        self.over(sample, &stored)
    }

    /// Another indexer, over the keys of `op`.
    fn over(self, sample: &mut Sample, op: &Op) -> Op {
        let Op::Index { k, keys, .. } = *op else { unreachable!() };
        let Self { heads, size, count, block, .. } = self;
        let q = sample.input(heads * size, up_to(3));
        let weights = self.weighted.then(|| sample.input(heads, up_to(4)));
        let candidates = self.candidates.map(|[count, among, _]| sample.selection([count, among]));
        let candidate_block = self.candidates.map_or(1, |[.., entries]| entries);
        Op::Index { q, weights, k, keys, count, block, candidates, candidate_block }
    }
}

pub(super) fn add(cases: &mut Cases) {
    let plain = Indexer::PLAIN;
    let mut add = |name: String, steps: Spans, indexer: Indexer, required: bool| {
        let case = cases.graph(format!("Index/{name}"), steps, move |sample| {
            let op = indexer.op(sample);
            sample.output(op, Tolerance::MOVED);
        });
        case.required = required;
    };
    for stride in [1, 2, 4] {
        add(format!("stride-{stride}"), short(), Indexer { stride, ..plain }, true);
    }
    let blocks = ragged(&[[127, 0, 0], [1, 2, 0], [131, 0, 1], [1, 1, 0]]);
    add("stride-128".into(), blocks, Indexer { stride: 128, keys: Q8_0, count: 1, ..plain }, true);
    add("without-weights".into(), few_steps(), Indexer { weighted: false, ..plain }, true);
    add("fewer-entries-than-the-count".into(), few_steps(), Indexer { count: 300, ..plain }, true);
    // With one small head, half of the scores are zero.
    add(
        "ties-go-to-the-lower-number".into(),
        short(),
        Indexer { heads: 1, size: 8, count: 9, ..plain },
        true,
    );
    for (heads, size) in [(19, 72), (70, 8), (2, 13), (2, 256)] {
        add(
            format!("heads-{heads}-size-{size}"),
            few_steps(),
            Indexer { heads, size, ..plain },
            size % 8 == 0,
        );
    }
    for keys in CACHE_TYPES.into_iter().chain(RARE_CACHE_TYPES) {
        let indexer = Indexer { size: 96, keys, stride: 2, count: 3, ..plain };
        add(format!("keys-{keys}"), few_steps(), indexer, CACHE_TYPES.contains(&keys));
    }
    for (block, count, stride) in [(1, 1, 1), (3, 4, 1), (4, 2, 2)] {
        add(
            format!("blocks-of-{block}"),
            short(),
            Indexer { block: Some(block), count, stride, ..plain },
            true,
        );
    }
    for candidates @ [.., entries] in [[9, 30, 1], [4, 8, 3]] {
        let indexer = Indexer { candidates: Some(candidates), ..plain };
        add(format!("candidates-of-{entries}"), short(), indexer, true);
    }
    // A backend that keeps a list for each token may need several launches for these.
    add("530-tokens".into(), ragged(&[[260, 10, 260]]), Indexer { stride: 4, ..plain }, true);
    add("17-sequences".into(), crowd(), Indexer { count: 1, ..plain }, true);
    add("rewound-and-restarted".into(), rewound(), Indexer { stride: 4, count: 3, ..plain }, true);

    let long = [
        ("small", plain, [[1, 0, 0], [150, 0, 0], [9, 300, 0], [40, 7, 0], [150, 0, 8]].as_slice()),
        ("ties", Indexer { heads: 1, size: 8, ..plain }, &[[700, 0, 0], [2048, 0, 0]]),
        ("real", Indexer { heads: 32, size: 128, ..plain }, &[[2048, 0, 0]]),
    ];
    for (name, indexer, variants) in long {
        let (steps, prefill) = long_past(6);
        cases.graph(format!("Index/long-context-{name}"), steps, move |sample| {
            sample.program_ops = 1;
            sample.prefill = prefill;
            // Where there is only one block to choose, the past is stored cheaply.
            let stored = Indexer { heads: 1, count: 1, block: Some(4096), ..indexer }.op(sample);
            sample.output(stored.clone(), Tolerance::MOVED);
            for &[count, block, entries] in variants {
                let block = Some(block).filter(|&block| block > 0);
                let candidates = (entries > 0).then_some([200, 330, entries]);
                let op = Indexer { count, block, candidates, ..indexer }.over(sample, &stored);
                sample.output(op, Tolerance::MOVED);
            }
        });
    }
    cases.add("Index/NaN-chooses-entries-that-exist", not_a_number);
}

/// A model that overflows must get its error from its logits, and not from a wild address.
fn not_a_number(subject: &mut Subject) -> Checked {
    let mut sample = Sample::new();
    let op = Indexer::PLAIN.op(&mut sample);
    sample.output(op, Tolerance::MOVED);
    let mut trial = sample.start(subject, &batches(&[12]))?;
    let mut rng = Rng::with_seed(1);
    for x in trial.inputs[0].iter_mut().flatten().filter(|_| rng.u8(..) < 20) {
        *x = f32::NAN;
    }
    trial.submit(subject, 0)?;
    let found = trial.rig.outputs(subject, &trial.script.batches[0].step())?.remove(0);
    for (position, row) in (0..).zip(found.chunks(Indexer::PLAIN.count as usize)) {
        let row = Vec::from_iter(row.iter().map(|index| index.to_bits()));
        let exist = row.iter().all(|&index| index <= position || index == NO_INDEX);
        require!(exist && row.is_sorted(), "at position {position}, it chose {row:?}");
    }
    trial.rig.inspect(subject)
}

//! What holds for every op that has a cache: its units can be moved as bytes, and a step that lacks one is refused.

use plimsoll_backend_api::Encoding::F32;
use plimsoll_backend_api::graph::Op;
use plimsoll_backend_api::{ErrorKind, NO_PAGE};

use super::Cases;
use super::attention::Layer;
use super::convolution::{Compressor, Convolution};
use super::device::moved;
use super::index::Indexer;
use super::recurrent::{channel_delta_rule, convolution, delta_rule, mild, scan};
use super::sparse::{Compressed, Sparse};
use crate::compare::Tolerance;
use crate::data::noise;
use crate::sample::Sample;
use crate::script::ragged;
use crate::subject::{Checked, Subject, require};

type Build = fn(&mut Sample) -> Op;

const OPS: [(&str, Build); 11] = [
    ("Attention", |sample| Layer::PLAIN.op(sample)),
    ("BiasedAttention", |sample| Layer::PLAIN.biased(sample, Some(2.0), Some([3, 9]), true)),
    ("SparseAttention", |sample| Sparse::PLAIN.op(sample)),
    ("CompressedAttention", |sample| Compressed::PLAIN.op(sample)),
    ("Index", |sample| Indexer::PLAIN.op(sample)),
    ("Convolve", |sample| Convolution::PLAIN.op(sample)),
    ("Compress", |sample| Compressor::PLAIN.op(sample)),
    ("SelectiveScan", |sample| scan(sample, [2, 1, 32, 16], mild)),
    ("ChannelDeltaRule", |sample| channel_delta_rule(sample, [1, 32], None, mild)),
    ("ShortConv", |sample| {
        let x = sample.input(21, noise(1.0));
        convolution(sample, x, 3, F32)
    }),
    ("DeltaRule", |sample| {
        let qkv = sample.input(3 * 32, noise(1.0));
        delta_rule(sample, qkv, [1, 1], F32, mild)
    }),
];

pub(super) fn add(cases: &mut Cases) {
    for (name, build) in OPS {
        let sample = move || {
            let mut sample = Sample::new();
            let op = build(&mut sample);
            sample.output(op, Tolerance::HALF);
            sample
        };
        cases.add(format!("{name}/caches-moved-as-bytes"), move |subject| moved(subject, sample()));
        cases.add(format!("{name}/a-missing-page-or-state-is-refused"), move |subject| {
            lacking(subject, sample())
        });
    }
}

/// Takes a page from each pool in turn, and a unit from each cache.
fn lacking(subject: &mut Subject, sample: Sample) -> Checked {
    let mut trial = sample.start(subject, &ragged(&[[2, 0, 1]]))?;
    let pages = trial.script.batches[0].pages.clone();
    for entry in 0..pages.len() {
        trial.script.batches[0].pages[entry] = NO_PAGE;
        let kind = trial.submit(subject, 0).err().map(|error| error.kind());
        require!(kind == Some(ErrorKind::INVALID), "a step without entry {entry} of its pages gave {kind:?}");
        trial.script.batches[0].pages.clone_from(&pages);
    }
    for cache in 0..trial.rig.caches.len() {
        let units = std::mem::replace(&mut trial.rig.caches[cache].1, 1);
        trial.rig.bind(subject)?;
        let kind = trial.submit(subject, 0).err().map(|error| error.kind());
        require!(kind == Some(ErrorKind::INVALID), "a step past the end of cache {cache} gave {kind:?}");
        trial.rig.caches[cache].1 = units;
    }
    trial.rig.bind(subject)?;
    trial.run(subject)
}

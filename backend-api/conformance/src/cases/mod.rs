//! The list of cases. Most have one kind of op, so that what a backend lacks hides nothing that it has.

mod attention;
mod caches;
mod chains;
mod convolution;
mod device;
mod experts;
mod extensions;
mod index;
mod matmul;
mod memory;
mod recurrent;
mod rows;
mod sparse;
mod streams;

use plimsoll_backend_api::Encoding::{self, BF16, F16, F32};

use crate::sample::Sample;
use crate::script::{Spans, ragged};
use crate::subject::{Checked, Subject};

const FLOATS: [Encoding; 3] = [F32, F16, BF16];

/// Every encoding that can be read.
fn encodings() -> impl Iterator<Item = Encoding> {
    Encoding::ALL.iter().copied().filter(|encoding| encoding.decoder().is_some())
}

/// One token, a few, and more than a tile, from one sequence and from several.
fn usual_steps() -> Spans {
    ragged(&[[1, 0, 0], [0, 0, 1], [2, 1, 1], [20, 0, 15]])
}

/// As few tokens as show a size or an encoding at work.
fn few_steps() -> Spans {
    ragged(&[[11, 0, 2], [1, 0, 1]])
}

type Check = Box<dyn Fn(&mut Subject) -> Checked>;

pub(crate) struct Case {
    pub(crate) name: String,
    /// Whether a complete backend must support it.
    pub(crate) required: bool,
    pub(crate) check: Check,
}

#[derive(Default)]
struct Cases(Vec<Case>);

impl Cases {
    fn add(
        &mut self,
        name: impl Into<String>,
        check: impl Fn(&mut Subject) -> Checked + 'static,
    ) -> &mut Case {
        self.0.push(Case { name: name.into(), required: true, check: Box::new(check) });
        self.0.last_mut().expect("it was just added")
    }

    /// A case that builds a graph, runs it for `steps` and compares its outputs.
    fn graph(
        &mut self,
        name: impl Into<String>,
        steps: Spans,
        build: impl Fn(&mut Sample) + 'static,
    ) -> &mut Case {
        self.add(name, move |subject| {
            let mut sample = Sample::new();
            build(&mut sample);
            sample.check(subject, &steps)
        })
    }
}

/// The simplest first.
pub(crate) fn all() -> Vec<Case> {
    let mut cases = Cases::default();
    device::add_buffers(&mut cases);
    rows::add(&mut cases);
    streams::add(&mut cases);
    matmul::add(&mut cases);
    experts::add(&mut cases);
    attention::add(&mut cases);
    index::add(&mut cases);
    sparse::add(&mut cases);
    recurrent::add(&mut cases);
    convolution::add(&mut cases);
    caches::add(&mut cases);
    chains::add(&mut cases);
    device::add_programs(&mut cases);
    memory::add(&mut cases);
    extensions::add(&mut cases);
    cases.0
}

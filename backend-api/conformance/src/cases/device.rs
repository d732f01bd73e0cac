//! What a device owes whatever its ops: buffers, the seal, order, and binding again.

use std::sync::Arc;

use fastrand::Rng;
use plimsoll_backend_api::Encoding::{F32, Q8_0};
use plimsoll_backend_api::graph::Weight;
use plimsoll_backend_api::{ErrorKind, Limits};

use super::attention::Layer;
use super::chains::Chain;
use super::matmul::matmul;
use super::{Cases, usual_steps};
use crate::compare::Tolerance;
use crate::data::whole;
use crate::guarded::Guarded;
use crate::sample::Sample;
use crate::script::ragged;
use crate::subject::{Checked, Stop, Subject, require};

pub(super) fn bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub(super) fn same_bytes(found: &[u8], expected: &[u8]) -> Checked {
    if found != expected {
        let at = found.iter().zip(expected).position(|(a, b)| a != b).unwrap_or(0);
        return Err(Stop::Failed(format!("byte {at}: expected {}, got {}", expected[at], found[at])));
    }
    Ok(())
}

/// A graph that nearly any backend supports.
pub(super) fn one_matmul() -> Sample {
    let mut sample = Sample::new();
    let x = sample.input(64, whole(1.0 / 64.0));
    let weight = sample.weight(Weight::matrix(F32, 64, 37));
    sample.output(matmul(x, weight), Tolerance::HALF);
    sample
}

pub(super) fn add_buffers(cases: &mut Cases) {
    cases.add("device/description", description);
    cases.add("device/write-and-read-at-any-offset", write_and_read);
    cases.add("device/the-seal", seal);
    cases.add("device/too-large-a-buffer-is-an-error", |subject| {
        let kind = subject.alloc(1 << 60).err().map(|error| error.kind());
        require!(kind == Some(ErrorKind::OUT_OF_MEMORY), "2⁶⁰ bytes gave {kind:?}, and not OUT_OF_MEMORY");
        Ok(subject.alloc(1).map(drop)?)
    });
    cases.add("device/an-unknown-id-is-an-error", |subject| {
        let opened = subject.plugin.open("Absent99", &subject.info.profile, 1);
        require!(
            opened.is_err_and(|error| error.kind() != ErrorKind::PANIC),
            "opening Absent99 gave no plain error"
        );
        Ok(())
    });
}

pub(super) fn add_programs(cases: &mut Cases) {
    cases.add("programs/lowering-is-pure", pure);
    cases.add("programs/importable-weights-in-place", imported);
    cases.add("programs/free-reopen-and-rebind", |subject| rebound(subject, one_matmul()));
    cases.add("programs/caches-replaced-while-weights-stay", |subject| {
        let mut sample = Sample::new();
        Chain::new(&mut sample, 0, Tolerance::BYTE_CHAIN).model(Q8_0, true);
        rebound(subject, sample)
    });
    let steps = ragged(&[[3, 0, 30], [1, 0, 1], [1, 0, 1], [0, 4, 1], [1, 0, 1], [1, 1, 1]]);
    cases.graph("programs/steps-queued-without-waiting", steps, |sample| {
        sample.queued = true;
        Layer::PLAIN.build(sample);
    });
    cases.add("programs/two-that-take-turns", |subject| {
        let mut first = one_matmul().start(subject, &usual_steps())?;
        subject.device.reopen()?;
        let mut other = one_matmul();
        other.weights[0].rotate_left(4);
        let mut second = other.start(subject, &usual_steps())?;
        for (one, another) in [(0, 3), (3, 0), (2, 2), (0, 1)] {
            first.submit(subject, one)?;
            second.submit(subject, another)?;
            first.verify(subject, one)?;
            second.verify(subject, another)?;
        }
        Ok(())
    });
}

fn description(subject: &mut Subject) -> Checked {
    let name = subject.plugin.name();
    let devices = subject.plugin.devices()?;
    require!(!name.is_empty() && name == name.to_lowercase(), "the name {name:?} is not in lower case");
    for (index, info) in devices.iter().enumerate() {
        require!(
            !info.id.is_empty() && devices[..index].iter().all(|other| other.id != info.id),
            "the id {:?} is not unique",
            info.id
        );
        require!(info.total > 0, "{} has no memory", info.id);
    }
    require!(!subject.plugin.profiles()?.is_empty(), "it has no profile to plan with");
    Ok(())
}

fn write_and_read(subject: &mut Subject) -> Checked {
    // Larger than most staging buffers, and not whole words.
    let mut expected = bytes(1, (9 << 20) + 3);
    let buffer = subject.alloc(expected.len() as u64)?;
    subject.device.write(buffer.at(0), &expected)?;
    for (at, len) in [(1, 1), (6, 7), (4099, 70_001), (expected.len() - 2, 2)] {
        let piece = bytes(at as u64, len);
        let mut found = vec![0; len + 1];
        expected[at..at + len].copy_from_slice(&piece);
        subject.device.write(buffer.at(at as u64), &piece)?;
        subject.device.read(buffer.at(at as u64 - 1), &mut found)?;
        same_bytes(&found, &expected[at - 1..at + len])
            .map_err(|stop| stop.within(format!("from {}", at - 1)))?;
    }
    subject.device.write(buffer.at(5), &[])?;
    subject.device.read(buffer.at(5), &mut [])?;
    let mut found = vec![0; expected.len()];
    subject.device.read(buffer.at(0), &mut found)?;
    same_bytes(&found, &expected)
}

fn seal(subject: &mut Subject) -> Checked {
    let first = subject.alloc(1000)?;
    let _ = subject.alloc(24)?;
    subject.device.seal()?;
    let kind = subject.alloc(1).err().map(|error| error.kind());
    require!(kind == Some(ErrorKind::SEALED), "allocating after the seal gave {kind:?}, and not SEALED");
    subject.free(first)?;
    subject.device.reopen()?;
    subject.alloc(100)?;
    subject.check_count()
}

/// A plan made for absent hardware, or made twice, must have the sizes that a load gets.
fn pure(subject: &mut Subject) -> Checked {
    let mut model = Sample::new();
    Chain::new(&mut model, 0, Tolerance::BYTE_CHAIN).model(Q8_0, true);
    let limits = Limits { tokens: 512, outputs: 4, sequences: 4, threads: 8 };
    for profile in subject.plugin.profiles()?.iter().chain([&subject.info.profile]) {
        for graph in [&one_matmul().graph, &model.graph] {
            if subject
                .plugin
                .supports(profile, graph)
                .is_err_and(|error| error.kind() == ErrorKind::UNSUPPORTED)
            {
                continue;
            }
            let sizes = || {
                let lowered = subject.plugin.lower(profile, graph, &limits);
                lowered.map(|it| {
                    (it.scratch_bytes(), it.granule(), it.weights().to_vec(), it.cache_unit_bytes().to_vec())
                })
            };
            let first = sizes()?;
            let second = sizes()?;
            require!(first == second, "as {profile}, one graph got the sizes {first:?} and then {second:?}");
        }
    }
    Ok(())
}

fn imported(subject: &mut Subject) -> Checked {
    let mut trial = one_matmul().start(subject, &usual_steps())?;
    let layout = trial.rig.weights[0].layout;
    let data = &trial.sample.weights[0];
    if !layout.importable {
        return Err(Stop::Moot("it imports no F32 matrix".into()));
    }
    require!(
        layout.matrix_bytes == data.len() as u64,
        "an importable weight differs in size from the file's"
    );
    // A file's tensors are aligned to 32 bytes, and no more.
    let mut memory = vec![0; data.len() + 128];
    let start = memory.as_ptr().align_offset(64) + 32;
    memory[start..][..data.len()].copy_from_slice(data);
    subject.device.reopen()?;
    let buffer = subject.device.import(Arc::new(memory), start..start + data.len())?;
    trial.rig.weights[0].address = subject.adopt(buffer, layout.matrix_bytes).at(0);
    trial.rig.bind(subject)?;
    trial.run(subject)
}

/// The engine copies pages and state, so each unit must lie whole at its own offset.
pub(super) fn moved(subject: &mut Subject, sample: Sample) -> Checked {
    let mut trial = sample.start(subject, &ragged(&[[34, 2, 5], [1, 3, 1]]))?;
    trial.submit(subject, 0)?;
    let sequences = trial.script.limits.sequences;
    let pages = trial.script.pool_pages.first().copied();
    for (cache, units) in &trial.rig.caches {
        let unit = cache.range(0).len() / *units as usize;
        let mut bytes = vec![0; unit * pages.unwrap_or(sequences) as usize];
        subject.device.read(cache.address(0), &mut bytes)?;
        bytes.rotate_right(unit);
        subject.device.write(cache.address(0), &bytes)?;
    }
    trial.script.batches[1].renumber(sequences, pages.unwrap_or(1));
    trial.submit(subject, 1)?;
    trial.verify(subject, 1)
}

/// Replaces the scratch and the caches, as a change of context does.
fn rebound(subject: &mut Subject, sample: Sample) -> Checked {
    let mut trial = sample.start(subject, &usual_steps())?;
    trial.run(subject)?;
    // Freeing must wait for this step.
    trial.submit(subject, 0)?;
    subject.device.reopen()?;
    for old in trial.rig.caches.iter_mut().map(|(cache, _)| cache).chain([&mut trial.rig.scratch]) {
        let new = Guarded::new(subject, [("a new buffer".into(), old.range(0).len() as u64)])?;
        subject.free(std::mem::replace(old, new).buffer)?;
    }
    require!(trial.submit(subject, 0).is_err(), "a program ran after its buffers were freed");
    trial.rig.bind(subject)?;
    subject.device.seal()?;
    trial.run(subject).map_err(|stop| stop.within("after binding again"))
}

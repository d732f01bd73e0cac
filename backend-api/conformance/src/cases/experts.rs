//! Routing, matmuls by routed experts, and the slots that hold them.

use fastrand::Rng;
use plimsoll_backend_api::Encoding::{self, F16, F32, Q4_K, Q8_0};
use plimsoll_backend_api::graph::{Op, ValueId, Weight};
use plimsoll_backend_api::{ErrorKind, NO_SLOT};

use super::matmul::{odd_width, rounding};
use super::{Cases, FLOATS, encodings, usual_steps};
use crate::compare::Tolerance;
use crate::data::{around, noise, spaced, uneven, whole};
use crate::guarded::{Guarded, POISON};
use crate::sample::{Sample, Trial};
use crate::script::batches;
use crate::subject::{Checked, Stop, Subject, require};

/// The `count` best by softmax, rescaled.
pub(super) fn top(logits: ValueId, count: u32) -> Op {
    Op::Route {
        logits,
        count,
        normalize: true,
        sigmoid: false,
        bias: None,
        gains: None,
        groups: 1,
        groups_used: 1,
    }
}

/// Multiplies by `count` of the experts, with one vector for all of a token's choices or one for each.
fn routed(sample: &mut Sample, weight: Weight, count: u32, each: bool) {
    let x = sample.input(weight.columns * if each { count } else { 1 }, whole(1.0 / 64.0));
    let choices = sample.choices(count, 0..weight.experts);
    let weight = sample.arbitrary(weight);
    sample.output(Op::ExpertMatMul { x, choices, weight, bias: None }, Tolerance::HALF);
}

pub(super) fn add(cases: &mut Cases) {
    routing(cases);
    cases.graph("Heads/in-order", usual_steps(), |sample| {
        for count in [1, 9, 128] {
            sample.output(Op::Heads { count }, Tolerance::MOVED);
        }
    });
    cases.graph("Mix/by-weight", usual_steps(), |sample| {
        for (count, width) in [(1, 5), (3, 77), (8, 300)] {
            let x = sample.input(count * width, noise(1.0));
            let choices = sample.choices(count, 0..9);
            sample.output(Op::Mix { x, choices }, Tolerance::FLOAT);
        }
    });
    cases.graph("Scale/by-expert", usual_steps(), scaled);
    cases.add("Scale/an-expert-past-the-last-does-no-harm", |subject| {
        let mut sample = Sample::new();
        scaled(&mut sample);
        let mut trial = sample.start(subject, &batches(&[2]))?;
        trial.inputs[0][1][0] = f32::from_bits(1 << 30);
        let ran = trial.submit(subject, 0).and_then(|()| subject.device.wait());
        require!(ran.as_ref().err().is_none_or(|error| error.kind() != ErrorKind::PANIC), "{ran:?}");
        trial.rig.inspect(subject)
    });
    for encoding in encodings() {
        let name = format!("ExpertMatMul/{encoding}/one-few-and-many-tokens");
        cases.graph(name, batches(&[1, 4, 35]), move |sample| {
            routed(sample, Weight::routed(encoding, odd_width(encoding, 65), 11, 3), 2, false);
        });
    }
    for encoding in [F16, Q8_0, Q4_K] {
        matmuls(cases, encoding);
    }
    for encoding in FLOATS {
        cases
            .graph(format!("ExpertMatMul/bias-{encoding}"), usual_steps(), move |sample| {
                let x = sample.input(20, whole(1.0 / 64.0));
                let choices = sample.choices(4, 0..9);
                let weight = sample.weight(Weight::routed(F32, 20, 37, 9));
                let bias = Some(sample.weight_of(Weight::table(encoding, 37, 9), noise(1.0)));
                sample.output(Op::ExpertMatMul { x, choices, weight, bias }, Tolerance::HALF);
            })
            .required = encoding == F32;
    }
    cases.graph("ExpertMatMul/512-experts", batches(&[1, 4, 35]), |sample| {
        routed(sample, Weight::routed(Q8_0, 32, 3, 512), 10, false);
    });
    cases.graph("slots/shared-by-two-weights", usual_steps(), |sample| {
        sample.shared_slots = true;
        (0..2).for_each(|_| routed(sample, Weight::routed(Q8_0, 32, 9, 3), 2, false));
    });
    cases.add("slots/refilled-after-the-seal", refilled);
    cases.add("slots/unchosen-experts-in-no-slot", unchosen);
    cases.add("slots/in-the-buffer-of-the-scratch", beside_the_scratch);
    cases.add("slots/choosing-no-slot-is-an-error", |subject| refused(subject, Some(NO_SLOT)));
    cases.add("slots/a-slot-past-the-last-is-an-error", |subject| refused(subject, Some(5)));
    cases.add("slots/an-expert-past-the-last-is-an-error", |subject| refused(subject, None));
}

fn scaled(sample: &mut Sample) {
    let x = sample.input(3 * 37, noise(1.0));
    let choices = Some(sample.choices(3, 0..9));
    let factor = sample.vector(9, around(1.0, 0.8));
    let bias = Some(sample.weight_of(Weight::table(F32, 37, 9), noise(1.0)));
    sample.output(Op::Scale { x, factor, choices, bias: None }, Tolerance::FLOAT);
    sample.output(Op::Scale { x, factor, choices, bias }, Tolerance::FLOAT);
}

fn matmuls(cases: &mut Cases, encoding: Encoding) {
    let block = encoding.block_values().max(32) as u32;
    // An expert can then get more rows than there are tokens.
    cases.graph(
        format!("ExpertMatMul/{encoding}/one-expert-chosen-several-times"),
        batches(&[1, 4, 35]),
        move |sample| {
            let weight = sample.arbitrary(Weight::routed(encoding, block, 9, 5));
            for (vectors, among) in [(1, [2, 2, 2, 2]), (4, [0, 3, 3, 3])] {
                let x = sample.input(vectors * block, whole(1.0 / 64.0));
                let choices = sample.choices(4, among);
                sample.output(Op::ExpertMatMul { x, choices, weight, bias: None }, Tolerance::HALF);
            }
        },
    );
    cases.graph(format!("ExpertMatMul/{encoding}/a-vector-for-each-choice"), usual_steps(), move |sample| {
        routed(sample, Weight::routed(encoding, block, 13, 5), 3, true);
    });
    cases.graph(format!("ExpertMatMul/{encoding}/shard-in-pieces"), batches(&[1, 4]), move |sample| {
        sample.sharded = true;
        routed(sample, Weight::routed(encoding, block, 133, 3), 1, false);
    });
    cases.graph(
        format!("ExpertMatMul/{encoding}/every-token-to-the-same-experts"),
        batches(&[70]),
        move |sample| {
            let x = sample.input(2 * block, uneven(1.0));
            let choices = sample.choices(2, [1, 4]);
            let weight = sample.arbitrary(Weight::routed(encoding, 2 * block, 9, 6));
            sample.output(Op::ExpertMatMul { x, choices, weight, bias: None }, rounding(encoding));
        },
    );
}

fn routing(cases: &mut Cases) {
    // Experts, how many are chosen, groups, and how many of those are used.
    let shapes = [
        [1, 1, 1, 1],
        [6, 6, 1, 1],
        [9, 4, 3, 2],
        [32, 8, 1, 1],
        [64, 3, 64, 5],
        [256, 8, 8, 4],
        [512, 10, 1, 1],
    ];
    for (sigmoid, rule) in [(false, "softmax"), (true, "sigmoid")] {
        for (normalize, rescaled) in [(false, ""), (true, "-normalized")] {
            cases.graph(format!("Route/{rule}{rescaled}"), batches(&[1, 9]), move |sample| {
                for [experts, count, groups, groups_used] in shapes {
                    let logits = sample.input(experts, spaced(3.0));
                    let bias = None;
                    let gains = None;
                    let op =
                        Op::Route { logits, count, normalize, sigmoid, bias, gains, groups, groups_used };
                    sample.output(op, Tolerance::FLOAT);
                }
            });
        }
    }
    for encoding in FLOATS {
        cases
            .graph(format!("Route/bias-and-gains-{encoding}"), usual_steps(), move |sample| {
                // With the last bias, every score is negative.
                for (sigmoid, normalize, groups_used, centre) in
                    [(true, true, 2, 0.0), (false, true, 3, 0.0), (true, false, 2, -3.0)]
                {
                    let logits = sample.input(12, spaced(3.0));
                    let table = Weight::table(encoding, 12, 1);
                    let bias = sigmoid.then(|| sample.weight_of(table, around(centre, 0.5)));
                    let gains = normalize.then(|| sample.weight_of(table, around(1.0, 0.5)));
                    let op = Op::Route {
                        logits,
                        count: 4,
                        normalize,
                        sigmoid,
                        bias,
                        gains,
                        groups: 3,
                        groups_used,
                    };
                    sample.output(op, Tolerance::FLOAT);
                }
            })
            .required = encoding == F32;
    }
    cases.graph("Route/ties-go-to-the-lower-number", usual_steps(), |sample| {
        for experts in [7, 130] {
            let logits =
                sample.input(experts, |rng: &mut Rng, len| (0..len).map(|_| rng.i8(1..4).into()).collect());
            sample.output(top(logits, 5), Tolerance::FLOAT);
        }
    });
    cases.graph("Route/large-logits", batches(&[3]), |sample| {
        for centre in [-200.0, 200.0] {
            let logits = sample.input(16, around(centre, 3.0));
            sample.output(top(logits, 4), Tolerance::FLOAT);
        }
    });
    cases.graph("SoftplusRoute/every-option", batches(&[1, 9]), |sample| {
        for (experts, count) in [(1, 1), (9, 4), (384, 6)] {
            let logits = sample.input(experts, spaced(4.0));
            let bias = Some(sample.vector(experts, noise(0.5)));
            let offsets = Some(sample.input(experts, noise(0.5)));
            for (normalize, bias, offsets) in
                [(false, None, None), (true, bias, None), (false, bias, offsets)]
            {
                sample
                    .output(Op::SoftplusRoute { logits, count, normalize, bias, offsets }, Tolerance::FLOAT);
            }
        }
    });
    cases.graph("SoftplusRoute/experts-fixed-by-offsets", batches(&[1, 9]), |sample| {
        let logits = sample.input(12, spaced(4.0));
        let fixed =
            |rng: &mut Rng, len| spaced(6.0)(rng, len).iter().map(|x| 100.0 * x.max(0.0).floor()).collect();
        let offsets = Some(sample.input(12, fixed));
        sample.output(
            Op::SoftplusRoute { logits, count: 5, normalize: true, bias: None, offsets },
            Tolerance::FLOAT,
        );
    });
    // The exponentials of the first overflow, and those of the others leave nothing beside 1.
    cases.graph("SoftplusRoute/large-logits", batches(&[3]), |sample| {
        for centre in [200.0, -10.0, -30.0] {
            let logits = sample.input(16, around(centre, 3.0));
            let op = Op::SoftplusRoute { logits, count: 4, normalize: true, bias: None, offsets: None };
            sample.output(op, Tolerance::FLOAT);
        }
    });
    cases.add("Route/NaN-chooses-experts-that-exist", not_a_number);
}

/// A model that overflows must get its error from its logits, and not from a wild address.
fn not_a_number(subject: &mut Subject) -> Checked {
    let mut sample = Sample::new();
    let logits = sample.input(9, spaced(1.0));
    sample.output(top(logits, 4), Tolerance::FLOAT);
    let mut trial = sample.start(subject, &batches(&[2]))?;
    trial.inputs[0][0][..12].fill(f32::NAN);
    trial.submit(subject, 0)?;
    let choices = trial.rig.outputs(subject, &trial.script.batches[0].step())?.remove(0);
    let experts: Vec<u32> = choices.iter().step_by(2).map(|expert| expert.to_bits()).collect();
    require!(experts.iter().all(|&expert| expert < 9), "of 9 experts, it chose {experts:?}");
    trial.rig.inspect(subject)
}

/// Four experts in five slots, of which each token chooses the first two.
fn slotted(subject: &mut Subject) -> Checked<Trial> {
    let mut sample = Sample::new();
    let x = sample.input(32, whole(1.0 / 64.0));
    let choices = sample.choices(2, 0..2);
    let weight = sample.arbitrary(Weight::routed(Q8_0, 32, 9, 4));
    sample.output(Op::ExpertMatMul { x, choices, weight, bias: None }, Tolerance::HALF);
    sample.start(subject, &batches(&[1, 35]))
}

fn refilled(subject: &mut Subject) -> Checked {
    let mut trial = slotted(subject)?;
    for step in [0, 1, 0] {
        // The step that is under way must not see the change.
        trial.submit(subject, step)?;
        trial.rig.weights[0].slots.rotate_left(1);
        trial.rig.load(subject, &trial.sample)?;
        trial.verify(subject, step)?;
    }
    trial.rig.note_weights(subject)?;
    trial.run(subject)
}

fn unchosen(subject: &mut Subject) -> Checked {
    let mut trial = slotted(subject)?;
    subject.device.write(trial.rig.weights[0].table.after(8), bytemuck::cast_slice(&[NO_SLOT; 2]))?;
    trial.rig.note_weights(subject)?;
    trial.run(subject)
}

/// A GPU that borrows the host's experts holds them there, and is given only those that are chosen.
fn beside_the_scratch(subject: &mut Subject) -> Checked {
    let mut trial = slotted(subject)?;
    let rig = &mut trial.rig;
    let slot_bytes = rig.weights[0].layout.matrix_bytes;
    subject.device.reopen()?;
    let sizes =
        [("the scratch".into(), rig.scratch.range(0).len() as u64), ("the slots".into(), 5 * slot_bytes)];
    rig.scratch = Guarded::new(subject, sizes)?;
    rig.weights[0].address = rig.scratch.address(1);
    rig.bind(subject)?;
    rig.load(subject, &trial.sample)?;
    for &unchosen in &rig.weights[0].slots[2..] {
        let slot = rig.weights[0].address.after(u64::from(unchosen) * slot_bytes);
        subject.device.write(slot, &vec![POISON; slot_bytes as usize])?;
    }
    trial.run(subject)
}

/// Spoils an expert's slot, or else a choice. The error may come late, and the device must work afterwards.
fn refused(subject: &mut Subject, slot: Option<u32>) -> Checked {
    let mut trial = slotted(subject)?;
    let table = trial.rig.weights[0].table;
    let inputs = trial.inputs.clone();
    match slot {
        Some(slot) => subject.device.write(table, &slot.to_le_bytes())?,
        None => trial
            .inputs
            .iter_mut()
            .zip([4, 1 << 30])
            .for_each(|(step, expert)| step[1][0] = f32::from_bits(expert)),
    }
    for step in 0..2 {
        let ran = trial.submit(subject, step).and_then(|()| subject.device.read(table, &mut [0; 4]));
        match ran {
            Ok(()) => return Err(Stop::Failed(format!("step {step} ran and was read, with no error"))),
            Err(error) => require!(error.kind() != ErrorKind::PANIC, "{error}"),
        }
    }
    trial.inputs = inputs;
    subject.device.write(table, bytemuck::cast_slice(&trial.rig.weights[0].slots))?;
    trial.run(subject).map_err(|stop| stop.within("after the error"))
}

//! Experts that are read from the file as they are needed.

use std::fs::File;
use std::os::unix::fs::FileExt;

use plimsoll_engine::{Engine, Gguf, Home};
use plimsoll_gguf::Encoding;
use plimsoll_tests::{Spec, relative_error};

use crate::library::{host, settings};
use crate::sandbox::{Sandbox, bytes};

#[test]
fn streamed_experts_give_the_same_logits_in_less_memory() {
    for encoding in [Encoding::Q8_0, Encoding::F16] {
        let sandbox = Sandbox::new(&Spec { encoding, ..Spec::granite() });
        let (expected, whole) = sandbox.logits(40, "-c 64 -ub 2");
        let budget = whole["devices"][0]["total"].as_u64().unwrap() * 2 / 3;
        let (logits, plan) = sandbox.logits(40, &format!("-c 64 -ub 2 --budget CPU={budget}"));
        assert!(logits == expected && plan["expert_slots"][0]["count"].as_u64().unwrap() < 48, "{plan}");
        let refused = sandbox
            .run(&format!("score m.gguf --tokens 1 -c 64 -ub 2 --budget CPU={budget} --stream-experts off"));
        assert!(refused.fails(3, "CPU needs").stderr.contains("--stream-experts on"));
    }
}

/// Experts this small gain from a GPU only beside a host that is very slow.
pub fn slow_host(sandbox: &Sandbox) {
    let host = host(Some(Home::at(sandbox.path("home"))));
    host.store_bandwidth(&host.cpu().unwrap(), 2, "100MB".parse().unwrap()).unwrap();
}

#[test]
fn every_architecture_streams_with_its_fewest_slots_and_with_slots_on_a_gpu() {
    for (name, spec) in Spec::gallery().into_iter().filter(|(_, spec)| spec.experts > 0) {
        let spec = Spec { experts: 12, ..spec };
        let mut sandbox = Sandbox::new(&spec);
        let flags = "-c 64 -ub 3 --stream-experts on";
        let expected = sandbox.logits(30, "-c 64 -ub 3").0;
        let least =
            sandbox.run(&format!("plan m.gguf {flags} --budget CPU=1 --json")).json()["refusal"]["need"]
                .as_u64()
                .unwrap();
        // Scoring needs a few more rows of logits than a plan does.
        assert!(
            sandbox.logits(30, &format!("{flags} --budget CPU={}", least + 8192)).0 == expected,
            "{name}"
        );

        slow_host(&sandbox);
        let dense =
            bytes(&sandbox.gpus("64M").logits(3, &format!("{flags} -cmoe --budget Sim0=0")).1, 1, "total");
        let contents = spec.contents();
        let experts = contents.tensors.iter().filter(|tensor| tensor.name().ends_with("_exps.weight"));
        let room = experts.map(|tensor| tensor.bytes()).sum::<u64>() * 3 / 5;
        let gpus = format!("{},bandwidth=9000G", dense + room);
        let (logits, plan) = sandbox.gpus(&gpus).logits(30, &format!("{flags} --budget CPU={least}"));
        let cached = plan["expert_slots"].as_array().unwrap().iter().any(|slots| slots["device"] == "Sim0");
        assert!(cached && relative_error(&logits, &expected) < 1e-3, "{name}: {plan}");
    }
}

#[test]
fn a_gpu_has_no_slots_where_they_would_not_pay_or_its_memory_is_the_hosts() {
    let mut sandbox = Sandbox::new(&Spec { experts: 12, ..Spec::mixtral() });
    for gpu in ["4M", "4M,integrated"] {
        let plan = sandbox.gpus(gpu).logits(3, "-c 64 -ub 3 --stream-experts on").1;
        assert!(
            plan["expert_slots"].as_array().unwrap().iter().all(|slots| slots["device"] == "CPU"),
            "{plan}"
        );
        slow_host(&sandbox);
    }
}

fn load(sandbox: &Sandbox, budget: &str) -> Engine {
    let file = Gguf::open(sandbox.path("m.gguf")).unwrap();
    let settings =
        settings(&[("--stream-experts", "on"), ("-c", "256"), ("-ub", "32"), ("--budget", budget)]);
    host(None).admit(&file, &settings).unwrap().load(&mut |_, _| ()).unwrap()
}

#[test]
fn prefill_reads_each_expert_once_and_decode_finds_them() {
    let mut engine = load(&Sandbox::new(&Spec::mixtral()), "CPU=64M");
    // Only the last token goes through the last layer's experts.
    let matrices = 3 * (3 * 6 + 2);
    let size = 128 * 96 * 4;
    engine.feed(0, &Vec::from_iter(0..32)).unwrap();
    let first = engine.streaming().unwrap();
    assert!(
        first.hits == 0
            && (matrices / 2..=matrices).contains(&first.misses)
            && first.bytes_read.0 == first.misses * size,
        "{first:?}"
    );
    engine.truncate(0, 31).unwrap();
    engine.feed(0, &[31]).unwrap();
    let second = engine.streaming().unwrap();
    assert_eq!((second.hits, second.misses, second.gpu_hits), (4 * 3 * 2, first.misses, 0));
}

#[test]
fn decode_reads_ahead_what_the_next_router_would_choose() {
    let sandbox = Sandbox::new(&Spec { experts: 48, ..Spec::mixtral() });
    let mut engine = load(&sandbox, "CPU=16M");
    for token in 0..40 {
        engine.feed(0, &[token * 5]).unwrap();
    }
    let counts = engine.streaming().unwrap();
    // Two of the four layers are guessed at, and chance would get one expert in 24 of theirs right.
    assert!(counts.read_ahead > counts.misses / 8, "{counts:?}");
}

#[test]
fn a_damaged_expert_fails_a_step_that_chooses_it_and_not_one_that_only_guesses_at_it() {
    let sandbox = Sandbox::new(&Spec::mixtral());
    let path = sandbox.path("m.gguf");
    let size = 128 * 96 * 4;
    let guesses_wrongly = |&token: &u32| {
        let mut engine = load(&sandbox, "CPU=64M");
        engine.feed(0, &[token]).unwrap();
        engine.streaming().is_some_and(|counts| counts.bytes_read.0 > counts.misses * size)
    };
    let token = (0..50).find(guesses_wrongly).unwrap();
    let sound = std::fs::read(&path).unwrap();
    for layer in 0..4 {
        let name = format!("blk.{layer}.ffn_up_exps.weight");
        let start = Gguf::open(&path).unwrap().tensor(&name).unwrap().range().start;
        let fails = |expert: &u64| {
            let mut damaged = sound.clone();
            damaged[(start + expert * size) as usize..][..4].copy_from_slice(&f32::NAN.to_le_bytes());
            std::fs::write(&path, damaged).unwrap();
            load(&sandbox, "CPU=64M").feed(0, &[token]).is_err()
        };
        assert_eq!((0..6).filter(fails).count(), 2, "{name}");
    }
}

#[test]
fn a_file_that_changes_fails_the_request_and_one_that_is_replaced_does_not() {
    let sandbox = Sandbox::new(&Spec { encoding: Encoding::Q8_0, tied: true, ..Spec::mixtral() });
    let path = sandbox.path("m.gguf");
    let tokens = Vec::from_iter(0..32);
    let expected = load(&sandbox, "CPU=64M").feed(0, &tokens).unwrap().to_vec();
    let mut replaced = load(&sandbox, "CPU=64M");
    let file = File::options().write(true).open(&path).unwrap();
    let mut rewritten = load(&sandbox, "CPU=64M");
    let mut cut = load(&sandbox, "CPU=64M");
    std::fs::remove_file(&path).unwrap();
    std::fs::write(&path, "something else").unwrap();
    assert!(replaced.feed(0, &tokens).unwrap() == expected);

    let size = file.metadata().unwrap().len();
    file.write_all_at(&[1], size - 1).unwrap();
    file.set_modified(std::time::UNIX_EPOCH).unwrap();
    for engine in [&mut rewritten, &mut cut] {
        for _ in 0..2 {
            let error = engine.feed(0, &tokens).unwrap_err().to_string();
            assert!(
                error.ends_with("m.gguf: the file has changed since it was loaded; load it again"),
                "{error}"
            );
            assert_eq!(engine.len(0).unwrap(), 0);
        }
        file.set_len(size / 2).unwrap();
    }
}

/// The host would otherwise start reads for experts that the GPU then runs, and never take them.
#[test]
fn a_router_on_the_host_leaves_no_slot_waiting() {
    let mut sandbox = Sandbox::new(&Spec { experts: 12, ..Spec::mixtral() });
    let expected = sandbox.logits(60, "-c 64 -ub 1").0;
    let flags = "-c 64 -ub 1 --stream-experts on -ot gate_inp|exps=CPU";
    slow_host(&sandbox);
    let refused = sandbox
        .gpus("7M,bandwidth=9000G")
        .run(&format!("plan m.gguf {flags} -ngl 99 --budget CPU=1 --json"))
        .json();
    let budget = refused["refusal"]["need"].as_u64().unwrap();
    let (logits, plan) = sandbox.logits(60, &format!("{flags} -ngl 99 --budget CPU={budget}"));
    assert!(
        relative_error(&logits, &expected) < 1e-3 && plan["expert_slots"].to_string().contains("Sim0"),
        "{plan}"
    );
}

#[test]
fn locked_slots_stay_within_the_limit_on_locking() {
    let sandbox = Sandbox::new(&Spec { experts: 12, ..Spec::mixtral() });
    let host = r#"{"devices": [{"id": "CPU", "backend": "cpu", "total": 9000000000, "free": 9000000000, "lock_limit": 4000000}]}"#;
    std::fs::write(sandbox.path("host.json"), host).unwrap();
    let plan = sandbox.json("plan m.gguf -c 64 -ub 1 --stream-experts on --mlock --hardware host.json");
    assert!((3_800_000..=4_000_000).contains(&bytes(&plan, 0, "weights")), "{plan}");
}

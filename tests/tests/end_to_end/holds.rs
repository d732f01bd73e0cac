//! Living beside a training job, and beside other loads.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use plimsoll_tests::Spec;

use crate::sandbox::{Sandbox, bytes};

fn first_line(stream: impl Read) -> String {
    BufReader::new(stream).lines().next().unwrap().unwrap()
}

/// Starts a job that lasts until its stdin closes, and waits until it is running.
fn start(mut hold: Command) -> Child {
    let mut job = hold.args(["--", "sh", "-c", "echo started; read line; exit 7"]).spawn().unwrap();
    assert_eq!(first_line(job.stdout.as_mut().unwrap()), "started");
    job
}

#[test]
fn a_hold_refuses_loads_until_its_job_ends_however_it_ends() {
    let mut sandbox = Sandbox::new(&Spec::llama());
    sandbox.gpus("64M,uuid=GPU-aa; 64M,uuid=GPU-bb");
    for killed in [false, true] {
        let mut job = start(sandbox.command("hold --device sim0 --bytes 63M --label finetune"));
        sandbox.run("run m.gguf -p a -n 1 -dev Sim0 -ngl 99").fails(3, "held for finetune");
        let plan = sandbox.logits(2, "").1;
        assert_eq!(
            (bytes(&plan, 1, "held"), bytes(&plan, 2, "held"), bytes(&plan, 1, "total")),
            (63 << 20, 0, 0)
        );
        if killed {
            job.kill().unwrap();
        }
        assert_eq!(job.wait().unwrap().code(), (!killed).then_some(7));
        sandbox.logits(2, "-dev Sim0 -ngl 99");
    }
}

#[test]
fn a_hold_on_an_unknown_device_counts_against_every_gpu_and_not_the_host() {
    let mut sandbox = Sandbox::new(&Spec::llama());
    let mut job = start(sandbox.gpus("64M; 64M").command("hold --device CUDA3 --bytes 100T"));
    sandbox.run("run m.gguf -p a -ngl 99 -dev Sim1").fails(3, "held for sh");
    assert_eq!(sandbox.logits(2, "").1["gpu_layers"], 0);
    job.wait().unwrap();

    let mut job = start(sandbox.command("hold --device cpu --bytes 100T"));
    sandbox.run("run m.gguf -p a -ngl 0").fails(3, "held for sh");
    job.wait().unwrap();
    sandbox.run("hold --device CPU --bytes 1 -- ./absent").fails(1, "absent");
}

/// Untouched KV looks free to the system, so only the hold keeps the others out.
#[test]
fn of_several_loads_that_race_for_the_same_memory_one_is_admitted() {
    let sandbox = Sandbox::new(&Spec { heads: 4, kv_heads: 4, blocks: 16, hidden: 8, ..Spec::llama() });
    let context = bytes(&sandbox.json("plan m.gguf"), 0, "budget") * 3 / 5 / (16 * 128 * 2 * 4);
    let chat = format!("run m.gguf -c {context} -ctk f32 -ctv f32");
    let mut racers: Vec<Child> = (0..4).map(|_| sandbox.command(&chat).spawn().unwrap()).collect();
    let mut verdicts: Vec<String> =
        racers.iter_mut().map(|racer| first_line(racer.stderr.as_mut().unwrap())).collect();
    verdicts.sort();
    assert!(verdicts[..3].iter().all(|line| line.contains("is held for a llama model")), "{verdicts:?}");
    assert!(verdicts[3].starts_with("plan: "), "{verdicts:?}");
    racers.iter_mut().for_each(|racer| drop(racer.wait()));
    sandbox.run(&chat).succeeds();
}

/// GPUs are listed while the input is read, which is before the holds are.
#[test]
fn gpus_that_were_listed_early_are_listed_again_if_memory_has_been_held_since() {
    let mut sandbox = Sandbox::new(&Spec::llama());
    let mut score = sandbox.gpus("64M").command("score m.gguf --file -").spawn().unwrap();
    let started = Instant::now();
    while sandbox.events() != ["probe"] {
        assert!(started.elapsed() < Duration::from_secs(120), "{:?}", sandbox.events());
        std::thread::sleep(Duration::from_millis(5));
    }
    let mut job = start(sandbox.command("hold --device CPU --bytes 1M"));
    let before = sandbox.events().len();
    score.stdin.as_mut().unwrap().write_all(b"ab").unwrap();
    assert!(score.wait_with_output().unwrap().status.success());
    assert_eq!(sandbox.events()[before..], ["probe", "open Sim0"]);
    job.wait().unwrap();
}

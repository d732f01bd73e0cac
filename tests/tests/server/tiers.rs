//! The prefix cache beyond the KV pool: host memory and `--cache-dir`.

use std::fs;
use std::path::PathBuf;

use plimsoll_engine::{Host, Input, Model, Plugins, Request};
use plimsoll_tests::{HeadPair, Spec, with_mtp};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::sandbox::{Sandbox, assert_allocates_its_plan, bytes};
use crate::server::{Server, assert_agree, signal, wait_until};

const MIB: u64 = 1 << 20;
/// Room for one prompt, and not for two.
const FLAGS: &str = "m.gguf -c 384";
const LEN: u64 = 300;

pub fn prompt(seed: u64) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..LEN).map(|_| random.u32(10..260)).collect()
}

pub fn cached(answer: &Value) -> u64 {
    answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

fn ask(server: &Server, seed: u64) -> Value {
    server.complete(json!({ "prompt": prompt(seed) }))
}

/// Nearly all of the prompt comes from the cache, and the answer is that of the `cold` run.
#[track_caller]
fn assert_hit(server: &Server, seed: u64, cold: &Value, what: &str) -> Value {
    let answer = ask(server, seed);
    assert!(cached(&answer) >= LEN - 64, "{what}: {} tokens were cached", cached(&answer));
    assert_agree(&answer["choices"][0], &cold["choices"][0]);
    answer
}

/// Dense, windowed, recurrent, compressed with n-grams, and with an MTP block, each with its name and its flags.
fn kinds() -> [(Sandbox, &'static str, &'static str); 5] {
    let plain = |architecture| (Sandbox::new(&spec(architecture)), architecture, "");
    let sandbox = Sandbox::empty();
    with_mtp(("qwen35", 0), false).write(&sandbox.path("m.gguf")).unwrap();
    let (_, compressed) = Spec::gallery().into_iter().find(|(name, _)| name == "deepseek41").unwrap();
    [
        plain("llama"),
        plain("gemma3"),
        plain("qwen35"),
        (Sandbox::new(&compressed), "deepseek41", ""),
        (sandbox, "MTP", "--mtp"),
    ]
}

fn spec(architecture: &'static str) -> Spec {
    Spec { architecture, ..Spec::llama() }
}

fn stop(mut server: Server, how: Signal) {
    signal(server.child.id(), how);
    assert!(server.child.wait().unwrap().success());
}

fn records(sandbox: &Sandbox) -> Vec<PathBuf> {
    let files = fs::read_dir(sandbox.path("kv/plimsoll-prefixes")).unwrap().map(|file| file.unwrap().path());
    files.filter(|path| path.extension().is_some_and(|kind| kind == "kv")).collect()
}

#[test]
fn what_leaves_the_pool_comes_back_from_host_memory_even_after_an_adjust() {
    for (sandbox, what, flags) in kinds() {
        let server = Server::start(&sandbox, &format!("{FLAGS} {flags} -cram 32"));
        assert_eq!(bytes(&server.model()["plan"], 0, "cache_ram"), 32 * MIB);
        assert_allocates_its_plan(&server.model());
        let cold = [0, 1, 2].map(|seed| ask(&server, seed));
        let warm = assert_hit(&server, 0, &cold[0], what);
        assert_eq!(warm["timings"]["draft_n"] != 0, cold[0]["timings"]["draft_n"] != 0, "{what}");
        server.load(json!({ "context": 448, "parallel": 2, "ubatch": 96, "cache_ram": 16 })).is("adjusted");
        (0..3).for_each(|seed| drop(assert_hit(&server, seed, &cold[seed as usize], what)));
        assert_allocates_its_plan(&server.model());

        server.load(json!({ "cache_type_k": "q8_0" })).is("adjusted");
        assert_eq!(cached(&ask(&server, 0)), 0, "{what}");
        server.load(json!({ "cache_ram": 0 })).is("adjusted");
        assert!([1, 2, 1].map(|seed| cached(&ask(&server, seed)))[2] < LEN / 2, "{what}");
    }
}

#[test]
fn the_folder_outlives_an_unload_a_new_worker_and_a_restart() {
    for (sandbox, what, flags) in kinds() {
        let flags = format!("{flags} -cram 0 --cache-dir kv");
        let server = Server::start(&sandbox, &format!("{FLAGS} {flags}"));
        let mut cold = vec![ask(&server, 0), ask(&server, 1)];
        server.post("/api/unload", json!({ "model": "m.gguf" })).ok();
        server.load(json!({})).is("loaded");
        assert_hit(&server, 1, &cold[1], what);
        cold.push(ask(&server, 2));
        server.load(json!({ "chat_template": "{{ messages[0].content }}" })).is("loaded");
        assert_hit(&server, 2, &cold[2], what);
        cold.push(ask(&server, 3));
        stop(server, if what == "MTP" { Signal::INT } else { Signal::TERM });

        let server = Server::start(&sandbox, &format!("m.gguf -c 1024 -np 3 --budget CPU=1G {flags}"));
        (0..).zip(&cold).for_each(|(seed, cold)| drop(assert_hit(&server, seed, cold, what)));
    }
}

#[test]
fn a_draft_heads_share_of_the_folder_serves_only_that_head() {
    let sandbox = Sandbox::empty();
    HeadPair::seeded("eagle3").write(&sandbox.path(""));
    fs::create_dir(sandbox.path("other")).unwrap();
    fs::copy(sandbox.path("d.gguf"), sandbox.path("other/d.gguf")).unwrap();
    let start = |head: &str| Server::start(&sandbox, &format!("{FLAGS} -md {head} -cram 0 --cache-dir kv"));
    let server = start("d.gguf");
    let cold = ask(&server, 0);
    stop(server, Signal::TERM);
    let server = start("d.gguf");
    assert_hit(&server, 0, &cold, "the same head");
    stop(server, Signal::TERM);
    assert_eq!(cached(&ask(&start("other"), 0)), 0);
}

#[test]
fn a_damaged_file_costs_only_time_and_a_killed_worker_loses_nothing_that_was_written() {
    for (sandbox, what, flags) in kinds() {
        let flags = format!("{FLAGS} {flags} --cache-dir kv");
        let server = Server::start(&sandbox, &flags);
        let cold = ask(&server, 0);
        stop(server, Signal::TERM);
        // The first page is read, as infinities and NaNs, before its checksum shows that it is bad.
        for path in records(&sandbox) {
            let mut bytes = fs::read(&path).unwrap();
            let end = bytes.len() - 33;
            bytes[44..end].fill(0xff);
            fs::write(path, bytes).unwrap();
        }
        let server = Server::start(&sandbox, &flags);
        let again = ask(&server, 0);
        assert_eq!(cached(&again), 0);
        assert_agree(&again["choices"][0], &cold["choices"][0]);
        stop(server, Signal::TERM);
        let server = Server::start(&sandbox, &flags);
        assert_hit(&server, 0, &cold, what);
        let worker = server.worker();
        signal(worker, Signal::KILL);
        wait_until("it has restarted", || server.model()["restarts"] == 1);
        assert_hit(&server, 0, &cold, what);
    }
}

#[test]
fn records_belong_to_one_file_and_one_way_of_reading_it() {
    let sandbox = Sandbox::new(&spec("llama"));
    let tuned = Spec { seed: 9, ..spec("llama") }.contents();
    tuned.write(&sandbox.path("tuned.gguf")).unwrap();
    let cached_with = |flags: &str| {
        let server = Server::start(&sandbox, &format!("{flags} -c 384 --cache-dir kv"));
        let count = cached(&ask(&server, 0));
        stop(server, Signal::TERM);
        count
    };
    for flags in ["m.gguf", "tuned.gguf", "m.gguf -ctv q8_0", "m.gguf --rope-freq-base 500"] {
        assert_eq!([cached_with(flags) > 0, cached_with(flags) > 0], [false, true], "{flags}");
    }
    // As `cp -p` would leave it: the same inode, size and time of modification.
    let path = sandbox.path("m.gguf");
    let modified = path.metadata().unwrap().modified().unwrap();
    fs::write(&path, fs::read(sandbox.path("tuned.gguf")).unwrap()).unwrap();
    fs::File::open(&path).unwrap().set_modified(modified).unwrap();
    assert_eq!(cached_with("m.gguf --rope-freq-base 500"), 0);
}

#[test]
fn two_models_keep_one_folder_within_its_size() {
    let sandbox = Sandbox::new(&spec("llama"));
    spec("qwen35").contents().write(&sandbox.path("other.gguf")).unwrap();
    let server = Server::start(&sandbox, &format!("{FLAGS} --cache-dir kv --cache-dir-size 2M"));
    server.load(json!({ "model": "other.gguf", "context": 384 })).is("loaded");
    for seed in 0..24 {
        server.complete(
            json!({ "model": (["m.gguf", "other.gguf"][seed as usize % 2]), "prompt": prompt(seed) }),
        );
    }
    server.load(json!({ "cache_dir": "elsewhere" })).fails(400, "cache_dir");
    stop(server, Signal::TERM);
    let size: u64 = records(&sandbox).iter().map(|path| path.metadata().unwrap().len()).sum();
    assert!((MIB..=2 * MIB).contains(&size), "{size}");

    sandbox.run("serve --port 0 --cache-dir m.gguf").fails(2, "--cache-dir cannot be used");
    sandbox.run("serve --port 0 --cache-dir kv --cache-dir-size 100").fails(2, "the least is 1M");
    sandbox.run("serve --port 0 --cache-dir-size 1G").fails(2, "needs --cache-dir");
}

#[test]
fn a_rust_program_finds_its_prefixes_again() {
    let sandbox = Sandbox::new(&spec("qwen35"));
    let cached_tokens = || {
        let host = Host::new(Plugins::search(&[], &Host::built_ins(), &[]), None);
        let builder =
            Model::builder(sandbox.path("m.gguf")).host(host).backend("cpu").threads(1).context(384);
        let model = builder.cache_dir(sandbox.path("kv")).load().unwrap();
        let mut request = Request::new([Input::Tokens(prompt(0))]);
        request.max_tokens = Some(2);
        model.chat(request).completions().unwrap()[0].ending.cached_tokens
    };
    assert_eq!(cached_tokens(), 0);
    assert!(cached_tokens() as u64 >= LEN - 64);
}

#[test]
fn an_automatic_size_gives_way_to_another_model_and_a_stated_one_does_not() {
    let sandbox = Sandbox::new(&spec("llama"));
    fs::copy(sandbox.path("m.gguf"), sandbox.path("other.gguf")).unwrap();
    let need =
        |context: u32| bytes(&sandbox.json(&format!("plan m.gguf -c {context} -np 4 -t 1")), 0, "total");
    let budget = need(4096) + need(32768);
    let other = json!({ "model": "other.gguf", "context": 32768 });
    let cache_ram = |server: &Server| bytes(&server.models()[0]["plan"], 0, "cache_ram");

    let server = Server::start(&sandbox, &format!("m.gguf -c 4096 --budget CPU={budget}"));
    assert!(cache_ram(&server) > 0 && server.model()["effective"]["cache_ram"] == "auto");
    assert_eq!(server.load(other.clone()).ok()["evicted"], json!([]));
    assert_eq!(cache_ram(&server), 0);
    server.models().iter().for_each(assert_allocates_its_plan);

    server.post("/api/unload", json!({ "model": "other.gguf" })).ok();
    server.load(json!({ "cache_ram": 2 })).is("adjusted");
    assert_eq!(server.load(other).ok()["evicted"], json!(["m.gguf"]));
    server.load(json!({})).is("loaded");
    assert_eq!(server.models().last().unwrap()["effective"]["cache_ram"], 2, "it is remembered");
}

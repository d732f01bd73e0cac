//! `plimsoll plan`, and the guard in front of every load.

use std::fs;

use plimsoll_gguf::{Encoding, TensorSpec};
use plimsoll_tests::Spec;

use crate::sandbox::{Outcome, Sandbox, assert_allocates_its_plan, bytes, program};

/// About the shape of Mixtral 8x7B, as a hole.
fn large() -> Sandbox {
    let sandbox = Sandbox::empty();
    let blocks = 32;
    let width = 4096;
    let heads = 32;
    let kv_heads = 8;
    let hidden = 14336;
    let experts = 8;
    let spec = Spec {
        blocks,
        width,
        heads,
        kv_heads,
        hidden,
        experts,
        encoding: Encoding::Q4_K,
        context: 32768,
        ..Spec::llama()
    };
    spec.contents().write_sparse(&sandbox.path("m.gguf")).unwrap();
    sandbox
}

#[test]
fn what_users_see() {
    let sandbox = large();
    let seen = |flags: &str| sandbox.run(&format!("plan m.gguf {flags}")).stdout;
    insta::assert_snapshot!("host", seen("--ram 64G"));
    insta::assert_snapshot!("spilled", seen("--ram 32G --gpu rtx4080"));
    insta::assert_snapshot!("refused", seen("--ram 32G --gpu rtx3090 -ngl 99 -c 32768"));
    insta::assert_snapshot!(
        "emitted",
        seen("--ram 32G --gpu hip:12G --gpu hip:8G -ctk q8_0 --emit llama.cpp")
    );
    insta::assert_snapshot!("json", seen("--ram 24G -c 8192 --stream-experts off --json"));
}

#[test]
fn a_budget_of_the_need_fits_and_one_byte_less_does_not() {
    let sandbox = Sandbox::new(&Spec::llama());
    let need = bytes(&sandbox.json("plan m.gguf -c 400"), 0, "total");
    let result = sandbox.json(&format!("run m.gguf -p a -n 2 -c 400 --budget CPU={need}"));
    assert_allocates_its_plan(&result);
    assert_eq!(result["allocated"][0]["total"], need);

    let short = format!("-c 400 --budget cpu={}", need - 1);
    let plan = sandbox.run(&format!("plan m.gguf {short} --json")).fails(3, "CPU needs").json();
    let refusal = &plan["refusal"];
    assert!(
        plan["fits"] == false
            && refusal["device"] == "CPU"
            && refusal["need"] == need
            && refusal["budget"] == need - 1
    );
    let refused =
        sandbox.run(&format!("run m.gguf -p a {short} --json")).fails(3, &format!("({need} bytes)"));
    assert_eq!(refused.json()["plan"]["refusal"], *refusal);
    assert!(refusal["remedies"].as_array().unwrap().len() >= 3);
    for remedy in refusal["remedies"].as_array().unwrap() {
        let args: Vec<String> = serde_json::from_value(remedy["args"].clone()).unwrap();
        assert_allocates_its_plan(&sandbox.json(&format!("run m.gguf -p a -n 1 {short} {}", args.join(" "))));
    }
    let unknown = sandbox.json("plan m.gguf --budget CPU=1 --budget CPU=0");
    assert!(unknown["fits"] == true && unknown["notes"].to_string().contains("not checked"));
}

#[test]
fn a_model_far_too_large_is_refused_before_it_is_read() {
    let sandbox = Sandbox::empty();
    let spec = Spec { blocks: 400, width: 16384, heads: 128, kv_heads: 8, hidden: 65536, ..Spec::llama() };
    spec.contents()
        .shards(&sandbox.path("m"), 9)
        .iter()
        .for_each(|(path, shard)| shard.write_sparse(path).unwrap());
    let refused = sandbox.run("run m-00004-of-00009.gguf -p a").fails(3, "CPU needs 5.5 TiB");
    assert!(refused.stderr.contains("no remedy was found"), "{refused:?}");
}

#[test]
fn a_one_off_run_takes_only_the_context_that_it_needs() {
    let sandbox = Sandbox::new(&Spec::llama());
    let result = sandbox.json("run m.gguf -p ab -n 5");
    assert_eq!(result["plan"]["context"], result["prompt_tokens"].as_array().unwrap().len() + 5);
    assert_eq!(sandbox.logits(77, "").1["context"], 77);
    assert_eq!(sandbox.json("plan m.gguf")["context"], 512);
}

#[test]
fn tensors_that_no_graph_names_are_not_staged() {
    let sandbox = Sandbox::new(&Spec::llama());
    let before = sandbox.json("plan m.gguf");
    let mut contents = Spec::llama().contents();
    contents.tensors.push(TensorSpec::new("blk.4.nextn.eh_proj.weight", &[100, 7], Encoding::F16).unwrap());
    contents.write(&sandbox.path("m.gguf")).unwrap();
    let after = sandbox.json("plan m.gguf");
    assert_eq!((&before["unstaged"], &after["unstaged"]), (&0.into(), &1400.into()));
    assert_eq!(bytes(&after, 0, "total"), bytes(&before, 0, "total"));
}

#[test]
fn what_cannot_be_run_still_gets_an_estimate() {
    let sandbox = Sandbox::empty();
    let wide = Spec { width: 256, hidden: 256, ..Spec::llama() };
    for (spec, words) in [
        (Spec { architecture: "novel", ..wide.clone() }, "\"novel\""),
        (Spec { encoding: Encoding::Q8_K, ..wide }, "Q8_K"),
    ] {
        spec.contents().write_sparse(&sandbox.path("m.gguf")).unwrap();
        let plan = sandbox.json("plan m.gguf -c 512");
        assert!(plan["basis"] == "estimate" && plan["notes"][0].as_str().unwrap().contains(words), "{plan}");
        assert_eq!(bytes(&plan, 0, "kv"), 512 * 4 * 2 * 2 * 64 * 2);
        sandbox.run("run m.gguf -p a").fails(4, words);
    }
}

#[test]
fn a_described_gpu_may_have_the_backend_of_any_plugin_that_is_loaded() {
    let mut sandbox = Sandbox::new(&Spec::llama());
    let machine = r#"{"version": 1, "devices": [
        {"id": "CPU", "backend": "cpu", "total": 8000000000, "free": 8000000000},
        {"id": "Mine", "backend": "simulated", "total": 2000000000, "free": 2000000000}]}"#;
    fs::write(sandbox.path("there.json"), machine).unwrap();
    sandbox.run("plan m.gguf --gpu simulated:2G").fails(2, "the backend of a GPU plugin (cuda, hip, vulkan)");
    let estimate = sandbox.json("plan m.gguf --hardware there.json");
    assert_eq!(estimate["note_details"][0]["reason"], "there is no simulated plugin here to size it");

    let real = sandbox.gpus("2G").json("plan m.gguf");
    sandbox.gpus("");
    for (flags, id) in [("--gpu Simulated:2G --ram 8G", "Simulated0"), ("--hardware there.json", "Mine")] {
        let plan = sandbox.json(&format!("plan m.gguf {flags}"));
        assert!(
            plan["basis"] == "exact" && plan["gpu_layers"] == 5 && plan["devices"][1]["id"] == id,
            "{plan}"
        );
        assert_eq!(bytes(&plan, 1, "total"), bytes(&real, 1, "total"));
    }
    assert_eq!(sandbox.events(), [""; 0]);
    sandbox.run("plan m.gguf --gpu metal:2G").fails(2, "(cuda, hip, vulkan, simulated)");
}

#[test]
fn a_hardware_file_gives_the_plan_that_its_machine_would() {
    let mut sandbox = Sandbox::new(&Spec::mixtral());
    let hardware = sandbox.gpus("2M,reserve=100K; 1M").run("devices --json").succeeds().stdout;
    let there = sandbox.json("plan m.gguf --budget CPU=1G");
    sandbox.gpus("");
    let utf16: Vec<u8> = format!("\u{feff}{}", hardware.replace('\n', "\r\n"))
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for contents in [hardware.clone().into_bytes(), format!("\u{feff}{hardware}").into_bytes(), utf16] {
        fs::write(sandbox.path("there.json"), contents).unwrap();
        let here = sandbox.json("plan m.gguf --budget CPU=1G --hardware there.json");
        assert_eq!(
            (&here["layers"], &here["devices"][1], &here["basis"]),
            (&there["layers"], &there["devices"][1], &there["basis"])
        );
    }
    assert_eq!(sandbox.events(), [""; 0]);

    let least = r#"{"devices": [{"id": "CPU", "backend": "cpu", "total": 9000000000, "free": 8000000000}]}"#;
    fs::write(sandbox.path("there.json"), least).unwrap();
    assert_eq!(
        bytes(&sandbox.json("plan m.gguf --hardware there.json"), 0, "budget"),
        8_000_000_000 - (64 << 20)
    );
    for (contents, words) in [
        ("{\"version\": 2}", "version 2"),
        ("{\"devices\": []}", "exactly one"),
        ("nonsense", "not the output"),
    ] {
        fs::write(sandbox.path("there.json"), contents).unwrap();
        sandbox.run("plan m.gguf --hardware there.json").fails(2, words);
    }
}

#[test]
fn a_flag_shadows_the_same_setting_from_the_environment_and_no_other() {
    let mut sandbox = Sandbox::new(&Spec::llama());
    sandbox
        .set("LLAMA_ARG_CTX_SIZE", "64")
        .set("LLAMA_ARG_CACHE_TYPE_K", "q8_0")
        .set("LLAMA_ARG_UBATCH", "3");
    sandbox.set("PLIMSOLL_UBATCH_SIZE", "5");
    let plan = sandbox.json("plan m.gguf -c 32 -c 96");
    assert!(plan["context"] == 96 && plan["cache_type_k"] == "q8_0" && plan["ubatch"] == 5, "{plan}");
    assert_eq!(sandbox.json("plan m.gguf --no-mmap --host-memory auto")["host_memory"], "auto");
    assert_eq!(sandbox.json("plan m.gguf --no-mmap --host-memory auto --no-mmap")["host_memory"], "resident");
    sandbox.set("PLIMSOLL_BUDGET", "lots").run("plan m.gguf").fails(2, "PLIMSOLL_BUDGET");
}

#[test]
fn pinning_checks_the_lock_limit_first() {
    let sandbox =
        Sandbox::new(&Spec { blocks: 1, width: 32, heads: 2, hidden: 32, tied: true, ..Spec::llama() });
    assert_eq!(sandbox.logits(2, "--mlock").1["host_memory"], "pinned");
    // Root may lock any amount, so it first gives that right up.
    let drop_right =
        "if [ $(id -u) = 0 ]; then set -- setpriv --bounding-set -ipc_lock --inh-caps -ipc_lock \"$@\"; fi";
    let script = format!("ulimit -l 16; {drop_right}; exec \"$@\"");
    let limited = |arguments: &[&str]| {
        Outcome::of(sandbox.prepare("sh").args(["-c", &script, "sh"]).args(arguments), "")
    };
    if limited(&["true"]).status != Some(0) {
        return eprintln!("skipped: the right to lock memory cannot be given up here");
    }
    let refused = limited(&[program(), "run", "m.gguf", "-p", "a", "--mlock"]).fails(3, "ulimit -l");
    assert!(refused.stderr.contains("--host-memory auto"), "{refused:?}");
}

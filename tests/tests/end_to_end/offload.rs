//! Models that really run across simulated GPUs.

use plimsoll_gguf::Encoding;
use plimsoll_tests::{Spec, relative_error};
use serde_json::json;

use crate::sandbox::{Sandbox, bytes};

#[test]
fn every_placement_gives_the_cpus_logits() {
    let placements = [
        "",
        "-ngl 2",
        "-ngl 99 -ts 3,1",
        "-ngl 4 -ts 0,1",
        "-ncmoe 2",
        "-cmoe -nkvo -ngl all",
        "-ot token_embd=Sim1,blk\\.1\\.ffn_(up|norm)=CPU -ot blk\\.[02]\\.attn_[kq]=Sim1 -ngl 3",
        "-sm none -mg 1",
    ];
    for (name, spec) in Spec::gallery() {
        let mut sandbox = Sandbox::new(&spec);
        let expected = sandbox.logits(40, "-ub 16").0;
        sandbox.gpus("64M; 64M");
        for flags in placements {
            let (logits, plan) = sandbox.logits(40, &format!("-ub 16 {flags}"));
            let error = relative_error(&logits, &expected);
            assert!(error < 1e-3 && plan["gpu_layers"] != 0, "{name} {flags}: {error}");
        }
    }
}

#[test]
fn tensor_parallelism_splits_each_layer_by_the_shares() {
    for (name, spec) in Spec::gallery() {
        let mut sandbox = Sandbox::new(&Spec { heads: 8, kv_heads: 4, ..spec });
        // Rounding to f16 would magnify the shards' other order of sums, until a router's near tie went the other way.
        let exact = "-ctk f32 -ctv f32";
        let expected = sandbox.logits(40, exact).0;
        sandbox.gpus("64M; 64M");
        for flags in ["", "-ngl 3 -ncmoe 3 -mg 1"] {
            let (logits, plan) = sandbox.logits(40, &format!("-sm tensor -ts 3,1 -c 128 {exact} {flags}"));
            let error = relative_error(&logits, &expected);
            assert!(error < 1e-4 && plan["tensor_parallel"] == true, "{name} {flags}: {error}");
            // MLA layers stay whole, and two key heads, or a small state, do not split so.
            let whole = ["qwen35", "qwen3next", "lfm2", "deepseek2", "gemma4", "granitehybrid", "nemotron_h"]
                .iter()
                .any(|family| name.starts_with(family));
            let whole = whole || crate::sparse::FAMILIES.iter().any(|family| name.starts_with(family));
            assert!(whole || bytes(&plan, 1, "kv") == 3 * bytes(&plan, 2, "kv"), "{name}: {plan}");
        }
    }
}

#[test]
fn quantized_shards_begin_on_blocks() {
    let mut sandbox = Sandbox::new(&Spec {
        encoding: Encoding::Q4_K,
        blocks: 2,
        width: 512,
        heads: 8,
        kv_heads: 4,
        hidden: 768,
        ..Spec::llama()
    });
    let expected = sandbox.logits(10, "").0;
    let (logits, plan) = sandbox.gpus("64M; 64M; 64M").logits(10, "-sm row -ts 1,1,1");
    assert!(
        relative_error(&logits, &expected) < 0.01 && (1..4).all(|gpu| bytes(&plan, gpu, "weights") > 0),
        "{plan}"
    );
}

/// The simulated cards are capped at their free memory, so a load that exceeded its plan would fail.
#[test]
fn planned_equals_allocated_on_random_models_and_machines() {
    let mut rng = fastrand::Rng::with_seed(5);
    for seed in 0..40 {
        let (_, base) = rng.choice(Spec::gallery()).unwrap();
        let encoding = rng.choice([Encoding::F32, Encoding::F16]).unwrap();
        let mut sandbox = Sandbox::new(&Spec {
            blocks: rng.u32(1..5),
            hidden: rng.u32(1..90),
            tied: rng.bool(),
            encoding,
            seed,
            ..base
        });
        let mut flags = format!(
            "-ub {} -np {} -t {} -c {}",
            rng.u32(1..40),
            rng.u32(1..4),
            rng.u32(1..4),
            rng.u32(30..300)
        );
        let expected = sandbox.logits(30, &flags).0;
        let options = ["", ",integrated", ",without=Rope", ",without=Mix", ",reserve=50K", ",bandwidth=900G"];
        let gpus: Vec<String> = (0..rng.u32(1..4))
            .map(|_| format!("{}K{}", rng.u32(100..1500), rng.choice(options).unwrap()))
            .collect();
        for flag in ["-nkvo", "-sm tensor", "-ncmoe 1", "-ot attn_v=CPU", "--no-mmap", "--stream-experts on"]
        {
            flags += &if rng.u32(..4) == 0 { format!(" {flag}") } else { String::new() };
        }
        let error = relative_error(&sandbox.gpus(&gpus.join(";")).logits(30, &flags).0, &expected);
        assert!(error < 1e-3, "{gpus:?} {flags}: {error}");
    }
}

#[test]
fn a_card_is_filled_to_within_one_expert_tensor() {
    let mut sandbox = Sandbox::new(&Spec::mixtral());
    // An expert tensor, with the rounding of its buffer.
    let tensor = 128 * 96 * 6 * 4 + 4096;
    for free in (1500..4200).step_by(450) {
        let plan = sandbox.gpus(&format!("{free}K")).logits(8, "").1;
        assert!(
            plan["gpu_layers"] == 5 && bytes(&plan, 1, "budget") - bytes(&plan, 1, "total") < tensor,
            "{plan}"
        );
    }
}

#[test]
fn a_tied_embedding_is_held_once_on_each_device_that_uses_it() {
    let mut sandbox = Sandbox::new(&Spec::granite());
    let alone = sandbox.json("plan m.gguf");
    let split = sandbox.gpus("64M").json("plan m.gguf -ngl 1");
    let embedding: u64 = 267 * 128 * 4;
    let norm: u64 = 128 * 4;
    assert_eq!(bytes(&split, 0, "weights"), bytes(&alone, 0, "weights") - norm);
    assert_eq!(bytes(&split, 1, "weights"), embedding.next_multiple_of(4096) + 4096);
}

#[test]
fn an_op_that_a_gpu_lacks_runs_on_the_cpu_and_the_plan_says_so() {
    let mut sandbox = Sandbox::new(&Spec::llama());
    let expected = sandbox.logits(9, "").0;
    let (logits, plan) = sandbox.gpus("64M,without=Attention").logits(9, "-ngl 99");
    assert!(logits == expected);
    assert_eq!((&plan["cpu_ops"], bytes(&plan, 1, "kv")), (&json!(["Attention"]), 0));
}

#[test]
fn no_gpu_is_touched_when_none_is_wanted() {
    let mut sandbox = Sandbox::new(&Spec::llama());
    sandbox.gpus("64M");
    for flags in ["-ngl 0", "-dev none", "--backend cpu"] {
        assert_eq!(sandbox.logits(2, flags).1["devices"].as_array().unwrap().len(), 1);
        sandbox.json(&format!("run m.gguf -p a -n 1 {flags}"));
    }
    sandbox.json("plan m.gguf --gpu cuda:24G --ram 8G");
    assert_eq!(sandbox.events(), [""; 0]);
    sandbox.logits(2, "");
    assert_eq!(sandbox.events(), ["probe", "open Sim0"]);
}

#[test]
fn a_gpu_that_does_not_open_is_left_out_unless_it_was_named() {
    let mut sandbox = Sandbox::new(&Spec::llama());
    let plan = sandbox.gpus("64M,open-fails; 32M").logits(2, "").1;
    assert!(
        plan["devices"][1]["id"] == "Sim1" && plan["notes"].to_string().contains("Sim0 is left out"),
        "{plan}"
    );
    sandbox.run("run m.gguf -p a -dev Sim0").fails(2, "Sim0 does not open");
    sandbox.run("run m.gguf -p a -sm none -mg 0").fails(2, "Sim0 does not open");
    sandbox.run("run m.gguf -p a -ts 1,1").fails(2, "Sim0 is left out");
    sandbox.run("run m.gguf -p a --backend Simulated").fails(2, "Sim0 does not open");
    let plan = sandbox.gpus("64M,open-fails").logits(2, "-ngl 99").1;
    assert!(plan["gpu_layers"] == 0 && plan["notes"].to_string().contains("Sim0 is left out"), "{plan}");
}

#[test]
fn an_absent_gpu_or_backend_is_an_error() {
    let mut sandbox = Sandbox::new(&Spec::llama());
    sandbox.run("run m.gguf -p a -dev CUDA0").fails(2, "no device \"CUDA0\"");
    sandbox.run("plan m.gguf --backend ROCm").fails(2, "the hip backend cannot be used");
    sandbox.gpus("").run("plan m.gguf --backend simulated").fails(2, "set PLIMSOLL_SIMULATED");
    sandbox.gpus("64M").run("plan m.gguf -dev 1").fails(2, "the choices are Sim0");
}

#[test]
fn a_software_rasterizer_is_used_only_when_named() {
    let mut sandbox = Sandbox::new(&Spec::llama());
    sandbox.gpus("64M,software");
    assert_eq!(sandbox.logits(2, "").1["gpu_layers"], 0);
    assert_eq!(sandbox.logits(2, "-dev sim0").1["gpu_layers"], 5);
}

#[test]
fn a_late_probe_is_tried_again() {
    let mut sandbox = Sandbox::new(&Spec::llama());
    assert_eq!(sandbox.gpus("64M,late=2").logits(2, "-dev Sim0").1["gpu_layers"], 5);
    assert_eq!(sandbox.events(), ["probe", "probe", "probe", "open Sim0"]);
    let plan = sandbox.gpus("64M,late=9").logits(2, "").1;
    assert!(
        plan["gpu_layers"] == 0 && plan["notes"].to_string().contains("the driver is not ready"),
        "{plan}"
    );
    sandbox.run("run m.gguf -p a -dev Sim0").fails(2, "the driver is not ready");
}

#[test]
fn a_device_that_fails_gives_one_error_and_leaves_no_hold() {
    let mut sandbox = Sandbox::new(&Spec::llama());
    for (fault, words) in [
        ("alloc-fails=3", "Sim0: out of memory"),
        ("shrinks=1M", "Sim0: out of memory"),
        ("panics", "Sim0: the backend panicked"),
    ] {
        sandbox.gpus(&format!("64M,{fault}")).run("run m.gguf -p a -n 1").fails(1, words);
        assert_eq!(sandbox.json("devices")["holds"], json!([]));
    }
}

#[test]
fn full_cards_give_a_cpu_plan_and_free_never_passes_total() {
    let mut sandbox = Sandbox::new(&Spec::mixtral());
    assert_eq!(sandbox.gpus("0,total=8G; 0,total=8G").logits(2, "").1["gpu_layers"], 0);
    sandbox.run("run m.gguf -p a -ngl 99").fails(3, "Sim0 needs");
    assert_eq!(sandbox.gpus("55G,total=32G").json("devices")["devices"][1]["free"], 32u64 << 30);
}

#[test]
fn another_backends_visibility_variables_do_not_move_an_ordinal() {
    let mut sandbox = Sandbox::new(&Spec::llama());
    sandbox.gpus("64M; 32M").set("CUDA_VISIBLE_DEVICES", "1,0").set("HIP_VISIBLE_DEVICES", "");
    let plan = sandbox.logits(2, "-dev 1").1;
    assert!(plan["devices"][1]["id"] == "Sim1" && bytes(&plan, 1, "free") == 32 << 20, "{plan}");
}

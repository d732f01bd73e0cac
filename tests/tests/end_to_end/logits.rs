//! What the seeded models compute.

use std::fs::File;

use plimsoll_gguf::{Encoding, Writer};
use plimsoll_tests::{Spec, VOCABULARY, encode, relative_error};

use crate::sandbox::Sandbox;

const ROW: usize = VOCABULARY as usize;

#[test]
fn steps_threads_and_residency_change_nothing() {
    for spec in [Spec::llama(), Spec { encoding: Encoding::Q4_0, ..Spec::granite() }] {
        let sandbox = Sandbox::new(&spec);
        let expected = sandbox.logits(70, "").0;
        for flags in ["-t 1", "-t 5", "--no-mmap", "-c 500 -np 3", "-ub 1", "-ub 33"] {
            assert!(sandbox.logits(70, flags).0 == expected, "{flags}");
        }
    }
}

/// The same weights as floats differ only in that their activations are not rounded: to eight bits, or to BF16 where the
/// processor multiplies in it.
#[test]
fn every_encoding_computes_what_its_decoded_weights_do() {
    use Encoding::*;
    for encoding in [F16, BF16, F8_E4M3, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K] {
        let mut sandbox =
            Sandbox::new(&Spec { blocks: 2, width: 256, hidden: 256, tied: true, encoding, ..Spec::llama() });
        let fastest = sandbox.logits(20, "").0;
        let portable = sandbox.set("PLIMSOLL_CPU_PROFILE", "portable").logits(20, "").0;
        sandbox.json("convert m.gguf -o floats.gguf --type f32");
        std::fs::rename(sandbox.path("floats.gguf"), sandbox.path("m.gguf")).unwrap();
        let expected = sandbox.logits(20, "").0;
        let errors = [fastest, portable].map(|logits| relative_error(&logits, &expected));
        let bounds = match encoding {
            F16 | F8_E4M3 => [1e-3; 2],
            BF16 => [0.008, 1e-3],
            _ => [0.03; 2],
        };
        assert!(errors[0] < bounds[0] && errors[1] < bounds[1], "{encoding}: {errors:?}");
    }
}

#[test]
fn a_variable_chooses_the_kernels() {
    let mut sandbox = Sandbox::new(&Spec::llama());
    let listed = sandbox.set("PLIMSOLL_CPU_PROFILE", "portable").json("devices");
    assert_eq!(listed["devices"][0]["profile"], "portable");
    let outcome = sandbox.set("PLIMSOLL_CPU_PROFILE", "avx3").run("plan m.gguf");
    outcome.fails(2, "PLIMSOLL_CPU_PROFILE is \"avx3\", but this build has no such kernels");
}

/// Quantizers split a matrix into codes and a factor, and leave its bias alone. llama.cpp is no oracle for this: its
/// dense FFNs scale the bias too, and its Qwen 2 ignores their factors.
#[test]
fn a_separate_factor_scales_its_matrix_and_not_the_bias() {
    let models = [("llama", Spec::llama()), ("qwen2", Spec::llama()), ("gpt-oss", Spec::mixtral())];
    for (architecture, base) in models {
        let spec = Spec { architecture, extras: true, factors: true, seed: 2, ..base };
        let mut sandbox = Sandbox::new(&spec);
        let found = ["-dev none", "-sm tensor"].map(|flags| sandbox.gpus("64M; 64M").logits(12, flags).0);

        let contents = spec.contents();
        let folded = Spec { factors: false, ..spec }.contents();
        let file = File::create(sandbox.path("m.gguf")).unwrap();
        let mut writer = Writer::new(file, &folded.metadata, &folded.tensors).unwrap();
        for tensor in &folded.tensors {
            let name = tensor.name().strip_suffix("weight").map(|stem| format!("{stem}scale"));
            let factors = contents.tensors.iter().find(|other| Some(other.name()) == name.as_deref());
            let factors = factors.map_or(vec![1.0], |it| contents.values(it));
            let values = folded.values(tensor);
            let matrices = values.chunks(values.len() / factors.len()).zip(factors);
            let values =
                Vec::from_iter(matrices.flat_map(|(matrix, factor)| matrix.iter().map(move |x| x * factor)));
            writer.write_data(&encode(tensor.encoding(), &values)).unwrap();
        }
        writer.finish().unwrap();
        let expected = sandbox.logits(12, "-dev none").0;
        for error in found.map(|found| relative_error(&found, &expected)) {
            assert!(error < 1e-3, "{architecture}: {error}");
        }
    }
}

#[test]
fn a_cache_of_any_type_fills_to_its_last_token_within_the_plan() {
    let sandbox = Sandbox::new(&Spec::llama());
    let expected = sandbox.logits(96, "-ctk f32 -ctv f32").0;
    // Four layers of two heads of 32 values, for keys and for values.
    for (kind, block_bytes, bound) in [("f16", 64, 0.002), ("q8_0", 34, 0.02), ("q4_0", 18, 0.25)] {
        let (logits, plan) = sandbox.logits(96, &format!("-c 96 -ctk {kind} -ctv {kind}"));
        assert_eq!(plan["devices"][0]["kv"], 96 * 4 * 2 * 2 * block_bytes);
        let error = relative_error(&logits, &expected);
        assert!(error > 0.0 && error < bound, "{kind}: {error}");
    }
}

#[test]
fn shards_and_odd_alignments_give_the_same_model() {
    let spec = Spec::granite();
    let sandbox = Sandbox::new(&Spec::granite());
    let expected = sandbox.json("score m.gguf --tokens 1,9,8,7")["perplexity"].clone();
    spec.contents().shards(&sandbox.path("s"), 3).iter().for_each(|(path, shard)| shard.write(path).unwrap());
    for name in ["s-00001-of-00003.gguf", "s-00003-of-00003.gguf"] {
        assert_eq!(sandbox.json(&format!("score {name} --tokens 1,9,8,7"))["perplexity"], expected);
    }
    for alignment in [1u32, 8, 4096] {
        let mut contents = spec.contents();
        contents.metadata.set("general.alignment", alignment);
        contents.write(&sandbox.path("m.gguf")).unwrap();
        assert_eq!(sandbox.json("score m.gguf --tokens 1,9,8,7")["perplexity"], expected);
    }
}

#[test]
fn perplexity_is_that_of_the_logits() {
    let sandbox = Sandbox::new(&Spec::llama());
    let logits = sandbox.logits(3, "").0;
    let chance = |row: usize, token: usize| {
        logits[row * ROW + token].exp() / logits[row * ROW..][..ROW].iter().map(|x| x.exp()).sum::<f32>()
    };
    let found = sandbox.json("score m.gguf --tokens 1,38,75")["perplexity"].as_f64().unwrap();
    assert!((found * f64::from(chance(0, 38) * chance(1, 75)).sqrt() - 1.0).abs() < 1e-4);
}

#[test]
fn swa_layers_keep_a_window_and_recurrent_ones_a_state() {
    let kv = |architecture, flags: &str| {
        let sandbox = Sandbox::new(&Spec { architecture, ..Spec::llama() });
        let (logits, plan) = sandbox.logits(300, flags);
        assert!(relative_error(&logits, &sandbox.logits(300, "-ub 300").0) < 1e-3, "{architecture}");
        plan["devices"][0]["kv"].clone()
    };
    // Keys and values of two heads of 32, in f16.
    let position = 2 * 2 * 32 * 2;
    // Three layers have two pages for a window of 12 and a step of 8, and one has the context.
    assert_eq!(kv("gemma3", "-c 512 -ub 8"), (3 * 64 + 512) * position);
    // For each sequence, three layers have three inputs of 256 channels and four matrices of 32 by 32.
    assert_eq!(kv("qwen35", "-c 512 -ub 1 -np 2"), 512 * position + 2 * 3 * (3 * 256 + 4 * 32 * 32) * 4);
    // MLA's latent vector and the rotary dimensions, and no values.
    assert_eq!(kv("deepseek2", "-c 512 -ub 7"), 4 * 512 * (64 + 32) * 2);
}

#[test]
fn an_unused_mtp_block_is_not_staged() {
    let spec = Spec { architecture: "qwen35", ..Spec::llama() };
    let sandbox = Sandbox::new(&spec);
    let (expected, before) = sandbox.logits(9, "");
    let mut contents = Spec { blocks: 5, ..spec }.contents();
    contents.metadata.set("qwen35.nextn_predict_layers", 1u32);
    contents.write(&sandbox.path("m.gguf")).unwrap();
    let (logits, plan) = sandbox.logits(9, "");
    assert!(logits == expected && plan["devices"][0]["total"] == before["devices"][0]["total"]);
    let last = contents.tensors.iter().filter(|tensor| tensor.name().starts_with("blk.4."));
    assert_eq!(plan["unstaged"], last.map(|tensor| tensor.bytes()).sum::<u64>());
}

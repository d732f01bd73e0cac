//! The models with indexers, compressed entries, n-gram embeddings and hash routing.

use std::fs::File;

use plimsoll_engine::{Feed, Logits};
use plimsoll_gguf::{Encoding, TensorSpec, Writer};
use plimsoll_tests::{Contents, Spec, VOCABULARY, encode, relative_error, set_keys};

use crate::library::load;
use crate::sandbox::{Sandbox, token_ids};

/// How their names in the gallery start.
pub const FAMILIES: [&str; 5] = ["qwen4exp", "glm-dsa", "glm5-next", "deepseek4", "inkling2"];
pub const NAMES: [&str; 6] =
    ["qwen4exp", "glm-dsa-extras", "glm5-next-extras", "deepseek4", "deepseek41-extras", "inkling2"];

fn spec(name: &str) -> Spec {
    Spec::gallery().into_iter().find(|(own, _)| own == name).expect("a seeded model").1
}

fn changed(name: &str, keys: &str) -> Sandbox {
    let spec = spec(name);
    let mut contents = spec.contents();
    set_keys(&mut contents.metadata, &format!("{}.", spec.architecture), keys);
    let sandbox = Sandbox::empty();
    contents.write(&sandbox.path("m.gguf")).unwrap();
    sandbox
}

fn rewrite(sandbox: &Sandbox, contents: &Contents, values: impl Fn(&TensorSpec) -> Vec<f32>) {
    let file = File::create(sandbox.path("m.gguf")).unwrap();
    let mut writer = Writer::new(file, &contents.metadata, &contents.tensors).unwrap();
    contents
        .tensors
        .iter()
        .for_each(|tensor| writer.write_data(&encode(tensor.encoding(), &values(tensor))).unwrap());
    writer.finish().unwrap();
}

/// The lengths end in the middle of a block of every stride.
#[test]
fn forks_checkpoints_and_neighbours_change_no_bit() {
    let tokens = token_ids(270);
    let other = Vec::from_iter(tokens.iter().rev().copied());
    for name in NAMES {
        let flags = [("-c", "1024"), ("-np", "3"), ("-ub", "50"), ("--ctx-checkpoints", "2"), ("-t", "3")];
        let (mut engine, _) = load(&spec(name), &flags);
        let expected = engine.feed(0, &tokens).unwrap().to_vec();
        assert_eq!(engine.truncate(0, 0).unwrap(), 0);

        engine.advance(0, &tokens[..127]).unwrap();
        engine.checkpoint(0).unwrap();
        engine.advance(0, &other[..40]).unwrap();
        assert_eq!([engine.fork(0, 1, 127).unwrap(), engine.truncate(0, 127).unwrap()], [127; 2], "{name}");
        for at in 127..133 {
            let feeds = [(2, &other[at..at + 5]), (1, &tokens[at..=at]), (0, &other[at..=at])];
            engine.step(&feeds.map(|(sequence, tokens)| Feed::new(sequence, tokens, Logits::None))).unwrap();
        }
        assert!(engine.feed(1, &tokens[133..]).unwrap() == expected, "{name}");
    }
}

/// So the comparisons with llama.cpp would show a selection that is wrong.
#[test]
fn a_selection_changes_the_logits_once_it_leaves_something_out() {
    const ROW: usize = VOCABULARY as usize;
    for name in &NAMES[..5] {
        let found = changed(name, "").logits(80, "").0;
        let dense = changed(name, "attention.indexer.top_k=256").logits(80, "").0;
        assert!(found[..8 * ROW] == dense[..8 * ROW], "{name}");
        let error = relative_error(&found[60 * ROW..], &dense[60 * ROW..]);
        assert!(error > 0.05, "{name}: {error}");
    }
}

#[test]
fn both_spellings_of_glm5_next_are_one_model() {
    let logits = |architecture| Sandbox::new(&Spec { architecture, ..Spec::mixtral() }).logits(40, "").0;
    assert!(logits("glm5next") == logits("glm5-next"));
}

#[test]
fn the_ngram_table_stays_in_the_file() {
    let mut contents = spec("qwen4exp").contents();
    let sandbox = Sandbox::empty();
    let mut plan_with = |rows: u64| {
        let table =
            contents.tensors.iter_mut().find(|tensor| tensor.name().starts_with("per_layer_")).unwrap();
        *table = TensorSpec::new(table.name(), &[32, rows], Encoding::F32).unwrap();
        contents.write_sparse(&sandbox.path("m.gguf")).unwrap();
        let plan = sandbox.json("plan m.gguf -c 64");
        assert_eq!(plan["unstaged"], 128 * rows);
        plan["devices"][0]["total"].as_u64().unwrap()
    };
    // From 32 slots to 64 MiB of them, each with a row and a tag.
    assert_eq!(plan_with(1 << 30) - plan_with(256), ((1 << 19) - 32) * (128 + 4));
}

#[test]
fn small_tensors_may_have_any_encoding() {
    let mut contents = spec("inkling2").contents();
    let sandbox = Sandbox::empty();
    let is_small = |tensor: &TensorSpec| {
        ["rel_bias", "_conv.", "_clip", "res_query"].iter().any(|part| tensor.name().contains(part))
    };
    let rounded = |contents: &Contents, tensor: &TensorSpec| {
        Vec::from_iter(contents.values(tensor).iter().map(|x| (x * 64.0).round() / 64.0))
    };
    rewrite(&sandbox, &contents, |tensor| rounded(&contents, tensor));
    let expected = sandbox.logits(50, "").0;
    for tensor in contents.tensors.iter_mut().filter(|tensor| is_small(tensor)) {
        *tensor = TensorSpec::new(tensor.name(), tensor.shape(), Encoding::F16).unwrap();
    }
    rewrite(&sandbox, &contents, |tensor| rounded(&contents, tensor));
    assert!(sandbox.logits(50, "").0 == expected);
}

#[test]
fn a_hash_table_that_names_no_expert_or_one_twice_is_an_error() {
    let contents = spec("deepseek4").contents();
    let sandbox = Sandbox::empty();
    for expert in [3.0, 6.0, -1.0] {
        rewrite(&sandbox, &contents, |tensor| match tensor.encoding() {
            Encoding::I32 => [3.0, expert].repeat(VOCABULARY as usize),
            _ => contents.values(tensor),
        });
        sandbox.run("score m.gguf --tokens 1,2").fails(4, "\"blk.0.ffn_gate_tid2eid.weight\" names expert");
    }
}

#[test]
fn impossible_keys_are_refused_by_name() {
    let cases = [
        ("qwen4exp", "ple.head_vocab_sizes=[53,59,61,9000]", "ple.head_vocab_sizes"),
        ("qwen4exp", "ple.head_vocab_sizes=[53,0,61,67]", "ple.head_vocab_sizes"),
        ("qwen4exp", "ple.layer_multipliers=[1,2]", "ple.layer_multipliers"),
        ("qwen4exp", "ple.layers=[7]", "ple.layers"),
        ("qwen4exp", "attention.indexer.top_k=22", "a multiple of 4"),
        ("qwen4exp", "attention.compress_ratios=[0,3,0,3]", "a power of two"),
        ("glm5-next", "attention.indexer.kpool=3", "a power of two"),
        ("glm5-next", "kda.gate_lower_bound=5.0", "kda.gate_lower_bound"),
        ("glm-dsa", "attention.indexer.types=[0,1,1]", "no earlier indexer"),
        ("deepseek4", "expert_gating_func=2", "expert_gating_func"),
        ("deepseek4", "attention.compress_ratios=[0,8,128,4]", "a compression ratio of 8"),
        ("deepseek41", "engram.token_map=[1,2,3]", "engram.token_map"),
        ("deepseek41", "attention.kv_source_layers=[3]", "no source of entries"),
        ("deepseek41-extras", "attention.indexer.candidate_source_layer=2", "candidate_source_layer"),
        ("inkling2", "vocab_size_unpadded=9000", "vocab_size_unpadded"),
    ];
    for (name, keys, message) in cases {
        changed(name, keys).run("score m.gguf --tokens 1,2").fails(4, message);
    }
}

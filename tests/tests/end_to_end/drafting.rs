//! Speculative decoding with a draft model, the MTP block and prompt lookup.

use std::env;
use std::process::Command;

use plimsoll_engine::{DraftCounts, Engine, Error, Files, Gguf, Sampler, Sampling, Speculator};
use plimsoll_gguf::{Encoding, TensorSpec};
use plimsoll_tests::{Contents, Spec, floats, with_mtp};

use crate::library::{host, settings};
use crate::sandbox::{Sandbox, token_ids, token_list};

const WITH_MTP: [(&str, u32); 7] = [
    ("qwen35", 0),
    ("qwen35moe", 6),
    ("glm-dsa", 6),
    ("glm5-next", 6),
    ("glm4moe", 6),
    ("qwen3next", 6),
    ("nemotron_h_moe", 6),
];

/// Prompt lookup is off unless `flags` turn it on, so that each source of drafts is seen alone.
pub fn load(model: &Contents, drafter: Option<&Contents>, flags: &[(&str, &str)]) -> Result<Engine, Error> {
    let sandbox = Sandbox::empty();
    model.write(&sandbox.path("m.gguf")).unwrap();
    drafter.iter().for_each(|drafter| drafter.write(&sandbox.path("d.gguf")).unwrap());
    load_from(&sandbox, flags)
}

/// The same for the sandbox's `m.gguf`, and its `d.gguf` if it has one.
pub fn load_from(sandbox: &Sandbox, flags: &[(&str, &str)]) -> Result<Engine, Error> {
    let model = Gguf::open(sandbox.path("m.gguf")).unwrap();
    let drafter = Gguf::open(sandbox.path("d.gguf")).ok();
    let mut files = Files::from(&model);
    let mut settings = settings(flags);
    settings.prompt_lookup.get_or_insert(false);
    files.draft_model = drafter.as_ref();
    settings.draft_model = drafter.as_ref().map(|_| "d.gguf".into());
    let mut engine = host(None).admit(files, &settings)?.load(&mut |_, _| ())?;
    assert_eq!(engine.allocated()?[0].total, engine.plan().devices[0].total);
    Ok(engine)
}

/// The prompt and `count` more tokens, and the steps that they took.
pub fn generate(engine: &mut Engine, temperature: f32, count: usize) -> (Vec<u32>, DraftCounts, usize) {
    let mut sampling = Sampling::default();
    sampling.temperature = temperature;
    sampling.seed = Some(7);
    let mut sampler = Sampler::new(sampling);
    let mut speculator = Speculator::default();
    let mut steps = 0;
    let mut history: Vec<u32> = (0..40).map(|index| index * 37 % 267).collect();
    engine.truncate(0, 0).unwrap();
    while let left @ 1.. = 40 + count - history.len() {
        let mut choose = |engine: &mut Engine, row: usize, history: &[u32]| {
            Ok(Some(sampler.sample(engine.logits(row)?, history)))
        };
        speculator.advance(engine, 0, &mut history, left, &mut choose).unwrap();
        steps += 1;
    }
    (history, speculator.counts(), steps)
}

#[test]
fn a_draft_model_changes_neither_greedy_nor_sampled_text() {
    for architecture in ["llama", "gemma3", "qwen35", "lfm2"] {
        let spec = Spec { architecture, blocks: 2, extras: true, ..Spec::llama() };
        let model = spec.contents();
        let flags = [("-c", "140"), ("-ub", "16"), ("-ctk", "f32"), ("-ctv", "f32")];
        let mut alone = load(&model, None, &flags).unwrap();
        let mut helped =
            load(&model, Some(&Spec { encoding: Encoding::Q4_0, ..spec.clone() }.contents()), &flags)
                .unwrap();
        for temperature in [0.0, 0.05] {
            let (text, counts, steps) = generate(&mut helped, temperature, 101);
            assert_eq!(text, generate(&mut alone, temperature, 101).0, "{architecture}");
            assert!(0 < counts.accepted && counts.accepted < counts.proposed, "{architecture}: {counts:?}");
            assert_eq!(steps + counts.accepted as usize, 101);
        }
    }
}

#[test]
fn a_drafter_that_is_never_right_is_soon_left_alone() {
    let model = Spec::llama().contents();
    let other = Spec { blocks: 1, seed: 9, ..Spec::llama() }.contents();
    let (text, counts, _) = generate(&mut load(&model, Some(&other), &[]).unwrap(), 0.8, 300);
    assert_eq!(text, generate(&mut load(&model, None, &[]).unwrap(), 0.8, 300).0);
    assert!((1..30).contains(&counts.proposed), "{counts:?}");
}

/// A seeded model soon goes round in circles, which lookup can follow.
#[test]
fn lookup_and_the_mtp_block_change_no_text() {
    for family in WITH_MTP {
        let model = with_mtp(family, family.1 > 0);
        let expected = generate(&mut load(&model, None, &[]).unwrap(), 0.0, 150).0;
        for flags in [
            &[("--mtp", "on")][..],
            &[("--prompt-lookup", "on")],
            &[("--mtp", "on"), ("--prompt-lookup", "on"), ("-np", "2")],
        ] {
            let (text, counts, _) = generate(&mut load(&model, None, flags).unwrap(), 0.0, 150);
            assert!(
                text == expected && (counts.proposed > 0 || flags[0].0 != "--mtp"),
                "{family:?} {flags:?}: {counts:?}"
            );
        }
    }
    let model = Spec { blocks: 1, ..Spec::llama() }.contents();
    let (text, counts, _) =
        generate(&mut load(&model, None, &[("--prompt-lookup", "on")]).unwrap(), 0.0, 400);
    assert_eq!(text, generate(&mut load(&model, None, &[]).unwrap(), 0.0, 400).0);
    assert!(0 < counts.accepted && counts.accepted < counts.proposed, "{counts:?}");
}

#[test]
fn lookup_takes_few_steps_for_a_copy_and_few_rows_for_a_text_that_only_seems_one() {
    let mut engine = load(&Spec::llama().contents(), None, &[("--prompt-lookup", "on")]).unwrap();
    let mut write = |next: &mut dyn FnMut(&[u32]) -> u32| {
        let mut speculator = Speculator::default();
        let mut history = Vec::from_iter(0..100);
        engine.truncate(0, 0).unwrap();
        while let left @ 1.. = 400 - history.len() {
            let mut choose = |_: &mut Engine, _, history: &[u32]| Ok(Some(next(history)));
            speculator.advance(&mut engine, 0, &mut history, left, &mut choose).unwrap();
        }
        speculator.counts()
    };
    let copy = write(&mut |history| history[history.len() - 100]);
    assert!(copy.accepted > 260 && copy.accepted == copy.proposed, "{copy:?}");
    // Among so few tokens there is always a match, and what followed it says nothing.
    let mut rng = fastrand::Rng::with_seed(1);
    let chance = write(&mut |_| rng.u32(..8));
    assert!(chance.proposed < 30, "{chance:?}");
}

/// The block's first proposal after each of the first `count` tokens, which are fed `each` at a time.
fn proposals(engine: &mut Engine, count: usize, each: usize) -> Vec<u32> {
    let tokens = token_ids(count as u32);
    let propose = |len: usize| {
        let held = engine.truncate(0, len as u32 - 1).unwrap() as usize;
        tokens[held..len - 1].chunks(each).for_each(|tokens| engine.advance(0, tokens).unwrap());
        engine.draft(0, &tokens[..len], 3).unwrap()[0]
    };
    (1..=count).map(propose).collect()
}

#[test]
fn the_mtp_block_follows_the_model_back_and_forth() {
    for family in WITH_MTP {
        let mut engine = load(&with_mtp(family, false), None, &[("--mtp", "on")]).unwrap();
        let expected = proposals(&mut engine, 30, 1);
        let tokens = token_ids(30);
        for len in [29, 17, 5] {
            // As when draft tokens are verified, and only some of them are kept.
            engine.truncate(0, 0).unwrap();
            engine.advance(0, &[&tokens[..len], &[3, 4]].concat()).unwrap();
            let held = engine.truncate(0, len as u32).unwrap() as usize;
            assert_eq!(engine.draft(0, &tokens[..len + 1], 1).unwrap(), [expected[len]], "{family:?}");
            if len < 29 {
                engine.advance(0, &tokens[held..29]).unwrap();
                assert_eq!(engine.draft(0, &tokens, 1).unwrap(), [expected[29]], "{family:?}");
            }
        }
    }
}

/// `PLIMSOLL_ORACLE_MTP` names `oracle/mtp.c`, built.
#[test]
fn the_mtp_block_proposes_what_llama_cpps_does() {
    let Some(oracle) = env::var_os("PLIMSOLL_ORACLE_MTP") else {
        return eprintln!("skipped: PLIMSOLL_ORACLE_MTP is not set; .ci/oracle builds it");
    };
    for (family, own) in WITH_MTP.iter().flat_map(|&family| [(family, false), (family, true)]) {
        // In llama.cpp, Nemotron's block has its own last norm and no tables. That is a LayerNorm there, and an RMSNorm
        // here and in vLLM, so a near tie can go the other way.
        let is_nemotron = family.0 == "nemotron_h_moe";
        if is_nemotron && !own {
            continue;
        }
        let bound = if is_nemotron { 0.3 } else { 0.002 };
        let sandbox = Sandbox::empty();
        let mut model = with_mtp(family, own);
        let is_table = |name: &str| name.contains(".embed_tokens.") || name.contains(".shared_head_head.");
        model.tensors.retain(|tensor| !(is_nemotron && is_table(tensor.name())));
        model.write(&sandbox.path("m.gguf")).unwrap();
        let output = Command::new(&oracle)
            .arg(sandbox.path("m.gguf"))
            .args(token_list(80).split(','))
            .output()
            .unwrap();
        assert!(output.status.success(), "{family:?}: {}", String::from_utf8_lossy(&output.stderr));
        let found = proposals(&mut load(&model, None, &[("--mtp", "on")]).unwrap(), 80, 1);
        let logits = floats(&output.stdout);
        assert_eq!(logits.len(), 80 * 267);
        for (position, (row, token)) in logits.chunks(267).zip(found).enumerate() {
            let best = row.iter().copied().fold(f32::MIN, f32::max);
            assert!(best - row[token as usize] < bound, "{family:?} {own} at {position}");
        }
    }
}

#[test]
fn the_mtp_block_is_staged_only_when_it_is_used() {
    let model = with_mtp(WITH_MTP[1], true);
    let block: u64 = model
        .tensors
        .iter()
        .filter(|tensor| tensor.name().starts_with("blk.3."))
        .map(TensorSpec::bytes)
        .sum();
    let [off, on] =
        ["off", "on"].map(|mtp| load(&model, None, &[("--mtp", mtp), ("-c", "64")]).unwrap().plan().clone());
    assert_eq!((off.unstaged.0, on.unstaged.0, off.companions.len()), (block, 0, 0));
    // Packed weights start on multiples of 256 bytes.
    assert!((on.devices[0].weights - off.devices[0].weights).0.abs_diff(block) < 4096);
    assert!(on.companions[0].total.0 > block && on.devices[0].kv > off.devices[0].kv);
}

#[test]
fn a_drafter_that_cannot_serve_is_refused_by_its_cause() {
    let model = Spec::llama().contents();
    let message = |drafter: Option<&Contents>, flags: &[(&str, &str)]| {
        load(&model, drafter, flags).err().unwrap().to_string()
    };
    let with_tokens = |tokens: Vec<String>| {
        let mut contents = Spec::llama().contents();
        contents.metadata.set("tokenizer.ggml.tokens", tokens);
        contents
    };
    let short = with_tokens(vec!["<unk>".into(); 9]);
    assert_eq!(
        message(Some(&short), &[]),
        "the draft model has another vocabulary: it has 9 tokens, and the model 267"
    );
    let renamed = with_tokens(vec!["<unk>".into(); 267]);
    assert!(message(Some(&renamed), &[]).ends_with("its token 1 is \"<unk>\", and the model's is \"<s>\""));
    assert!(
        message(Some(&Spec { architecture: "mamba", ..Spec::llama() }.contents()), &[])
            .starts_with("the draft model: ")
    );
    assert!(message(Some(&model), &[("-devd", "CUDA1")]).contains("no device \"CUDA1\" for the draft model"));
    assert_eq!(message(None, &[("--mtp", "on")]), "this file has no MTP block");
}

//! The logits of the seeded draft heads: against llama.cpp's, and however a sequence came to hold its tokens.

use std::process::Command;
use std::{env, fs};

use plimsoll_engine::{Engine, Feed, Logits};
use plimsoll_tests::{HeadPair, VOCABULARY, floats, relative_error};
use serde_json::{Map, Value};

use crate::drafting::load_from;
use crate::peer::RECORD;
use crate::sandbox::{Sandbox, token_ids, token_list};

const ROW: usize = VOCABULARY as usize;
/// The tokens of a draft, as in `oracle/heads.c`.
const DRAFTED: usize = 3;
/// More than a page, and than twice the longest window.
const TOKENS: usize = 48;
/// What the recording keeps: the first logits of each row of the drafts after so many tokens.
const RECORDED: ([usize; 2], usize) = ([5, 41], 8);

fn load(name: &str, flags: &[(&str, &str)]) -> (Sandbox, Engine) {
    let sandbox = Sandbox::empty();
    HeadPair::seeded(name).write(&sandbox.path(""));
    let engine = load_from(&sandbox, &[&[("-c", "256"), ("-t", "1")], flags].concat()).unwrap();
    (sandbox, engine)
}

/// The logits of the tokens that it can draft.
fn finite(row: &[f32]) -> Vec<f32> {
    row.iter().copied().filter(|logit| logit.is_finite()).collect()
}

/// A row for each token of the draft after `history`, of which the sequence lacks the last token.
fn draft_logits(engine: &mut Engine, name: &str, sequence: u32, history: &[u32]) -> Vec<Vec<f32>> {
    let row = |index: usize| {
        let (count, row) = if name.starts_with("dflash") { (DRAFTED, index) } else { (index + 1, 0) };
        let drafted = engine.draft(sequence, history, count).unwrap();
        assert_eq!(drafted.len(), count, "{name} after {} tokens", history.len());
        let logits = engine.draft_logits(row).unwrap();
        assert!(logits.iter().all(|&logit| logit <= logits[drafted[index] as usize]), "{name}");
        logits
    };
    (0..DRAFTED).map(row).collect()
}

/// `PLIMSOLL_ORACLE_HEADS` names `oracle/heads.c`, built. With [`RECORD`] set, it rewrites the recording.
///
/// A near tie between two tokens can change the rest of a draft, so a few rows may differ.
#[test]
fn every_head_has_llama_cpps_logits() {
    let Some(oracle) = env::var_os("PLIMSOLL_ORACLE_HEADS") else {
        return eprintln!("skipped: PLIMSOLL_ORACLE_HEADS is not set; .ci/oracle builds it");
    };
    let tokens = token_ids(TOKENS as u32);
    let mut recording = Vec::new();
    for name in HeadPair::NAMES {
        let (sandbox, mut engine) = load(name, &[]);
        let mut command = Command::new(&oracle);
        command.args([sandbox.path("m.gguf"), sandbox.path("d.gguf")]);
        let output = command.args(token_list(TOKENS as u32).split(',')).output().unwrap();
        assert!(output.status.success(), "{name}: {}", String::from_utf8_lossy(&output.stderr));
        let expected = floats(&output.stdout);
        let expected = Vec::from_iter(expected.chunks(ROW));
        assert_eq!(expected.len(), (TOKENS - 1) * DRAFTED);
        let mut errors = Vec::new();
        for (held, expected) in (1..).zip(expected.chunks(DRAFTED)) {
            engine.advance(0, &tokens[held - 1..held]).unwrap();
            for (found, expected) in draft_logits(&mut engine, name, 0, &tokens[..=held]).iter().zip(expected)
            {
                assert!(found.iter().zip(*expected).all(|(a, b)| a.is_finite() == b.is_finite()), "{name}");
                errors.push(relative_error(&finite(found), &finite(expected)));
            }
        }
        errors.sort_by(f64::total_cmp);
        let [median, most] = [50, 95].map(|percent| errors[errors.len() * percent / 100]);
        eprintln!(
            "{name}: {:.3}% at the median, {:.3}% at the 95th percentile",
            100.0 * median,
            100.0 * most
        );
        assert!(median < 0.003 && most < 0.01, "{name}: {median} and {most}");
        let rows = RECORDED.0.iter().flat_map(|held| &expected[(held - 1) * DRAFTED..][..DRAFTED]);
        let sample = Vec::from_iter(rows.flat_map(|row| finite(row).into_iter().take(RECORDED.1)));
        recording.push(format!("{name:?}: {sample:.4?}"));
    }
    if env::var_os(RECORD).is_some() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/end_to_end/recorded/draft-heads.json");
        fs::write(path, format!("{{\n{}\n}}\n", recording.join(",\n"))).unwrap();
    }
}

/// The recording is of llama.cpp 1.0. Here the text is prefilled.
#[test]
fn every_head_agrees_with_a_recording_of_llama_cpp() {
    let recording: Map<String, Value> =
        serde_json::from_str(include_str!("recorded/draft-heads.json")).unwrap();
    let tokens = token_ids(TOKENS as u32);
    for name in HeadPair::NAMES {
        let (_, mut engine) = load(name, &[("-ub", "16")]);
        let mut found = Vec::new();
        for held in RECORDED.0 {
            engine.advance(0, &tokens[engine.len(0).unwrap() as usize..held]).unwrap();
            let rows = draft_logits(&mut engine, name, 0, &tokens[..=held]);
            found.extend(rows.iter().flat_map(|row| finite(row).into_iter().take(RECORDED.1)));
        }
        let expected: Vec<f32> = serde_json::from_value(recording[name].clone()).unwrap();
        let error = relative_error(&found, &expected);
        assert!(error < 0.003, "{name}: {error}");
    }
}

#[test]
fn a_head_has_the_same_logits_beside_other_sequences_after_a_rejection_and_in_a_fork() {
    let tokens = token_ids(70);
    let other = Vec::from_iter(100..170);
    for name in HeadPair::NAMES {
        let (_, mut engine) = load(name, &[("-np", "3"), ("-ctxcp", "1"), ("-ub", "80")]);
        let mut alone = |held: usize| {
            engine.truncate(0, 0).unwrap();
            engine.advance(0, &tokens[..held]).unwrap();
            draft_logits(&mut engine, name, 0, &tokens[..=held])
        };
        let expected = [32, 45, 69].map(&mut alone);

        engine.truncate(0, 0).unwrap();
        for range in [0..1, 1..30] {
            let feeds = [(1, &other), (0, &tokens)];
            engine
                .step(&feeds.map(|(own, text)| Feed::new(own, &text[range.clone()], Logits::None)))
                .unwrap();
        }
        // Of a draft that crosses a page, two tokens are kept. A recurrent model goes back to its checkpoint.
        engine.checkpoint(0).unwrap();
        let verified = [&tokens[30..32], &[3, 4]].concat();
        engine
            .step(&[Feed::new(1, &other[30..33], Logits::Last), Feed::new(0, &verified, Logits::All)])
            .unwrap();
        let held = engine.truncate(0, 32).unwrap() as usize;
        assert!(draft_logits(&mut engine, name, 0, &tokens[..33]) == expected[0], "{name}");

        engine.advance(0, &tokens[held..45]).unwrap();
        assert_eq!(engine.fork(0, 2, 45).unwrap(), 45);
        engine.advance(0, &other[..9]).unwrap();
        assert!(draft_logits(&mut engine, name, 2, &tokens[..46]) == expected[1], "{name}");
        engine.advance(2, &tokens[45..69]).unwrap();
        assert!(draft_logits(&mut engine, name, 2, &tokens) == expected[2], "{name}");
    }
}

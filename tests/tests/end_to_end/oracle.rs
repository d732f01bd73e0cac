//! The seeded models against llama.cpp.

use std::process::Command;
use std::{env, fs};

use plimsoll_tests::{Spec, VOCABULARY, floats, relative_error};
use serde_json::{Map, Value};

use crate::sandbox::{Sandbox, token_list};

const ROW: usize = VOCABULARY as usize;
/// Several times the longest window of a seeded model.
const TOKENS: u32 = 80;
/// What the recording keeps: the first logits at a few positions.
const RECORDED: ([usize; 3], usize) = ([13, 47, 79], 12);

fn median(mut errors: Vec<f64>) -> f64 {
    errors.sort_by(f64::total_cmp);
    errors[errors.len() / 2]
}

fn sample(logits: &[f32]) -> Vec<Vec<f32>> {
    RECORDED.0.iter().map(|position| logits[position * ROW..][..RECORDED.1].to_vec()).collect()
}

/// `PLIMSOLL_ORACLE` names `oracle/logits.c`, built. `PLIMSOLL_ORACLE_RECORD` names a file for a new recording.
///
/// A tie in a router can go either way, so it is the median position that counts.
#[test]
fn every_architecture_agrees_with_llama_cpp_in_one_batch_and_token_by_token() {
    let Some(oracle) = env::var_os("PLIMSOLL_ORACLE") else {
        return eprintln!("skipped: PLIMSOLL_ORACLE is not set; .ci/oracle builds it");
    };
    let mut recording = Vec::new();
    for (name, spec) in Spec::gallery() {
        let sandbox = Sandbox::new(&spec);
        let output = Command::new(&oracle)
            .arg(sandbox.path("m.gguf"))
            .args(token_list(TOKENS).split(','))
            .output()
            .unwrap();
        assert!(output.status.success(), "{name}: {}", String::from_utf8_lossy(&output.stderr));
        let expected = floats(&output.stdout);
        for flags in ["-ub 80", "-ub 1"] {
            let found = sandbox.logits(TOKENS, flags).0;
            assert_eq!(found.len(), expected.len());
            let error = median(
                found.chunks(ROW).zip(expected.chunks(ROW)).map(|(a, b)| relative_error(a, b)).collect(),
            );
            eprintln!("{name} {flags}: {:.3}%", 100.0 * error);
            assert!(error < 0.003, "{name} {flags}: {error}");
        }
        recording.push(format!("{name:?}: {:.4?}", sample(&expected)));
    }
    if let Some(path) = env::var_os("PLIMSOLL_ORACLE_RECORD") {
        fs::write(path, format!("{{\n{}\n}}\n", recording.join(",\n"))).unwrap();
    }
}

/// The recording is of llama.cpp b9222.
#[test]
fn every_architecture_agrees_with_a_recording_of_llama_cpp() {
    let recording: Map<String, Value> = serde_json::from_str(include_str!("llama_cpp_logits.json")).unwrap();
    for (name, spec) in Spec::gallery() {
        let expected: Vec<Vec<f32>> = serde_json::from_value(recording[&name].clone()).unwrap();
        let found = sample(&Sandbox::new(&spec).logits(TOKENS, "").0);
        let error = median(found.iter().zip(&expected).map(|(a, b)| relative_error(a, b)).collect());
        assert!(error < 0.003, "{name}: {error}");
    }
}

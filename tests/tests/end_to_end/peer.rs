//! Logits against another engine's: live where it is installed, and always against a recording of it.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use plimsoll_tests::{VOCABULARY, floats, relative_error};

use crate::sandbox::Sandbox;

const ROW: usize = VOCABULARY as usize;
/// The logits that a recording keeps of each of its rows.
const RECORDED: usize = 8;

/// The variable that names `oracle/logits.c`, built against llama.cpp 1.0.
pub const LLAMA_CPP: &str = "PLIMSOLL_ORACLE";
/// The one that names `oracle/reference.py`, for transformers 5.27.
pub const TRANSFORMERS: &str = "PLIMSOLL_TRANSFORMERS";
/// The one that has recordings made anew.
pub const RECORD: &str = "PLIMSOLL_PEER_RECORD";

/// The error that `share` percent of the rows are within.
pub fn percentile(found: &[f32], expected: &[f32], share: usize) -> f64 {
    assert_eq!(found.len(), expected.len());
    let mut errors =
        Vec::from_iter(found.chunks(ROW).zip(expected.chunks(ROW)).map(|(a, b)| relative_error(a, b)));
    errors.sort_by(f64::total_cmp);
    errors[errors.len() * share / 100]
}

/// A tie in a router can go either way, so the worst tenth of the rows does not count.
pub fn error(found: &[f32], expected: &[f32]) -> f64 {
    percentile(found, expected, 90)
}

fn sample(logits: &[f32]) -> Vec<f32> {
    let rows = logits.len() / ROW;
    (1..=4).flat_map(|part| &logits[(rows * part).div_ceil(4) * ROW - ROW..][..RECORDED]).copied().collect()
}

/// `arguments` are the peer's, in the sandbox.
#[track_caller]
pub fn assert_agrees(peer: &str, name: &str, sandbox: &Sandbox, arguments: &str, found: &[f32]) {
    let recording =
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/end_to_end/recorded/{name}.json"));
    if let Some(program) = env::var_os(peer) {
        let mut command = Command::new(program);
        let output =
            command.current_dir(sandbox.path("")).args(arguments.split_whitespace()).output().unwrap();
        assert!(output.status.success(), "{name}: {}", String::from_utf8_lossy(&output.stderr));
        let expected = floats(&output.stdout);
        let error = error(found, &expected);
        eprintln!("{name}: {:.3}%", 100.0 * error);
        assert!(error < 0.003, "{name}: {error}");
        if env::var_os(RECORD).is_some() {
            fs::write(&recording, format!("{:.4?}\n", sample(&expected))).unwrap();
        }
    }
    let expected: Vec<f32> = serde_json::from_slice(&fs::read(recording).unwrap()).unwrap();
    let error = relative_error(&sample(found), &expected);
    assert!(error < 0.003, "{name}, as recorded: {error}");
}

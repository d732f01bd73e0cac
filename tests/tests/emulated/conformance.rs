//! The conformance suite, and every architecture against the CPU.

use plimsoll_conformance::Options;
use plimsoll_gguf::Encoding;
use plimsoll_tests::{Agreement, Mode};

use crate::sandbox::Sandbox;
use crate::{inside, load, small};

/// The cases that use tensor cores differently from one another.
const MATRICES: &[&str] =
    &["Attention/", "Index/heads", "Index/stride-1", "MatMul/Q4_K", "MatMul/F16", "chain/"];

fn on(cards: &str) -> bool {
    inside(|| Sandbox::emulated(&small(), cards))
}

pub fn assert_conforms(backend: &str, only: &[&str]) {
    let mut options = Options::default();
    options.complete = true;
    options.only = only.iter().map(ToString::to_string).collect();
    let report = plimsoll_conformance::run(&load(backend), &options).unwrap();
    assert!(if only.is_empty() { report.conforms() } else { report.is_clean() }, "{report}");
}

fn agreement() -> Agreement {
    let mut check = Agreement::new(&load("emulated"), &["Emulated0", "Emulated1"]);
    check.singly = 3;
    check
}

#[test]
fn warps_of_32_with_mma_conform() {
    if on("mma; mma") {
        assert_conforms("emulated", &[]);
    }
}

#[test]
fn waves_of_64_with_mfma_conform() {
    if on("mfma; mfma") {
        assert_conforms("emulated", &[]);
    }
}

#[test]
fn every_draft_head_agrees_with_the_cpu() {
    if on("mma") {
        plimsoll_tests::assert_heads_agree(&load("emulated"), "Emulated0");
    }
}

#[test]
fn every_projector_agrees_with_the_cpu() {
    if on("mma") {
        plimsoll_tests::assert_projectors_agree(&load("emulated"), "Emulated0");
    }
}

#[test]
fn warpgroups_multiply() {
    if on("mma,wgmma,multiprocessors=132") {
        assert_conforms("emulated", &["MatMul/Q4_K", "MatMul/Q8_0", "MatMul/F16", "chain/"]);
    }
}

#[test]
fn wmma_multiplies_and_attends() {
    if on("wmma") {
        assert_conforms("emulated", MATRICES);
    }
}

#[test]
fn plain_arithmetic_multiplies_and_attends() {
    if on("plain") {
        assert_conforms("emulated", MATRICES);
    }
}

#[test]
fn every_architecture_gives_the_cpus_logits() {
    if on("mma; mfma") {
        let mut check = agreement();
        check.modes = vec![Mode::Full];
        check.assert();
    }
}

#[test]
fn a_model_in_f16_agrees_in_every_placement() {
    if on("mma; mfma") {
        let mut check = agreement();
        check.only = vec!["qwen3moe-moe-extras".into()];
        check.encoding = Encoding::F16;
        check.assert();
    }
}

#[test]
#[ignore = "takes minutes; `.ci/gpu full` runs it"]
fn every_architecture_agrees_in_every_placement() {
    if on("mma,multiprocessors=132; mfma") {
        let mut check = agreement();
        check.encoding = Encoding::F16;
        check.assert();
    }
}

//! The suite passes what is right and fails what is wrong.

use plimsoll_conformance::{Options, Outcome, Report, case_names, run};

use crate::faulty;

fn check(fault: &str, only: &[&str], complete: bool) -> Report {
    let mut options = Options::default();
    options.profile = Some(fault.into());
    options.complete = complete;
    options.threads = Some(1);
    options.only = only.iter().map(ToString::to_string).collect();
    run(&faulty(), &options).unwrap()
}

#[test]
fn a_backend_that_rounds_to_f16_conforms() {
    let matmuls = ["MatMul/", "Attention/", "chain/feed", "chain/experts", "chain/model", "DeltaRule/"];
    let mut options = Options::default();
    options.only = matmuls.map(Into::into).into();
    // That one is a row op, which must keep `f32`.
    let names = case_names(&options);
    let names = names.iter().map(String::as_str).filter(|name| !name.starts_with("StreamAttention/"));
    let report = check("f16", &Vec::from_iter(names), true);
    assert!(report.is_clean(), "{report}");
}

#[test]
fn extensions_are_checked_where_present_and_may_decline() {
    for fault in ["none", "declines"] {
        let report = check(fault, &["extension/", "memory/"], true);
        assert!(report.outcomes.iter().all(|(_, outcome)| *outcome == Outcome::Passed), "{report:?}");
    }
}

#[test]
fn each_mistake_fails_the_case_that_is_about_it() {
    let mistakes = [
        ("matmul-off-by-a-hundredth", "MatMul/Q4_K/many-tokens", "output 0 (MatMul)"),
        ("one-bit-of-Q5_0-lost", "MatMul/Q5_0/one-token", "expected"),
        ("last-block-lost", "MatMul/F16/long-rows", "row 0, element 2: expected"),
        ("last-block-lost", "MatMul/IQ2_S/few-tokens", "element 36: expected"),
        ("bias-ignored", "MatMul/Q8_0/any-input", "expected"),
        ("bias-ignored", "chain/experts-Q4_0-Q4_0-F32/fused", "expected"),
        ("stride-ignored", "MatMul/Q6_K/shard-in-pieces", "expected"),
        ("slot-ignored", "ExpertMatMul/Q8_0/a-vector", "expected"),
        ("swallows-errors", "slots/choosing-no-slot", "with no error"),
        ("scores-off-by-a-hundredth", "Attention/keys-Q4_0-values-Q8_0", "(Attention)"),
        ("window-one-short", "Attention/window-45", "(Attention)"),
        ("window-one-short", "Attention/long-context-F16", "output 2"),
        ("sinks-ignored", "Attention/sinks-F32", "expected"),
        ("ahead-ignored", "Attention/ahead-by-any", "expected"),
        ("positions-ignored", "Rope/pairs-a-position", "expected"),
        ("page-table-ignored", "Attention/ragged", "expected"),
        ("cache-offset-ignored", "Attention/one-sequence", "before the start of cache 0"),
        ("state-by-place-in-the-step", "ShortConv/4-taps", "expected"),
        ("never-restarts", "DeltaRule/restarts", "got NaN"),
        ("epsilon-ignored", "RmsNorm/gains-F32", "expected"),
        ("rope-always-in-pairs", "Rope/neox-far", "expected"),
        ("gelu-as-silu", "Gate/Gelu-one", "expected"),
        ("groups-ignored", "Route/sigmoid-normalized", "expected expert"),
        ("sum-in-reverse", "Sum/in-order", "expected"),
        ("outputs-sorted", "Pick/", "expected"),
        ("first-program-only", "programs/a-model", "as if never written"),
        ("writes-past-an-output", "Add/", "0 bytes past the end of value 2 (Add)"),
        ("writes-past-the-scratch", "Add/", "100 bytes past the end of the scratch"),
        ("writes-to-an-input", "Add/", "value 0 (Input), which it may only read"),
        ("writes-to-a-weight", "MatMul/bias-F32", "weight 0, which it may only read"),
        ("expects-clear-scratch", "Add/", "got NaN"),
        ("leaks", "memory/a-model", "24 more steps took 2400000 bytes"),
        ("rounds-buffers-up", "memory/a-buffer", "took 67108864"),
        ("copies-whole-words", "extension/copy", "byte 5001"),
        ("copies-whole-words", "extension/peer-copy", "byte 5001"),
        ("argmax-misses-the-last", "extension/argmax", "expected Argmax"),
        ("argmax-ignores-NaN", "extension/argmax", "finite: false"),
    ];
    let missed = mistakes.into_iter().filter_map(|(fault, case, words)| {
        let report = check(fault, &[case], false);
        let caught = report.failures().next().is_some_and(|(_, why)| why.contains(words));
        (!caught || report.is_clean()).then(|| format!("{fault}: {report}"))
    });
    let missed: Vec<String> = missed.collect();
    assert!(missed.is_empty(), "{}", missed.join("\n"));
}

#[test]
fn what_is_unsupported_is_left_to_the_cpu_unless_it_must_be_complete() {
    let cases = ["Pick/", "Sum/"];
    let report = check("without-Pick", &cases, false);
    assert_eq!(report.outcomes[1].1, Outcome::LeftToCpu("it has no Pick".into()));
    assert!(report.is_clean() && !check("without-Pick", &cases, true).is_clean());
}

#[test]
fn a_filtered_run_or_one_that_runs_no_op_is_no_pass() {
    let filtered = check("none", &["Sum/"], false);
    assert!(filtered.is_clean() && !filtered.conforms() && filtered.to_string().contains("no verdict"));
    assert!(!check("none", &["no such case"], false).is_clean());
    let idle = check("supports-nothing", &[], false);
    assert!(!idle.conforms() && idle.to_string().ends_with("it ran no op"), "{idle}");
}

#[test]
fn each_case_has_a_name_of_its_own() {
    let names = case_names(&Options::default());
    assert_eq!(names.iter().collect::<std::collections::HashSet<_>>().len(), names.len());
}

//! The check of whole models, on simulated GPUs. The plugins read their environment, so each test runs itself
//! again with one.

use std::env;
use std::process::Command;

use plimsoll_backend_api::host::Plugin;
use plimsoll_tests::{Agreement, Mode};

/// The plugin, once `variable` is set. Until then, it runs the test `name` with it set and returns `None`.
fn with(name: &str, backend: &str, (variable, value): (&str, &str)) -> Option<Plugin> {
    let program = env::current_exe().unwrap();
    if env::var(variable).as_deref() == Ok(value) {
        return Some(
            Plugin::load(&program.with_file_name(format!("libplimsoll_backend_{backend}.so"))).unwrap(),
        );
    }
    let test =
        Command::new(program).args(["--exact", &format!("agreement::{name}")]).env(variable, value).output();
    let report = String::from_utf8(test.unwrap().stdout).unwrap();
    assert!(report.contains("ok. 1 passed"), "{report}");
    None
}

#[test]
fn each_mode_agrees() {
    let Some(plugin) = with("each_mode_agrees", "simulated", ("PLIMSOLL_SIMULATED", "64M; 64M")) else {
        return;
    };
    let mut check = Agreement::new(&plugin, &["Sim0", "Sim1"]);
    check.only = ["granitemoe-moe-extras", "qwen35-extras"].map(Into::into).into();
    assert_eq!(check.findings().map(|finding| finding.outcome.unwrap()).count(), 9);
}

#[test]
fn an_op_on_the_cpu_is_a_failure() {
    let gpus = ("PLIMSOLL_SIMULATED", "64M,without=Rope");
    let Some(plugin) = with("an_op_on_the_cpu_is_a_failure", "simulated", gpus) else { return };
    let mut check = Agreement::new(&plugin, &["Sim0"]);
    (check.only, check.modes) = (vec!["llama-extras".into()], vec![Mode::Full]);
    assert_eq!(check.findings().next().unwrap().outcome.unwrap_err(), "it leaves Rope to the CPU");
    check.allow_cpu_ops = true;
    check.assert();
}

#[test]
fn wrong_logits_are_a_failure() {
    let fault = ("PLIMSOLL_FAULT", "rope-always-in-pairs");
    let Some(plugin) = with("wrong_logits_are_a_failure", "faulty", fault) else { return };
    let mut check = Agreement::new(&plugin, &["Faulty0"]);
    check.only = vec!["qwen3-extras".into()];
    let errors: Vec<String> = check.findings().map(|finding| finding.outcome.unwrap_err()).collect();
    assert!(
        errors.len() == 2 && errors.iter().all(|error| error.contains("the logits are off")),
        "{errors:?}"
    );
}

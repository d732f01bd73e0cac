//! Backends as plugin files.

use std::fs;
use std::os::unix::fs::symlink;

use plimsoll_tests::Spec;
use serde_json::Value;

use crate::sandbox::{Sandbox, plugin_file};

#[test]
fn the_plugin_file_wins_over_the_built_in_and_computes_the_same() {
    let sandbox = Sandbox::new(&Spec::granite());
    assert_eq!(sandbox.json("devices")["plugins"][0]["path"], Value::Null);
    let (expected, built_in) = sandbox.logits(9, "");

    // Only versioned names, as a distribution ships them, and two of them for one file.
    let installed = sandbox.path("plugins/libplimsoll_backend_cpu.so.0");
    symlink(plugin_file("cpu"), &installed).unwrap();
    symlink(&installed, sandbox.path("plugins/libplimsoll_backend_cpu.so.0.1.0")).unwrap();
    let found = sandbox.json("devices");
    assert_eq!(
        (found["plugins"].as_array().unwrap().len(), found["skipped"].as_array().unwrap().len()),
        (1, 0)
    );
    assert_eq!(found["plugins"][0]["path"], installed.to_str().unwrap());
    let (logits, plan) = sandbox.logits(9, "");
    assert!(logits == expected && plan["devices"][0]["total"] == built_in["devices"][0]["total"]);
}

#[test]
fn a_broken_file_is_skipped_with_its_reason_and_the_rest_keep_working() {
    let mut sandbox = Sandbox::new(&Spec::llama());
    let path = |name: &str| sandbox.path(format!("plugins/libplimsoll_backend_{name}.so"));
    let whole = fs::read(plugin_file("cpu")).unwrap();
    fs::write(path("a"), "not a library").unwrap();
    fs::write(path("b"), &whole[..20_000]).unwrap();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    symlink(maps.split_whitespace().find(|word| word.contains("/libgcc_s")).unwrap(), path("c")).unwrap();

    let found = sandbox.gpus("").json("devices");
    let reasons: Vec<&str> =
        found["skipped"].as_array().unwrap().iter().map(|file| file["reason"].as_str().unwrap()).collect();
    assert!(reasons[0].starts_with("not a loadable library"), "{reasons:?}");
    assert_eq!(reasons[1..], ["the library is truncated", "this library is not a plimsoll backend"]);
    assert_eq!(found["plugins"][0]["note"], "set PLIMSOLL_SIMULATED to have GPUs");
    assert_eq!(found["devices"][0]["id"], "CPU");
    sandbox.logits(2, "");
}

#[test]
fn the_current_folder_is_never_searched() {
    let mut sandbox = Sandbox::empty();
    symlink(plugin_file("simulated"), sandbox.path("libplimsoll_backend_simulated.so")).unwrap();
    for list in ["", ":"] {
        assert_eq!(
            sandbox.set("PLIMSOLL_PLUGIN_PATH", list).json("devices")["plugins"].as_array().unwrap().len(),
            1
        );
    }
}

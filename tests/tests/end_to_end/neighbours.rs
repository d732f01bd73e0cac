//! A model among its projectors, draft heads and MTP blocks, in a repository or a folder.

use std::fs;

use plimsoll_gguf::{Encoding, TensorSpec};
use plimsoll_tests::Spec;

use crate::hub::online;
use crate::sandbox::Sandbox;

/// The names say nothing of what the files are, and the only model comes last.
fn files(sandbox: &Sandbox) -> Vec<(&'static str, Vec<u8>)> {
    let model = Spec { architecture: "qwen3", blocks: 1, ..Spec::llama() }.contents();
    let with = |key: &str, value: &str| {
        let mut other = model.clone();
        other.metadata.set(key, value);
        other
    };
    let mut mtp = model.clone();
    mtp.tensors = vec![TensorSpec::new("blk.1.nextn.eh_proj.weight", &[512, 512], Encoding::F32).unwrap()];
    let all = [
        ("a-Q8_0.gguf", with("general.architecture", "eagle3")),
        ("b-Q8_0.gguf", with("general.architecture", "clip")),
        ("c-Q4_K_M.gguf", with("general.type", "adapter")),
        ("d-Q4_K_M.gguf", mtp),
        ("m-Q4_K_M.gguf", model.clone()),
    ];
    let written = all.map(|(name, contents)| {
        contents.write(&sandbox.path("next")).unwrap();
        (name, fs::read(sandbox.path("next")).unwrap())
    });
    written.into()
}

#[test]
fn a_repository_gives_its_model_online_and_offline() {
    let (hub, mut sandbox) = online();
    let files = files(&sandbox);
    hub.publish("some/repo", files.clone());
    hub.publish("some/heads", files[..2].to_vec());
    let expected = sandbox.json("inspect next");
    for name in ["some/repo", "some/repo:q4_k_m"] {
        assert_eq!(sandbox.json(&format!("inspect {name}")), expected);
    }
    assert_eq!(sandbox.json("plan some/repo --all-quants")["quants"].as_array().unwrap().len(), 1);
    sandbox.run("plan some/repo:Q8_0").fails(4, "has no Q8_0");
    sandbox.run("plan some/repo:a-Q8_0.gguf").fails(4, "a draft head");
    sandbox.run("plan some/repo:d-Q4_K_M.gguf").fails(4, "only the MTP block");
    sandbox.run("plan some/heads").fails(4, "has no model");

    let run = "run some/repo a -n 4 --temp 0";
    let answer = sandbox.json(run);
    assert_eq!(sandbox.set("HF_HUB_OFFLINE", "1").json(run)["tokens"], answer["tokens"]);
}

#[test]
fn a_folder_gives_its_only_model_or_names_its_models() {
    let sandbox = Sandbox::empty();
    fs::create_dir(sandbox.path("folder")).unwrap();
    for (name, bytes) in files(&sandbox) {
        sandbox.run("plan folder").fails(4, "folder");
        fs::write(sandbox.path("folder").join(name), bytes).unwrap();
    }
    assert_eq!(sandbox.json("inspect folder"), sandbox.json("inspect next"));
    fs::copy(sandbox.path("next"), sandbox.path("folder/n.gguf")).unwrap();
    sandbox.run("plan folder").fails(4, "such as m-Q4_K_M.gguf or n.gguf");
}

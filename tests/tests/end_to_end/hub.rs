//! Models named by repository, by URL or by folder, against a hub on this machine.

use std::fs;

use plimsoll_gguf::Encoding;
use plimsoll_hub::mock::{Fault, MockHub};
use plimsoll_tests::{Spec, encode, noise};
use serde_json::{Map, json};

use crate::sandbox::{Outcome, Sandbox, assert_allocates_its_plan};

/// A one-layer Llama of 8 MB as transformers saves it.
fn checkpoint(seed: u64) -> Vec<(&'static str, Vec<u8>)> {
    let (mut header, mut data, mut rng) = (Map::new(), Vec::new(), fastrand::Rng::with_seed(seed));
    let mut tensors = vec![("embed_tokens".to_owned(), vec![4, 64]), ("norm".into(), vec![64])];
    let layer = [
        ("input_layernorm", &[64][..]),
        ("post_attention_layernorm", &[64]),
        ("mlp.down_proj", &[64, 10240]),
    ];
    tensors.extend(layer.map(|(name, shape)| (format!("layers.0.{name}"), shape.to_vec())));
    tensors.extend(["gate", "up"].map(|name| (format!("layers.0.mlp.{name}_proj"), vec![10240, 64])));
    tensors
        .extend(["q", "k", "v", "o"].map(|name| (format!("layers.0.self_attn.{name}_proj"), vec![64, 64])));
    for (name, shape) in tensors {
        let start = data.len();
        data.extend(encode(Encoding::F32, &noise(&mut rng, shape.iter().product(), 0.3)));
        header.insert(
            format!("model.{name}.weight"),
            json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]}),
        );
    }
    let header = serde_json::to_vec(&header).unwrap();
    let config = json!({
        "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 10240,
        "num_attention_heads": 2, "vocab_size": 4, "tie_word_embeddings": true, "max_position_embeddings": 64,
    });
    let tokenizer = json!({
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "use_regex": true},
        "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2, "Ġ": 3}, "merges": ["a b"]},
    });
    vec![
        ("config.json", config.to_string().into()),
        ("tokenizer.json", tokenizer.to_string().into()),
        ("model.safetensors", [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()),
    ]
}

fn online() -> (MockHub, Sandbox) {
    let (hub, mut sandbox) = (MockHub::start().unwrap(), Sandbox::empty());
    sandbox.set("HF_ENDPOINT", &hub.endpoint()).set("HF_HUB_OFFLINE", "0");
    (hub, sandbox)
}

/// Two quants, one of them in shards of 5 MB.
fn publish_quants(hub: &MockHub, sandbox: &Sandbox) {
    let spec = Spec { blocks: 2, hidden: 6144, ..Spec::llama() };
    let mut files = Spec { encoding: Encoding::F16, ..spec.clone() }.contents().shards("m-F16".as_ref(), 3);
    files.push(("m-Q8_0.gguf".into(), Spec { encoding: Encoding::Q8_0, ..spec }.contents()));
    let written = files.iter().map(|(name, contents)| {
        contents.write(&sandbox.path("next")).unwrap();
        (name.to_str().unwrap(), fs::read(sandbox.path("next")).unwrap())
    });
    hub.publish("some/quants", written);
}

fn sent(hub: &MockHub) -> u64 {
    hub.requests().iter().map(|request| request.sent as u64).sum()
}

fn converted(sandbox: &Sandbox) -> usize {
    fs::read_dir(sandbox.path("home/models")).map_or(0, Iterator::count)
}

#[test]
fn safetensors_are_downloaded_converted_and_then_work_offline() {
    let (hub, sandbox) = online();
    hub.publish("some/model", checkpoint(1));
    let planned = sandbox.json("plan some/model -c 64");
    sandbox.run("run some/model -p ab --budget CPU=1M").fails(3, "CPU needs");
    assert!(sent(&hub) < 3 << 20 && converted(&sandbox) == 0, "{}", sent(&hub));

    let command = "run some/model -p ab -n 4 --temp 0 -c 64 --json";
    let first = sandbox.run(command).succeeds();
    assert!(
        first.stderr.contains("downloading some/model") && first.stderr.contains("converting to Q8_0"),
        "{first:?}"
    );
    assert_allocates_its_plan(&first.json());
    assert_eq!(first.json()["allocated"][0]["total"], planned["devices"][0]["total"]);

    hub.inject("/", 1000, Fault::Status(503));
    let again = sandbox.run(command).succeeds();
    assert!(again.json()["tokens"] == first.json()["tokens"] && !again.stderr.contains("ing "), "{again:?}");
    assert!(sandbox.json("inspect -hf some/model:q4_0")["bytes_by_encoding"]["Q4_0"].is_u64());
    sandbox.run("run some/model:IQ1_S -p a").fails(4, "the choices are F32");
}

#[test]
fn a_folder_is_converted_once_and_again_when_it_changes() {
    let sandbox = Sandbox::empty();
    fs::create_dir_all(sandbox.path("some/model")).unwrap();
    let save = |seed| {
        checkpoint(seed)
            .into_iter()
            .for_each(|(name, bytes)| fs::write(sandbox.path("some/model").join(name), bytes).unwrap())
    };
    let score = || sandbox.run("score some/model --tokens 0,1,2 --json").succeeds();
    save(1);
    assert_eq!(
        Outcome::of(&mut sandbox.command("tokenize some/model --json"), "ab a").json(),
        json!({"tokens": [2, 3, 0]})
    );
    assert_eq!(sandbox.json("plan some/model --all-quants")["quants"].as_array().unwrap().len(), 8);
    assert_eq!(converted(&sandbox), 0);
    let first = score();
    assert!(first.stderr.contains("converting") && !score().stderr.contains("converting"));
    save(2);
    assert_ne!(score().json()["perplexity"], first.json()["perplexity"]);
    assert_eq!(converted(&sandbox), 1);
}

#[test]
fn quants_are_planned_from_their_headers_alone() {
    let (hub, sandbox) = online();
    publish_quants(&hub, &sandbox);
    let remote = sandbox.json("plan some/quants:f16");
    assert!(sent(&hub) < 3 << 20, "{}", sent(&hub));
    let url = format!("{}/some/quants/resolve/main/m-F16-00002-of-00003.gguf", hub.endpoint());
    assert_eq!(sandbox.json(&format!("inspect {url}"))["shards"], 3);
    sandbox.run(&format!("run {url} -p a")).fails(2, "download the file");
    sandbox.run(&format!("plan {}", url.replace("m-F16", "absent"))).fails(4, "absent");
    insta::assert_snapshot!(
        "quants",
        sandbox.run("plan some/quants --all-quants --ram 72M -ub 8").succeeds().stdout
    );
    assert!(
        !sandbox
            .path("hf/hub/models--some--quants/blobs")
            .read_dir()
            .is_ok_and(|mut blobs| blobs.next().is_some())
    );

    let result = sandbox.json("run some/quants:F16 -p a -n 1 -c 512");
    assert_eq!(result["allocated"][0]["total"], remote["devices"][0]["total"]);
}

#[test]
fn a_failed_download_leaves_nothing_that_looks_finished() {
    let (hub, mut sandbox) = online();
    publish_quants(&hub, &sandbox);
    sandbox.run("run some/absent -p a").fails(4, "some/absent");
    hub.inject("/cdn/", 1000, Fault::Corrupt);
    sandbox.run("convert some/quants -o out.gguf").fails(1, "m-Q8_0.gguf");
    sandbox.set("HF_HUB_OFFLINE", "1").run("run some/quants -p a").fails(1, "is not in the cache");
    hub.heal();
    sandbox.set("HF_HUB_OFFLINE", "0").json("run some/quants -p a -n 1");
}

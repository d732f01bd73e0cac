//! Draft models and prompt lookup, from the command line and through the server.

use std::fs;

use plimsoll_hub::mock::MockHub;
use plimsoll_tests::Spec;
use rustix::process::Signal;
use serde_json::json;

use crate::sandbox::{Sandbox, assert_allocates_its_plan, bytes};
use crate::server::{Server, assert_agree, merged, signal};

#[test]
fn draft_tokens_change_the_steps_and_not_the_text() {
    for architecture in ["llama", "qwen35"] {
        let sandbox = Sandbox::new(&Spec { architecture, ..Spec::llama() });
        let server = Server::start(&sandbox, "m.gguf -c 128 --no-prompt-lookup");
        // The last fills the context, and so the pool beside the caches of the others.
        let requests = [
            json!({ "max_tokens": 41 }),
            json!({ "max_tokens": 60, "prompt": "b", "logit_bias": { "262": 8, "263": 8 } }),
            json!({ "max_tokens": 20, "prompt": ["a", "b a"] }),
            json!({ "max_tokens": -1, "prompt": "é" }),
        ];
        let answers = || requests.clone().map(|request| server.complete(request)["choices"][0].clone());
        let expected = answers();
        let worker = server.worker();
        for proposer in
            [json!({ "prompt_lookup": true }), json!({ "draft_model": "m.gguf", "prompt_lookup": true })]
        {
            let kept = server.metric("vllm:spec_decode_num_accepted_tokens_total");
            server.load(proposer.clone()).is("adjusted");
            server.load(proposer).is("unchanged");
            answers().iter().zip(&expected).for_each(|(found, expected)| assert_agree(found, expected));
            assert!(server.metric("vllm:spec_decode_num_accepted_tokens_total") > kept, "{architecture}");
        }
        signal(worker, Signal::KILL);
        assert_ne!(server.complete(json!({ "max_tokens": 40 }))["timings"]["draft_n_accepted"], 0);
        assert_allocates_its_plan(&server.model());
    }
}

#[test]
fn a_draft_model_is_judged_from_its_header_and_fetched_with_its_model() {
    let hub = MockHub::start().unwrap();
    let mut sandbox = Sandbox::new(&Spec::llama());
    for repo in ["some/draft", "other/draft"] {
        hub.publish(repo, [("d-Q8_0.gguf", fs::read(sandbox.path("m.gguf")).unwrap())]);
    }
    sandbox.set("HF_ENDPOINT", &hub.endpoint()).set("HF_HUB_OFFLINE", "0");
    assert!(
        sandbox.run("plan m.gguf -md some/draft").succeeds().stdout.contains("of the draft model on CPU")
    );
    sandbox.run("run m.gguf -p a -md some/draft --budget CPU=4M").fails(3, "CPU needs");
    assert!(!sandbox.path("hf/hub/models--some--draft/blobs").exists());
    sandbox.run("run m.gguf -p a -md absent.gguf").fails(4, "the draft model: ");
    sandbox.run("run m.gguf -p a --mtp").fails(2, "MTP");

    let [plain, drafted] = ["--no-prompt-lookup", "-md some/draft"]
        .map(|flags| sandbox.json(&format!("run m.gguf -p a -n 40 --temp 0 {flags}")));
    assert_eq!(
        (&drafted["tokens"], &plain["draft"]),
        (&plain["tokens"], &json!({ "proposed": 0, "accepted": 0 }))
    );
    assert_ne!(drafted["draft"]["accepted"], 0);
    assert_allocates_its_plan(&drafted);

    let server = Server::start(&sandbox, "m.gguf -md some/draft");
    assert_eq!(server.model()["plan"]["companions"][0]["kind"], "draft_model");
    server.load(json!({ "draft_model": "other/draft" })).is("adjusted");
    let budget =
        json!({ "budgets": { "CPU": bytes(&server.model()["plan"], 0, "total") * 2 / 3 }, "context": 512 });
    let refusal = server.load(budget.clone()).fails(409, "CPU needs")["plan"]["refusal"].clone();
    let without =
        refusal["remedies"].as_array().unwrap().iter().find(|remedy| remedy["args"][0] == "--no-draft");
    assert_eq!(
        server.load(merged(budget, without.unwrap()["fields"].clone())).is("adjusted")["companions"],
        json!([])
    );
    server.load(json!({ "draft_model": "absent.gguf" })).fails(404, "draft_model: absent.gguf");
    server.load(json!({ "draft_model": "some/draft", "mtp": true })).fails(400, "mtp: ");
    server.load(json!({ "draft_model": "", "mtp": true })).fails(400, "mtp: ");
}

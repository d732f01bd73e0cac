//! The flags that change a model's metadata.

use std::fs;

use plimsoll_tests::{Spec, relative_error};
use serde_json::json;

use crate::sandbox::Sandbox;
use crate::unread::{logits, seeded, with_keys};

#[test]
fn a_flag_gives_the_logits_of_a_file_that_says_the_same() {
    const YARN: &str =
        "rope.scaling.type=yarn rope.scaling.factor=4.0 rope.scaling.original_context_length=64";
    const AS_FLAGS: &str = "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 64";
    for (model, flags, keys) in [
        ("llama", "--rope-freq-base 40".into(), "rope.freq_base=40.0".into()),
        ("llama", "--rope-scale 4".into(), "rope.scaling.factor=4.0".into()),
        ("llama", "--rope-scale 9 --rope-freq-scale 0.25".into(), "rope.scaling.factor=4.0".into()),
        ("qwen3", AS_FLAGS.into(), YARN.into()),
        ("qwen3", format!("{AS_FLAGS} --yarn-ext-factor 0"), "rope.scaling.factor=4.0".into()),
        (
            "qwen3",
            format!("{AS_FLAGS} --yarn-beta-fast 2 --yarn-beta-slow 0.1 --yarn-attn-factor 1.5"),
            format!("{YARN} rope.scaling.yarn_beta_fast=2.0 rope.scaling.yarn_beta_slow=0.1 rope.scaling.attn_factor=1.5"),
        ),
        ("qwen3-extras", "--rope-scaling none".into(), "rope.scaling.type=- rope.scaling.factor=-".into()),
        ("phi3-extras", "--yarn-attn-factor 2".into(), "rope.scaling.attn_factor=2.4".into()),
        ("llama-moe", "--override-kv llama.expert_used_count=int:3".into(), "expert_used_count=3".into()),
        (
            "granite",
            "--override-kv granite.logit_scale=float:9 --override-kv granite.logit_scale=none,granite.rope.scaling.finetuned=bool:false".into(),
            "logit_scale=- rope.scaling.finetuned=false".into(),
        ),
    ] as [(&str, String, String); 10]
    {
        let spec = seeded(model);
        let found = logits(&spec.contents(), &flags);
        assert!(relative_error(&found, &logits(&with_keys(&spec, &keys), "")) < 1e-5, "{flags}");
        assert!(relative_error(&found, &logits(&spec.contents(), "")) > 1e-3, "{flags}");
    }
}

#[test]
fn llama_cpps_defaults_leave_the_model_as_it_is() {
    let contents = seeded("mistral3-extras").contents();
    let flags = "--rope-freq-base 0 --rope-freq-scale 0 --yarn-orig-ctx 0 --yarn-ext-factor -1 --yarn-attn-factor -1 \
        --yarn-beta-fast -1 --yarn-beta-slow -1";
    assert!(logits(&contents, flags) == logits(&contents, ""));
}

#[test]
fn overrides_reach_the_plan_and_the_tokenizer() {
    let mut sandbox = Sandbox::new(&Spec::llama());
    assert_eq!(sandbox.json("plan m.gguf --override-kv llama.context_length=int:2048")["context"], 2048);
    sandbox.json("bench m.gguf -p 600 -n 0 -r 1 --override-kv llama.context_length=int:2048");
    let flags =
        "--override-kv tokenizer.ggml.add_bos_token=bool:false,tokenizer.ggml.add_space_prefix=bool:false";
    assert_eq!(sandbox.json(&format!("run m.gguf --raw -p a -n 1 {flags}"))["prompt_tokens"], json!([262]));

    let notes =
        sandbox.json("plan m.gguf --override-kv qwen3.context_length=int:64,general.name=str:a,b")["notes"]
            .clone();
    assert_eq!(
        notes,
        json!(["--override-kv changes nothing for \"qwen3.context_length\": this model has no such key"])
    );
    sandbox.run("run m.gguf -p a --override-kv llama.contxt_length=int:64").fails(4, "llama.contxt_length");

    sandbox.set("LLAMA_ARG_ROPE_SCALING_TYPE", "yarn").set("PLIMSOLL_ROPE_SCALE", "2.5");
    let emitted =
        sandbox.run("plan m.gguf --emit llama.cpp --override-kv general.name=str:x").succeeds().stdout;
    assert!(
        emitted.contains("general.name=str:x") && emitted.ends_with("--rope-scaling yarn --rope-scale 2.5\n"),
        "{emitted}"
    );
}

#[test]
fn a_wrong_value_is_named_before_any_model_is_read() {
    let sandbox = Sandbox::empty();
    for (flags, words) in [
        ("--override-kv llama.block_count", "expected KEY=TYPE:VALUE"),
        ("--override-kv a=u32:1", "expected KEY=TYPE:VALUE"),
        ("--override-kv a=int:1,b", "cannot be \"b\""),
        ("--override-kv a=int:1.5", "expected a whole number"),
        ("--override-kv a=float:nan", "expected a finite number"),
        ("--override-kv a=bool:1", "expected true or false"),
        ("--override-kv =int:1", "expected a key"),
        ("--rope-scale -2", "--rope-scale cannot be"),
        ("--rope-freq-base inf", "--rope-freq-base cannot be"),
        ("--rope-scaling ntk", "none, linear, yarn"),
        ("--yarn-ext-factor 2", "from 0 to 1"),
        ("--chat-template-file absent.jinja", "absent.jinja"),
    ] {
        for command in ["run m.gguf -p a", "plan m.gguf", "serve"] {
            sandbox.run(&format!("{command} {flags}")).fails(2, words);
        }
    }
}

#[test]
fn a_template_file_lays_the_prompt_out_however_it_was_saved() {
    let sandbox = Sandbox::new(&Spec::llama());
    let text = "<|user|>b\n{{ messages[0].content }}\n<|assistant|>";
    fs::write(sandbox.path("prompt"), "<|user|>b\na\n<|assistant|>").unwrap();
    let expected = sandbox.json("run m.gguf --raw -f prompt -n 1")["prompt_tokens"].clone();
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for bytes in [
        text.into(),
        windows.clone().into_bytes(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ] {
        fs::write(sandbox.path("t.jinja"), bytes).unwrap();
        assert_eq!(
            sandbox.json("run m.gguf -p a -n 1 --chat-template-file t.jinja")["prompt_tokens"],
            expected
        );
    }
    for (text, words) in [
        ("", "has no Jinja in it"),
        ("{\n  \"chat_template\": \"{{ messages }}\"\n}", "is JSON"),
        ("{{ if .System }}{{ .System }}{{ end }}", "is a Go template"),
        ("{% for %}", "--chat-template-file"),
    ] {
        fs::write(sandbox.path("t.jinja"), text).unwrap();
        sandbox.run("run m.gguf -p a --chat-template-file t.jinja").fails(2, words);
    }
}

//! Both plugins with no driver at all.

use plimsoll_gguf::Encoding;
use plimsoll_tests::Spec;
use serde_json::{Value, json};

use crate::sandbox::{Sandbox, bytes};
use crate::small;

fn without_cards(spec: &Spec) -> Sandbox {
    let mut sandbox = Sandbox::new(spec);
    sandbox.install("cuda").install("hip");
    sandbox
}

pub fn note(devices: &Value, backend: &str) -> String {
    let plugin =
        devices["plugins"].as_array().unwrap().iter().find(|plugin| plugin["name"] == backend).unwrap();
    plugin["note"].as_str().unwrap_or_default().into()
}

#[test]
fn every_architecture_is_planned_exactly_with_nothing_left_to_the_cpu() {
    let sandbox = without_cards(&small());
    for (name, spec) in Spec::gallery() {
        let layers = spec.blocks + 1;
        Spec { encoding: Encoding::Q8_0, ..spec }.contents().write_sparse(&sandbox.path("m.gguf")).unwrap();
        for card in ["cuda:24G", "hip:24G"] {
            let plan = sandbox.json(&format!("plan m.gguf --gpu {card} --ram 64G -ctk q8_0 -ctv q4_0"));
            let found = (&plan["basis"], &plan["cpu_ops"], &plan["gpu_layers"]);
            assert_eq!(found, (&json!("exact"), &json!([]), &json!(layers)), "{name} on {card}");
        }
    }
}

#[test]
fn a_plan_for_an_absent_card_is_what_that_card_allocates() {
    let spec = Spec { experts: 4, ..small() };
    let Some(with_card) = Sandbox::cuda(&spec, "mma") else { return };
    let flags = "-c 256 -ub 64";
    let ran = with_card.json(&format!("run m.gguf --raw -p a -n 2 {flags}"));
    let plan = without_cards(&spec).json(&format!("plan m.gguf --gpu cuda:24G --ram 64G {flags}"));
    assert_eq!(ran["allocated"][1], json!({"id": "CUDA0", "total": bytes(&plan, 1, "total")}));
    assert!(bytes(&plan, 1, "total").is_multiple_of(2 << 20));
}

#[test]
fn devices_says_what_to_install() {
    let devices = without_cards(&small()).json("devices");
    let has =
        |backend: &str| devices["devices"].as_array().unwrap().iter().any(|card| card["backend"] == backend);
    let says =
        |backend: &str, texts: [&str; 2]| texts.iter().any(|text| note(&devices, backend).contains(text));
    assert!(has("cuda") || says("cuda", ["install NVIDIA's driver", "finds no card"]), "{devices}");
    assert!(has("hip") || says("hip", ["--features rocm", "finds no card"]), "{devices}");
}

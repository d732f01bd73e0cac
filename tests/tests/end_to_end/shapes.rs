//! Real models' dimensions and metadata, in files with no weights.

use plimsoll_tests::{Mix, Shape};
use serde_json::json;

use crate::sandbox::Sandbox;

/// The GPUs are absent, and large enough for any of them.
#[test]
fn every_real_shape_is_planned_exactly_with_no_op_left_to_the_cpu() {
    let mut sandbox = Sandbox::empty();
    sandbox.install("cuda").install("vulkan");
    let mut failures = Vec::new();
    for shape in Shape::all() {
        shape.whole(Mix::Q4_K_M).write_sparse(&sandbox.path("m.gguf")).unwrap();
        for machine in Shape::MACHINES {
            let plan = sandbox.json(&format!("plan m.gguf {machine}"));
            let is_all_on_the_gpu =
                plan["devices"][1].is_null() || plan["gpu_layers"].as_u64() > Some(shape.layers().into());
            if plan["basis"] != "exact" || plan["cpu_ops"] != json!([]) || !is_all_on_the_gpu {
                let fields = ["basis", "cpu_ops", "gpu_layers"].map(|field| plan[field].to_string());
                failures.push(format!("{} with {machine}: {}", shape.name, fields.join(" ")));
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

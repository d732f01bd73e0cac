//! The estimator and the exact path each read a header for themselves, and must agree on every architecture.

use std::collections::HashMap;

use plimsoll_backend_api::PAGE_TOKENS;
use plimsoll_engine::{Bytes, CacheShape, Device, Gguf, ModelInfo, Task};
use plimsoll_placement::{CacheCost, Charge, Request, Role};
use plimsoll_tests::Spec;

use crate::library::{host, settings_of};
use crate::sandbox::Sandbox;

const CONTEXT: u32 = 384;

/// Every seeded model of each row of the table of architectures. A row that has none fails.
fn seeded_models() -> Vec<(String, Spec)> {
    let diffusion = ["llada", "llada-moe", "dream", "rnd1", "diffusion-gemma"];
    let diffusion = diffusion.map(|name| (name.to_owned(), Spec::diffusion(name)));
    let respelled = ("glm5next".into(), Spec { architecture: "glm5next", ..Spec::mixtral() });
    let all =
        [vec![respelled], Spec::gallery(), Spec::vision_gallery(), Spec::encoder_gallery(), diffusion.into()]
            .concat();
    for architecture in plimsoll_model::architectures() {
        assert!(
            all.iter().any(|(_, spec)| spec.architecture == architecture),
            "no model is a {architecture}"
        );
    }
    all
}

/// In f16, the default type of the KV cache.
fn cost(shape: &CacheShape, request: &Request) -> CacheCost {
    match *shape {
        CacheShape::Kv { heads, head_size, window } => CacheCost::new(
            Bytes((2 * heads * head_size * PAGE_TOKENS).into()),
            request.pages(PAGE_TOKENS, window),
        ),
        CacheShape::Compressed { head_size, stride } => CacheCost::new(
            Bytes((2 * head_size * PAGE_TOKENS.div_ceil(stride)).into()),
            request.pages(PAGE_TOKENS, None),
        ),
        CacheShape::Recurrent { values } => CacheCost::new(Bytes((4 * values).into()), request.states()),
        _ => panic!("{shape:?} is not priced here"),
    }
}

#[test]
fn the_estimator_agrees_with_the_exact_path_on_every_architecture() {
    let settings = settings_of(&format!("-c {CONTEXT} -ub 32 -np 2"));
    let machine = [Device::host(Bytes::gib(64))];
    let request = settings.resolve(&machine).unwrap();
    for (name, spec) in seeded_models() {
        let sandbox = Sandbox::empty();
        spec.contents().write_sparse(&sandbox.path("m.gguf")).unwrap();
        let file = Gguf::open(sandbox.path("m.gguf")).unwrap();
        let info = ModelInfo::read(&file);

        let summary = plimsoll_estimate::summary(&file);
        assert_eq!(info.architecture, summary.architecture, "{name}");
        assert_eq!(info.trained_context, summary.context_length, "{name}");
        assert_eq!([info.blocks, info.moe_blocks], [summary.block_count, summary.moe_layers], "{name}");
        assert_eq!(info.task == Task::Diffusion, plimsoll_estimate::is_diffusion(&file), "{name}");

        let table = plimsoll_estimate::tabulate(&file, &request).unwrap();
        for class in &table.slot_classes {
            assert_eq!([class.experts, class.used], [info.experts, info.experts_used], "{name}");
        }
        let blocks = table.stages().iter().filter(|stage| stage.role == Role::Block);
        let estimated = Vec::from_iter(blocks.map(|block| block.choices[0].charges[0].caches.clone()));
        let caches = info.caches.as_ref().expect("it can be run").iter();
        let exact =
            Vec::from_iter(caches.map(|block| Vec::from_iter(block.iter().map(|it| cost(it, &request)))));
        let sorted = |mut blocks: Vec<Vec<CacheCost>>| {
            blocks.iter_mut().for_each(|caches| caches.sort_by_key(|cache| (cache.unit, cache.at(CONTEXT))));
            blocks
        };
        assert_eq!(sorted(estimated), sorted(exact.clone()), "{name}");
        assert_eq!(exact.len() as u32, info.blocks - info.mtp_blocks, "{name}");

        let plan = host(None).validate(&file, &settings).unwrap();
        let mut all = Charge::default();
        table.stages().iter().for_each(|stage| all.add(&stage.choices[0].charges[0]));
        let kv: Bytes = all.caches.iter().map(|cache| cache.at(CONTEXT)).sum();
        assert_eq!(kv, plan.devices[0].kv, "{name}");
        // The exact path aligns each weight. It also knows that a shared KV layer's own K and V go unused.
        let weights = all.weights + HashMap::<u8, Bytes>::from_iter(all.shared).into_values().sum();
        assert!(table.unstaged <= plan.unstaged, "{name}");
        let ratio = (weights + table.unstaged).0 as f64 / (plan.devices[0].weights + plan.unstaged).0 as f64;
        assert!((0.99..1.01).contains(&ratio), "{name}: {ratio}");
    }
}

#[test]
fn any_file_has_its_figures_and_only_one_that_runs_has_caches() {
    let read = |spec: Spec, causal: bool| {
        let mut contents = spec.contents();
        contents.metadata.set(format!("{}.attention.causal", spec.architecture), causal);
        let sandbox = Sandbox::empty();
        contents.write_sparse(&sandbox.path("m.gguf")).unwrap();
        ModelInfo::read(&Gguf::open(sandbox.path("m.gguf")).unwrap())
    };
    let unknown = read(Spec { architecture: "unheard-of", ..Spec::mixtral() }, true);
    assert_eq!(
        [unknown.blocks, unknown.moe_blocks, unknown.experts, unknown.trained_context],
        [4, 4, 6, 512]
    );
    assert_eq!(unknown.caches, None);
    assert_eq!(read(Spec::llama(), false).task, Task::Encoder);
    assert_eq!(read(Spec { architecture: "\x1b[2J", ..Spec::llama() }, true).architecture, "");
    for (architecture, expected) in [("llama", false), ("gemma3", true), ("qwen35", true)] {
        let info = read(Spec { architecture, ..Spec::llama() }, true);
        assert_eq!(info.needs_checkpoints(), expected, "{architecture}");
    }
}

//! Every key and tensor is honoured, is known to change nothing, or refuses the load by name.

use plimsoll_engine::Gguf;
use plimsoll_gguf::{Encoding, TensorSpec};
use plimsoll_model::{Error, Options, describe, describe_mtp, describe_projector};
use plimsoll_tests::{Contents, ProjectorSpec, Spec, relative_error, set_keys, with_mtp};

use crate::sandbox::Sandbox;

/// The gallery's model of this name.
pub fn seeded(name: &str) -> Spec {
    Spec::gallery().into_iter().find(|(known, _)| known == name).unwrap().1
}

/// A model with other keys under its architecture's name.
pub fn with_keys(spec: &Spec, keys: &str) -> Contents {
    let mut contents = spec.contents();
    set_keys(&mut contents.metadata, &format!("{}.", spec.architecture), keys);
    contents
}

pub fn logits(contents: &Contents, flags: &str) -> Vec<f32> {
    let sandbox = Sandbox::empty();
    contents.write(&sandbox.path("m.gguf")).unwrap();
    sandbox.logits(40, flags).0
}

pub fn header(contents: &Contents) -> Gguf {
    let sandbox = Sandbox::empty();
    contents.write_sparse(&sandbox.path("m.gguf")).unwrap();
    Gguf::open(sandbox.path("m.gguf")).unwrap()
}

fn with_tensor(mut contents: Contents, name: &str) -> Contents {
    contents.tensors.push(TensorSpec::new(name, &[128], Encoding::F32).unwrap());
    contents
}

fn problem(contents: &Contents) -> Option<Error> {
    describe(&header(contents), &Options::default()).err()
}

#[track_caller]
fn assert_names(error: Option<Error>, name: &str) {
    assert!(
        error.as_ref().is_some_and(|error| error.is_unsupported() && error.to_string().contains(name)),
        "{name}: {error:?}"
    );
}

#[test]
fn no_architecture_passes_over_a_key_or_a_tensor() {
    let diffusing = ["dream", "llada", "llada-moe", "rnd1", "diffusion-gemma"].map(Spec::diffusion);
    let others = Spec::gallery().into_iter().chain(Spec::vision_gallery()).map(|(_, spec)| spec);
    for spec in others.chain(diffusing) {
        let name = spec.architecture;
        assert!(problem(&spec.contents()).is_none(), "{name}");
        for key in ["rope.twist=2", "attention.clamp_kqv=8.0", "attn_logit_softcapping=50.0", "num_loops=2"] {
            let whole = format!("{name}.{}", key.split_once('=').unwrap().0);
            if whole == "gemma2.attn_logit_softcapping" {
                continue;
            }
            assert_names(problem(&with_keys(&spec, key)), &whole);
        }
        for tensor in
            ["blk.1.attn_twist.weight", "blk.0.attn_norm.bias", "token_embd.scale2", "dense_2.weight"]
        {
            assert_names(problem(&with_tensor(spec.contents(), tensor)), tensor);
        }
        let mut rotated = spec.contents();
        rotated.metadata.set("prism.hadamard.block_size", 128u32);
        assert_names(problem(&rotated), "prism.hadamard.block_size");
    }
}

#[test]
fn a_known_key_is_refused_where_it_would_not_be_honoured() {
    for (model, key) in [
        ("qwen2", "attention.sliding_window=64"),
        ("llama", "use_parallel_residual=true"),
        ("llama", "hidden_activation=relu"),
        ("llama", "attention.temperature_scale=0.1"),
        ("llama", "embedding_length_out=64"),
        ("llama", "attention.max_alibi_bias=8.0"),
        ("llama-moe", "swiglu_clamp_exp=[0,0,7,0]"),
        ("gemma3", "attention.shared_kv_layers=2"),
        ("gemma3", "rope.dimension_count_swa=16"),
        ("gemma4-moe", "expert_weights_scale=2.5"),
        ("qwen35", "ssm.v_head_reordered=false"),
        ("gemma3", "attention.causal=false"),
        ("gemma2", "attention.causal=false"),
        ("granitehybrid", "attention.causal=false"),
        ("lfm2", "attention.causal=false"),
        ("qwen35", "attention.causal=false"),
        ("deepseek2-moe", "attention.causal=false"),
    ] {
        assert_names(problem(&with_keys(&seeded(model), key)), key.split_once('=').unwrap().0);
    }
}

/// What converters write beside the keys of the seeded models.
#[test]
fn keys_that_change_nothing_are_let_through() {
    const ANY: &str = "vocab_size=267 attention.layer_norm_epsilon=1e-5 attention.causal=true pooling_type=0 \
        attention.clamp_kqv=0.0 attention.max_alibi_bias=0.0 attn_logit_softcapping=0.0 embedding_length_out=128 \
        rope.scaling.finetuned=true nextn_predict_layers=0 vision.block_count=2 image_token_id=5";
    for (model, keys) in [
        (
            "llama",
            "expert_count=0 expert_used_count=0 expert_group_count=0 hidden_activation=silu rope.scale_linear=1.0",
        ),
        (
            "llama",
            "attention.sliding_window=512 rope.scaling.type=none rope.scaling.factor=4.0 rope.scaling.yarn_beta_fast=8.0",
        ),
        (
            "qwen2",
            "use_parallel_residual=true attention.sliding_window=32768 rope.scaling.original_context_length=64",
        ),
        ("phi3", "attention.sliding_window=262144 rope.scaling.original_context_length=512"),
        (
            "granite",
            "expert_count=0 expert_shared_feed_forward_length=192 ssm.conv_kernel=4 ssm.state_size=256 \
            ssm.group_count=1 ssm.inner_size=2048 ssm.time_step_rank=128 deepstack_mapping=[0,-1,1,-1]",
        ),
        ("qwen3moe-moe", "expert_shared_feed_forward_length=0 expert_weights_norm=true expert_gating_func=1"),
        ("glm4moe-moe", "expert_group_count=1 expert_group_used_count=1 rope.dimension_sections=[4,2,2,0]"),
        ("deepseek2-moe", "attention.temperature_length=8192"),
        ("gemma3", "attention.key_length_swa=32 attention.value_length_swa=32 mm.tokens_per_image=256"),
    ] {
        let spec = seeded(model);
        let mut contents = with_keys(&spec, &format!("{ANY} {keys}"));
        set_keys(
            &mut contents.metadata,
            "",
            "quantize.imatrix.file=a general.rotation=b mradermacher.quantized_on=c",
        );
        for tensor in [
            "blk.0.ffn_up.input_scale",
            "blk.0.attn_k.k_scale",
            "blk.0.attn_v.v_scale",
            "v.blk.0.ln1.weight",
            "mtp.fc.weight",
            "blk.4.attn_twist.weight",
        ] {
            contents = with_tensor(contents, tensor);
        }
        assert!(logits(&contents, "") == logits(&spec.contents(), ""), "{model}: {keys}");
    }
}

#[test]
fn a_stated_key_overrides_an_architectures_default() {
    for (model, key) in [
        ("gemma3", "embedding_scale=2.0"),
        ("gemma4", "attention.scale=0.3"),
        ("deepseek2-moe", "attention.scale=0.9"),
        ("deepseek2-moe", "rope.scaling.attn_factor=2.0"),
        ("gpt-oss-moe", "rope.freq_base_swa=10.0"),
        ("qwen3moe-moe", "expert_weights_norm=false"),
        ("llama-moe", "expert_gating_func=2"),
        ("mistral3-extras", "attention.temperature_length=2"),
        ("qwen3-extras", "rope.scaling.yarn_ext_factor=0.5"),
        ("qwen3-extras", "rope.scaling.yarn_attn_factor=0.5"),
    ] {
        let spec = seeded(model);
        let moved = relative_error(&logits(&with_keys(&spec, key), ""), &logits(&spec.contents(), ""));
        assert!(moved > 1e-3, "{model} {key}: {moved}");
    }
}

/// With one block, a window of 8 leaves the last token nothing but the seven before it.
#[test]
fn a_sliding_window_that_a_llama_or_a_phi_states_is_in_every_layer() {
    for name in ["llama-extras", "phi3", "mistral3"] {
        let sandbox = Sandbox::empty();
        let contents = with_keys(&Spec { blocks: 1, ..seeded(name) }, "attention.sliding_window=8");
        contents.write(&sandbox.path("m.gguf")).unwrap();
        let last = |tokens: &str| {
            sandbox.json(&format!("score m.gguf --tokens {tokens} --logits out.f32"));
            let all = plimsoll_tests::floats(&std::fs::read(sandbox.path("out.f32")).unwrap());
            all[all.len() - 267..].to_vec()
        };
        let expected = last("1,2,3,4,5,6,7,8,9,10");
        assert!(
            last("50,60,3,4,5,6,7,8,9,10") == expected && last("1,2,70,4,5,6,7,8,9,10") != expected,
            "{name}"
        );
    }
}

#[test]
fn draft_models_mtp_blocks_and_projectors_are_held_to_the_same() {
    let block = with_tensor(with_mtp(("glm4moe", 6), true), "blk.3.nextn.twist.weight");
    assert!(problem(&block).is_none());
    assert_names(describe_mtp(&header(&block), &Options::default()).err(), "blk.3.nextn.twist.weight");
    for (_, spec) in Spec::vision_gallery() {
        let plain = ProjectorSpec::of(&spec).contents();
        let normed = with_tensor(plain.clone(), "v.pre_ln.weight");
        assert_names(describe_projector(&header(&normed)).err(), "v.pre_ln.weight");
        let keys = ["vision.window_size=224", "vision.num_channels=1", "use_gelu=false"];
        // Qwen2.5-VL has SiLU.
        for key in &keys[..keys.len() - usize::from(spec.architecture == "qwen2vl")] {
            let mut contents = plain.clone();
            set_keys(&mut contents.metadata, "clip.", key);
            assert_names(describe_projector(&header(&contents)).err(), key.split_once('=').unwrap().0);
        }
        let mut usual = with_tensor(plain, "a.conv1d.1.bias");
        let keys = "has_text_encoder=false has_llava_projector=false has_audio_encoder=true audio.block_count=2 \
            vision.image_max_pixels=65536 vision.num_channels=3";
        set_keys(&mut usual.metadata, "clip.", keys);
        describe_projector(&header(&usual)).unwrap();
    }
}

#[test]
fn the_refusal_names_the_keys_and_the_way_past_them() {
    let sandbox = Sandbox::new(&Spec::llama());
    let expected = sandbox.json("run m.gguf -p a -n 4 --temp 0")["tokens"].clone();
    with_keys(&Spec::llama(), "rope.twist=2.0 twirl=true").write(&sandbox.path("odd.gguf")).unwrap();
    let words = "the metadata key \"llama.rope.twist\", which is 2.0, is not supported, nor \"llama.twirl\"";
    for command in
        ["run odd.gguf -p a", "score odd.gguf --tokens 1", "bench odd.gguf", "run m.gguf -p a -md odd.gguf"]
    {
        sandbox.run(command).fails(4, words);
    }
    let plan = sandbox.json("plan odd.gguf");
    assert!(plan["basis"] == "estimate" && plan["notes"][0].as_str().unwrap().contains(words), "{plan}");
    for models in ["odd.gguf", "m.gguf -md odd.gguf"] {
        let flags = "-p a -n 4 --temp 0 --override-kv llama.rope.twist=none,llama.twirl=none";
        assert_eq!(sandbox.json(&format!("run {models} {flags}"))["tokens"], expected);
    }
}

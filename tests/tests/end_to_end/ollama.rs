//! A model as Ollama's converter writes it is the model that llama.cpp's writes.

use std::fs::{self, File};
use std::path::Path;

use plimsoll_engine::{Files, Gguf, Message, Text};
use plimsoll_gguf::{Encoding, Metadata, TensorSpec, Value, Writer};
use plimsoll_tests::{Contents, ProjectorSpec, Spec, encode, png, relative_error, set_keys, with_mtp};

use crate::library::{host, settings_of};
use crate::sandbox::{Sandbox, token_ids};
use crate::unread::{header, logits, seeded, with_keys};

/// A model whose values stay as they are when its tensors get other names.
struct Rewritten {
    metadata: Metadata,
    tensors: Vec<(String, Vec<u64>, Vec<f32>)>,
}

impl Rewritten {
    fn of(contents: &Contents) -> Self {
        let tensor =
            |tensor: &TensorSpec| (tensor.name().into(), tensor.shape().into(), contents.values(tensor));
        Self { metadata: contents.metadata.clone(), tensors: contents.tensors.iter().map(tensor).collect() }
    }

    /// Replaces parts of the tensors' names, each given as `from>to`.
    fn rename(&mut self, parts: &str) {
        for (from, to) in parts.split_whitespace().map(|part| part.split_once('>').unwrap()) {
            assert!(self.tensors.iter().any(|(name, ..)| name.contains(from)), "{from}");
            self.tensors.iter_mut().for_each(|(name, ..)| *name = name.replacen(from, to, 1));
        }
    }

    fn take(&mut self, name: &str) -> (Vec<u64>, Vec<f32>) {
        let (_, shape, values) =
            self.tensors.remove(self.tensors.iter().position(|own| own.0 == name).unwrap());
        (shape, values)
    }

    fn write(&self, path: &Path) {
        let spec =
            |(name, shape, _): &(String, Vec<u64>, _)| TensorSpec::new(name, shape, Encoding::F32).unwrap();
        let specs = Vec::from_iter(self.tensors.iter().map(spec));
        let mut writer = Writer::new(File::create(path).unwrap(), &self.metadata, &specs).unwrap();
        self.tensors
            .iter()
            .for_each(|(.., values)| writer.write_data(&encode(Encoding::F32, values)).unwrap());
        writer.finish().unwrap();
    }
}

/// The seeded model, its keys in the usual file, Ollama's architecture, its keys in place of those, and its tensors.
const CASES: [(&str, &str, &str, &str, &str); 18] = [
    (
        "gemma3",
        "rope.freq_base=1e6 attention.layer_norm_rms_epsilon=1e-6",
        "gemma3",
        "rope.freq_base=- attention.layer_norm_rms_epsilon=-",
        "",
    ),
    (
        "gemma3",
        "rope.freq_base_swa=50.0",
        "gemma3",
        "rope.freq_base=- rope.freq_base_swa=- rope.global.freq_base=500.0 rope.local.freq_base=50.0 \
         final_logit_softcapping=30.0",
        "",
    ),
    (
        "gemma3",
        "context_length=131072 rope.freq_base=1e6 rope.scaling.type=linear rope.scaling.factor=8.0",
        "gemma3",
        "rope.freq_base=- rope.scaling.type=- rope.scaling.factor=- mm.tokens_per_image=256",
        "",
    ),
    (
        "gemma4-moe",
        "",
        "gemma4",
        "audio.block_count=12 draft.block_count=4",
        "ffn_down_exps.scale>ffn_gate_inp.per_expert_scale layer_output_scale.weight>layer_scalar \
         post_ffw_norm>ffn_post_norm pre_ffw_norm_2>ffn_pre_norm_2",
    ),
    (
        "mistral3-extras",
        "",
        "mistral3",
        "attention.temperature_scale=- rope.scaling.yarn_log_multiplier=- rope.scaling.yarn_beta_fast=- \
         rope.scaling.yarn_beta_slow=- rope.scaling_beta=0.3 rope.scaling.mscale=1.0 rope.scaling.mscale_all_dim=0.7 \
         rope.scaling.beta_fast=2.0 rope.scaling.beta_slow=0.1 image_token_index=10 spatial_merge_size=2 \
         mm.projector_bias=false",
        "",
    ),
    // The two weights of YaRN's gain cancel.
    (
        "mistral3-extras",
        "rope.scaling.yarn_log_multiplier=1.0",
        "mistral3",
        "rope.scaling.yarn_log_multiplier=- rope.scaling.mscale=0.6 rope.scaling.mscale_all_dim=0.6",
        "",
    ),
    ("mistral3", "", "mistral3", "rope.scaling.type= rope.scaling.factor=0.0 rope.scaling.beta_fast=0.0", ""),
    (
        "gpt-oss-moe-extras",
        "",
        "gptoss",
        "rope.scaling.type=- expert_feed_forward_length=- feed_forward_length=-",
        "attn_output>attn_out attn_sinks.weight>attn_sinks post_attention_norm>ffn_norm",
    ),
    (
        "deepseek2-moe-extras",
        "",
        "glm4moelite",
        "attention.head_count_kv=4 attention.key_length=64 attention.value_length=32 attention.key_length_mla=96 \
         attention.value_length_mla=64",
        "exp_probs_b.bias>exp_probs_b",
    ),
    ("lfm2", "", "lfm2", "feed_forward_length=288", "token_embd_norm>output_norm"),
    ("lfm2moe", "", "lfm2moe", "", "token_embd_norm>output_norm"),
    (
        "nemotron_h_moe-extras",
        "",
        "nemotron_h_moe",
        "moe_latent_size=-",
        "ffn_latent_down>ffn_latent_in ffn_latent_up>ffn_latent_out",
    ),
    (
        "qwen3next-extras",
        "",
        "qwen3next",
        "full_attention_interval=- attention.head_count_kv=[0,2,0,2] norm_top_k_prob=true ssm.v_head_reordered=false",
        "ssm_dt.bias>ssm_dt",
    ),
    ("llama", "", "llama", "attention.head_dim=32 rope.dimension_count=40", ""),
    (
        "qwen3moe-moe",
        "expert_weights_norm=false",
        "qwen3moe",
        "expert_weights_norm=- norm_top_k_prob=false expert_feed_forward_length=- feed_forward_length=512",
        "",
    ),
    ("qwen2", "", "qwen2", "rope.mrope_section=[]", ""),
    (
        "qwen35-extras",
        "",
        "qwen35",
        "full_attention_interval=- attention.head_count_kv=[0,2,0,2] rope.dimension_sections=[3,3,2] \
         mrope_sections=[3,3,2] rope.mrope_section=[3,3,2] rope.mrope_interleaved=true ssm.v_head_reordered=true \
         image_token_id=7 vision_start_token_id=8 vision_end_token_id=9",
        "ssm_dt.bias>ssm_dt",
    ),
    (
        "qwen35moe-moe",
        "",
        "qwen35moe",
        "attention.head_count_kv=[0,0,0,2] feed_forward_length=0 norm_top_k_prob=true",
        "ssm_dt.bias>ssm_dt",
    ),
];

/// The keys of `contents`, with `to` in place of the prefix `from`.
fn moved_keys(contents: &Contents, from: &str, to: &str) -> Metadata {
    let file = header(contents).as_written();
    let mut moved = Metadata::new();
    for (key, value) in file.header().metadata() {
        moved.copy(key.strip_prefix(from).map_or(key.into(), |rest| format!("{to}{rest}")), value);
    }
    moved
}

#[test]
fn its_keys_and_names_give_the_usual_logits() {
    for (name, usual_keys, architecture, keys, names) in CASES {
        let spec = seeded(name);
        let sandbox = Sandbox::empty();
        let usual = with_keys(&spec, usual_keys);
        let mut own = Rewritten::of(&usual);
        own.metadata = moved_keys(&usual, spec.architecture, architecture);
        own.metadata.set("general.architecture", architecture);
        set_keys(&mut own.metadata, &format!("{architecture}."), keys);
        own.rename(names);
        own.write(&sandbox.path("m.gguf"));
        let expected = logits(&usual, "");
        let error = relative_error(&sandbox.logits(40, "").0, &expected);
        assert!(error < 1e-3, "{name} as {architecture} with {keys}: {error}");

        // The file is shown and copied as it is.
        sandbox.json("convert m.gguf -o copy.gguf --type f32");
        let shown = sandbox.json("inspect copy.gguf");
        assert_eq!(shown["metadata"]["general.architecture"], architecture);
        let shown_names = shown["tensors"].as_array().unwrap().iter().map(|tensor| &tensor["name"]);
        assert!(shown_names.eq(own.tensors.iter().map(|(name, ..)| name)), "{name}");
    }
}

#[test]
fn a_phi_without_long_rope_has_empty_factors() {
    let usual = seeded("phi3").contents();
    let sandbox = Sandbox::empty();
    let mut own = Rewritten::of(&usual);
    own.tensors
        .extend(["long", "short"].map(|kind| (format!("rope_factors_{kind}.weight"), vec![0], Vec::new())));
    own.write(&sandbox.path("m.gguf"));
    assert!(sandbox.logits(40, "").0 == logits(&usual, ""));
}

#[test]
fn an_override_takes_either_spelling_and_wins_over_what_is_filled_in() {
    let spec = seeded("gemma3");
    let own = with_keys(&spec, "context_length=131072 rope.freq_base=- rope.global.freq_base=77.0");
    let expected = logits(&spec.contents(), "");
    for base in ["rope.global.freq_base", "rope.freq_base"] {
        let flags = format!("--override-kv gemma3.{base}=float:500,gemma3.rope.scaling.factor=none");
        assert!(logits(&own, &flags) == expected, "{base}");
    }
}

#[test]
fn its_tokenizers_get_their_usual_labels() {
    let label = |architecture: &str, keys: &str, token: &str, key: &str| {
        let mut contents = Spec::llama().contents();
        contents.metadata.set("general.architecture", architecture).set("tokenizer.ggml.tokens", vec![token]);
        contents.metadata.set("tokenizer.ggml.merges", vec!["a b"]);
        set_keys(&mut contents.metadata, "tokenizer.ggml.", keys);
        header(&contents).header().require::<&str>(&format!("tokenizer.ggml.{key}")).unwrap().to_owned()
    };
    for (architecture, token, usual) in [
        ("gptoss", "a", "gpt-4o"),
        ("glm4moelite", "a", "glm4"),
        ("mistral3", "a", "tekken"),
        ("lfm2", "a", "lfm2"),
        ("nemotron_h_moe", "a", "tekken"),
        ("qwen3next", "a", "qwen2"),
        ("qwen3vl", "a", "qwen2"),
        ("qwen35", "a", "qwen35"),
        ("llama", "<|start_header_id|>", "llama-bpe"),
        ("llama", "a", "default"),
    ] {
        assert_eq!(label(architecture, "model=gpt2 pre=default", token, "pre"), usual);
        assert_eq!(label(architecture, "model=gpt2 pre=smollm", token, "pre"), "smollm");
    }
    assert_eq!(label("gemma4", "model=llama pre=gemma4", "a", "model"), "gemma4");
}

#[test]
fn its_gemma_3_chats_with_no_space_in_front_and_no_token_past_the_embedding() {
    let mut contents = with_keys(&seeded("gemma3"), "mm.tokens_per_image=256");
    let plain = header(&contents);
    let all = plain.header().require::<plimsoll_gguf::Array<'_>>("tokenizer.ggml.tokens").unwrap();
    let mut tokens: Vec<&str> = all.iter().filter_map(Value::to).chain(["<image_soft_token>"]).collect();
    tokens[3..5].copy_from_slice(&["<start_of_turn>", "<end_of_turn>"]);
    let kinds = [vec![3; 5], vec![6; 256], vec![1; 6], vec![4]].concat();
    contents.metadata.set("tokenizer.ggml.tokens", &tokens).set("tokenizer.ggml.token_type", kinds);
    contents.metadata.set("tokenizer.ggml.scores", vec![0f32; 268]).remove("tokenizer.chat_template");
    let text = Text::new(header(&contents).header()).unwrap();
    assert_eq!((text.tokenizer().len(), text.raw("a")), (267, vec![1, 262]));

    let turns = [("system", "b"), ("user", "a"), ("assistant", "ab"), ("user", "é")];
    let expected = "<start_of_turn>user\nb\n\na<end_of_turn>\n<start_of_turn>model\nab<end_of_turn>\n\
        <start_of_turn>user\né<end_of_turn>\n<start_of_turn>model\n";
    assert_eq!(
        text.chat(&turns.map(|(role, content)| Message::new(role, content))).unwrap(),
        text.raw(expected)
    );
}

#[test]
fn its_mtp_block_proposes_the_same_tokens() {
    assert_mtp_agrees(("qwen35", 0), "");
    assert_mtp_agrees(("qwen35moe", 6), "");
    assert_mtp_agrees(("qwen35moe", 6), "--stream-experts on");
}

fn assert_mtp_agrees(family: (&'static str, u32), flags: &str) {
    let mut usual = with_mtp(family, true);
    let sandbox = Sandbox::empty();
    usual.tensors.retain(|tensor| !tensor.name().contains("nextn.embed_tokens"));
    usual.write(&sandbox.path("usual.gguf")).unwrap();
    let mut own = Rewritten::of(&usual);
    own.rename(
        "blk.3.nextn.eh_proj>mtp.fc blk.3.nextn.enorm>mtp.pre_fc_norm_embedding blk.3.nextn.hnorm>mtp.pre_fc_norm_hidden \
         blk.3.nextn.shared_head_norm>mtp.norm blk.3.nextn.shared_head_head>mtp.shared_head.head blk.3.>mtp.layers.0.",
    );
    set_keys(&mut own.metadata, &format!("{}.", family.0), "block_count=3 nextn_predict_layers=-");
    let norms = own.tensors.iter_mut().filter(|(name, ..)| name.starts_with("mtp.") && name.contains("norm"));
    norms.flat_map(|(.., values)| values).for_each(|gain| *gain -= 1.0);
    if family.1 > 0 {
        let [(_, both), (shape, down)] =
            ["gate_up", "down"].map(|stem| own.take(&format!("mtp.layers.0.ffn_{stem}_exps.weight")));
        let hidden = shape[0];
        let width = shape[1];
        let size = (hidden * width) as usize;
        // Its tensors are in the order of their names, so those of one kind do not follow one another.
        for (expert, (both, down)) in both.chunks(2 * size).zip(down.chunks(size)).enumerate().rev() {
            let parts = [
                ("down", [hidden, width], down),
                ("gate", [width, hidden], &both[..size]),
                ("up", [width, hidden], &both[size..]),
            ];
            own.tensors.extend(parts.map(|(stem, shape, values)| {
                (format!("mtp.layers.0.mlp.experts.{expert}.{stem}_proj.weight"), shape.into(), values.into())
            }));
        }
    }
    own.write(&sandbox.path("own.gguf"));

    let [expected, found] = ["usual.gguf", "own.gguf"].map(|name| {
        let file = Gguf::open(sandbox.path(name)).unwrap();
        let settings = settings_of(&format!("--mtp on {flags}"));
        let mut engine = host(None).admit(&file, &settings).unwrap().load(&mut |_, _| ()).unwrap();
        let tokens = token_ids(24);
        Vec::from_iter((1..24).map(|len| {
            engine.advance(0, &tokens[len - 1..len]).unwrap();
            engine.draft(0, &tokens[..=len], 2).unwrap()
        }))
    });
    assert!(
        found == expected && expected.iter().all(|proposed| proposed.len() == 2),
        "{found:?}\n{expected:?}"
    );
}

/// The model with its projector in the same file.
fn bundled(spec: &Spec, projector: &ProjectorSpec) -> Rewritten {
    let name = spec.architecture;
    let separate = projector.contents();
    let mut tower = Rewritten::of(&separate);
    let mut own = Rewritten::of(&spec.contents());
    let vision = header(&separate);
    for (key, value) in vision.header().metadata() {
        key.strip_prefix("clip.vision.")
            .map(|rest| own.metadata.copy(format!("{name}.vision.{rest}"), value));
    }
    let keys = "vision.projection_dim=- vision.projector.scale_factor=- vision.is_deepstack_layers=- vision.num_channels=3";
    set_keys(&mut own.metadata, &format!("{name}."), keys);
    if name == "gemma3" {
        own.metadata.set("gemma3.mm.tokens_per_image", 16u32);
        tower.rename(
            "patch_embd>patch_embedding position_embd>position_embedding post_ln>post_layernorm ln1>layer_norm1 \
             ln2>layer_norm2 attn_out>attn_output ffn_up>mlp.fc1 ffn_down>mlp.fc2 mm.>mm.mm_",
        );
    } else {
        let [(shape, first), (_, second)] =
            ["v.patch_embd.weight", "v.patch_embd.weight.1"].map(|name| tower.take(name));
        let area = (shape[0] * shape[1]) as usize;
        let frames = first.chunks(area).zip(second.chunks(area)).flat_map(|(a, b)| [a, b].concat()).collect();
        tower.tensors.push(("v.patch_embd.weight".into(), vec![shape[0], shape[1], 2, 3 * shape[3]], frames));
        tower.rename(
            "patch_embd>patch_embed position_embd>pos_embed v.post_ln>v.merger.norm ln1>norm1 ln2>norm2 \
             ffn_up>mlp.linear_fc1 ffn_down>mlp.linear_fc2 mm.0>v.merger.linear_fc1 mm.2>v.merger.linear_fc2 \
             deepstack.0>deepstack_merger.0 deepstack.2>deepstack_merger.1 .fc>.linear_fc",
        );
        let keys = "n_deepstack_layers=- rope.dimension_sections=- rope.mrope_section=[6,5,5] vision.feed_forward_length=- \
            vision.deepstack_visual_indexes=[0,2] vision.temporal_patch_size=2 vision.shortest_edge=65536";
        set_keys(&mut own.metadata, &format!("{name}."), keys);
    }
    own.tensors.extend(tower.tensors);
    own
}

#[test]
fn its_file_is_its_own_projector() {
    let is_bundled = |name: &str| ["gemma3", "qwen3vl", "qwen3vlmoe"].contains(&name);
    for (_, spec) in Spec::vision_gallery().into_iter().filter(|(name, _)| is_bundled(name)) {
        let sandbox = Sandbox::new(&spec);
        let projector = ProjectorSpec::of(&spec);
        projector.contents().write(&sandbox.path("p.gguf")).unwrap();
        bundled(&spec, &projector).write(&sandbox.path("both.gguf"));
        fs::write(sandbox.path("a.png"), png(projector.pixels(), projector.pixels(), 1)).unwrap();
        let [expected, found] = [["m.gguf", "p.gguf"], ["both.gguf"; 2]].map(|names| {
            let [model, projector] = names.map(|name| Gguf::open(sandbox.path(name)).unwrap());
            let mut files = Files::from(&model);
            files.projector = Some(&projector);
            let settings = settings_of("--mmproj p -c 256");
            let mut engine = host(None).admit(files, &settings).unwrap().load(&mut |_, _| ()).unwrap();
            let image = plimsoll_engine::Image::open(sandbox.path("a.png")).unwrap();
            let picture = engine.images().unwrap().picture(&image);
            let tokens =
                [&[1, 9][..], &vec![picture.token(); picture.grid().tokens() as usize], &[7, 8]].concat();
            engine.feed(0, &tokens).unwrap().to_vec()
        });
        let error = relative_error(&found, &expected);
        assert!(error < 1e-3, "{}: {error}", spec.architecture);
        let [named, own] = ["--mmproj both.gguf", ""]
            .map(|flag| sandbox.json(&format!("run both.gguf {flag} --image a.png -p a -n 4 --temp 0")));
        assert_eq!(named["tokens"], own["tokens"]);
    }
}

#[test]
fn its_gemma_2_has_no_space_in_front() {
    let mut contents = seeded("gemma2").contents();
    contents
        .metadata
        .set("tokenizer.ggml.add_padding_token", false)
        .remove("tokenizer.ggml.add_space_prefix");
    assert_eq!(header(&contents).header().get("tokenizer.ggml.add_space_prefix").unwrap(), Some(false));
}

//! File types, the encodings that they choose, and GGUF files as the source.
//!
//! The expected choices are those that llama-quantize makes for models of the same shapes.

use std::fs;

use plimsoll_convert::{FileType, convert};
use plimsoll_gguf::{Encoding, Encoding::*, Gguf, Metadata, TensorSpec, Writer};
use serde_json::json;

use crate::fixture::{Checkpoint, Folder, decoded, shown};

fn encoding(model: &Gguf, name: &str) -> Encoding {
    model.tensor(&format!("{name}.weight")).unwrap().encoding()
}

#[test]
fn names_parse_in_any_case() {
    for &file_type in FileType::ALL {
        assert_eq!(file_type.to_string().to_lowercase().parse(), Ok(file_type));
    }
    assert_eq!("Q4_K".parse(), Ok(FileType::Q4_K_M));
    let message = "q3".parse::<FileType>().unwrap_err().to_string();
    assert_eq!(
        message,
        "cannot convert to \"q3\"; the types are F32, F16, BF16, Q8_0, Q6_K, Q5_K_M, Q4_0, Q4_K_M"
    );
}

#[test]
fn each_type_has_its_encodings_and_stays_close_to_the_source() {
    let source = Checkpoint::new(json!({"hidden_size": 256, "head_dim": 8}));
    let folder = source.save();
    for (file_type, usual, output, tolerance) in [
        (FileType::F32, F32, F32, 0.0),
        (FileType::F16, F16, F16, 0.0),
        (FileType::BF16, BF16, BF16, 0.0),
        (FileType::Q8_0, Q8_0, Q8_0, 0.003),
        (FileType::Q6_K, Q6_K, Q6_K, 0.016),
        (FileType::Q5_K_M, Q5_K, Q6_K, 1.0 / 31.0),
        (FileType::Q4_0, Q4_0, Q6_K, 0.063),
        (FileType::Q4_K_M, Q4_K, Q6_K, 0.05),
    ] {
        let model = folder.convert(file_type);
        let names = ["token_embd", "blk.0.ffn_up", "output", "blk.0.attn_norm"];
        assert_eq!(names.map(|name| encoding(&model, name)), [usual, usual, output, F32]);
        let pairs = decoded(&model, "blk.0.ffn_up.weight")
            .into_iter()
            .zip(source.values("model.layers.0.mlp.up_proj.weight"));
        let worst = pairs.map(|(ours, theirs)| (ours - theirs).abs()).fold(0.0, f32::max);
        assert!(worst <= tolerance, "{file_type}: {worst}");
    }
}

#[test]
fn k_mixes_favour_some_layers_and_fall_back_on_short_rows() {
    let sizes =
        json!({"num_hidden_layers": 16, "hidden_size": 256, "head_dim": 8, "tie_word_embeddings": true});
    let folder = Checkpoint::new(sizes).save();
    for (file_type, usual) in
        [(FileType::Q4_K_M, [Q4_K, Q5_0]), (FileType::Q5_K_M, [Q5_K, Q5_1]), (FileType::Q6_K, [Q6_K, Q8_0])]
    {
        let model = folder.convert(file_type);
        assert_eq!(encoding(&model, "token_embd"), Q6_K);
        for layer in 0..16 {
            let favoured = [0, 1, 4, 7, 10, 13, 14, 15].contains(&layer);
            let found = ["attn_v", "ffn_down"].map(|role| encoding(&model, &format!("blk.{layer}.{role}")));
            assert_eq!(found, if favoured { [Q6_K, Q8_0] } else { usual }, "{file_type}, {layer}");
        }
    }
    let model = Checkpoint::new(json!({"intermediate_size": 40})).save().convert(FileType::Q4_0);
    assert_eq!(
        ["output", "blk.0.ffn_up", "blk.0.ffn_down"].map(|name| encoding(&model, name)),
        [Q8_0, Q4_0, F16]
    );
}

#[test]
fn eight_experts_buy_finer_attention_and_the_router_stays_exact() {
    let sizes = json!({
        "architectures": ["MixtralForCausalLM"], "num_local_experts": 8, "hidden_size": 256, "intermediate_size": 32,
    });
    let model = Checkpoint::new(sizes).save().convert(FileType::Q4_K_M);
    let roles = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate_inp", "ffn_up_exps"];
    assert_eq!(
        roles.map(|role| encoding(&model, &format!("blk.0.{role}"))),
        [Q4_K, Q8_0, Q8_0, Q5_K, F32, Q4_K]
    );
}

#[test]
fn a_gguf_converts_as_its_checkpoint_would() {
    let folder = Checkpoint::new(json!({"hidden_size": 256, "head_dim": 8})).save();
    let expected = folder.converted_bytes(FileType::Q4_K_M);
    folder.convert(FileType::F16);
    // The second time, every tensor has its encoding already and must be copied untouched.
    for _ in 0..2 {
        let source = folder.path("source.gguf");
        fs::copy(folder.output(), &source).unwrap();
        convert(&source, &folder.output(), FileType::Q4_K_M, &mut |_, _| {}).unwrap();
        assert_eq!(fs::read(folder.output()).unwrap(), expected);
    }
    assert_eq!(folder.written(), ["model.gguf"]);
}

/// A file with one tensor, whose bytes are all 1.
fn gguf(metadata: &Metadata, name: &str, shape: &[u64], encoding: Encoding) -> Vec<u8> {
    let spec = TensorSpec::new(name, shape, encoding).unwrap();
    let mut writer = Writer::new(Vec::new(), metadata, std::slice::from_ref(&spec)).unwrap();
    writer.write_data(&vec![1; spec.bytes() as usize]).unwrap();
    writer.finish().unwrap()
}

#[test]
fn shards_are_merged_and_what_is_not_a_matrix_is_copied() {
    let folder = Folder::new();
    let mut metadata = Metadata::new();
    metadata.set("general.name", "two parts").set("split.count", 2u16).set("split.no", 0u16);
    folder.put("m-00001-of-00002.gguf", gguf(&metadata, "a.weight", &[32, 2], F32));
    folder.put("m-00002-of-00002.gguf", gguf(metadata.set("split.no", 1u16), "table", &[3, 2], I32));
    convert(&folder.path("m-00002-of-00002.gguf"), &folder.output(), FileType::Q8_0, &mut |_, _| {}).unwrap();
    let model = Gguf::open(folder.output()).unwrap();
    assert_eq!(
        ["general.name", "split.count", "split.no"].map(|key| shown(&model, key)),
        ["\"two parts\"", "absent", "absent"]
    );
    assert_eq!(encoding(&model, "a"), Q8_0);
    assert_eq!(model.data(model.tensor("table").unwrap()).unwrap(), [1; 24]);
}

#[test]
fn an_encoding_that_is_only_read_can_be_the_source() {
    let folder = Folder::new();
    folder.put("m.gguf", gguf(&Metadata::new(), "a.weight", &[32, 2], IQ4_NL));
    convert(&folder.path("m.gguf"), &folder.output(), FileType::F32, &mut |_, _| {}).unwrap();
    let scale = 257.0 / (1 << 24) as f32;
    let row = [[-104.0 * scale; 16], [-127.0 * scale; 16]].concat();
    assert_eq!(decoded(&Gguf::open(folder.output()).unwrap(), "a.weight"), row.repeat(2));
}

#[test]
fn a_matrix_with_no_decoder_is_named() {
    let folder = Folder::new();
    folder.put("m.gguf", gguf(&Metadata::new(), "a.weight", &[256, 2], Q8_K));
    let error = convert(&folder.path("m.gguf"), &folder.output(), FileType::F16, &mut |_, _| {}).unwrap_err();
    assert!(error.is_bad_source() && error.to_string().contains("tensor \"a.weight\" from Q8_K"), "{error}");
}

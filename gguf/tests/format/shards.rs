//! Models split over several files.

use std::fs;
use std::path::PathBuf;

use plimsoll_gguf::{Encoding, Error, Gguf, Metadata, shard_names};
use tempfile::TempDir;

use crate::{data_of, spec, write};

/// Writes shards with these tensors and the keys that llama-gguf-split gives them.
fn split(tensors: &[&[&str]], stated_total: i32) -> (TempDir, Vec<PathBuf>) {
    let (folder, count) = (tempfile::tempdir().unwrap(), tensors.len() as u16);
    let shard = |(index, names): (u16, &&[&str])| {
        let mut metadata = Metadata::new();
        if index == 0 {
            metadata.set("general.architecture", "llama");
        }
        metadata.set("split.no", index).set("split.count", count).set("split.tensors.count", stated_total);
        let specs: Vec<_> = names.iter().map(|name| spec(name, &[5], Encoding::F32)).collect();
        let path = folder.path().join(format!("my-model.v2-{:05}-of-{count:05}.gguf", index + 1));
        fs::write(&path, write(&metadata, &specs)).unwrap();
        path
    };
    let paths = (0..).zip(tensors).map(shard).collect();
    (folder, paths)
}

#[test]
fn any_shard_opens_the_whole_model_even_if_the_first_has_no_tensors() {
    let (_folder, paths) = split(&[&[], &["a", "b"], &["c"]], 3);
    for path in &paths {
        let model = Gguf::open(path).unwrap();
        assert_eq!(model.header().require::<&str>("general.architecture").unwrap(), "llama");
        assert!(model.shards().iter().map(|shard| PathBuf::from(shard.name())).eq(paths.clone()));
        let places: Vec<_> = model.tensors().iter().map(|tensor| (tensor.name(), tensor.shard())).collect();
        assert_eq!(places, [("a", 1), ("b", 1), ("c", 2)]);
        assert!(model.tensors().iter().all(|tensor| model.data(tensor).unwrap() == data_of(tensor)));
    }
}

#[test]
fn each_shard_is_fetched_once() {
    let (_folder, paths) = split(&[&["a"], &["b"], &["c"]], 3);
    let mut asked = Vec::new();
    let model = Gguf::open_with(paths[1].to_str().unwrap(), |name| {
        asked.push(PathBuf::from(name));
        fs::read(name)
    });
    assert_eq!(model.unwrap().tensor_bytes(), 60);
    assert_eq!(asked, [1, 0, 2].map(|index| paths[index].clone()));
}

#[test]
fn a_missing_or_truncated_shard_is_named() {
    let (_folder, paths) = split(&[&["a"], &["b"], &["c"]], 3);
    fs::write(&paths[1], &fs::read(&paths[1]).unwrap()[..100]).unwrap();
    let failure = Gguf::open(&paths[2]).unwrap_err();
    assert!(matches!(failure.error, Error::Truncated { .. }) && paths[1] == failure.file, "{failure}");
    fs::remove_file(&paths[1]).unwrap();
    let failure = Gguf::open(&paths[2]).unwrap_err();
    assert!(matches!(failure.error, Error::MissingShard) && paths[1] == failure.file, "{failure}");
}

#[test]
fn a_renamed_shard_is_refused() {
    let (folder, paths) = split(&[&["a"], &["b"]], 2);
    for name in ["model.gguf", "model-00001-of-00003.gguf"] {
        fs::copy(&paths[0], folder.path().join(name)).unwrap();
        let message = Gguf::open(folder.path().join(name)).unwrap_err().to_string();
        assert!(
            message.ends_with("one of 2 shards, so its name must end like -00001-of-00002.gguf"),
            "{message}"
        );
    }
    fs::copy(&paths[0], &paths[1]).unwrap();
    let message = Gguf::open(&paths[0]).unwrap_err().to_string();
    assert!(message.ends_with("00002-of-00002.gguf: its header says that it is shard 1 of 2"), "{message}");
}

#[test]
fn shards_must_agree_on_their_tensors() {
    let refusal =
        |(_folder, paths): (TempDir, Vec<PathBuf>)| Gguf::open(&paths[0]).unwrap_err().error.to_string();
    assert_eq!(refusal(split(&[&["a"], &["a"]], 2)), "tensor \"a\" appears twice");
    assert_eq!(refusal(split(&[&["a"], &["b"]], 3)), "the shards hold 2 tensors, but should hold 3");
}

#[test]
fn a_merged_file_stands_alone_whatever_its_name() {
    let file = write(Metadata::new().set("split.no", 0u16).set("split.count", 0u16), &[]);
    let model = Gguf::open_with("model-00001-of-00004.gguf", |_| Ok(file.clone())).unwrap();
    assert_eq!(model.shards().len(), 1);
}

#[test]
fn only_well_formed_names_have_siblings() {
    let names = shard_names("https://host/a-b-00002-of-00002.gguf").unwrap();
    assert_eq!(names, ["https://host/a-b-00001-of-00002.gguf", "https://host/a-b-00002-of-00002.gguf"]);
    for name in
        ["m.gguf", "m-1-of-2.gguf", "m-00000-of-00002.gguf", "m-00003-of-00002.gguf", "m-+0001-of-00002.gguf"]
    {
        assert_eq!(shard_names(name), None, "{name}");
    }
}

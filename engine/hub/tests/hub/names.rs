//! What a name means: which repository, and which model in it.

use crate::*;

#[test]
fn names_and_pasted_addresses_are_understood() {
    for (text, short) in [
        ("a/b", "a/b"),
        (" Qwen/Qwen2.5-0.5B:q4_k_m\n", "Qwen/Qwen2.5-0.5B:q4_k_m"),
        ("a/b@refs/pr/3:sub/x.gguf", "a/b@refs/pr/3:sub/x.gguf"),
        ("a/b.gguf:Q8_0", "a/b.gguf:Q8_0"),
        ("hf.co/a/b:Q4_0", "a/b:Q4_0"),
        ("https://huggingface.co/a/b/", "a/b"),
        ("https://www.huggingface.co/a/b.git", "a/b"),
        ("https://huggingface.co/a/b?library=x#use", "a/b"),
        ("https://huggingface.co/a/b?show_file_info=Q8%2Fx.gguf", "a/b:Q8/x.gguf"),
        ("https://huggingface.co/a/b/discussions/4", "a/b"),
        ("HTTPS://HuggingFace.co/a/b/tree/main", "a/b"),
        ("https://huggingface.co/a/b/commit/0a1b", "a/b@0a1b"),
        ("hf://a/b", "a/b"),
        ("hf://a/b:Q4_0", "a/b:Q4_0"),
        ("hf://a/b/model-fp16.safetensors", "a/b"),
        ("hf://models/a/b@refs/pr/3/s/x.gguf", "a/b@refs/pr/3:s/x.gguf"),
        ("https://huggingface.co/a/b/tree/v2/UD-Q4_K_XL", "a/b@v2:UD-Q4_K_XL"),
        ("https://huggingface.co/a/b/tree/refs%2Fpr%2F3/onnx", "a/b@refs/pr/3"),
        ("https://huggingface.co/a/b/blob/main/model.safetensors", "a/b"),
        ("https://huggingface.co/a/b/blob/main/my%20x.GGUF", "a/b:my x.GGUF"),
        ("http://hf.co/a/b/resolve/refs/pr/3/s/x.gguf?download=true", "a/b@refs/pr/3:s/x.gguf"),
    ] {
        assert_eq!(name(text).to_string(), short);
        assert_eq!(name(short), name(text));
    }
    let quant = name("a/b:q4_0");
    let file = name("a/b@v2:x.gguf");
    assert_eq!(
        (quant.repo(), quant.revision(), quant.quant(), quant.file()),
        ("a/b", "main", Some("q4_0"), None)
    );
    assert_eq!(
        (file.repo(), file.revision(), file.quant(), file.file()),
        ("a/b", "v2", None, Some("x.gguf"))
    );
    assert_eq!(name("hf.co/a/b.gguf").repo(), "a/b.gguf");
}

#[test]
fn paths_and_other_addresses_are_not_repositories() {
    let short = "x a/ a/b/c dir/name.gguf dir/name.GGUF dir/m.safetensors ./x /x /hf.co/a/b ../x ~/x C:/x a/.. a/b: a--b/c";
    let climbing =
        "a/b@../../x a/b:../x.gguf hf.co/a/b/tree/%2E%2E hf.co/a/b/blob/main/../x.gguf hf.co/a/b%2Fc";
    let foreign = "hf.co/a hf://a hf://datasets/a/b hf.co/datasets/a/b https://hf.co.example/a/b https://example.test/a/b.gguf";
    for text in [short, climbing, foreign].iter().flat_map(|texts| texts.split(' ')).chain(["", "my dir/x"]) {
        assert_eq!(RepoName::parse(text), None, "{text}");
    }
}

#[test]
fn an_address_on_the_endpoint_is_a_repository() {
    let hub =
        hub(changed(Config::new("unused"), |config| config.endpoint = "https://mirror.test/hub".into()));
    assert_eq!(hub.name("https://mirror.test/hub/a/b/blob/main/x.gguf"), Some(name("a/b:x.gguf")));
    assert_eq!(hub.name("https://Mirror.test:443/hub/a/b"), Some(name("a/b")));
    assert_eq!(hub.name("hf.co/a/b"), Some(name("a/b")));
    assert_eq!(
        ["https://mirror.test/a/b", "https://mirror.test/hubs/a/b"].map(|text| hub.name(text)),
        [None, None]
    );
}

fn listing_of(files: &[&str]) -> Listing {
    let world = World::new();
    world.mock.publish(REPO, files.iter().map(|&path| (path, path)));
    world.list().unwrap()
}

/// The files that `REPO` followed by `suffix` selects.
fn choose(listing: &Listing, suffix: &str) -> Option<String> {
    let files = listing.gguf(&name(&format!("{REPO}{suffix}")))?.files;
    Some(files.into_iter().map(|file| file.path).collect::<Vec<_>>().join(" "))
}

#[test]
fn quants_are_named_after_their_files() {
    for (path, expected) in [
        ("Llama-3.2-1B-Q4_K_M.gguf", Some("Q4_K_M")),
        ("llama-2-7b.q5_0.GGUF", Some("Q5_0")),
        ("model_iq2_xxs.gguf", Some("IQ2_XXS")),
        ("Qwen3-30B-A3B-UD-Q4_K_XL.gguf", Some("UD-Q4_K_XL")),
        ("m-Q4_0_4_8.gguf", Some("Q4_0_4_8")),
        ("m-Q6_K-2.gguf", Some("Q6_K")),
        ("m-f16-TQ1_0.gguf", Some("TQ1_0")),
        ("m-Q1_0.gguf", Some("Q1_0")),
        ("m-Q2_0_g64.gguf", Some("Q2_0")),
        ("m-PTQ1_0.gguf", Some("PTQ1_0")),
        ("m-f8_e4m3.gguf", Some("F8_E4M3")),
        ("m-FP8.gguf", Some("F8_E4M3")),
        ("m-FP8-Q4_0.gguf", Some("Q4_0")),
        ("m-MXFP4_MOE.gguf", Some("MXFP4_MOE")),
        ("qwen2-fp16.gguf", Some("F16")),
        ("m-Q4_K_S-imatrix.gguf", Some("Q4_K_S")),
        ("Q2_K/model.gguf", Some("Q2_K")),
        ("seq2seq-é.gguf", Some("seq2seq-é.gguf")),
        ("mmproj-F16.gguf", None),
        ("Q8_0/m.mmproj-Q8_0.gguf", None),
        ("imatrix_Q8_0.gguf", None),
        ("m-f16.imatrix.gguf", None),
        ("m-Q8_0-00001-of-00002.gguf", None),
        ("m-Q8_0.gguf.part1of2", None),
    ] {
        let quants = listing_of(&[path]).quants();
        assert_eq!(quants.first().map(|quant| quant.name.as_str()), expected, "{path}");
    }
}

#[test]
fn a_quant_matches_whole_and_in_any_case() {
    let shards = ["Q6_K/m-Q6_K-00001-of-00002.gguf", "Q6_K/m-Q6_K-00002-of-00002.gguf"];
    let others = ["m-BF16.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "mmproj-F16.gguf", "n-Q4_K_M.gguf"];
    let listing = listing_of(&[&others[..], &[shards[1], shards[0]]].concat());
    let quants = listing.quants();
    let names: Vec<&str> = quants.iter().map(|quant| quant.name.as_str()).collect();
    assert_eq!(names, ["Q6_K", "BF16", "Q4_K_M", "UD-Q4_K_XL", "n-Q4_K_M.gguf"]);
    assert_eq!(quants[0].size(), 62);
    for quant in &quants {
        assert_eq!(listing.gguf(&name(&format!("{REPO}:{}", quant.name))).unwrap().files, quant.files);
    }
    assert_eq!(choose(&listing, ":q6_k"), Some(shards.join(" ")));
    assert_eq!(choose(&listing, &format!(":{}", shards[1])), Some(shards.join(" ")));
    assert_eq!(choose(&listing, ":q4_k_xl").unwrap(), "m-UD-Q4_K_XL.gguf");
    assert_eq!(choose(&listing, ":mmproj-F16.gguf").unwrap(), "mmproj-F16.gguf");
    assert_eq!([":Q4_K", ":F16", ":Q4"].map(|quant| choose(&listing, quant)), [None, None, None]);
}

#[test]
fn the_default_is_q8_0_then_safetensors_then_the_nearest_to_four_bits_then_floats() {
    let files = [
        "m-Q8_0.gguf",
        "model.safetensors",
        "m-Q4_K_M.gguf",
        "m-UD-Q4_K_XL.gguf",
        "m-MXFP4.gguf",
        "m-Q6_K.gguf",
        "m-UD-Q3_K_XL.gguf",
        "m-UD-IQ1_S.gguf",
        "m-BF16.gguf",
        "a-F32.gguf",
        "README.md",
    ];
    for (first, file) in files.into_iter().enumerate() {
        let expected = Some(file).filter(|file| file.ends_with(".gguf"));
        assert_eq!(choose(&listing_of(&files[first..]), "").as_deref(), expected);
    }
}

#[test]
fn a_draft_model_is_known_by_its_name_or_its_size() {
    for (files, expected) in [
        (["MTP/a-Q8_0.gguf", "m-Q8_0.gguf"], ["m-Q8_0.gguf"; 2]),
        (["draft-Q8_0.gguf", "m-Q2_K.gguf"], ["m-Q2_K.gguf", "draft-Q8_0.gguf"]),
        (["m-MTP-Q2_K.gguf", "m-MTP-Q8_0.gguf"], ["m-MTP-Q8_0.gguf"; 2]),
    ] {
        assert_eq!(["", ":Q8_0"].map(|quant| choose(&listing_of(&files), quant).unwrap()), expected);
    }
    let world = World::new();
    for (other, size, expected) in [("m-Q4_0.gguf", 500, "m-Q4_0.gguf"), ("m-F32.gguf", 500, "a-Q8_0.gguf")] {
        world.mock.publish(REPO, [("a-Q8_0.gguf", vec![0; 100]), (other, vec![0; size])]);
        assert_eq!(choose(&world.list().unwrap(), "").unwrap(), expected);
    }
}

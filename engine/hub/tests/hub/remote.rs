//! Headers read where they are.

use std::io::ErrorKind;

use plimsoll_gguf::{Encoding, FileError, Gguf, Metadata, TensorSpec, Writer};
use plimsoll_hub::mock::{Fault, TOKEN};

use crate::*;

/// A GGUF with a text of `header` bytes in its metadata, and one tensor of `data` bytes.
fn gguf(header: usize, data: usize, shard: Option<u32>) -> Vec<u8> {
    let mut metadata = Metadata::new();
    metadata.set("text", text(header).as_str());
    if let Some(number) = shard {
        metadata.set("split.no", number);
        metadata.set("split.count", 2u32);
    }
    let tensor = TensorSpec::new(format!("t{shard:?}"), &[data as u64 / 4], Encoding::F32).unwrap();
    let mut writer = Writer::new(Vec::new(), &metadata, &[tensor]).unwrap();
    writer.write_data(&vec![0; data]).unwrap();
    writer.finish().unwrap()
}

/// Its period divides no offset that the tests ask for, so bytes from the wrong place show.
fn text(len: usize) -> String {
    "abcdefg".repeat(len / 7)
}

fn open(hub: &Hub) -> Result<Gguf, FileError> {
    let listing = hub.list(&name(REPO)).unwrap();
    Gguf::open_with(&hub.file_url(&listing, &listing.files()[0]), |url| hub.open_url(url))
}

#[track_caller]
fn assert_text(model: &Gguf, len: usize) {
    assert!(model.header().require::<&str>("text").unwrap() == text(len), "the text differs");
}

#[test]
fn a_header_is_read_by_range_and_resumed() {
    let world = World::new();
    world.mock.publish(REPO, [(MODEL, gguf(1_500_000, 4 << 20, None))]);
    world.mock.inject("/cdn/", 1, Fault::DropAfter(100));
    let model = open(&world.hub()).unwrap();
    assert_text(&model, 1_500_000);
    assert_eq!(model.tensor_bytes(), 4 << 20);
    assert_eq!(world.ranges(), ["bytes=0-1048575", "bytes=100-1048575", "bytes=1048576-2097151"]);
    assert!(!world.config().cache.exists());
}

#[test]
fn the_weights_are_not_read_even_if_range_is_ignored() {
    let world = World::new();
    world.mock.publish(REPO, [(MODEL, gguf(1_500_000, 4 << 20, None))]);
    world.mock.inject("/cdn/", ALWAYS, Fault::IgnoreRange);
    // A client that wanted one byte more would fail.
    world.mock.inject("/cdn/", ALWAYS, Fault::DropAfter(2 << 20));
    assert_text(&open(&world.hub()).unwrap(), 1_500_000);
    assert_eq!(world.ranges().len(), 2);
}

#[test]
fn shards_are_found_beside_the_first_and_a_missing_one_is_named() {
    let world = World::new();
    let shard = |n: u32| (format!("a b/m-0000{}-of-00002.gguf", n + 1), gguf(7, 64, Some(n)));
    world.mock.publish(REPO, [shard(0), shard(1)]);
    assert_eq!(open(&world.hub()).unwrap().tensor_bytes(), 128);
    assert_eq!(world.ranges().len(), 2);

    world.mock.publish(REPO, [shard(0)]);
    let message = open(&world.hub()).unwrap_err().to_string();
    let missing =
        "m-00002-of-00002.gguf: this shard of a split model is missing; put all of them in one folder";
    assert!(message.ends_with(missing), "{message}");
}

#[test]
fn another_server_gets_no_token_and_is_not_ruled_out_by_offline() {
    let world = World::new();
    let other = World::new();
    let hub =
        hub(changed(world.config(), |config| (config.token, config.offline) = (Some(TOKEN.into()), true)));
    let url = |world: &World, file| format!("{}/{REPO}/resolve/main/{file}", world.mock.endpoint());
    assert_eq!(plimsoll_gguf::Source::size(&hub.open_url(&url(&other, MODEL)).unwrap()), 600_000);
    assert!(other.mock.requests().iter().all(|request| request.token.is_none()));

    let kind = |url: &str| hub.open_url(url).err().unwrap().kind();
    assert_eq!(kind(&url(&other, "absent.gguf")), ErrorKind::NotFound);
    assert_eq!([kind(&url(&world, MODEL)), kind("x.gguf")], [ErrorKind::Other; 2]);
    assert_eq!(world.mock.requests().len(), 0);
}

#[test]
fn an_empty_file_or_a_web_page_is_called_what_it_is() {
    for (bytes, expected) in [("", "it is empty"), ("<html>", "it looks like a saved web page")] {
        let world = World::new();
        world.mock.publish(REPO, [(MODEL, bytes)]);
        let message = open(&world.hub()).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

/// Prism's repositories have Q2_0 in groups of 128 under the plain name, and llama.cpp's beside it.
#[test]
fn a_file_in_a_forks_type_is_chosen_only_if_there_is_no_other() {
    let tensor = TensorSpec::new("t", &[1024, 32], Encoding::Q2_0).unwrap();
    let mut writer = Writer::new(Vec::new(), &Metadata::new(), &[tensor]).unwrap();
    writer.write_data(&[0; 512 * 18]).unwrap();
    let standard = writer.finish().unwrap();
    let forked = standard[..standard.len() - 256 * (2 * 18 - 34)].to_vec();
    let files = [("m-Q2_0.gguf", forked), ("m-Q2_0_g64.gguf", standard)];
    let chosen = |count: usize, suffix: &str| {
        let world = World::new();
        world.mock.publish(REPO, files[..count].iter().cloned());
        let choice = world.hub().choose(&world.list().unwrap(), &name(&format!("{REPO}{suffix}"))).unwrap();
        choice.header.map(|_| choice.quant.files[0].path.clone()).map_err(|error| error.to_string())
    };
    for suffix in ["", ":q2_0"] {
        assert_eq!(chosen(2, suffix).unwrap(), "m-Q2_0_g64.gguf");
        assert!(chosen(1, suffix).unwrap_err().contains("Prism's Q2_0 with groups of 128"));
    }
    assert!(chosen(2, ":m-Q2_0.gguf").is_err());
}

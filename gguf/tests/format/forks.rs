//! Tensor types of llama.cpp's forks, some of which have the numbers of its own.

use plimsoll_gguf::{Encoding, Error, Gguf, Header, Kind, Ranged};

use crate::Raw;

const SHAPE: [u64; 2] = [1024, 32];
const VALUES: u64 = SHAPE[0] * SHAPE[1];

/// A file with a tensor of [`SHAPE`] for each type number and span.
fn file(tensors: &[(u32, u64)]) -> Vec<u8> {
    with_tensors(Raw::new(3, tensors.len() as u64, 0), tensors)
}

fn with_tensors(mut raw: Raw, tensors: &[(u32, u64)]) -> Vec<u8> {
    let mut offset = 0;
    for (index, &(id, span)) in tensors.iter().enumerate() {
        raw = raw.tensor(&format!("t{index}"), &SHAPE, id, offset);
        offset += span;
    }
    let Raw(mut bytes) = raw;
    bytes.resize(bytes.len().next_multiple_of(32) + offset as usize, 0);
    bytes
}

fn own(encoding: Encoding) -> (u32, u64) {
    (encoding.id(), encoding.bytes_for(VALUES).unwrap())
}

#[test]
fn a_forks_type_is_named_wherever_it_lies() {
    for (tensor, expected) in [
        (
            (42, VALUES / 128 * 34),
            "type 42, Prism's Q2_0 with groups of 128, which is not supported; use the",
        ),
        ((43, VALUES / 32 * 33), "type 43, FP8 with block scales, such as Unsloth's MXFP8"),
        ((142, VALUES / 128 * 34), "type 142, Prism's PQ2_0"),
        ((143, VALUES / 128 * 28), "type 143, Prism's PTQ1_0"),
        ((45, VALUES / 2), "type 45, one of TurboQuant's"),
        ((144, VALUES / 2), "type 144, one of ik_llama.cpp's"),
        ((41, VALUES / 32 * 14), "spans 14336 bytes, and as Q1_0 it would have 4608"),
        ((42, VALUES / 128 * 68), "a fork that gives type 42 another meaning"),
    ] {
        let other = own(Encoding::F16);
        for tensors in [&[tensor][..], &[tensor, other], &[other, tensor], &[tensor, tensor]] {
            let message = Header::read(file(tensors)).unwrap_err().to_string();
            assert!(message.contains(expected), "{tensors:?}: {message}");
        }
    }
    let short = Header::read(file(&[(43, VALUES / 128 * 50), own(Encoding::F16)]));
    assert!(matches!(short, Err(Error::Span { expected: VALUES, found: 12_800, .. })), "{short:?}");
}

#[test]
fn llama_cpps_own_types_are_read() {
    for encoding in [Encoding::Q1_0, Encoding::Q2_0, Encoding::F8_E4M3] {
        let (id, bytes) = own(encoding);
        // Padding may end a file. More than that may, once another tensor has shown what the number means.
        for tensors in [&[(id, bytes)][..], &[(id, bytes + 31)], &[(id, bytes), (id, bytes + 1024)]] {
            let header = Header::read(file(tensors)).unwrap();
            assert!(header.tensors().iter().all(|tensor| tensor.encoding() == encoding));
        }
        for tensors in [&[(id, bytes - 1)][..], &[(id, bytes), (id, VALUES / 128 * 17)]] {
            assert!(matches!(Header::read(file(tensors)), Err(Error::Truncated { .. })), "{tensors:?}");
        }
    }
}

/// Unsloth's files have one MXFP8 table, alone in a shard.
#[test]
fn a_remote_shard_is_checked_by_its_size() {
    let open = |span: u64| {
        Gguf::open_with("m-00001-of-00002.gguf", |name| {
            let number = u16::from(name.contains("00002-of"));
            let raw = Raw::new(3, number.into(), 2).key("split.no", Kind::U16).put(number);
            let raw = raw.key("split.count", Kind::U16).put(2u16);
            let bytes = with_tensors(raw, &[(43, span)][..number.into()]);
            Ok(Ranged::new(bytes.len() as u64, move |offset, buffer: &mut [u8]| {
                buffer.copy_from_slice(&bytes[offset as usize..][..buffer.len()]);
                Ok(())
            }))
        })
    };
    assert_eq!(open(VALUES).unwrap().tensor_bytes(), VALUES);
    let message = open(VALUES / 32 * 33).unwrap_err().to_string();
    assert!(message.starts_with("m-00002-of-00002.gguf: ") && message.contains("MXFP8"), "{message}");
}

//! Sound files.

use std::io;
use std::sync::mpsc;

use plimsoll_gguf::{Array, Encoding, Error, Gguf, Header, Kind, Metadata, Ranged, Value, Writer};

use crate::{Raw, data_of, sample, spec, write};

#[test]
fn every_type_round_trips_alone_and_in_an_array() {
    macro_rules! check {
        ($($value:expr => $expected:expr,)*) => {$(
            let file = write(Metadata::new().set("one", $value).set("two", vec![$value; 2]), &[]);
            let header = Header::read(file.clone()).unwrap();
            assert_eq!(header.require::<Value>("one").unwrap(), $expected);
            let array: Array = header.require("two").unwrap();
            assert_eq!((array.kind(), array.iter().collect()), ($expected.kind(), vec![$expected; 2]));
            assert_eq!(write(&copy_of(&header), &[]), file);
        )*};
    }
    check! {
        u8::MAX => Value::U8(u8::MAX),
        i8::MIN => Value::I8(i8::MIN),
        0xfedcu16 => Value::U16(0xfedc),
        i16::MIN => Value::I16(i16::MIN),
        0xfedc_ba98u32 => Value::U32(0xfedc_ba98),
        i32::MIN => Value::I32(i32::MIN),
        u64::MAX - 1 => Value::U64(u64::MAX - 1),
        i64::MIN => Value::I64(i64::MIN),
        -1.5e-7f32 => Value::F32(-1.5e-7),
        1e300f64 => Value::F64(1e300),
        true => Value::Bool(true),
        "naïve\0" => Value::String("naïve\0".as_bytes()),
    }
}

fn copy_of(header: &Header) -> Metadata {
    let mut metadata = Metadata::new();
    for (key, value) in header.metadata() {
        metadata.copy(key, value);
    }
    metadata
}

#[test]
fn nested_arrays_round_trip() {
    fn elements(value: Value<'_>) -> impl Iterator<Item = Value<'_>> {
        value.to::<Array>().unwrap().iter()
    }
    let nested = vec![vec![vec!["a", "bc"], vec![]], vec![], vec![vec![""]]];
    let file = write(Metadata::new().set("nested", &nested).set("after", 1u8), &[]);
    let header = Header::read(file.clone()).unwrap();
    let read: Vec<Vec<Vec<&str>>> = elements(header.require("nested").unwrap())
        .map(|middle| {
            elements(middle).map(|inner| elements(inner).map(|v| v.to().unwrap()).collect()).collect()
        })
        .collect();
    assert_eq!(read, nested);
    assert_eq!(write(&copy_of(&header), &[]), file);
}

#[test]
fn integers_convert_when_in_range_and_mismatches_are_named() {
    let header = Header::read(write(Metadata::new().set("small", 7u8).set("negative", -1i64), &[])).unwrap();
    assert_eq!(header.require::<u64>("small").unwrap(), 7);
    assert_eq!(header.require::<f32>("negative").unwrap(), -1.0);
    assert_eq!(header.get::<u32>("absent").unwrap(), None);
    let message = |key| header.require::<u32>(key).unwrap_err().to_string();
    assert_eq!(message("absent"), "the metadata key \"absent\" is missing");
    assert_eq!(
        message("negative"),
        "the metadata key \"negative\" should be an integer from 0 to 4294967295, but is -1"
    );
}

#[test]
fn a_string_need_not_be_utf8() {
    let header = Header::read(write(Metadata::new().copy("token", Value::String(b"\xff\n")), &[])).unwrap();
    assert_eq!(header.require::<&[u8]>("token").unwrap(), b"\xff\n");
    assert!(
        header.get::<&str>("token").unwrap_err().to_string().ends_with("UTF-8 text, but is \"\u{fffd}\\n\"")
    );
}

#[test]
fn version_2_is_read() {
    let header = Raw::new(2, 1, 1).key("k", Kind::U32).put(9u32).tensor("t", &[32, 2], 8, 0).read().unwrap();
    assert_eq!((header.version(), header.require::<u32>("k").unwrap()), (2, 9));
    assert_eq!(*header.tensors()[0], spec("t", &[32, 2], Encoding::Q8_0));
    assert_eq!(header.tensors()[0].range(), 96..164);
}

#[test]
fn tensors_may_be_stored_in_another_order_than_the_table() {
    let header = Raw::new(3, 2, 0).tensor("a", &[8], 0, 64).tensor("b", &[8], 0, 0).read().unwrap();
    assert_eq!(header.tensors().iter().map(|tensor| tensor.range()).collect::<Vec<_>>(), [160..192, 96..128]);
}

#[test]
fn data_is_found_at_any_alignment() {
    let folder = tempfile::tempdir().unwrap();
    let specs = [
        spec("odd", &[3], Encoding::F16),
        spec("empty", &[0, 5], Encoding::F32),
        spec("scalar", &[], Encoding::F32),
        spec("four", &[256, 1, 2, 3], Encoding::Q6_K),
    ];
    for alignment in [1u32, 8, 64, 4096] {
        let path = folder.path().join(format!("{alignment}.gguf"));
        std::fs::write(&path, write(Metadata::new().set("general.alignment", alignment), &specs)).unwrap();
        let model = Gguf::open(&path).unwrap();
        assert_eq!(model.tensor_bytes(), 6 + 4 + 6 * 210);
        for spec in &specs {
            let tensor = model.tensor(spec.name()).unwrap();
            assert_eq!((&**tensor, tensor.range().start % u64::from(alignment)), (spec, 0));
            assert_eq!(model.data(tensor).unwrap(), data_of(spec));
        }
    }
}

#[test]
fn a_ranged_source_reads_little_more_than_the_header() {
    let mut metadata = Metadata::new();
    metadata.set("tokens", vec!["twelve bytes"; 130_000]);
    let mut head = Vec::new();
    let size =
        Writer::new(&mut head, &metadata, &[spec("huge", &[1 << 38], Encoding::F32)]).unwrap().file_size();
    head.resize(4 << 20, 0);
    let (log, reads) = mpsc::channel();
    let source = Ranged::new(size, move |offset, buffer: &mut [u8]| {
        log.send((offset >> 20, buffer.len() >> 20)).unwrap();
        buffer.copy_from_slice(&head[offset as usize..][..buffer.len()]);
        Ok(())
    });
    let header = Header::read(source).unwrap();
    assert_eq!(header.require::<Array>("tokens").unwrap().iter().count(), 130_000);
    assert_eq!(header.tensors()[0].range().end, size);
    assert_eq!(reads.try_iter().collect::<Vec<_>>(), [(0, 1), (1, 1), (2, 2)]);
}

#[test]
fn a_failing_source_gives_its_own_error() {
    let source = Ranged::new(1000, |_, _: &mut [u8]| Err(io::ErrorKind::TimedOut.into()));
    assert!(matches!(Header::read(source), Err(Error::Io(error)) if error.kind() == io::ErrorKind::TimedOut));
}

#[test]
fn a_model_that_is_not_mapped_has_no_data() {
    let model = Gguf::open_with("sample.gguf", |_| Ok(sample())).unwrap();
    assert_eq!(model.data(model.tensor("vector").unwrap()), None);
}

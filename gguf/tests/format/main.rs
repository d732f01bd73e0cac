//! The reader and the writer, through their public interface.

mod damage;
mod forks;
mod reading;
mod shards;
mod writing;
mod zeros;

use plimsoll_gguf::{Encode, Encoding, Error, Header, Kind, Metadata, TensorSpec, Writer};

fn spec(name: &str, shape: &[u64], encoding: Encoding) -> TensorSpec {
    TensorSpec::new(name, shape, encoding).unwrap()
}

/// Bytes that depend on the tensor's name.
fn data_of(spec: &TensorSpec) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(spec.name().bytes().map(u64::from).sum());
    (0..spec.bytes()).map(|_| random.u8(..)).collect()
}

fn write(metadata: &Metadata, specs: &[TensorSpec]) -> Vec<u8> {
    let mut writer = Writer::new(Vec::new(), metadata, specs).unwrap();
    specs.iter().for_each(|spec| writer.write_data(&data_of(spec)).unwrap());
    writer.finish().unwrap()
}

/// A small file with a bit of everything. It ends on its last tensor's last byte.
fn sample() -> Vec<u8> {
    let mut metadata = Metadata::new();
    metadata.set("name", "sample").set("count", 7u32).set("words", vec!["a", "", "ccc"]);
    metadata.set("nested", vec![vec![1i16, 2], vec![]]).set("general.alignment", 32u32);
    write(&metadata, &[spec("matrix", &[32, 3], Encoding::Q4_0), spec("vector", &[8], Encoding::F32)])
}

/// A file built field by field, so that it can break rules that the writer keeps.
struct Raw(Vec<u8>);

impl Raw {
    fn new(version: u32, tensors: u64, keys: u64) -> Self {
        Self(b"GGUF".to_vec()).put(version).put(tensors).put(keys)
    }

    fn put(mut self, value: impl Encode) -> Self {
        value.encode(&mut self.0);
        self
    }

    fn key(self, name: &str, kind: Kind) -> Self {
        self.put(name).put(kind as u32)
    }

    fn tensor(self, name: &str, shape: &[u64], encoding: u32, offset: u64) -> Self {
        shape.iter().fold(self.put(name).put(shape.len() as u32), Self::put).put(encoding).put(offset)
    }

    /// Reads it, with room for some tensor data after it.
    fn read(mut self) -> Result<Header, Error> {
        self.0.resize(self.0.len() + 256, 0);
        Header::read(self.0)
    }

    fn refusal(self) -> String {
        self.read().unwrap_err().to_string()
    }
}

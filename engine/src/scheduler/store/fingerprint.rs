//! What ties a record to the model and the settings that computed it.

use std::io;

use plimsoll_gguf::{Mapping, Stamp};

use super::Key;
use crate::Engine;
use crate::exec::platform::{FileExt, identity};

/// The places at which each shard is sampled.
const SAMPLES: u64 = 64;

#[derive(PartialEq)]
pub(super) struct Fingerprint {
    /// Of the shards of the model, its adapters and its draft head, as they were mapped.
    stamps: Vec<Stamp>,
    weights: Key,
    whole: Key,
}

impl Fingerprint {
    /// An adjusted engine keeps the weights that it has read while their stamps stay the same. So they also keep their
    /// `earlier` identity, whatever has become of the file.
    pub(super) fn of(engine: &Engine, earlier: Option<&Self>) -> Self {
        let shards = Vec::from_iter(engine.cached_shards());
        let stamps = Vec::from_iter(shards.iter().map(|shard| shard.stamp()));
        let kept = earlier.filter(|earlier| earlier.stamps == stamps).map(|earlier| earlier.weights);
        // Weights that cannot be identified share records with no other load.
        let unique = |_| std::array::from_fn(|_| fastrand::u8(..));
        let weights = kept.unwrap_or_else(|| identify(&shards).unwrap_or_else(unique));
        let whole = blake3::keyed_hash(&weights, engine.loaded.allocations.cache_format.as_bytes()).into();
        Self { stamps, weights, whole }
    }

    /// The name of `key`'s record among those of every model.
    pub(super) fn mix(&self, key: &Key) -> Key {
        blake3::keyed_hash(&self.whole, key).into()
    }
}

/// Hashing every weight would take longer than the load, so this is what the file system knows of each shard. The
/// samples are for those that keep no true times, such as an image's.
fn identify(shards: &[&Mapping]) -> io::Result<Key> {
    let mut hasher = blake3::Hasher::new();
    for shard in shards {
        let metadata = shard.file().metadata()?;
        if Stamp::from(metadata.clone()) != shard.stamp() {
            return Err(io::Error::other("the file has changed"));
        }
        hasher.update(&metadata.len().to_le_bytes()).update(bytemuck::cast_slice(&identity(&metadata)));
        for index in 0..SAMPLES {
            let mut sample = [0; 256];
            let count = shard.file().read_at(&mut sample, metadata.len() / SAMPLES * index)?;
            hasher.update(&sample[..count]);
        }
    }
    Ok(hasher.finalize().into())
}

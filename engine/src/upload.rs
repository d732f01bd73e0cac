//! Moves weights from the file to a device, a few megabytes at a time.

use std::io;

use plimsoll_backend_api::graph::Weight;
use plimsoll_backend_api::{Address, ROW_GROUP, Rows};
use plimsoll_gguf::{Gguf, Mapping, Shard, Tensor};
use plimsoll_model::Source;

use crate::devices::Opened;
use crate::extent::Extent;
use crate::files::{File, Files};
use crate::platform::FileExt;
use crate::{Error, Result};

/// The bytes of the file that are in memory at once, unless one group of rows is larger. They are part of the
/// host's reserve.
const CHUNK_BYTES: usize = 4 << 20;

#[derive(Default)]
pub(crate) struct Uploader {
    /// For each file, each shard's name and mapping.
    shards: Vec<Vec<(String, Mapping)>>,
    /// Where data is read to; `None` if it is taken from the mapping.
    staging: Option<Vec<u8>>,
    /// Where the pages start that are still mapped, of a tensor whose further experts come next.
    unreleased: Option<usize>,
}

impl Uploader {
    pub(crate) fn new(files: Files<'_>, through_mapping: bool) -> Result<Self> {
        let mapped = |shard: &Shard| match shard.mapping() {
            Some(mapping) => Ok((shard.name().to_owned(), mapping.clone())),
            None => Err(Error::Io {
                file: shard.name().into(),
                error: io::Error::other("only its header is here"),
            }),
        };
        let shards =
            files.all().into_iter().map(|file| file.into_iter().flat_map(Gguf::shards).map(mapped).collect());
        let staging = (!through_mapping).then(Vec::new);
        Ok(Self { shards: shards.collect::<Result<_>>()?, staging, unreleased: None })
    }

    pub(crate) fn mapping(&self, file: File, source: &Source) -> &Mapping {
        &self.shards[file as usize][source.tensor.shard()].1
    }

    fn read(&self, file: File, tensor: &Tensor, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (name, mapping) = &self.shards[file as usize][tensor.shard()];
        let read = mapping.file().read_exact_at(bytes, tensor.range().start + offset as u64);
        read.map_err(|error| Error::Io { file: name.clone(), error })
    }

    /// Adds some rows of a table to `sum`, each by its weight. The table is as wide as `sum`.
    pub(crate) fn mix(&self, file: File, table: &Tensor, rows: &[(u32, f32)], sum: &mut [f32]) -> Result<()> {
        let (encoding, height) = (table.encoding(), table.values() / sum.len() as u64);
        let (mut bytes, mut values) = (vec![0; (table.bytes() / height) as usize], vec![0.0; sum.len()]);
        for &(row, weight) in rows.iter().filter(|(_, weight)| *weight != 0.0) {
            let decoder = encoding.decoder().filter(|_| u64::from(row) < height);
            let decoder =
                decoder.ok_or_else(|| Error::Input(format!("{} has no row {row}", table.name())))?;
            self.read(file, table, row as usize * bytes.len(), &mut bytes)?;
            decoder.decode(&bytes, &mut values);
            sum.iter_mut().zip(&values).for_each(|(sum, value)| *sum += weight * value);
        }
        Ok(())
    }

    /// Gathers a run of each of the tensor's rows, for each lot of the weight's.
    fn upload_transposed(
        &self,
        device: &mut Opened,
        (weight, file, tensor): (&Weight, File, &Tensor),
        address: Address,
    ) -> Result<()> {
        let (stride, size) = (weight.row_bytes(), tensor.encoding().block_bytes());
        let step = CHUNK_BYTES.div_ceil(stride).next_multiple_of(ROW_GROUP as usize);
        for first in (0..weight.rows).step_by(step) {
            let count = (weight.rows - first).min(step as u32);
            let (mut run, mut bytes) = (vec![0; count as usize * size], vec![0; count as usize * stride]);
            for column in 0..weight.columns as usize {
                self.read(file, tensor, (column * weight.rows as usize + first as usize) * size, &mut run)?;
                for (row, value) in bytes.chunks_mut(stride).zip(run.chunks(size)) {
                    row[column * size..][..size].copy_from_slice(value);
                }
            }
            let rows = Rows { slot: 0, first, count, stride, bytes: &bytes };
            device.call(|device| device.load_weight(weight, address, &rows))?;
        }
        Ok(())
    }

    /// Puts one matrix of `source` into its own slot of the weight at `address`. Through the mapping, all of a
    /// tensor's experts must come, in order.
    pub(crate) fn upload(
        &mut self,
        device: &mut Opened,
        (weight, file, source): (&Weight, File, &Source),
        expert: u32,
        address: Address,
    ) -> Result<()> {
        if source.transposed {
            return self.upload_transposed(device, (weight, file, &source.tensor), address);
        }
        let (name, mapping) = &self.shards[file as usize][source.tensor.shard()];
        if expert >= weight.experts.max(1) {
            return Err(Error::Input(format!("expert {expert} was chosen, and does not exist")));
        }
        for extent in Extent::all(weight, source, expert, CHUNK_BYTES) {
            let range = &extent.range;
            let bytes = match &mut self.staging {
                Some(staging) => {
                    staging.resize(staging.len().max(range.len()), 0);
                    let read = mapping.file().read_exact_at(&mut staging[..range.len()], range.start as u64);
                    read.map_err(|error| Error::Io { file: name.clone(), error })?;
                    &staging[..range.len()]
                }
                None => &mapping.as_ref()[range.clone()],
            };
            device.call(|device| device.load_weight(weight, address, &extent.rows(expert, bytes)))?;
            // Releasing interrupts every other thread, so small experts are released several at a time.
            let start = self.unreleased.take().unwrap_or(range.start);
            if expert + 1 < weight.experts && range.end.abs_diff(start) < CHUNK_BYTES {
                self.unreleased = Some(start);
            } else if self.staging.is_none() {
                // A fault also maps the pages around it, so those before the range go too.
                mapping.release(start.saturating_sub(CHUNK_BYTES)..range.end);
            }
        }
        Ok(())
    }
}

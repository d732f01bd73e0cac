//! Looks each token's n-gram embeddings up in a table that stays in the file, through the planned cache of its rows.

use plimsoll_backend_api::Step;
use plimsoll_model::NGrams;
use plimsoll_placement::RowCache;

use crate::Result;
use crate::exec::devices::{DeviceAddress, Devices, after};
use crate::exec::upload::Uploader;
use crate::plan::files::File;

/// The tokens whose rows are asked of the disk together, and held on the heap.
const TOKENS_AT_ONCE: usize = 64;

/// One span's tokens, after as many of its sequence's earlier ones as an n-gram can need.
pub(crate) struct Text {
    tokens: Vec<u32>,
    earlier: usize,
}

pub(crate) struct NGramTable {
    file: File,
    cache: RowCache,
    history: DeviceAddress,
    /// A slot's tag is 1 more than the number of its row over the number of slots; 0 if it is empty.
    tags: DeviceAddress,
}

impl NGramTable {
    /// Empties the cache.
    pub(crate) fn new(
        devices: &mut Devices,
        file: File,
        cache: RowCache,
        [history, tags]: [DeviceAddress; 2],
    ) -> Result<Self> {
        devices.write_rows(tags, [cache.slots as usize, 1], |_, _| Ok(()))?;
        Ok(Self { file, cache, history, tags })
    }

    /// Adds a step's tokens to their sequences' histories. `is_text` is empty in a step without images.
    pub(crate) fn advance(
        &self,
        devices: &mut Devices,
        step: &Step<'_>,
        image_token: u32,
        is_text: &[f32],
    ) -> Result<Vec<Text>> {
        let each = step.placed_spans().map(|(first, span)| {
            let history = after(self.history, u64::from(span.sequence) * 4 * RowCache::HISTORY as u64);
            let earlier = RowCache::HISTORY.min(span.position as usize);
            let mut tokens = vec![0; earlier];
            devices.read(history, bytemuck::cast_slice_mut(&mut tokens))?;
            let token =
                |row: usize| if is_text.get(row) == Some(&0.0) { image_token } else { step.tokens[row] };
            tokens.extend((first..first + span.len as usize).map(token));
            devices.write(
                history,
                bytemuck::cast_slice(&tokens[tokens.len().saturating_sub(RowCache::HISTORY)..]),
            )?;
            Ok(Text { tokens, earlier })
        });
        each.collect()
    }

    /// Writes one layer's embeddings of the step's tokens to `to`.
    pub(crate) fn feed(
        &self,
        devices: &mut Devices,
        uploader: &Uploader,
        ngrams: &NGrams,
        texts: &[Text],
        mut to: DeviceAddress,
    ) -> Result<()> {
        let table = &ngrams.table;
        let decoder = table.encoding().decoder().expect("it was described");
        let ends =
            texts.iter().flat_map(|text| (text.earlier..text.tokens.len()).map(|last| &text.tokens[..=last]));
        let mut bytes = vec![0; self.cache.row_bytes as usize];
        for ends in Vec::from_iter(ends).chunks(TOKENS_AT_ONCE) {
            let rows = Vec::from_iter(ends.iter().flat_map(|tokens| ngrams.rows(tokens)));
            // The rows lie all over the table. Once all are asked for, the disk reads them side by side.
            for &row in &rows {
                if !self.holds(devices, row)? {
                    uploader.read_ahead(self.file, table, row);
                }
            }
            let mut values = vec![0.0; rows.len() * table.shape()[0] as usize];
            for (&row, values) in rows.iter().zip(values.chunks_mut(table.shape()[0] as usize)) {
                let slot = after(self.tags, self.cache.slot(row % self.cache.slots));
                if self.holds(devices, row)? {
                    devices.read(slot, &mut bytes)?;
                } else {
                    uploader.read_row(self.file, table, row, &mut bytes)?;
                    let (place, tag) = self.tag(row);
                    devices.write(slot, &bytes).and_then(|()| devices.write(place, &tag))?;
                }
                decoder.decode(&bytes, values);
            }
            devices.write(to, bytemuck::cast_slice(&values))?;
            to = after(to, size_of_val(&values[..]) as u64);
        }
        Ok(())
    }

    /// Where the tag of a row's slot is, and what it is while the slot has that row.
    fn tag(&self, row: u64) -> (DeviceAddress, [u8; 4]) {
        (after(self.tags, 4 * (row % self.cache.slots)), ((row / self.cache.slots + 1) as u32).to_ne_bytes())
    }

    fn holds(&self, devices: &mut Devices, row: u64) -> Result<bool> {
        let (place, tag) = self.tag(row);
        let mut found = [0; 4];
        devices.read(place, &mut found).map(|()| found == tag)
    }
}

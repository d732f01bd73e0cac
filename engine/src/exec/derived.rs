//! Feeds the sides that follow from a step's tokens and their positions.

use plimsoll_backend_api::Step;
use plimsoll_gguf::Tensor;
use plimsoll_model::{Derived, Model, Side};

use crate::Result;
use crate::exec::executor::{Executor, Extras};
use crate::exec::runtime::Runtime;
use crate::exec::upload::Uploader;
use crate::plan::files::File;

/// Above any weight that a router can give an expert, and small enough to leave those weights their order.
const FIXED_EXPERT: f32 = 1e6;

pub(crate) struct DerivedSide {
    side: Side,
    width: usize,
    how: Derived,
}

pub(crate) fn derived_sides(model: &Model, file: File, uploader: &Uploader) -> Result<Vec<DerivedSide>> {
    let sized = |(side, how): &(Side, Derived)| {
        let (_, shape) = model.sides.iter().find(|(fed, _)| fed == side)?;
        Some(DerivedSide { side: *side, width: shape.width as usize, how: how.clone() })
    };
    let all = Vec::from_iter(model.derived.iter().filter_map(sized));
    for DerivedSide { width, how, .. } in &all {
        if let Derived::HashedExperts(table) = how {
            check_experts(table, *width, file, uploader)?;
        }
    }
    Ok(all)
}

/// Each row of a table for hash routing must name different ones of `count` experts.
fn check_experts(table: &Tensor, count: usize, file: File, uploader: &Uploader) -> Result<()> {
    const ROWS: usize = 256;
    let used = table.shape()[0] as usize;
    let values = table.values() as usize;
    for start in (0..values).step_by(ROWS * used) {
        let mut rows = vec![0u32; (ROWS * used).min(values - start)];
        uploader.read(file, table, size_of::<u32>() * start, bytemuck::cast_slice_mut(&mut rows))?;
        for row in rows.chunks_mut(used) {
            row.sort_unstable();
            let repeated = row.windows(2).find(|pair| pair[0] == pair[1]).map(|pair| pair[0]);
            let problem = match (repeated, row[used - 1]) {
                (Some(expert), _) => {
                    format!("names expert {expert} twice for a token, which is not supported")
                }
                (None, last) if last as usize >= count => format!("names expert {} of {count}", last as i32),
                _ => continue,
            };
            return Err(uploader.invalid(file, table, &problem));
        }
    }
    Ok(())
}

impl Executor {
    /// The strides of the [block positions](Side::BlockPositions) that it is fed.
    pub(crate) fn block_strides(&self) -> impl Iterator<Item = u32> {
        self.derived
            .iter()
            .filter_map(|own| if let Side::BlockPositions(stride) = own.side { Some(stride) } else { None })
    }

    /// Writes each of them that `extras` does not bring.
    pub(super) fn feed_derived(
        &self,
        runtime: &mut Runtime,
        step: &Step<'_>,
        extras: Extras<'_>,
    ) -> Result<()> {
        if self.derived.is_empty() {
            return Ok(());
        }
        let positions =
            Vec::from_iter(step.spans.iter().flat_map(|span| span.position..span.position + span.len));
        let Runtime { devices, uploader, .. } = runtime;
        let mut texts = None;
        for DerivedSide { side, width, how } in &self.derived {
            if extras.sides.iter().any(|(given, _)| given == side) {
                continue;
            }
            let to = self.fed(*side);
            if let (Derived::NGrams(ngrams), Some(table)) = (how, &self.ngrams) {
                let texts = match &texts {
                    Some(texts) => texts,
                    None => texts.insert(table.advance(devices, step, ngrams.image_token, extras.is_text)?),
                };
                table.feed(devices, uploader, ngrams, texts, to)?;
                continue;
            }
            devices.write_rows(to, [positions.len(), *width], |row, values| {
                match *how {
                    Derived::BlockPositions { stride } => {
                        values.fill((positions[row] + 1).saturating_sub(stride) as f32)
                    }
                    Derived::QueryScale { growth, floor } => {
                        values
                            .fill(1.0 + growth * ((positions[row] + 1) as f32 / floor as f32).max(1.0).ln());
                    }
                    Derived::HashedExperts(ref table) => {
                        let mut experts = vec![0u32; table.shape()[0] as usize];
                        uploader.read_row(
                            self.file,
                            table,
                            step.tokens[row].into(),
                            bytemuck::cast_slice_mut(&mut experts),
                        )?;
                        // The table was checked at the load, but its file may have been written since.
                        for expert in experts.into_iter().filter(|&expert| (expert as usize) < *width) {
                            values[expert as usize] = FIXED_EXPERT;
                        }
                    }
                    _ => unreachable!("{side:?} is not derived here"),
                }
                Ok(())
            })?;
        }
        Ok(())
    }
}

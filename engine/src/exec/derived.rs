//! Feeds the sides that follow from a step's tokens and their positions.

use plimsoll_backend_api::Step;
use plimsoll_model::{Derived, Model, Side};

use crate::Result;
use crate::exec::executor::{Executor, Extras};
use crate::exec::runtime::Runtime;

/// Above any weight that a router can give an expert, and small enough to leave those weights their order.
const FIXED_EXPERT: f32 = 1e6;

pub(crate) struct DerivedSide {
    side: Side,
    width: usize,
    how: Derived,
}

pub(crate) fn derived_sides(model: &Model) -> Vec<DerivedSide> {
    let sized = |(side, how): &(Side, Derived)| {
        let (_, shape) = model.sides.iter().find(|(fed, _)| fed == side)?;
        Some(DerivedSide { side: *side, width: shape.width as usize, how: how.clone() })
    };
    model.derived.iter().filter_map(sized).collect()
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
                        for expert in experts {
                            let offset = values.get_mut(expert as usize).filter(|offset| **offset == 0.0);
                            let problem = || {
                                format!("names expert {expert} twice for a token, or there is no such expert")
                            };
                            *offset.ok_or_else(|| uploader.invalid(self.file, table, &problem()))? =
                                FIXED_EXPERT;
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

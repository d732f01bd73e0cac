//! How far a result may be from the reference's.

use plimsoll_backend_api::graph::{Element, Shape};

use crate::subject::{Checked, require};

/// The root mean square of the errors, as a share of that of the values.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tolerance {
    usual: f64,
    strict: f64,
}

impl Tolerance {
    /// Values that are only moved.
    pub(crate) const MOVED: Self = Self { usual: 0.0, strict: 0.0 };
    /// Weights that are only decoded, perhaps with a fused multiply and add.
    pub(crate) const DECODED: Self = Self { usual: 1e-5, strict: 0.0 };
    /// Arithmetic in `f32`, with a GPU's quick exponentials and sines.
    pub(crate) const FLOAT: Self = Self { usual: 1e-4, strict: 2e-5 };
    /// Operands that are rounded to `f16`.
    pub(crate) const HALF: Self = Self { usual: 1.5e-3, strict: 2e-5 };
    /// As `HALF`, where the last bits of a large `f32` matter too.
    pub(crate) const LARGE: Self = Self { usual: 1.5e-3, strict: 2e-4 };
    /// What is left once a mean of hundreds, itself added up in `f32`, is taken from values that differ by one.
    pub(crate) const CANCELLED: Self = Self { usual: 1.5e-3, strict: 1.5e-3 };
    /// What only some backends round coarsely: an angle of many revolutions, an input that is `bf16` or eight bits.
    pub(crate) const COARSE: Self = Self { usual: 1e-2, strict: 2e-5 };
    /// Activations that are rounded to eight bits.
    pub(crate) const BYTE: Self = Self { usual: 1.2e-2, strict: 1.2e-2 };
    /// Several matmuls of floats in a row.
    pub(crate) const FLOAT_CHAIN: Self = Self { usual: 1.5e-2, strict: 2e-5 };
    /// Several roundings to eight bits in a row.
    pub(crate) const BYTE_CHAIN: Self = Self { usual: 3e-2, strict: 3e-2 };

    pub(crate) fn share(self, strict: bool) -> f64 {
        if strict { self.strict } else { self.usual }
    }
}

/// One value may be off by this many times the tolerance, of its own size plus its row's.
const OUTLIER: f64 = 4.0;

/// Fewer values than this say too little about their size.
const ENOUGH: usize = 32;

pub(crate) fn root_mean_square<'a>(values: impl IntoIterator<Item = &'a f32>) -> f64 {
    let add = |(sum, count): (f64, f64), &x: &f32| (sum + f64::from(x) * f64::from(x), count + 1.0);
    let (sum, count) = values.into_iter().fold((0.0, 0.0), add);
    (sum / count.max(1.0)).sqrt()
}

/// Compares one step's rows of a value, whose size over all steps is `typical`.
pub(crate) fn compare(found: &[f32], expected: &[f32], shape: Shape, share: f64, typical: f64) -> Checked {
    let width = shape.row_bytes() as usize / 4;
    let mut squares = 0.0;
    for (row, (found, expected)) in found.chunks(width).zip(expected.chunks(width)).enumerate() {
        if shape.element != Element::Float {
            let compared = match shape.element {
                Element::Choice => compare_choices(found, expected, share),
                _ => compare_indices(found, expected),
            };
            compared.map_err(|stop| stop.within(format!("row {row}")))?;
            continue;
        }
        let size = root_mean_square(expected).max(if width < ENOUGH { typical } else { 0.0 });
        for (element, (&got, &wanted)) in found.iter().zip(expected).enumerate() {
            let error = (f64::from(got) - f64::from(wanted)).abs();
            let allowed = OUTLIER * share * (size + f64::from(wanted.abs()));
            require!(
                error <= allowed,
                "row {row}, element {element}: expected {wanted:?}, got {got:?}{} (allowed error {allowed:.1e})",
                if got.to_bits() == u32::MAX { ", as if never written" } else { "" }
            );
            squares += error * error;
        }
    }
    let error = (squares / expected.len() as f64).sqrt();
    let size = root_mean_square(expected);
    require!(
        shape.element == Element::Index || expected.len() < 2 * ENOUGH || error <= share * size,
        "no value is far off, but together they are off by {:.1e} of their size, and {share:.1e} is allowed",
        error / size
    );
    Ok(())
}

fn compare_indices(found: &[f32], expected: &[f32]) -> Checked {
    for (place, (got, wanted)) in found.iter().zip(expected).enumerate() {
        let [got, wanted] = [got, wanted].map(|index| index.to_bits());
        require!(got == wanted, "place {place}: expected index {wanted}, got {got}");
    }
    Ok(())
}

fn compare_choices(found: &[f32], expected: &[f32], share: f64) -> Checked {
    // Weights that are nothing beside the others need not be exact.
    let floor = 1e-3 * root_mean_square(expected);
    for (rank, (got, wanted)) in found.chunks(2).zip(expected.chunks(2)).enumerate() {
        let allowed = OUTLIER * share * (f64::from(wanted[1].abs()) + floor);
        require!(
            got[0].to_bits() == wanted[0].to_bits() && f64::from(got[1] - wanted[1]).abs() <= allowed,
            "choice {rank}: expected expert {} with weight {:?}, got {} with {:?}",
            wanted[0].to_bits(),
            wanted[1],
            got[0].to_bits(),
            got[1]
        );
    }
    Ok(())
}

//! RMSNorm and LayerNorm, each by the tensors named `stem`.

use plimsoll_backend_api::graph::{Op, ValueId};

use crate::Result;
use crate::builder::Builder;

pub(crate) fn rms_norm(b: &mut Builder<'_>, x: ValueId, stem: &str) -> Result<ValueId> {
    rms_norm_groups(b, x, stem, b.params.width)
}

/// Norms each run of `group` values, such as a head, with the same gains.
pub(crate) fn rms_norm_groups(b: &mut Builder<'_>, x: ValueId, stem: &str, group: u32) -> Result<ValueId> {
    let epsilon = b.params.epsilon;
    let gains = Some(b.table(&b.name(stem, "weight"), &[group], false)?);
    let scaled = b.op(Op::RmsNorm { x, group, gains, epsilon })?;
    if !b.zero_centered_norms {
        return Ok(scaled);
    }
    let plain = b.op(Op::RmsNorm { x, group, gains: None, epsilon })?;
    b.op(Op::Add { a: scaled, b: plain, scale: 1.0 })
}

pub(crate) fn layer_norm(b: &mut Builder<'_>, x: ValueId, stem: &str) -> Result<ValueId> {
    let width = b.shape(x).width;
    let gains = b.table(&b.name(stem, "weight"), &[width], false)?;
    let bias = b.optional_vector(&b.name(stem, "bias"), width, 0..width)?;
    b.op(Op::LayerNorm { x, gains, bias, epsilon: b.params.epsilon })
}

/// Norms each run of `group` values with gains of its own.
pub(crate) fn grouped_rms_norm(b: &mut Builder<'_>, x: ValueId, stem: &str, group: u32) -> Result<ValueId> {
    let gains = b.floats(&b.name(stem, "weight"), [b.shape(x).width, 1])?;
    b.op(Op::GroupedRmsNorm { x, group, gains, epsilon: b.params.epsilon })
}

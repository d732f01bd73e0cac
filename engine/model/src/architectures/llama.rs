//! Llama and its kin, whose converted queries and keys are ordered for rope to pair neighbours.

use crate::Result;
use crate::params::Params;
use crate::rope::original_context;

pub(super) fn tune(params: &mut Params<'_>) -> Result<()> {
    params.rope_halves = false;
    params.read_uniform_window()
}

/// Granite's multipliers are metadata that the shared blocks apply. It uses this key to turn rope off.
pub(super) fn tune_granite(params: &mut Params<'_>) -> Result<()> {
    if params.keys.find("rope.scaling.finetuned")? == Some(false) {
        params.rope = None;
    }
    tune(params)
}

/// Mistral 3 sharpens attention past its original context.
pub(super) fn tune_mistral3(params: &mut Params<'_>) -> Result<()> {
    let original = original_context(params.keys)?;
    let period = params.keys.get("attention.temperature_length", Some(original), 1..=u32::MAX)?;
    params.temperature = params.keys.factor("attention.temperature_scale")?.map(|growth| (growth, period));
    tune(params)
}

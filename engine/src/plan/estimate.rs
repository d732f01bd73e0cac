//! Prices a load that the engine cannot run, from its headers alone.

use plimsoll_estimate::{add_draft_head, is_diffusion, projector, tabulate};
use plimsoll_gguf::Gguf;
use plimsoll_model::Task;
use plimsoll_placement::{self as placement, Bytes, Charge, Companion, DraftPlacement, HOST, Table};

use crate::Result;
use crate::error::OptionError;
use crate::plan::draft::{Draft, in_draft};
use crate::plan::files::Files;

/// The estimator also knows diffusion models that cannot be run.
pub(crate) fn estimated_task(model: &Gguf) -> Option<Task> {
    if is_diffusion(model) { Some(Task::Diffusion) } else { Task::of(model) }
}

/// A draft model, a draft head or a projector is charged where it would live.
pub(crate) fn estimate(files: Files<'_>, request: &placement::Request) -> Result<Table> {
    let mut table = tabulate(files.model, request)?;
    add_adapters(&mut table, files, request)?;
    if let Some(draft) = Draft::of(files, request)? {
        match draft.is_head() {
            true => add_draft_head(&mut table, [files.model, draft.file], draft.placement.device, request)
                .map_err(in_draft)?,
            false => add_draft_model(&mut table, draft, request)?,
        }
        draft.check_vocabulary()?;
    }
    if let Some(device) = request.companions.projector {
        let charge = projector(files.projector.ok_or(OptionError::NoProjectorFile)?, request);
        table.accompany(Companion::Projector, device, &charge);
    }
    Ok(table)
}

fn add_draft_model(table: &mut Table, draft: Draft<'_>, request: &placement::Request) -> Result<()> {
    let alone = tabulate(draft.file, &request.on_host()).map_err(in_draft)?;
    let DraftPlacement { device, layers, .. } = draft.placement;
    let offloaded = (layers as usize).min(alone.stages().len() - 1);
    let (first, last) =
        alone.stages().split_at(if device == HOST { 0 } else { alone.stages().len() - offloaded });
    for (device, stages) in [(HOST, first), (device, last)] {
        let mut charge = Charge::default();
        stages.iter().for_each(|stage| charge.add(&stage.choices[0].charges[0]));
        table.accompany(Companion::DraftModel, device, &charge);
    }
    Ok(())
}

/// Each tensor is charged to the stage that its name puts it in.
fn add_adapters(table: &mut Table, files: Files<'_>, request: &placement::Request) -> Result<()> {
    files.scaled_adapters(request)?;
    table.adapter_bytes = files.adapter_bytes();
    let output = table.stages().len() - 1;
    for tensor in files.adapters.iter().flat_map(Gguf::tensors) {
        let name = tensor.name();
        let block = name.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse::<u32>().ok());
        let outside = if name.starts_with("output.") { output } else { 0 };
        let stage = block.map_or(outside, |block| (block as usize + 1).min(output));
        table.add_weights(request, stage, Bytes(tensor.bytes()));
    }
    Ok(())
}

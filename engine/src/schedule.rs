//! What one step does, in order: programs to run, and values and weights to move between devices.

use std::ops::Range;

use plimsoll_backend_api::graph::{Shape, Weight};
use plimsoll_backend_api::{ProgramId, Step};
use plimsoll_model::Source;
use plimsoll_placement::HOST;

use crate::Result;
use crate::blueprint::Choices;
use crate::devices::{Devices, Location, after};
use crate::files::File;
use crate::stream::Streamer;
use crate::upload::Uploader;

pub(crate) enum Action {
    Run {
        device: usize,
        programs: Vec<ProgramId>,
    },
    Copy {
        from: Location,
        to: Location,
        shape: Shape,
    },
    /// Puts the embeddings that the step was given in the place of some rows of the input stage's result.
    Replace {
        at: Location,
        shape: Shape,
    },
    /// Brings the chosen experts of these streamed tensors into slots.
    Fetch {
        choices: Choices<Location>,
        streams: Range<usize>,
    },
    /// Sends a weight from the file to a borrowed GPU: of its experts, only the chosen ones.
    Upload {
        choices: Choices<Location>,
        weight: Weight,
        file: File,
        source: Source,
        to: Location,
    },
    /// `long` if a value of this shape has at least `from` rows, and otherwise `short`.
    Either {
        from: u32,
        shape: Shape,
        long: Vec<Action>,
        short: Vec<Action>,
    },
}

/// Appends an action. Programs that follow one another on a device become one submission.
pub(crate) fn push(actions: &mut Vec<Action>, action: Action) {
    match (actions.last_mut(), action) {
        (Some(Action::Run { device: last, programs }), Action::Run { device, programs: more })
            if *last == device =>
        {
            programs.extend(more);
        }
        (_, action) => actions.push(action),
    }
}

/// What actions work on.
#[derive(Default)]
pub(crate) struct Runner {
    pub(crate) devices: Devices,
    pub(crate) streamer: Streamer,
    pub(crate) uploader: Uploader,
}

impl Runner {
    pub(crate) fn run(
        &mut self,
        actions: &[Action],
        step: &Step<'_>,
        embeddings: &[(usize, &[f32])],
    ) -> Result<()> {
        for action in actions {
            match action {
                Action::Run { device, programs } => {
                    self.devices.all[*device].call(|device| device.submit(programs, step))?;
                }
                Action::Copy { from, to, shape } => {
                    self.devices.copy(*from, *to, step.rows(shape.rows) as u64 * shape.row_bytes())?;
                }
                Action::Replace { at, shape } => {
                    for &(row, values) in embeddings {
                        self.devices.write(
                            after(*at, row as u64 * shape.row_bytes()),
                            bytemuck::cast_slice(values),
                        )?;
                    }
                }
                Action::Fetch { choices, streams } => {
                    let experts = self.chosen(choices, step)?;
                    self.streamer.fetch(
                        &mut self.devices.all[HOST],
                        &mut self.uploader,
                        streams.clone(),
                        &experts,
                    )?;
                }
                Action::Upload { choices, weight, file, source, to: (device, address) } => {
                    for expert in if weight.experts > 0 { self.chosen(choices, step)? } else { vec![0] } {
                        let device = &mut self.devices.all[*device];
                        self.uploader.upload(device, (weight, *file, source), expert, (*address, expert))?;
                    }
                }
                Action::Either { from, shape, long, short } => {
                    self.run(
                        if step.rows(shape.rows) >= *from as usize { long } else { short },
                        step,
                        embeddings,
                    )?;
                }
            }
        }
        Ok(())
    }

    /// The experts that any token of the step has chosen, in order.
    fn chosen(&mut self, choices: &Choices<Location>, step: &Step<'_>) -> Result<Vec<u32>> {
        let mut pairs = vec![[0u32; 2]; step.rows(choices.shape.rows) * choices.shape.width as usize];
        self.devices.read(choices.at, bytemuck::cast_slice_mut(&mut pairs))?;
        let mut experts: Vec<u32> = pairs.into_iter().map(|[expert, _]| expert).collect();
        experts.sort_unstable();
        experts.dedup();
        Ok(experts)
    }
}

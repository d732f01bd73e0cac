//! Keeps the experts that a step has chosen in the host's slots, reading the missing ones from the file.

use std::ops::Range;

use plimsoll_backend_api::graph::Weight;
use plimsoll_backend_api::{Address, NO_SLOT};
use plimsoll_model::Source;

use crate::devices::Opened;
use crate::files::File;
use crate::upload::Uploader;
use crate::{Error, Result};

/// A tensor whose experts come and go.
pub(crate) struct Streamed {
    pub(crate) weight: Weight,
    pub(crate) file: File,
    pub(crate) source: Source,
    pub(crate) class: usize,
    /// Where the device reads `slots` from.
    pub(crate) table: Address,
    /// For each expert, its slot.
    pub(crate) slots: Vec<u32>,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    /// The tensor and the expert that it holds.
    owner: Option<(usize, usize)>,
    last_used: u64,
}

#[derive(Default)]
pub(crate) struct Streamer {
    /// For each class that has any slots, where they are and what they hold.
    classes: Vec<Option<(Address, Vec<Slot>)>>,
    tensors: Vec<Streamed>,
    clock: u64,
}

impl Streamer {
    /// `classes` has the start and the number of each one's slots.
    pub(crate) fn new(classes: impl Iterator<Item = Option<(Address, u32)>>, tensors: Vec<Streamed>) -> Self {
        let empty = |(start, count): (Address, u32)| (start, vec![Slot::default(); count as usize]);
        Self { classes: classes.map(|class| class.map(empty)).collect(), tensors, clock: 0 }
    }

    /// Brings `experts` of each of `tensors` into slots, in place of those unused for longest.
    pub(crate) fn fetch(
        &mut self,
        host: &mut Opened,
        uploader: &mut Uploader,
        tensors: Range<usize>,
        experts: &[u32],
    ) -> Result<()> {
        self.clock += 1;
        let mut missing = Vec::new();
        for index in tensors.clone() {
            let tensor = &self.tensors[index];
            let Some((_, slots)) = &mut self.classes[tensor.class] else { continue };
            for &expert in experts {
                match tensor.slots.get(expert as usize) {
                    Some(&NO_SLOT) => missing.push((index, expert as usize)),
                    Some(&slot) => slots[slot as usize].last_used = self.clock,
                    None => {
                        return Err(Error::Input(format!("expert {expert} was chosen, and does not exist")));
                    }
                }
            }
        }
        for (index, expert) in missing {
            let Some((start, slots)) = &mut self.classes[self.tensors[index].class] else { continue };
            // The plan has slots for all that one piece needs, so the oldest is not in use.
            let Some((number, slot)) = (0..).zip(slots).min_by_key(|(_, slot)| slot.last_used) else {
                continue;
            };
            if let Some((tensor, expert)) = slot.owner.take() {
                self.tensors[tensor].slots[expert] = NO_SLOT;
            }
            let tensor = &mut self.tensors[index];
            uploader.upload(
                host,
                (&tensor.weight, tensor.file, &tensor.source),
                expert as u32,
                (*start, number),
            )?;
            *slot = Slot { owner: Some((index, expert)), last_used: self.clock };
            tensor.slots[expert] = number;
        }
        let publish = |tensor: &Streamed| {
            host.call(|host| host.write(tensor.table, bytemuck::cast_slice(&tensor.slots)))
        };
        self.tensors[tensors].iter().try_for_each(publish)
    }
}

//! Lays a model and its companions out in buffers, for every placing that a request allows.
//!
//! The table that the planner sees is a sum over these buffers, and the loader allocates these same buffers. No
//! other formula for a size exists.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use plimsoll_backend_api::host::Plugins;
use plimsoll_gguf::Tensor;
use plimsoll_guard::Priced;
use plimsoll_model::{Source, Stage};
use plimsoll_placement::{
    self as placement, Bytes, Charge, Choice, Home, Placement, Placing, Request, Role, Table,
};

use crate::cut::{Cut, Cutter, Supported, Target};
use crate::files::{File, Files};
use crate::loan::Terms;
use crate::locate::Locator;
use crate::member::{Member, Seat, members};
use crate::price::{Buffers, Pricer};
use crate::{Error, Result, probe};

/// One stage of one member in one placing.
#[derive(Debug)]
pub(crate) struct Placed {
    member: usize,
    index: usize,
    divided: bool,
    pub(crate) cut: Arc<Cut>,
    pub(crate) buffers: Buffers,
}

#[derive(Debug)]
pub(crate) struct Layout {
    table: Table,
    /// The main model first.
    pub(crate) members: Vec<Member>,
    pub(crate) targets: Vec<Target>,
    /// For each of the table's stages and each of its choices, that stage and those of the companions with it.
    placed: Vec<Vec<Vec<Placed>>>,
}

impl Priced for Layout {
    fn table(&self) -> &Table {
        &self.table
    }
}

impl Layout {
    pub(crate) fn new(files: Files<'_>, plugins: &Plugins, request: &Request) -> Result<Self> {
        let members = members(files, request)?;
        let targets = request
            .devices
            .iter()
            .map(|device| target(plugins, request, device))
            .collect::<Result<Vec<_>>>()?;
        let (staged, shared) = census(&members);
        let size = |tensor: &Tensor| Bytes(tensor.bytes());
        let model_bytes = Bytes(files.model.tensor_bytes());
        let mut placer = Placer {
            request,
            members: &members,
            cutters: members
                .iter()
                .map(|member| Cutter { request, targets: &targets, member, model_bytes })
                .collect(),
            pricer: Pricer { request, shared, classes: Vec::new(), gpu_classes: Vec::new() },
            cuts: Vec::new(),
        };

        let model = &members[0].model;
        let (mut table, mut placed) = (Table::new(&model.architecture, model.trained_context), Vec::new());
        for (index, whole) in model.stages.iter().enumerate() {
            // The experts of a block that goes with the output spill as that stage's own would.
            let guests =
                members.iter().filter(|member| member.seat == Seat::WithOutput && whole.role == Role::Output);
            let locator =
                Locator::new(request, guests.flat_map(|member| &member.model.stages).chain([whole]));
            let mut ways = Vec::new();
            table.push(placement::Stage::new(request, whole.role, locator.experts.clone(), |choice| {
                placer.fill(index, &locator, choice).map(|way| ways.push(way))
            })?);
            placed.push(ways);
        }
        table.exact = true;
        table.slot_classes = placer.pricer.classes.iter().map(|(_, class)| *class).collect();
        table.gpu_slot_classes = placer.pricer.gpu_classes.iter().map(|(_, class)| *class).collect();
        let unstaged = files.model.tensors().iter().filter(|tensor| !staged.contains(tensor.name()));
        table.unstaged = unstaged.map(size).sum();
        Ok(Self { table, members, targets, placed })
    }

    /// The stages of one member, in order, as `placement` has them.
    pub(crate) fn chosen(&self, member: usize, placement: &Placement) -> Vec<(&Stage, &Placed)> {
        let all = self.placed.iter().zip(&placement.choices).flat_map(|(ways, &choice)| &ways[choice]);
        let own = all.filter(|placed| placed.member == member);
        own.map(|placed| (stage_of(&self.members[member], placed.index, placed.divided), placed)).collect()
    }
}

fn stage_of(member: &Member, index: usize, divided: bool) -> &Stage {
    &member.sharded.as_ref().filter(|_| divided).unwrap_or(&member.model).stages[index]
}

fn target(plugins: &Plugins, request: &Request, device: &placement::Device) -> Result<Target> {
    let plugin = probe::plugin(plugins, &device.backend)?.clone();
    let profile = match &device.profile {
        Some(profile) => profile.clone(),
        None => plugin.profiles().map_err(Error::on(&device.id))?.into_iter().next().unwrap_or_default(),
    };
    let differs =
        |other: &&placement::Device| (&other.backend, &other.profile) != (&device.backend, &device.profile);
    let first_alike = request.devices.iter().take_while(differs).count();
    Ok(Target { id: device.id.clone(), plugin, profile, first_alike })
}

/// The tensors that are used of the model's file, and the parts of any file that are used more than once.
fn census(members: &[Member]) -> (HashSet<&str>, Vec<(File, &Source)>) {
    let (mut staged, mut parts, mut shared) = (HashSet::new(), HashSet::new(), Vec::new());
    for Member { file, model, .. } in members {
        for source in model.stages.iter().flat_map(|stage| &stage.sources) {
            let name = source.tensor.name();
            staged.extend((*file == File::Model).then_some(name));
            if !parts.insert((*file as u8, name, &source.rows, &source.columns))
                && !shared.contains(&(*file, source))
            {
                shared.push((*file, source));
            }
        }
    }
    (staged, shared)
}

/// What is known of one graph.
#[derive(Default)]
struct Cuts {
    /// By the device of each op and the stage's home.
    made: HashMap<(Vec<usize>, usize), Arc<Cut>>,
    supported: Supported,
}

struct Placer<'a> {
    request: &'a Request,
    members: &'a [Member],
    /// One for each member.
    cutters: Vec<Cutter<'a>>,
    pricer: Pricer<'a>,
    /// The cuts so far, with the member and the first stage of each shape.
    cuts: Vec<(usize, &'a Stage, Cuts)>,
}

impl<'a> Placer<'a> {
    /// Prices a choice for the main model's stage `index`, with the companions that go with it.
    fn fill(&mut self, index: usize, locator: &Locator<'_>, choice: &mut Choice) -> Result<Vec<Placed>> {
        let (members, anchor) = (self.members, choice.placing);
        let mut way = vec![self.place(0, index, locator, anchor, &mut choice.charges)?];
        let role = members[0].model.stages[index].role;
        for (number, member) in members.iter().enumerate().filter(|(_, member)| member.anchor() == Some(role))
        {
            let (mut charges, unpinned) =
                (vec![Charge::default(); choice.charges.len()], Locator::new(self.request, []));
            let locator = if member.seat == Seat::WithOutput { locator } else { &unpinned };
            for index in 0..member.model.stages.len() {
                way.push(self.place(number, index, locator, member.placing(index, anchor), &mut charges)?);
            }
            if let Some(kind) = member.kind {
                choice.accompany(kind, charges);
            }
        }
        let cuts = way.iter().map(|placed| &placed.cut);
        choice.cpu_ops = cuts.clone().flat_map(|cut| cut.cpu_ops.clone()).collect();
        choice.borrows_from = cuts
            .flat_map(|cut| &cut.pieces)
            .flat_map(|piece| &piece.loan)
            .filter_map(|loan| if let Terms::From(from) = loan.terms { Some(from) } else { None })
            .min();
        Ok(way)
    }

    fn place(
        &mut self,
        member: usize,
        index: usize,
        locator: &Locator<'_>,
        placing: Placing,
        charges: &mut [Charge],
    ) -> Result<Placed> {
        let divided = placing.home == Home::Divided;
        let stage = stage_of(&self.members[member], index, divided);
        let devices = locator.devices(stage, placing, &self.members[member].model.pools);
        let cut = self.cut(member, stage, (devices, self.request.home_device(placing, None)))?;
        let buffers = self.pricer.price((member, &self.members[member]), stage, &cut, charges);
        Ok(Placed { member, index, divided, cut, buffers })
    }

    fn cut(&mut self, member: usize, stage: &'a Stage, key: (Vec<usize>, usize)) -> Result<Arc<Cut>> {
        let alike = |(owner, other, _): &(usize, &Stage, Cuts)| {
            (*owner, other.role, &other.graph, &other.sides)
                == (member, stage.role, &stage.graph, &stage.sides)
        };
        // A stage of a new shape is the last for all its placings.
        let index = self.cuts.iter().rposition(alike).unwrap_or(self.cuts.len());
        if index == self.cuts.len() {
            self.cuts.push((member, stage, Cuts::default()));
        }
        let Cuts { made, supported } = &mut self.cuts[index].2;
        if !made.contains_key(&key) {
            made.insert(key.clone(), Arc::new(self.cutters[member].cut(stage, &key.0, key.1, supported)?));
        }
        Ok(Arc::clone(&made[&key]))
    }
}

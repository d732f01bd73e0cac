//! Lays a model out in buffers, for every placing that a request allows.
//!
//! The table that the planner sees is a sum over these buffers, and the loader allocates these same buffers. No
//! other formula for a size exists.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use plimsoll_backend_api::host::Plugins;
use plimsoll_backend_api::{Encoding, Limits, PAGE_TOKENS};
use plimsoll_gguf::{Gguf, Tensor};
use plimsoll_guard::Priced;
use plimsoll_model::{Model, Options, Source, Stage, describe};
use plimsoll_placement::{self as placement, Bytes, Home, Request, Table, Units};

use crate::cut::{Cut, Cutter, Target};
use crate::handover::Handover;
use crate::locate::Locator;
use crate::price::{Buffers, Pricer};
use crate::{Error, Result, probe};

/// One stage in one placing.
#[derive(Debug)]
pub(crate) struct Placed {
    pub(crate) divided: bool,
    pub(crate) cut: Arc<Cut>,
    pub(crate) buffers: Buffers,
}

#[derive(Debug)]
pub(crate) struct Layout {
    table: Table,
    pub(crate) model: Model,
    /// The same model in shards, under tensor parallelism.
    sharded: Option<Model>,
    pub(crate) targets: Vec<Target>,
    pub(crate) handover: Handover,
    /// For each stage, one for each of the table's choices.
    pub(crate) placed: Vec<Vec<Placed>>,
    /// For each pool, its number of pages.
    pub(crate) pools: Vec<Units>,
}

impl Priced for Layout {
    fn table(&self) -> &Table {
        &self.table
    }
}

impl Layout {
    pub(crate) fn new(file: &Gguf, plugins: &Plugins, request: &Request) -> Result<Self> {
        let encoding = |kind: placement::CacheType| {
            Encoding::from_name(&kind.to_string())
                .ok_or_else(|| Error::Input(format!("{kind} is not an encoding")))
        };
        let mut options = Options::default();
        (options.keys, options.values) = (encoding(request.cache_type_k)?, encoding(request.cache_type_v)?);
        options.context = request.context.or(request.workload.most_context);
        let model = describe(file, &options)?;
        options.lanes = request.tensor_parallel.then(|| request.split());
        let sharded = request.tensor_parallel.then(|| describe(file, &options)).transpose()?;

        let targets =
            request.devices.iter().map(|device| target(plugins, device)).collect::<Result<Vec<_>>>()?;
        let limits = Limits {
            tokens: request.ubatch,
            outputs: request.outputs,
            sequences: request.parallel,
            threads: request.threads,
        };
        let handover = Handover::new(&model, &limits);
        let pools: Vec<Units> =
            model.pools.iter().map(|pool| request.pages(PAGE_TOKENS, pool.window)).collect();
        let (staged, shared) = census(&model);
        let size = |tensor: &Tensor| Bytes(tensor.bytes());
        let model_bytes = file.tensors().iter().map(size).sum();
        let cutter = Cutter { request, targets: &targets, limits, handover: &handover, model_bytes };
        let mut pricer = Pricer { request, pools: &pools, shared, classes: Vec::new() };

        let mut table = Table::new(model.architecture, model.trained_context);
        let (mut placed, mut cuts) = (Vec::new(), Cuts::default());
        for (index, whole) in model.stages.iter().enumerate() {
            let (locator, mut ways) = (Locator::new(request, whole), Vec::new());
            table.push(placement::Stage::new(request, whole.role, locator.experts.clone(), |choice| {
                let (placing, divided) = (choice.placing, choice.placing.home == Home::Divided);
                let stage = &sharded.as_ref().filter(|_| divided).unwrap_or(&model).stages[index];
                let cut = cuts.get(
                    &cutter,
                    stage,
                    locator.devices(stage, placing),
                    request.home_device(placing, None),
                )?;
                let buffers = pricer.price(stage, &cut, &mut choice.charges);
                choice.cpu_ops.clone_from(&cut.cpu_ops);
                choice.borrows_from =
                    cut.pieces.iter().flat_map(|piece| &piece.loan).map(|loan| loan.from).min();
                ways.push(Placed { divided, cut, buffers });
                Ok::<(), Error>(())
            })?);
            placed.push(ways);
        }
        table.exact = true;
        table.slot_classes = pricer.classes.iter().map(|(_, class)| *class).collect();
        table.unstaged =
            file.tensors().iter().filter(|tensor| !staged.contains(tensor.name())).map(size).sum();
        Ok(Self { table, model, sharded, targets, handover, placed, pools })
    }

    /// The graph that a placing of stage `index` was cut from.
    pub(crate) fn stage(&self, index: usize, placed: &Placed) -> &Stage {
        &self.sharded.as_ref().filter(|_| placed.divided).unwrap_or(&self.model).stages[index]
    }
}

fn target(plugins: &Plugins, device: &placement::Device) -> Result<Target> {
    let plugin = probe::plugin(plugins, &device.backend)?.clone();
    let profile = match &device.profile {
        Some(profile) => profile.clone(),
        None => plugin.profiles().map_err(Error::on(&device.id))?.into_iter().next().unwrap_or_default(),
    };
    Ok(Target { id: device.id.clone(), plugin, profile })
}

/// The tensors that the model uses, and the parts of them that it uses more than once.
fn census(model: &Model) -> (HashSet<&str>, Vec<&Source>) {
    let (mut staged, mut parts, mut shared) = (HashSet::new(), HashSet::new(), Vec::new());
    for source in model.stages.iter().flat_map(|stage| &stage.sources) {
        staged.insert(source.tensor.name());
        if !parts.insert((source.tensor.name(), &source.rows, &source.columns)) && !shared.contains(&source) {
            shared.push(source);
        }
    }
    (staged, shared)
}

/// One graph's cuts, by the device of each op and the stage's home.
type CutsOfShape = HashMap<(Vec<usize>, usize), Arc<Cut>>;

/// The cuts so far, with the first stage of each shape.
#[derive(Default)]
struct Cuts<'a>(Vec<(&'a Stage, CutsOfShape)>);

impl<'a> Cuts<'a> {
    fn get(
        &mut self,
        cutter: &Cutter<'_>,
        stage: &'a Stage,
        devices: Vec<usize>,
        home: usize,
    ) -> Result<Arc<Cut>> {
        let alike = |other: &Stage| {
            (other.role, &other.graph, &other.sides) == (stage.role, &stage.graph, &stage.sides)
        };
        let index = self.0.iter().position(|(other, _)| alike(other)).unwrap_or(self.0.len());
        if index == self.0.len() {
            self.0.push((stage, HashMap::new()));
        }
        let (cuts, key) = (&mut self.0[index].1, (devices, home));
        if !cuts.contains_key(&key) {
            cuts.insert(key.clone(), Arc::new(cutter.cut(stage, &key.0, home)?));
        }
        Ok(Arc::clone(&cuts[&key]))
    }
}

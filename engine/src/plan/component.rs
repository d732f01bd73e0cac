//! The components of one load: the main model, and any MTP block, draft model, draft head, vision tower and patch merger.

use plimsoll_backend_api::{Encoding, Limits, PAGE_TOKENS};
use plimsoll_model::{DraftHead, Options, Task, describe, describe_mtp};
use plimsoll_placement::{self as placement, CacheType, Companion, HOST, Location, Placing, Role, Units};

use crate::Result;
use crate::error::OptionError;
use crate::plan::draft::Draft;
use crate::plan::files::{File, Files};
use crate::plan::projector::VisionConfig;
use crate::plan::stage_io::StageIo;

/// Where a component's stages go.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum DevicePolicy {
    /// Where the planner chooses.
    Planned,
    /// Its last `layers` stages on a device, and the others on the host.
    Fixed { device: usize, layers: usize },
    /// Its inputs on the host, and the rest on one device.
    Whole { device: usize },
    /// Its input on the host, and the rest with the main model's output.
    WithOutput,
}

#[derive(Debug)]
pub(crate) struct Component {
    /// `None` for the main model.
    pub(crate) kind: Option<Companion>,
    pub(crate) file: File,
    pub(crate) policy: DevicePolicy,
    pub(crate) model: plimsoll_model::Model,
    /// The same model in shards, under tensor parallelism.
    pub(crate) sharded: Option<plimsoll_model::Model>,
    /// How the main model takes images.
    pub(crate) vision: Option<VisionConfig>,
    /// What more there is to a draft head than its graphs.
    pub(crate) head: Option<DraftHead>,
    pub(crate) limits: Limits,
    pub(crate) stage_io: StageIo,
    /// For each pool, its number of pages.
    pub(crate) pools: Vec<Units>,
}

/// The pages of a transient cache: each sequence may end in a page that is part full.
pub(crate) fn transient_pages(limits: &Limits) -> u32 {
    limits.tokens / PAGE_TOKENS + limits.sequences
}

impl Component {
    pub(crate) fn new(
        kind: Option<Companion>,
        file: File,
        policy: DevicePolicy,
        model: plimsoll_model::Model,
        limits: Limits,
        request: &placement::Request,
    ) -> Self {
        let pages = |pool: &plimsoll_model::Pool| match pool.transient {
            true => Units::Fixed(transient_pages(&limits)),
            false => request.pages(PAGE_TOKENS, pool.window),
        };
        let stage_io = StageIo::new(&model, &limits);
        let pools = model.pools.iter().map(pages).collect();
        Self { kind, file, policy, model, sharded: None, vision: None, head: None, limits, stage_io, pools }
    }

    /// How many of its first stages only fill its cache, in steps of their own.
    pub(crate) fn fill_stages(&self) -> usize {
        self.head.as_ref().map_or(0, |head| head.fill_stages)
    }

    /// The stage of the main model with whose choices this component is priced.
    pub(crate) fn anchor(&self) -> Option<Role> {
        match self.policy {
            DevicePolicy::Planned => None,
            DevicePolicy::Fixed { .. } | DevicePolicy::Whole { .. } => Some(Role::Input),
            DevicePolicy::WithOutput => Some(Role::Output),
        }
    }

    /// The placing of this component's stage `index`, if its anchor has the placing `anchor`.
    pub(crate) fn placing(&self, index: usize, anchor: Placing) -> Placing {
        match self.policy {
            DevicePolicy::Fixed { device, layers } => {
                let offloaded = self.model.stages.len() - index <= layers;
                Placing::new(Location::Device(if offloaded { device } else { HOST }), 0)
            }
            _ if self.model.stages[index].role == Role::Input => Placing::HOST,
            DevicePolicy::Whole { device } => Placing::new(Location::Device(device), 0),
            _ => anchor,
        }
    }
}

/// The main model first.
pub(crate) fn components(files: Files<'_>, request: &placement::Request) -> Result<Vec<Component>> {
    let encoding =
        |kind: CacheType| Encoding::from_name(&kind.to_string()).ok_or(OptionError::CacheType(kind));
    let mut plain = Options::default();
    plain.keys = encoding(request.cache_type_k)?;
    plain.values = encoding(request.cache_type_v)?;
    plain.context = request.context.or(request.workload.most_context);
    let tokens = request.ubatch;
    let sequences = request.parallel;
    let threads = request.threads;
    let limits = Limits { tokens, outputs: request.outputs, sequences, threads };

    let mut options = plain.clone();
    options.adapters = files.scaled_adapters(request)?;
    options.all_states = request.companions.mtp;
    let draft = Draft::of(files, request)?;
    options.features = draft.map_or(Ok(Vec::new()), |draft| draft.features())?;
    let projector = request
        .companions
        .projector
        .map(|_| files.projector.ok_or(OptionError::NoProjectorFile))
        .transpose()?;
    let vision = projector.map(|file| VisionConfig::new(files.model, file, request)).transpose()?;
    options.images = vision.as_ref().map(|vision| vision.options.clone()).unwrap_or_default();
    let mut main = Component::new(
        None,
        File::Model,
        DevicePolicy::Planned,
        describe(files.model, &options)?,
        limits,
        request,
    );
    if request.workload.diffusion && main.model.task != Task::Diffusion {
        let kind = format!("a diffusion model of the architecture {:?}", main.model.architecture);
        return Err(plimsoll_model::Error::Feature(kind).into());
    }
    options.tensor_split = request.tensor_parallel.then(|| request.split());
    main.sharded = request.tensor_parallel.then(|| describe(files.model, &options)).transpose()?;

    let mut components = vec![main];
    let limits = Limits { outputs: 1, ..limits };
    if request.companions.mtp {
        let model = describe_mtp(files.model, &plain)?;
        components.push(Component::new(
            Some(Companion::Mtp),
            File::Model,
            DevicePolicy::WithOutput,
            model,
            limits,
            request,
        ));
    }
    if let Some(draft) = draft {
        components.push(draft.component(&components[0], &plain, request)?);
    }
    if let Some((vision, device)) = vision.as_ref().zip(request.companions.projector) {
        components.extend(vision.components(device, request)?);
    }
    components[0].vision = vision;
    Ok(components)
}

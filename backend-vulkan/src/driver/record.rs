//! Compiles pipelines, and records launches with only the barriers that their memory calls for.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stage};
use plimsoll_backend_api::Result;

use super::{Context, Owned, Region, Segment, failed};
use crate::kernels::Kernel;
use crate::profile::Profile;
use crate::run::Launch;

/// Every device has this much room for arguments.
const ARGUMENT_BYTES: u32 = 128;

/// The memory that commands have used since the last barrier, and whether they wrote it.
#[derive(Default)]
pub(crate) struct Hazards(Vec<(Segment, bool)>);

impl Hazards {
    /// Notes the next command's memory, and says whether it needs a barrier first.
    pub(crate) fn add(&mut self, used: &[(Segment, bool)]) -> bool {
        const MOST_TRACKED: usize = 256;
        let clashes = |(ours, writes): &(Segment, bool)| {
            self.0.iter().any(|(theirs, wrote)| (*writes || *wrote) && ours.overlaps(theirs))
        };
        let needed = self.0.len() > MOST_TRACKED || used.iter().any(clashes);
        if needed {
            self.0.clear();
        }
        self.0.extend_from_slice(used);
        needed
    }
}

/// Orders all earlier work in the stages `from` before all later work in the stages `to`.
///
/// # Safety
/// `commands` must be this device's, and recording.
pub(super) unsafe fn barrier(context: &Context, commands: vk::CommandBuffer, from: Stage, to: Stage) {
    let access = |stages: Stage| {
        let all = [
            (Stage::COMPUTE_SHADER, Access::SHADER_READ | Access::SHADER_WRITE),
            (Stage::TRANSFER, Access::TRANSFER_READ | Access::TRANSFER_WRITE),
            (Stage::HOST, Access::HOST_READ | Access::HOST_WRITE),
        ];
        all.iter()
            .filter(|(stage, _)| stages.contains(*stage))
            .fold(Access::empty(), |sum, (_, more)| sum | *more)
    };
    let writes = access(from) & (Access::SHADER_WRITE | Access::TRANSFER_WRITE);
    let memory = [vk::MemoryBarrier::default().src_access_mask(writes).dst_access_mask(access(to))];
    // SAFETY: the caller promises what the call needs.
    unsafe {
        context.device.cmd_pipeline_barrier(
            commands,
            from,
            to,
            vk::DependencyFlags::empty(),
            &memory,
            &[],
            &[],
        )
    }
}

struct Pipeline {
    handle: Owned<vk::Pipeline>,
    layout: Owned<vk::PipelineLayout>,
    set_layout: Owned<vk::DescriptorSetLayout>,
}

impl Pipeline {
    fn new(context: &Arc<Context>, kernel: &Kernel, bindings: u32) -> Result<Self> {
        const DOING: &str = "compiling a kernel";
        let (device, code) = (&context.device, kernel.spirv()?);
        let binding = |index| {
            vk::DescriptorSetLayoutBinding::default()
                .binding(index)
                .descriptor_type(vk::DescriptorType::STORAGE_BUFFER)
                .descriptor_count(1)
                .stage_flags(vk::ShaderStageFlags::COMPUTE)
        };
        let bindings: Vec<_> = (0..bindings).map(binding).collect();
        let arguments = [vk::PushConstantRange {
            stage_flags: vk::ShaderStageFlags::COMPUTE,
            offset: 0,
            size: ARGUMENT_BYTES,
        }];
        let mut stage =
            vk::PipelineShaderStageCreateInfo::default().stage(vk::ShaderStageFlags::COMPUTE).name(c"main");
        if kernel.uses_subgroups() {
            stage = stage.flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS);
        }
        // SAFETY: the code is valid, uses only what the profile enabled, and has just these bindings and arguments.
        unsafe {
            let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
            let set_layout = context.own(device.create_descriptor_set_layout(&info, None), DOING)?;
            let sets = [*set_layout];
            let info =
                vk::PipelineLayoutCreateInfo::default().set_layouts(&sets).push_constant_ranges(&arguments);
            let layout = context.own(device.create_pipeline_layout(&info, None), DOING)?;
            let info = vk::ShaderModuleCreateInfo::default().code(&code);
            let module = context.own(device.create_shader_module(&info, None), DOING)?;
            let info = vk::ComputePipelineCreateInfo::default().stage(stage.module(*module)).layout(*layout);
            let made = device.create_compute_pipelines(vk::PipelineCache::null(), &[info], None);
            let handle = context.own(made.map(|all| all[0]).map_err(|(_, code)| code), DOING)?;
            Ok(Self { handle, layout, set_layout })
        }
    }
}

/// A device's pipelines, each compiled when it is first launched.
pub(crate) struct Pipelines {
    context: Arc<Context>,
    compiled: HashMap<Kernel, Pipeline>,
}

/// A command buffer that can be submitted again and again.
pub(crate) struct Recording {
    pub(super) commands: vk::CommandBuffer,
    /// The queue's mark after the last submission that had it.
    pub(crate) used: u64,
    descriptors: Option<Owned<vk::DescriptorPool>>,
}

impl Recording {
    /// The pool must outlive it.
    pub(crate) fn new(pool: &Owned<vk::CommandPool>) -> Result<Self> {
        Ok(Self { commands: pool.command_buffer()?, used: 0, descriptors: None })
    }
}

impl Pipelines {
    pub(crate) fn new(context: &Arc<Context>) -> Self {
        Self { context: Arc::clone(context), compiled: HashMap::new() }
    }

    pub(crate) fn profile(&self) -> &Profile {
        &self.context.profile
    }

    /// Compiles the kernels that are new, on several threads.
    fn compile(&mut self, resolved: &[(Kernel, Vec<(Segment, bool)>)]) -> Result<()> {
        let new = resolved.iter().filter(|(kernel, _)| !self.compiled.contains_key(kernel));
        let new: HashMap<_, _> = new.map(|(kernel, bindings)| (kernel, bindings.len() as u32)).collect();
        if new.is_empty() {
            return Ok(());
        }
        // Each compiler takes memory, which on a software rasterizer is the device's.
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let threads = if self.context.profile.software == 1 { 1 } else { cores.min(new.len()) };
        let (waiting, done) = (Mutex::new(new.into_iter()), Mutex::new(Vec::new()));
        let next = || waiting.lock().unwrap_or_else(PoisonError::into_inner).next();
        let work = || {
            while let Some((kernel, bindings)) = next() {
                let pipeline = Pipeline::new(&self.context, kernel, bindings);
                done.lock().unwrap_or_else(PoisonError::into_inner).push((kernel, pipeline));
            }
        };
        thread::scope(|scope| {
            // The share of a thread that cannot start goes to the others.
            (1..threads)
                .for_each(|_| drop(thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, work)));
            work();
        });
        for (kernel, pipeline) in done.into_inner().unwrap_or_else(PoisonError::into_inner) {
            self.compiled.insert(kernel.clone(), pipeline?);
        }
        Ok(())
    }

    /// Replaces what `recording` holds. After an error, it must not be submitted. `stand_in` is any region.
    ///
    /// # Safety
    /// The recording's last submission must have ended, and the launches' memory must be live.
    pub(crate) unsafe fn record(
        &mut self,
        recording: &mut Recording,
        launches: &[Launch],
        stand_in: &Region,
    ) -> Result<()> {
        const DOING: &str = "recording commands";
        let resolve = |launch: &Launch| launch.resolve(&self.context.profile, stand_in);
        let resolved = launches.iter().map(resolve).collect::<Result<Vec<_>>>()?;
        self.compile(&resolved)?;
        let Self { context, compiled } = self;
        let (device, commands) = (&context.device, recording.commands);
        let count = resolved.iter().map(|(_, bindings)| bindings.len() as u32).sum::<u32>();
        let sizes = [vk::DescriptorPoolSize {
            ty: vk::DescriptorType::STORAGE_BUFFER,
            descriptor_count: count.max(1),
        }];
        let info =
            vk::DescriptorPoolCreateInfo::default().max_sets(launches.len().max(1) as u32).pool_sizes(&sizes);

        // SAFETY: the command buffer is idle, and each set is new, has its pipeline's layout, and is filled with
        // ranges of live buffers before it is bound.
        unsafe {
            device
                .reset_command_buffer(commands, vk::CommandBufferResetFlags::empty())
                .map_err(failed(DOING))?;
            let pool = **recording
                .descriptors
                .insert(context.own(device.create_descriptor_pool(&info, None), DOING)?);
            device.begin_command_buffer(commands, &Default::default()).map_err(failed(DOING))?;
            let mut hazards = Hazards::default();
            for (launch, (kernel, bindings)) in launches.iter().zip(resolved) {
                let Pipeline { handle, layout, set_layout } = &compiled[&kernel];
                let (pipeline, layout, layouts) = (**handle, **layout, [**set_layout]);
                let info =
                    vk::DescriptorSetAllocateInfo::default().descriptor_pool(pool).set_layouts(&layouts);
                let sets = device.allocate_descriptor_sets(&info).map_err(failed(DOING))?;
                let range = |&(Segment { buffer, offset, len }, _): &_| vk::DescriptorBufferInfo {
                    buffer,
                    offset,
                    range: len,
                };
                let ranges: Vec<_> = bindings.iter().map(range).collect();
                let write = vk::WriteDescriptorSet::default()
                    .dst_set(sets[0])
                    .descriptor_type(vk::DescriptorType::STORAGE_BUFFER);
                let writes = (0..)
                    .zip(ranges.chunks(1))
                    .map(|(index, range)| write.dst_binding(index).buffer_info(range));
                device.update_descriptor_sets(&writes.collect::<Vec<_>>(), &[]);
                device.cmd_bind_pipeline(commands, vk::PipelineBindPoint::COMPUTE, pipeline);
                device.cmd_bind_descriptor_sets(
                    commands,
                    vk::PipelineBindPoint::COMPUTE,
                    layout,
                    0,
                    &sets,
                    &[],
                );
                for (origin, [x, y, z]) in dispatches(launch.grid, context.profile.groups) {
                    if hazards.add(&bindings) {
                        barrier(context, commands, Stage::COMPUTE_SHADER, Stage::COMPUTE_SHADER);
                    }
                    let words = [&origin[..], &launch.words].concat();
                    let stage = vk::ShaderStageFlags::COMPUTE;
                    device.cmd_push_constants(commands, layout, stage, 0, bytemuck::cast_slice(&words));
                    device.cmd_dispatch(commands, x, y, z);
                }
            }
            barrier(context, commands, Stage::COMPUTE_SHADER, Stage::COMPUTE_SHADER | Stage::TRANSFER);
            device.end_command_buffer(commands).map_err(failed(DOING))
        }
    }
}

/// Cuts a grid into boxes with no side longer than `most`: the origin and the size of each.
fn dispatches(grid: [u32; 3], most: u32) -> Vec<([u32; 3], [u32; 3])> {
    let starts = |side: usize| (0..grid[side]).step_by(most as usize);
    let origins = starts(2).flat_map(|z| starts(1).flat_map(move |y| starts(0).map(move |x| [x, y, z])));
    origins.map(|origin| (origin, [0, 1, 2].map(|side| most.min(grid[side] - origin[side])))).collect()
}

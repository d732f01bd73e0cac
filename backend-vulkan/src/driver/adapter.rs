//! Loads Vulkan, and asks each physical device what it can do.

use std::collections::HashSet;
use std::ffi::CStr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};

use ash::{ext, khr, vk};
use plimsoll_backend_api::{DeviceKind, Error, ErrorKind, Result};

use super::failed;
use crate::profile::Profile;
use crate::run::THREADS;

const NO_LOADER: &str =
    "no Vulkan loader was found: install libvulkan1 (Debian, Ubuntu) or vulkan-loader (Fedora), and a driver";
const NO_DRIVER: &str = "no Vulkan driver has a device: install your GPU's driver, which is mesa-vulkan-drivers for \
                         AMD and Intel, or NVIDIA's own";

/// The instance and its devices. It is made when first asked for, and lasts as long as the process.
pub(crate) struct System {
    pub(super) instance: ash::Instance,
    /// GPUs first. A device's id is its index.
    pub(crate) adapters: Vec<Adapter>,
    _entry: ash::Entry,
}

pub(crate) struct Adapter {
    pub(super) handle: vk::PhysicalDevice,
    pub(crate) name: String,
    pub(crate) kind: DeviceKind,
    pub(crate) uuid: String,
    pub(crate) pci: String,
    /// All that it can do.
    pub(crate) most: Profile,
    /// What it does best with.
    pub(crate) profile: Profile,
    pub(super) queue_family: u32,
    pub(super) memory: vk::PhysicalDeviceMemoryProperties,
    /// The heaps that buffers go in.
    pub(super) heaps: Vec<usize>,
    budgeted: bool,
    /// The bytes that this process holds in those heaps.
    pub(super) held: AtomicU64,
}

impl System {
    pub(crate) fn get() -> Result<&'static Self> {
        static SYSTEM: Mutex<Option<&System>> = Mutex::new(None);
        let mut system = SYSTEM.lock().unwrap_or_else(PoisonError::into_inner);
        let loaded = system.map_or_else(|| Self::load().map(|loaded| &*Box::leak(Box::new(loaded))), Ok)?;
        Ok(system.insert(loaded))
    }

    fn load() -> Result<Self> {
        let unavailable = |message: &str| Error::new(ErrorKind::UNAVAILABLE, message);
        // SAFETY: this is the system's Vulkan loader, and the entry outlives all that is made from it.
        let entry = unsafe { ash::Entry::load() }.map_err(|_| unavailable(NO_LOADER))?;
        let application =
            vk::ApplicationInfo::default().engine_name(c"plimsoll").api_version(vk::API_VERSION_1_2);
        let info = vk::InstanceCreateInfo::default().application_info(&application);
        let absent = |code| match code {
            vk::Result::ERROR_INCOMPATIBLE_DRIVER | vk::Result::ERROR_INITIALIZATION_FAILED => {
                unavailable(NO_DRIVER)
            }
            _ => failed("starting Vulkan")(code),
        };
        // SAFETY: the structures are valid for the call.
        let instance = unsafe { entry.create_instance(&info, None) }.map_err(absent)?;
        // SAFETY: the instance is live.
        let found = unsafe { instance.enumerate_physical_devices() }.map_err(absent).and_then(|handles| {
            let (mut adapters, mut unfit) = (Vec::new(), Vec::new());
            for handle in handles {
                match Adapter::new(&entry, &instance, handle) {
                    Ok(adapter) => adapters.push(adapter),
                    Err(reason) => unfit.push(reason),
                }
            }
            keep_first_at_each_address(&mut adapters, |adapter| &adapter.pci);
            adapters.sort_by_key(|adapter| adapter.kind == DeviceKind::SOFTWARE);
            match (adapters.is_empty(), unfit.is_empty()) {
                (true, true) => Err(unavailable(NO_DRIVER)),
                (true, false) => Err(unavailable(&format!("{}: install a newer driver", unfit.join("; ")))),
                (false, _) => Ok(adapters),
            }
        });
        // SAFETY: nothing was made from the instance.
        let adapters = found.inspect_err(|_| unsafe { instance.destroy_instance(None) })?;
        Ok(Self { instance, adapters, _entry: entry })
    }

    /// Without the budget extension, other processes' use is unknown and counts as free.
    pub(crate) fn free(&self, adapter: &Adapter) -> u64 {
        let unheld = adapter.total().saturating_sub(adapter.held.load(Ordering::Relaxed));
        if !adapter.budgeted {
            return unheld;
        }
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
        // SAFETY: the device has the extension of the chained structure.
        unsafe { self.instance.get_physical_device_memory_properties2(adapter.handle, &mut properties) };
        let left = adapter
            .heaps
            .iter()
            .map(|&heap| budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap]));
        left.sum::<u64>().min(unheld)
    }
}

/// Two installed drivers may each show one card, whose memory would then be planned on twice.
fn keep_first_at_each_address<T>(devices: &mut Vec<T>, address: impl Fn(&T) -> &str) {
    let mut seen = HashSet::new();
    devices.retain(|device| address(device).is_empty() || seen.insert(address(device).to_owned()));
}

impl Adapter {
    /// The error says why the device cannot be used.
    fn new(entry: &ash::Entry, instance: &ash::Instance, handle: vk::PhysicalDevice) -> Result<Self, String> {
        // SAFETY: the handle is one of the instance's.
        let (core, memory, families, extensions) = unsafe {
            (
                instance.get_physical_device_properties(handle),
                instance.get_physical_device_memory_properties(handle),
                instance.get_physical_device_queue_family_properties(handle),
                instance.enumerate_device_extension_properties(handle).unwrap_or_default(),
            )
        };
        let has = |name: &CStr| extensions.iter().any(|other| other.extension_name_as_c_str() == Ok(name));
        let name = core.device_name_as_c_str().unwrap_or_default().to_string_lossy().into_owned();
        let limits = core.limits;
        let bindings =
            limits.max_per_stage_descriptor_storage_buffers.min(limits.max_descriptor_set_storage_buffers);
        for (met, need) in [
            (core.api_version >= vk::API_VERSION_1_2, "Vulkan 1.2"),
            (limits.max_compute_shared_memory_size >= Profile::PORTABLE.shared, "32 KiB of workgroup memory"),
            (bindings >= Profile::PORTABLE.bindings, "16 storage buffers in a kernel"),
        ] {
            if !met {
                return Err(format!("{name} lacks {need}"));
            }
        }
        // A queue without graphics does not hold up the desktop.
        let computing =
            (0..).zip(&families).filter(|(_, family)| family.queue_flags.contains(vk::QueueFlags::COMPUTE));
        let (queue_family, _) = computing
            .min_by_key(|(_, family)| family.queue_flags.contains(vk::QueueFlags::GRAPHICS))
            .ok_or_else(|| format!("{name} lacks a compute queue"))?;

        let (mut general, mut bus, mut dots, mut sizes) = Default::default();
        let mut properties = vk::PhysicalDeviceProperties2::default()
            .push_next::<vk::PhysicalDeviceVulkan11Properties>(&mut general);
        let (mut storage, mut arithmetic, mut control, mut dot, mut matrix) = Default::default();
        let mut features = vk::PhysicalDeviceFeatures2::default()
            .push_next::<vk::PhysicalDeviceVulkan11Features>(&mut storage)
            .push_next::<vk::PhysicalDeviceVulkan12Features>(&mut arithmetic);
        if has(ext::pci_bus_info::NAME) {
            properties = properties.push_next::<vk::PhysicalDevicePCIBusInfoPropertiesEXT>(&mut bus);
        }
        if has(ext::subgroup_size_control::NAME) {
            properties = properties.push_next::<vk::PhysicalDeviceSubgroupSizeControlProperties>(&mut sizes);
            features = features.push_next::<vk::PhysicalDeviceSubgroupSizeControlFeatures>(&mut control);
        }
        if has(khr::shader_integer_dot_product::NAME) {
            properties =
                properties.push_next::<vk::PhysicalDeviceShaderIntegerDotProductProperties>(&mut dots);
            features = features.push_next::<vk::PhysicalDeviceShaderIntegerDotProductFeatures>(&mut dot);
        }
        if has(khr::cooperative_matrix::NAME) {
            features = features.push_next::<vk::PhysicalDeviceCooperativeMatrixFeaturesKHR>(&mut matrix);
        }
        // SAFETY: the device has the version or the extension of each chained structure.
        unsafe {
            instance.get_physical_device_properties2(handle, &mut properties);
            instance.get_physical_device_features2(handle, &mut features);
        }

        let subgroups = control.compute_full_subgroups == vk::TRUE
            && general.subgroup_supported_operations.contains(vk::SubgroupFeatureFlags::SHUFFLE)
            && general.subgroup_size <= THREADS
            && THREADS / general.subgroup_size.max(1) <= sizes.max_compute_workgroup_subgroups;
        let halves = [
            matrix.cooperative_matrix,
            arithmetic.shader_float16,
            arithmetic.vulkan_memory_model,
            storage.storage_buffer16_bit_access,
            storage.uniform_and_storage_buffer16_bit_access,
        ];
        let kind = match core.device_type {
            vk::PhysicalDeviceType::CPU => DeviceKind::SOFTWARE,
            vk::PhysicalDeviceType::INTEGRATED_GPU => DeviceKind::INTEGRATED,
            _ => DeviceKind::DISCRETE,
        };
        let most = Profile {
            subgroup: if subgroups { general.subgroup_size } else { 1 },
            dot: dot.shader_integer_dot_product,
            matrix: if halves.contains(&vk::FALSE) { 0 } else { matrix_side(entry, instance, handle) },
            software: u32::from(kind == DeviceKind::SOFTWARE),
            threads: (limits.max_compute_work_group_invocations.min(limits.max_compute_work_group_size[0]))
                .min(if subgroups {
                    general.subgroup_size.saturating_mul(sizes.max_compute_workgroup_subgroups)
                } else {
                    u32::MAX
                })
                .clamp(THREADS, 1024),
            shared: limits.max_compute_shared_memory_size,
            binding: limits.max_storage_buffer_range,
            bindings,
            // Some drivers allow more than they can put in one buffer.
            allocation: general.max_memory_allocation_size.min(1 << 31) as u32,
            allocations: limits.max_memory_allocation_count,
            groups: limits.max_compute_work_group_count.into_iter().fold(u32::MAX, u32::min),
        };
        let most = most.edited("").map_err(|error| format!("{name}: {error}"))?;
        // What is only emulated is slower than floats.
        let profile = Profile {
            dot: most.dot & dots.integer_dot_product4x8_bit_packed_signed_accelerated,
            matrix: if most.software == 1 { 0 } else { most.matrix },
            ..most
        };
        let pci = format!(
            "{:04x}:{:02x}:{:02x}.{:x}",
            bus.pci_domain, bus.pci_bus, bus.pci_device, bus.pci_function
        );
        Ok(Self {
            handle,
            name,
            kind,
            uuid: uuid(general.device_uuid),
            pci: if has(ext::pci_bus_info::NAME) { pci } else { String::new() },
            most,
            profile,
            queue_family,
            memory,
            heaps: heaps(&memory, kind),
            budgeted: has(ext::memory_budget::NAME),
            held: AtomicU64::new(0),
        })
    }

    pub(crate) fn total(&self) -> u64 {
        self.heaps.iter().map(|&heap| self.memory.memory_heaps[heap].size).sum()
    }
}

/// All of a unified device's heaps are the host's memory. A discrete one uses its own largest, and never spills.
fn heaps(memory: &vk::PhysicalDeviceMemoryProperties, kind: DeviceKind) -> Vec<usize> {
    let all = memory.memory_heaps_as_slice();
    let rank = |&heap: &usize| (all[heap].flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL), all[heap].size);
    if kind == DeviceKind::DISCRETE {
        Vec::from_iter((0..all.len()).max_by_key(rank))
    } else {
        (0..all.len()).collect()
    }
}

/// The largest square of `f16` that a subgroup multiplies into `f32`, or 0.
fn matrix_side(entry: &ash::Entry, instance: &ash::Instance, handle: vk::PhysicalDevice) -> u32 {
    use vk::ComponentTypeKHR as Type;
    let extension = khr::cooperative_matrix::Instance::new(entry, instance);
    // SAFETY: the device has the extension.
    let shapes =
        unsafe { extension.get_physical_device_cooperative_matrix_properties(handle) }.unwrap_or_default();
    let offered = |&side: &u32| {
        shapes.iter().any(|shape| {
            [shape.m_size, shape.n_size, shape.k_size] == [side; 3]
                && [shape.a_type, shape.b_type] == [Type::FLOAT16; 2]
                && [shape.c_type, shape.result_type] == [Type::FLOAT32; 2]
                && shape.scope == vk::ScopeKHR::SUBGROUP
        })
    };
    [16, 8].into_iter().find(offered).unwrap_or(0)
}

fn uuid(bytes: [u8; 16]) -> String {
    let digits = format!("{:032x}", u128::from_be_bytes(bytes));
    let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|range| &digits[range]);
    if bytes == [0; 16] { String::new() } else { groups.join("-") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_with_two_drivers_is_listed_once() {
        let mut devices = vec![("03:00.0", 0), ("", 1), ("04:00.0", 2), ("03:00.0", 3), ("", 4)];
        keep_first_at_each_address(&mut devices, |device| device.0);
        assert_eq!(Vec::from_iter(devices.iter().map(|device| device.1)), [0, 1, 2, 4]);
    }

    #[test]
    fn a_discrete_gpu_counts_its_own_heap_and_an_integrated_one_all() {
        let (own, host) = (vk::MemoryHeapFlags::DEVICE_LOCAL, vk::MemoryHeapFlags::empty());
        let mut memory = vk::PhysicalDeviceMemoryProperties { memory_heap_count: 3, ..Default::default() };
        for (heap, (size, flags)) in memory.memory_heaps.iter_mut().zip([(1, own), (64, host), (8, own)]) {
            *heap = vk::MemoryHeap { size, flags };
        }
        assert_eq!(heaps(&memory, DeviceKind::DISCRETE), [2]);
        assert_eq!(heaps(&memory, DeviceKind::INTEGRATED), [0, 1, 2]);
    }
}

//! The adapters of the host, in the order of their numbers.

use std::sync::{Mutex, PoisonError};

use bytesize::ByteSize;
use hetr_graph::DeviceKind;
use wgpu::{
    Adapter, Backend, Backends, DeviceType, Features, Instance, InstanceDescriptor, InstanceFlags,
};

use super::render::Target;
use crate::codegen::THREADS;
use crate::{Error, Found};

/// Indices have 64 bits, and where a tensor starts is given at each dispatch.
pub const NEEDED: Features = Features::SHADER_INT64.union(Features::IMMEDIATES);
pub const USEFUL: Features =
    Features::SHADER_F16.union(Features::SUBGROUP).union(Features::TIMESTAMP_QUERY);
const MIN_WORKGROUP_BYTES: u32 = 32 << 10;
const MIN_BINDINGS: u32 = 16;

const NVIDIA: u32 = 0x10de;
/// Mesa's software driver silently ends a thread's loops after this many rounds in all.
const LLVMPIPE_ROUNDS: usize = 65_535;

/// Drivers start threads and take memory, so they stay loaded only once a device has been opened.
static ADAPTERS: Mutex<Option<Vec<Adapter>>> = Mutex::new(None);

/// Those of one API, since each lists the same cards.
fn list() -> Vec<Adapter> {
    let flags = InstanceFlags::empty();
    let instance = Instance::new(
        InstanceDescriptor { flags, ..InstanceDescriptor::new_without_display_handle() }.with_env(),
    );
    let mut all = pollster::block_on(instance.enumerate_adapters(Backends::PRIMARY));
    let kinds = [
        DeviceType::DiscreteGpu,
        DeviceType::IntegratedGpu,
        DeviceType::VirtualGpu,
        DeviceType::Other,
    ];
    all.sort_by_cached_key(|adapter| {
        let info = adapter.get_info();
        let kind = kinds.iter().position(|kind| *kind == info.device_type).unwrap_or(kinds.len());
        (lack(adapter).is_some(), kind, info.backend != Backend::Vulkan, info.device_pci_bus_id)
    });
    let api = all.first().map(|adapter| adapter.get_info().backend);
    all.retain(|adapter| Some(adapter.get_info().backend) == api);
    all
}

/// What `work` makes of the adapters, if there are any.
fn with_all<R>(keeps: bool, work: impl FnOnce(&[Adapter]) -> Result<R, Error>) -> Result<R, Error> {
    let advice = match std::env::var("WGPU_BACKEND") {
        Ok(api) => format!("no driver offers a device with WGPU_BACKEND={api:?}"),
        Err(_) => {
            "no driver for Vulkan or Metal offers a device. On Linux, install the Vulkan loader \
                   and the driver of your GPU, such as libvulkan1 and mesa-vulkan-drivers"
                .into()
        }
    };
    let mut kept = ADAPTERS.lock().unwrap_or_else(PoisonError::into_inner);
    let all = if keeps {
        kept.get_or_insert_with(list).clone()
    } else {
        kept.clone().unwrap_or_else(list)
    };
    if all.is_empty() { Err(Error::Unavailable(advice)) } else { work(&all) }
}

/// The adapter of `wgpu:id`, if hetr can use it.
pub fn get(id: u32) -> Result<Adapter, Error> {
    let adapter = with_all(true, |all| {
        let found = if all.len() == 1 {
            "only wgpu:0".into()
        } else {
            format!("wgpu:0 to wgpu:{}", all.len() - 1)
        };
        let absent =
            || Error::Unavailable(format!("there is no such GPU: the drivers find {found}"));
        all.get(id as usize).cloned().ok_or_else(absent)
    })?;
    let unfit = |what| Error::Unavailable(format!("{} has no {what}", adapter.get_info().name));
    lack(&adapter).map(unfit).map_or(Ok(adapter), Err)
}

/// What keeps hetr from using it.
fn lack(adapter: &Adapter) -> Option<&'static str> {
    let (limits, features) = (adapter.limits(), adapter.features());
    let threads =
        limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
    let needs = [
        (features.contains(Features::SHADER_INT64), "64-bit integers"),
        (
            features.contains(NEEDED) && limits.max_immediate_size >= 128,
            "push constants of 128 bytes",
        ),
        (threads as usize >= THREADS, "workgroups of 256 threads"),
        (
            limits.max_compute_workgroup_storage_size >= MIN_WORKGROUP_BYTES,
            "32 KiB for a workgroup",
        ),
        (limits.max_storage_buffers_per_shader_stage >= MIN_BINDINGS, "16 buffers for a shader"),
    ];
    needs.into_iter().find_map(|(is_met, what)| (!is_met).then_some(what))
}

pub fn is_software(adapter: &Adapter) -> bool {
    adapter.get_info().device_type == DeviceType::Cpu
}

pub fn probe() -> Result<Vec<Found>, Error> {
    // Cards that are hidden from CUDA are not meant to be used either.
    let is_for_cuda = || {
        cfg!(feature = "cuda") && std::env::var_os("CUDA_VISIBLE_DEVICES").is_some()
            || crate::probe(DeviceKind::Gpu).is_ok()
    };
    let describe = |adapter: &Adapter| {
        let (info, target) = (adapter.get_info(), target(adapter));
        let remark = match lack(adapter) {
            Some(what) => Some(format!("cannot be used, as it has no {what}")),
            None if is_software(adapter) => Some("software, used only where it is named".into()),
            None => (info.vendor == NVIDIA && is_for_cuda())
                .then(|| "left to CUDA unless it is named".into()),
        };
        let facts = [
            Some(info.name),
            memory(adapter).map(|bytes| ByteSize(bytes as u64).to_string()),
            Some(format!("{:?}", info.backend)),
            target.has_f16.then(|| "f16".into()),
            (target.subgroup > 1).then(|| format!("subgroups of {}", target.subgroup)),
        ];
        let (facts, is_offered) =
            (Vec::from_iter(facts.into_iter().flatten()).join(", "), remark.is_none());
        Found {
            description: remark.iter().fold(facts, |facts, remark| format!("{facts}; {remark}")),
            is_offered,
        }
    };
    with_all(false, |all| Ok(all.iter().map(describe).collect()))
}

/// With the smallest tile.
pub fn target(adapter: &Adapter) -> Target {
    let (info, limits, features) = (adapter.get_info(), adapter.limits(), adapter.features());
    let largest = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(1 << 30);
    Target {
        page_bytes: 1 << largest.ilog2(),
        max_bindings: limits.max_storage_buffers_per_shader_stage.min(32) as usize,
        max_groups: limits.max_compute_workgroups_per_dimension as usize,
        max_rounds: if info.name.starts_with("llvmpipe") { LLVMPIPE_ROUNDS } else { usize::MAX },
        subgroup: if features.contains(Features::SUBGROUP) {
            info.subgroup_min_size.max(1) as usize
        } else {
            1
        },
        has_f16: features.contains(Features::SHADER_F16),
        tile: [1, 1],
    }
}

/// Its bytes, where the API tells. A software driver has the host's, whatever it says.
pub fn memory(adapter: &Adapter) -> Option<usize> {
    match adapter.get_info().backend {
        _ if is_software(adapter) => None,
        // The largest buffer is most of what Metal lets a process use.
        Backend::Metal => Some(adapter.limits().max_buffer_size as usize),
        _ => vulkan_memory(adapter),
    }
}

#[cfg(target_vendor = "apple")]
fn vulkan_memory(_: &Adapter) -> Option<usize> {
    None
}

/// That of a card is its largest heap. An integrated GPU uses all.
#[cfg(not(target_vendor = "apple"))]
#[allow(unsafe_code)]
fn vulkan_memory(adapter: &Adapter) -> Option<usize> {
    const DEVICE_LOCAL: u32 = 1;
    // SAFETY: the handles are only asked for a property, while the adapter lives.
    let properties = unsafe {
        let raw = adapter.as_hal::<wgpu::hal::api::Vulkan>()?;
        raw.shared_instance()
            .raw_instance()
            .get_physical_device_memory_properties(raw.raw_physical_device())
    };
    let heaps = properties.memory_heaps_as_slice().iter();
    match adapter.get_info().device_type {
        DeviceType::IntegratedGpu => Some(heaps.map(|heap| heap.size as usize).sum()),
        _ => heaps
            .filter(|heap| heap.flags.as_raw() & DEVICE_LOCAL != 0)
            .map(|heap| heap.size as usize)
            .max(),
    }
}

//! Finding adapters, and choosing one for each rank.

use std::fmt;
use std::ops::RangeInclusive;

use wgpu::{Backend, DeviceType};

/// Narrows the adapters to those whose names hold its value. Other wgpu programs read it too.
const NAME_VARIABLE: &str = "WGPU_ADAPTER_NAME";

/// A GPU, or a software driver that stands in for one, through one graphics interface.
#[derive(Clone)]
pub(crate) struct Adapter {
    pub(super) raw: wgpu::Adapter,
    pub(super) info: wgpu::AdapterInfo,
}

/// Every adapter that the drivers offer. A GPU may come once for each interface.
pub(crate) fn all_adapters() -> Vec<Adapter> {
    let mut settings = wgpu::InstanceDescriptor::new_without_display_handle();
    (settings.backends, settings.flags) = (wgpu::Backends::PRIMARY, wgpu::InstanceFlags::empty());
    settings.memory_budget_thresholds.for_resource_creation = Some(super::budget::USABLE_PERCENT);
    let instance = wgpu::Instance::new(settings.with_env());
    let found = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::PRIMARY));
    found.into_iter().map(|raw| Adapter { info: raw.get_info(), raw }).collect()
}

/// The adapters that have what the kernels need, and the name that the user asked for.
pub(crate) fn usable_adapters() -> Vec<Adapter> {
    let mut adapters = all_adapters();
    adapters.retain(|adapter| adapter.has_the_wanted_name() && adapter.shortcoming().is_none());
    adapters
}

/// The adapters that a machine's ranks take in turn: distinct GPUs of its best kind.
pub(crate) fn chosen_adapters() -> Vec<Adapter> {
    best_of(usable_adapters(), |adapter| (adapter.info.device_type, adapter.info.backend))
}

/// Why [`chosen_adapters`] is empty, and the mend.
pub(crate) fn why_no_adapter() -> String {
    if let Ok(interfaces) = std::env::var("WGPU_BACKEND") {
        return format!("no usable adapter has WGPU_BACKEND={interfaces:?}; unset it");
    }
    match (all_adapters().first(), std::env::var(NAME_VARIABLE)) {
        (None, _) => "no Vulkan, Metal or DX12 driver was found; install your GPU's (on Debian, \
                      libvulkan1 with mesa-vulkan-drivers or NVIDIA's driver)"
            .into(),
        (Some(_), Ok(name)) => {
            format!("no usable adapter's name holds {NAME_VARIABLE}={name:?}; unset it")
        }
        (Some(first), Err(_)) => format!("{first} {}", first.shortcoming().unwrap_or_default()),
    }
}

fn best_of<T>(mut adapters: Vec<T>, kind: impl Fn(&T) -> (DeviceType, Backend)) -> Vec<T> {
    let merit = |adapter: &T| {
        let (device_type, backend) = kind(adapter);
        let speed = match device_type {
            DeviceType::DiscreteGpu => 3,
            DeviceType::IntegratedGpu => 2,
            DeviceType::VirtualGpu | DeviceType::Other => 1,
            DeviceType::Cpu => 0,
        };
        (speed, backend == Backend::Metal, backend == Backend::Vulkan)
    };
    let best = adapters.iter().map(merit).max();
    adapters.retain(|adapter| Some(merit(adapter)) == best);
    adapters
}

impl Adapter {
    /// Whether it computes on the host's processor.
    pub fn is_software(&self) -> bool {
        self.info.device_type == DeviceType::Cpu
    }

    /// Whether `WGPU_ADAPTER_NAME`, if it is set, names it.
    pub fn has_the_wanted_name(&self) -> bool {
        let wanted = std::env::var(NAME_VARIABLE).unwrap_or_default();
        self.info.name.to_lowercase().contains(&wanted.to_lowercase())
    }

    pub fn has_own_memory(&self) -> bool {
        self.info.device_type == DeviceType::DiscreteGpu
    }

    /// The fewest and the most threads that a subgroup may have.
    pub(super) fn subgroup_sizes(&self) -> RangeInclusive<usize> {
        // wgpu gives one range for all of Metal's GPUs.
        if self.info.backend == Backend::Metal && self.info.name.starts_with("Apple") {
            return 32..=32;
        }
        self.info.subgroup_min_size as usize..=self.info.subgroup_max_size as usize
    }

    /// What it lacks that the kernels need. They ask for no more than WebGPU's default limits.
    pub fn shortcoming(&self) -> Option<String> {
        let (has, needs) = (self.raw.limits(), wgpu::Limits::defaults());
        macro_rules! first_too_low {
            ($($limit:ident),+) => {$(
                if has.$limit < needs.$limit {
                    let name = stringify!($limit);
                    return Some(format!("has a {name} of {}, below {}", has.$limit, needs.$limit));
                }
            )+};
        }
        first_too_low!(
            max_storage_buffers_per_shader_stage,
            max_compute_invocations_per_workgroup,
            max_compute_workgroup_size_x,
            max_compute_workgroup_storage_size,
            max_compute_workgroups_per_dimension
        );
        None
    }

    /// Its driver, limits and optional features, for people.
    pub fn details(&self) -> String {
        let (limits, features) = (self.raw.limits(), self.raw.features());
        let has = |feature| if features.contains(feature) { "" } else { "no " };
        format!(
            "driver {}; buffers up to {} MiB, bound {} MiB at a time; {}subgroups, {}immediates, {}",
            format!("{} {}", self.info.driver, self.info.driver_info).trim(),
            limits.max_buffer_size >> 20,
            limits.max_storage_buffer_binding_size >> 20,
            has(wgpu::Features::SUBGROUP),
            has(wgpu::Features::IMMEDIATES),
            super::cooperative::describe_matrices(self),
        )
    }
}

impl fmt::Display for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.info.device_type {
            DeviceType::Cpu => ", a software driver",
            DeviceType::IntegratedGpu => ", an integrated GPU",
            _ => "",
        };
        write!(f, "{} on {:?}{kind}", self.info.name, self.info.backend)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_gpu_of_the_best_kind_comes_once() {
        use {Backend::*, DeviceType::*};
        let windows = [IntegratedGpu, DiscreteGpu, DiscreteGpu, Cpu]
            .into_iter()
            .flat_map(|kind| [(kind, Dx12), (kind, Vulkan)]);
        assert_eq!(best_of(windows.collect(), |&adapter| adapter), [(DiscreteGpu, Vulkan); 2]);
        let laptop = vec![(Cpu, Vulkan), (IntegratedGpu, Dx12)];
        assert_eq!(best_of(laptop, |&adapter| adapter), [(IntegratedGpu, Dx12)]);
    }
}

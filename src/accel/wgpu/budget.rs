//! How much memory an adapter has for this process, which wgpu does not tell.

use super::adapters::Adapter;
use super::batch::OUTBOXES_BYTES;
use super::memory::INBOX_BYTES;
use crate::accel::host_memory;

/// How much of its budget an adapter may fill. Past all of it a driver would page to the host's
/// memory, and be many times slower.
pub(super) const USABLE_PERCENT: u8 = 98;
/// The staging buffers that every device has, for uploads and read-backs.
const FIXED_STAGING_BYTES: usize = OUTBOXES_BYTES + INBOX_BYTES;

/// The counts of ranks that share a rank's memory, itself included.
#[derive(Clone, Copy)]
pub(crate) struct Sharers {
    pub of_adapter: usize,
    pub of_host: usize,
}

impl Sharers {
    pub const ALONE: Self = Self { of_adapter: 1, of_host: 1 };

    /// A rank's share of the smaller of an adapter's `budget` and the `host` memory that backs it.
    /// Staging buffers take the host's memory too, so with a `host` the share leaves room for them.
    fn share(self, budget: Option<u64>, host: Option<usize>) -> usize {
        let usable = budget.map(|bytes| bytes / 100 * u64::from(USABLE_PERCENT));
        let usable = usable.and_then(|bytes| usize::try_from(bytes).ok());
        let staging = if host.is_some() { FIXED_STAGING_BYTES } else { 0 };
        let host = host.filter(|&bytes| bytes < usize::MAX);
        let limits = [(usable, self.of_adapter), (host, self.of_host)];
        let shares = limits.into_iter().filter_map(|(bytes, ranks)| Some(bytes? / ranks.max(1)));
        shares.min().map_or(usize::MAX, |share| share.saturating_sub(staging))
    }
}

impl Adapter {
    /// The bytes that a rank's tensors may take, or `usize::MAX` if nothing tells.
    pub(super) fn room(&self, sharers: Sharers) -> usize {
        // A software driver reports a size that it does not keep to.
        let budget = if self.is_software() { None } else { budget(&self.raw) };
        // A driver that takes the host's memory knows nothing of cgroups, or of ranks on the CPU.
        sharers.share(budget, (!self.has_own_memory()).then(host_memory))
    }

    /// Empty if the driver does not tell it.
    pub(crate) fn bus_id(&self) -> &str {
        &self.info.device_pci_bus_id
    }
}

impl super::Wgpu {
    pub(crate) fn has_own_memory(&self) -> bool {
        self.adapter.has_own_memory()
    }
}

fn budget(adapter: &wgpu::Adapter) -> Option<u64> {
    match adapter.get_info().backend {
        #[cfg(any(target_os = "linux", windows))]
        wgpu::Backend::Vulkan => vulkan_budget(adapter),
        #[cfg(target_os = "macos")]
        wgpu::Backend::Metal => metal_budget(adapter),
        #[cfg(windows)]
        wgpu::Backend::Dx12 => dxgi_budget(adapter),
        _ => None,
    }
}

/// What is left of the budget of the heap that tensors go to, or with no budget that heap's size.
#[cfg(any(target_os = "linux", windows))]
fn vulkan_budget(adapter: &wgpu::Adapter) -> Option<u64> {
    use ash::vk;

    // SAFETY: the adapter is only asked questions, and nothing of it is destroyed.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let (shared, device) = (adapter.shared_instance(), adapter.raw_physical_device());
    let (instance, capabilities) = (shared.raw_instance(), adapter.physical_device_capabilities());
    // SAFETY: `device` is of `instance`, and both live as long as `adapter`.
    let memory = unsafe { instance.get_physical_device_memory_properties(device) };
    let is_local = |kind: &&vk::MemoryType| {
        kind.property_flags.contains(vk::MemoryPropertyFlags::DEVICE_LOCAL)
    };
    // wgpu's allocator takes the first such type too.
    let heap = memory.memory_types_as_slice().iter().find(is_local)?.heap_index as usize;

    let version = shared.instance_api_version().min(capabilities.properties().api_version);
    if version < vk::API_VERSION_1_1 || !capabilities.supports_extension(vk::EXT_MEMORY_BUDGET_NAME)
    {
        return Some(memory.memory_heaps.get(heap)?.size);
    }
    let mut budgets = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut query = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budgets);
    // SAFETY: as above, and both have the version of this call and the extension of its argument.
    unsafe { instance.get_physical_device_memory_properties2(device, &mut query) };
    Some(budgets.heap_budget.get(heap)?.saturating_sub(budgets.heap_usage[heap]))
}

#[cfg(target_os = "macos")]
fn metal_budget(adapter: &wgpu::Adapter) -> Option<u64> {
    use objc2_metal::MTLDevice;

    // SAFETY: the adapter is only asked questions, and nothing of it is destroyed.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Metal>() }?;
    let device = adapter.raw_device();
    let recommended = Some(device.recommendedMaxWorkingSetSize()).filter(|&bytes| bytes > 0)?;
    Some(recommended.saturating_sub(device.currentAllocatedSize() as u64))
}

#[cfg(windows)]
fn dxgi_budget(adapter: &wgpu::Adapter) -> Option<u64> {
    use windows::Win32::Graphics::Dxgi::DXGI_MEMORY_SEGMENT_GROUP_LOCAL;

    // SAFETY: the adapter is only asked questions, and nothing of it is destroyed.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Dx12>() }?;
    // On an integrated GPU, the local group is its part of the host's memory.
    let local =
        adapter.raw_adapter().query_video_memory_info(DXGI_MEMORY_SEGMENT_GROUP_LOCAL).ok()?;
    Some(local.Budget.saturating_sub(local.CurrentUsage))
}

#[cfg(test)]
mod tests {
    use super::super::adapters::all_adapters;
    use super::*;

    #[test]
    fn a_rank_gets_its_share_of_a_budget_if_one_is_known() {
        let sharers = Sharers { of_adapter: 2, of_host: 4 };
        assert_eq!(sharers.share(Some(1000), None), 490);
        assert_eq!(sharers.share(None, None), usize::MAX);
        assert_eq!(sharers.share(None, Some(usize::MAX)), usize::MAX);
    }

    #[test]
    fn a_share_of_the_hosts_memory_leaves_room_for_staging() {
        let sharers = Sharers { of_adapter: 2, of_host: 4 };
        let share = |host_mib: usize| sharers.share(Some(1000 << 20), Some(host_mib << 20));
        assert_eq!(share(4000), (490 << 20) - FIXED_STAGING_BYTES);
        assert_eq!(share(800), (200 << 20) - FIXED_STAGING_BYTES);
        assert_eq!(share(8), 0);
    }

    #[test]
    fn every_adapter_tells_a_budget() {
        let adapters = all_adapters();
        assert!(!adapters.is_empty() || std::env::var_os("GRADMESH_REQUIRE_WGPU").is_none());
        for adapter in adapters {
            let budget = budget(&adapter.raw);
            let is_credible = budget.is_some_and(|bytes| (64 << 20..1 << 44).contains(&bytes));
            assert!(is_credible, "{adapter} tells {budget:?}");
        }
    }
}

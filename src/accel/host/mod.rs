//! What the system says of the host.

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "other.rs")]
mod system;

use std::sync::LazyLock;

pub(crate) use system::{allowed_cores, host_name, machine_id};

/// In bytes, and within any limits that the process is under.
#[derive(Debug, PartialEq, Eq)]
struct Memory {
    /// With swap.
    total: u64,
    /// What could be taken now without swapping.
    available: u64,
    /// Whether a cgroup, as of a container or a Slurm job, allows less than the machine has.
    is_capped: bool,
}

/// The most memory that this process could hold, or `usize::MAX` if the system does not say.
///
/// Linux grants mappings that it cannot back and kills the process later, so pools check.
pub(crate) fn host_memory() -> usize {
    static TOTAL: LazyLock<usize> =
        LazyLock::new(|| system::memory().map_or(usize::MAX, |memory| saturated(memory.total)));
    *TOTAL
}

/// The memory that is known to be free now, without swapping.
pub(crate) fn available_host_memory() -> usize {
    system::memory().map_or(0, |memory| saturated(memory.available))
}

fn saturated(bytes: u64) -> usize {
    bytes.try_into().unwrap_or(usize::MAX)
}

/// What an accelerator takes of the host.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum HostUse {
    /// It is the CPU.
    CoresAndMemory {
        threads: usize,
    },
    /// It is an integrated GPU, or a software driver.
    #[cfg_attr(not(feature = "wgpu"), expect(dead_code))]
    Memory,
    Nothing,
}

impl HostUse {
    pub fn of(accelerator: &impl super::Accelerator) -> Self {
        let accelerator: &dyn std::any::Any = accelerator;
        #[cfg(feature = "wgpu")]
        if accelerator.downcast_ref::<super::Wgpu>().is_some_and(|gpu| !gpu.has_own_memory()) {
            return Self::Memory;
        }
        let cpu = accelerator.downcast_ref::<super::Cpu>();
        cpu.map_or(Self::Nothing, |cpu| Self::CoresAndMemory { threads: cpu.thread_count() })
    }

    /// Whether a cgroup allows this process less of the host's memory than the machine has.
    pub fn is_memory_capped() -> bool {
        system::memory().is_some_and(|memory| memory.is_capped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn this_system_tells_its_memory() {
        assert!((1..usize::MAX).contains(&host_memory()));
        assert!((1..=host_memory()).contains(&available_host_memory()));
    }
}

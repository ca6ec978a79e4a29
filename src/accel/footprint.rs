//! What a back end takes of memory besides the bytes of its tensors, for plans.

use super::size_class::cuda_block_size;
use super::tap::Call;
use super::{cpu, size_class};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Footprint {
    Cpu { threads: usize },
    Cuda,
    Wgpu,
}

impl Footprint {
    /// For one of a machine's `ranks`, unless it is told its `threads`.
    pub fn of_cpu(ranks: usize, threads: Option<usize>) -> Self {
        Self::Cpu { threads: threads.unwrap_or_else(|| cpu::threads_of_a_rank(ranks)) }
    }

    /// The bytes that a request gets.
    pub fn rounding(self) -> fn(usize) -> Option<usize> {
        match self {
            Self::Cpu { .. } => |bytes| bytes.max(1).checked_next_multiple_of(64),
            Self::Cuda => cuda_block_size,
            Self::Wgpu => size_class,
        }
    }

    /// How much of a device's `capacity` can be in use at once. CUDA's slabs have gaps between blocks.
    pub fn usable_bytes(self, capacity: usize) -> usize {
        match self {
            Self::Cuda => capacity - capacity / 32,
            Self::Cpu { .. } | Self::Wgpu => capacity,
        }
    }

    /// The scratch that is kept from kernel to kernel.
    pub fn lasting_bytes(self) -> usize {
        match self {
            Self::Cpu { threads } => threads * cpu::scratch_bytes(),
            Self::Cuda | Self::Wgpu => 0,
        }
    }

    /// The scratch that `call` holds while it runs.
    pub fn passing_bytes(self, call: &Call) -> usize {
        match self {
            Self::Cpu { .. } => call.cost.cpu_scratch_bytes,
            Self::Cuda | Self::Wgpu => 0,
        }
    }
}

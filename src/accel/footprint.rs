//! What a back end takes of memory besides the bytes of its tensors, for plans.

use super::cost::Cost;
use super::gpu_scratch::{CUBLAS_WORKSPACE_BYTES, GpuKind};
use super::size_class::cuda_block_size;
use super::tap::Call;
use super::{Accelerator, cpu, size_class};

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Footprint {
    Cpu { threads: usize },
    Gpu(GpuKind),
}

impl Footprint {
    /// A back end from another crate is taken to be like WGPU.
    pub fn of(accelerator: &impl Accelerator) -> Self {
        let accelerator: &dyn std::any::Any = accelerator;
        #[cfg(feature = "cuda")]
        if let Some(cuda) = accelerator.downcast_ref::<super::Cuda>() {
            return Self::Gpu(cuda.gpu_kind());
        }
        match accelerator.downcast_ref::<super::Cpu>() {
            Some(cpu) => Self::Cpu { threads: cpu.thread_count() },
            None => Self::Gpu(GpuKind::Wgpu),
        }
    }

    /// For one of a machine's `ranks`, unless it is told its `threads`.
    pub fn of_cpu(ranks: usize, threads: Option<usize>) -> Self {
        Self::Cpu { threads: threads.unwrap_or_else(|| cpu::threads_of_a_rank(ranks)) }
    }

    pub fn is_cuda(self) -> bool {
        matches!(self, Self::Gpu(kind) if kind.is_cuda())
    }

    /// The bytes that a request gets.
    pub fn rounding(self) -> fn(usize) -> Option<usize> {
        match self {
            Self::Cpu { .. } => |bytes| bytes.max(1).checked_next_multiple_of(64),
            Self::Gpu(GpuKind::Wgpu) => size_class,
            Self::Gpu(_) => cuda_block_size,
        }
    }

    /// How much of a device's `capacity` can be in use at once. CUDA's slabs have gaps between blocks.
    pub fn usable_bytes(self, capacity: usize) -> usize {
        if self.is_cuda() { capacity - capacity / 20 } else { capacity }
    }

    /// The scratch that is kept from kernel to kernel.
    pub fn lasting_bytes(self) -> usize {
        match self {
            Self::Cpu { threads } => threads * cpu::scratch_bytes(),
            Self::Gpu(GpuKind::Wgpu) => 0,
            Self::Gpu(_) => CUBLAS_WORKSPACE_BYTES,
        }
    }

    /// The scratch that `call` holds while it runs.
    pub fn passing_bytes(self, call: &Call) -> usize {
        match self {
            Self::Cpu { threads } => {
                let Cost { cpu_scratch_bytes, cpu_task_bytes, cpu_tasks, .. } = call.cost;
                cpu_scratch_bytes + threads.min(cpu_tasks) * cpu_task_bytes
            }
            Self::Gpu(kind) => call.cost.gpu_scratch_bytes[kind as usize],
        }
    }
}

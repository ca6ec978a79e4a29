//! What a back end takes of memory besides the bytes of its tensors, for plans.

use super::tap::Call;
use super::{DType, cpu, size_class};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Footprint {
    Cpu { threads: usize },
    Gpu,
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
            Self::Gpu => size_class,
        }
    }

    /// The scratch that is kept from kernel to kernel.
    pub fn lasting_bytes(self) -> usize {
        match self {
            Self::Cpu { threads } => threads * cpu::scratch_bytes(),
            Self::Gpu => 0,
        }
    }

    /// The scratch that `call` holds while it runs.
    pub fn passing_bytes(self, call: &Call) -> usize {
        const CONVERT_IN_CACHE: [&str; 7] =
            ["fill", "copy", "unary", "unary_backward", "binary", "gated", "gather_rows"];
        if matches!(self, Self::Gpu)
            || call.traffic.is_some()
            || CONVERT_IN_CACHE.contains(&call.name)
        {
            return 0;
        }
        // The CPU's other kernels work on f32 copies of their bf16 operands.
        let narrow = call.operands.iter().filter(|own| own.view.dtype == DType::BF16);
        // A strided convolution, the only kind in the built-in models, splits its image into phases.
        let is_image = |role| call.name.starts_with("convolution") && matches!(role, "x" | "dx");
        let images = call.operands.iter().filter(|own| is_image(own.role));
        narrow.chain(images).map(|own| own.view.numel() * size_of::<f32>()).sum()
    }
}

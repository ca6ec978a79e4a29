//! What a step takes of one rank's memory, traffic and arithmetic.

use std::collections::BTreeMap;

/// What a buffer is for. Of two, the earlier wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum MemoryCategory {
    Parameter,
    Gradient,
    Optimizer,
    Buffer,
    Activation,
}

impl MemoryCategory {
    pub const ALL: [Self; 5] =
        [Self::Parameter, Self::Gradient, Self::Optimizer, Self::Buffer, Self::Activation];

    /// Its key in a plan's JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Parameter => "parameters",
            Self::Gradient => "gradients",
            Self::Optimizer => "optimizer_state",
            Self::Buffer => "buffers",
            Self::Activation => "activations",
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct AxisTraffic {
    pub sent_bytes: u64,
    pub calls: u64,
    /// The steps of all those calls around their ring.
    pub hops: u64,
}

/// What one training step will take on this rank. [`of_step`](Self::of_step) makes it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Forecast {
    /// The count of elements in the whole model's parameters.
    pub parameters: usize,
    /// The most device memory that is in use at once.
    pub peak_bytes: u64,
    /// The floating-point operations of the step.
    pub flops: f64,
    /// The count of forward and backward passes in the step.
    pub micro_batches: u64,
    /// What is in use at the peak, for each [`MemoryCategory`].
    pub(super) bytes_by_category: [u64; MemoryCategory::ALL.len()],
    pub(crate) traffic: BTreeMap<String, AxisTraffic>,
}

impl Forecast {
    /// What the rank sends in the step, over a ring.
    pub fn sent_bytes(&self) -> u64 {
        self.traffic.values().map(|axis| axis.sent_bytes).sum()
    }

    pub(crate) fn bytes_for(&self, category: MemoryCategory) -> u64 {
        self.bytes_by_category[category as usize]
    }
}

//! Back ends: the [`Accelerator`] trait and its implementations.
//!
//! Model code uses [`Tensor`](crate::Tensor) and never calls a kernel. This module is for choosing
//! a back end, and for writing one. The `gradmesh-conformance` crate checks a new one.

mod accelerator;
mod arguments;
mod attention_options;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub(crate) mod cache;
mod card;
pub(crate) mod cost;
mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
mod delta;
mod delta_slabs;
mod device;
mod dropout;
mod erased;
mod footprint;
mod geometry;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod gpu;
mod gpu_scratch;
mod host;
mod kernels;
mod operands;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod pool;
mod quantization;
mod shapes;
mod size_class;
mod skipping;
mod sliding;
pub(crate) mod tap;
mod trace;
mod view;
#[cfg(feature = "wgpu")]
pub(crate) mod wgpu;

pub use accelerator::Accelerator;
pub use arguments::{
    AdamStep, AdamTensors, Attention, AttentionGradients, Binary, MemoryStats, Norm, Pooler,
    Reduction, Residual, SgdStep, SgdTensors, Target, Unary,
};
pub use attention_options::{AttentionOptions, SampleBounds};
pub(crate) use card::{CardSummary, leave_room_for_nccl};
pub(crate) use cpu::threads_of_a_rank;
pub use cpu::{Cpu, CpuBuffer};
#[cfg(feature = "cuda")]
pub use cuda::{Cuda, CudaBuffer};
pub(crate) use delta::{CausalConv, places_in_samples};
pub use delta::{DeltaHeads, DeltaInputs};
pub use device::Device;
pub(crate) use device::DropoutState;
pub use dropout::DropoutMask;
pub use erased::AnyBuffer;
pub(crate) use erased::downcast;
pub(crate) use footprint::Footprint;
pub(crate) use geometry::{Axis, Geometry};
pub(crate) use gpu_scratch::GpuKind;
pub(crate) use host::HostUse;
pub(crate) use host::{allowed_cores, available_host_memory, host_memory, host_name, machine_id};
pub(crate) use quantization::RUN_LEN;
pub use quantization::{Blocks, Quantization};
pub(crate) use shapes::check_attention_options;
pub(crate) use size_class::size_class;
pub(crate) use skipping::Skipping;
pub use sliding::{Convolution, PerAxis, Pooling};
pub(crate) use trace::Trace;
pub use view::{DType, View};
pub(crate) use view::{is_contiguous, merge_dims, row_major_strides};

#[cfg(feature = "wgpu")]
pub use self::wgpu::{Wgpu, WgpuBuffer, WgpuProbe, WgpuRestrictions};

//! gradmesh trains neural networks with DDP, FSDP and tensor parallelism on any hardware.

pub mod accel;
mod error;
pub mod nn;
pub mod optim;
pub mod parallel;
mod random;
mod tensor;

pub use accel::{DType, Device};
pub use error::{Error, Result};
pub use gradmesh_comms as comms;
pub use tensor::{Gradients, IGNORED_TARGET, Saved, Tensor, no_grad};

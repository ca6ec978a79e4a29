//! gradmesh trains neural networks with DDP, FSDP and tensor parallelism on any hardware.

mod error;

pub use error::{Error, Result};
pub use gradmesh_comms as comms;

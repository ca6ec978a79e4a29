//! gradmesh trains neural networks with DDP, FSDP and tensor parallelism on any hardware.

#![allow(dead_code, unused_imports)]

#[cfg(feature = "cli")]
mod data;
mod error;
#[cfg(feature = "cli")]
mod hub;
pub mod models;
#[cfg(test)]
mod test_files;
mod text_file;

pub use error::{Error, Result};
pub use gradmesh_comms as comms;

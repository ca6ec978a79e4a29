//! gradmesh trains neural networks with DDP, FSDP, tensor and pipeline parallelism on any hardware.
//!
//! A model is written once, with [`Tensor`]s and the modules of [`nn`]. A layout from [`parallel`]
//! spreads it over ranks, and an optimizer from [`optim`] trains it. [`launch`] starts the ranks,
//! each with an [`Accelerator`](accel::Accelerator) and a [`Collective`](comms::Collective).

// Lower layers hold helpers that only the command line calls. The default build finds what is unused.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

pub mod accel;
mod address_space;
pub mod checkpoint;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "conformance")]
#[doc(hidden)]
pub mod conformance;
#[cfg(feature = "trainer")]
pub mod data;
mod durable;
mod error;
#[cfg(feature = "trainer")]
pub mod generate;
pub mod graph;
#[cfg(feature = "trainer")]
pub mod hub;
pub mod launch;
#[cfg(feature = "trainer")]
mod messages;
pub mod models;
pub mod nn;
pub mod optim;
pub mod parallel;
mod random;
mod safetensors_file;
mod tensor;
#[cfg(test)]
mod test_files;
mod text_decoder;
mod text_file;
#[cfg(feature = "trainer")]
pub mod train;
mod units;
mod workers;

#[cfg(doctest)]
#[doc = include_str!("../docs/tutorial.md")]
struct Tutorial;

pub use accel::{DType, Device};
pub use error::{Error, Result};
pub use gradmesh_comms as comms;
pub use tensor::{Gradients, IGNORED_TARGET, Saved, Tensor, TopK, no_grad};

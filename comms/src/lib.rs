//! Collectives, rendezvous and launching for gradmesh. This crate knows nothing of tensors.

mod collective;
mod error;
mod staging;

pub use collective::{Collective, ElementType, Pending, ReduceOp, Sharded, Span, Transfer};
pub use error::{Error, Result};
pub use staging::{Access, HostBuffer, Staged};

//! Collectives, rendezvous and launching for gradmesh. This crate knows nothing of tensors.
//!
//! ```
//! use gradmesh_comms::run_local;
//!
//! let places = run_local(2, |ring| (ring.rank(), ring.size()))?;
//! assert_eq!(places, [(0, 2), (1, 2)]);
//! # Ok::<(), gradmesh_comms::Error>(())
//! ```

mod beats;
mod cache;
mod collective;
mod control;
#[doc(hidden)]
pub mod device_watch;
mod error;
mod gate;
mod job;
mod launch;
mod link;
mod local;
mod locking;
mod message;
mod node;
#[doc(hidden)]
pub mod notice;
#[cfg(feature = "nvidia")]
pub mod nvidia;
mod open_files;
mod patience;
mod rendezvous;
mod ring;
mod staging;
mod token;
#[cfg(any(test, fuzzing))]
mod wire;
mod worker;

#[doc(hidden)]
pub use cache::cache_folder;
pub use collective::{Collective, ElementType, Pending, ReduceOp, Sharded, Span, Transfer};
pub use error::{Error, Result};
pub use job::{Cluster, Job};
pub use link::Protocol;
pub use local::{run_local, run_local_over};
pub use ring::Ring;
pub use staging::{Access, HostBuffer, Staged};
#[cfg(fuzzing)]
pub use wire::parse_everything;

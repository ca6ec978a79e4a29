//! Sharded checkpoints that load on any layout, and the state dicts that they hold.
//!
//! ```
//! use gradmesh::checkpoint::{self, State, load_model_state, model_state};
//! use gradmesh::nn::Linear;
//! use gradmesh::parallel::{DeviceMesh, Fsdp};
//! use gradmesh::{Device, Result, accel::Cpu, comms::run_local};
//!
//! # let scratch = tempfile::tempdir().unwrap();
//! # let folder = scratch.path().join("step-7");
//! let saved = run_local(3, |world| -> Result<Vec<f32>> {
//!     let mesh = DeviceMesh::new(Cpu::shared_by(3)?, world, [("dp", 3)])?;
//!     let model = Linear::new(mesh.device(), 4, 5);
//!     Fsdp::new(mesh.axis("dp")?).apply(&model)?;
//!     let state = State::map([("model", model_state(&model)?), ("step", 7.into())]);
//!     checkpoint::save(&folder, &state, &mesh)?;
//!     model.weight.full_value()?.to_vec()
//! })?;
//!
//! // One process reads what three wrote.
//! let device = Device::new(Cpu::shared_by(1)?);
//! device.set_seed(1);
//! let (model, state) = (Linear::new(&device, 4, 5), checkpoint::open(&folder, &device)?);
//! load_model_state(&model, state.get("model")?)?;
//! assert_eq!(*state.get("step")?.as_integer()?, 7);
//! assert_eq!(model.weight.full_value()?.to_vec()?, saved[0].clone()?);
//! # Ok::<(), gradmesh::Error>(())
//! ```

mod boxes;
mod copies;
mod disks;
mod division;
mod elements;
pub(crate) mod fault;
pub(crate) mod folder;
mod foreign;
mod load;
pub(crate) mod manifest;
mod model;
pub(crate) mod outline;
mod ranks;
mod save;
pub(crate) mod search;
mod shard;
mod shard_writer;
pub(crate) mod source;
pub(crate) mod staging;
mod state;
mod training;
mod twins;

pub(crate) use load::tree_of;
pub use load::{Stored, load, open};
pub use model::{load_model_state, model_state};
pub(crate) use model::{load_trained_state, trained_state};
pub use ranks::Ranks;
pub use save::{Saving, save};
pub use state::State;
pub use training::{load_optimizer_state, load_random_state, optimizer_state, random_state};

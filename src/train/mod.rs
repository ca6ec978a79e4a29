//! A trainer for any model under any layout, with gradient accumulation, clipping, evaluation,
//! checkpoints and resume. It prints nothing: callbacks follow a run, and warnings go to `tracing`.
//!
//! ```
//! use gradmesh::data::{Batch, BatchInfo, Dataset};
//! use gradmesh::nn::Linear;
//! use gradmesh::optim::Sgd;
//! use gradmesh::parallel::DeviceMesh;
//! use gradmesh::train::{TrainConfig, Trainer};
//! use gradmesh::{Device, Result, Tensor, accel::Cpu, comms::run_local};
//!
//! /// Numbers from -10 to 10, labelled with whether they are positive.
//! struct Signs;
//!
//! impl Dataset for Signs {
//!     type Sample = f32;
//!
//!     fn len(&self) -> usize {
//!         20
//!     }
//!
//!     fn sample(&self, index: usize) -> Result<f32> {
//!         Ok(index as f32 - 9.5)
//!     }
//!
//!     fn collate(&self, device: &Device, numbers: Vec<f32>, _: &BatchInfo) -> Result<Batch> {
//!         let labels: Vec<u32> = numbers.iter().map(|&number| u32::from(number > 0.0)).collect();
//!         let inputs = Tensor::from_slice(device, &numbers, &[numbers.len(), 1])?;
//!         Ok(Batch::new(inputs, Tensor::from_ids(device, &labels, &[labels.len()])?))
//!     }
//! }
//!
//! let accuracies = run_local(2, |world| -> Result<f64> {
//!     let mesh = DeviceMesh::new(Cpu::shared_by(2)?, world, [("fsdp", 2)])?;
//!     let model = Linear::new(mesh.device(), 1, 2);
//!     let mut trainer = Trainer::new(TrainConfig::default(), &mesh, model)
//!         .optimizer(|params| Sgd::new(params, 0.5));
//!     trainer.fit(&Signs)?;
//!     Ok(trainer.evaluate(&Signs)?.metrics["accuracy"])
//! })?;
//! assert_eq!(accuracies[0].clone()?, 1.0);
//! # Ok::<(), gradmesh::Error>(())
//! ```

mod batches;
mod callback;
mod checkpoints;
mod config;
mod consensus;
mod dpo;
mod evaluation;
mod health;
mod layout;
mod metrics;
mod objective;
mod optimizer;
mod parts;
mod plan;
mod profile;
mod report;
mod saving;
mod shares;
mod startup;
mod step;
mod stragglers;
mod totals;
mod trainer;
mod trend;

pub use callback::{Callback, RunStart};
pub use checkpoints::state::TrainState;
pub use config::{LrSchedule, Precision, TrainConfig};
pub use dpo::Dpo;
pub use metrics::MetricsFile;
pub use objective::{Classification, Loss, NextToken, Objective};
pub use parts::Trainer;
pub use plan::forecast::Forecast;
pub use report::{Evaluation, StepReport};
pub use shares::ShareAdvice;
pub use trainer::Outcome;

// What the command line uses besides, for its run folders and its search for layouts.
pub(crate) use checkpoints::checkpointer::CheckpointSetup;
pub(crate) use checkpoints::dir::{CHECKPOINTS, CheckpointDir, free_bytes};
pub(crate) use checkpoints::fingerprint::{FingerprintEntries, RunFingerprint};
pub(crate) use checkpoints::keys;
pub(crate) use checkpoints::lock::{LOCK_FILE, LockedFolder, unwritable};
pub(crate) use checkpoints::resume::AbsentHosts;
pub(crate) use checkpoints::rolling::{RollingIntervals, remove_rolling_checkpoints};
pub(crate) use checkpoints::state::SavedRun;
pub(crate) use config::{ADAM_EPS_RANGE, MAX_BATCH_SIZE, MAX_STEPS};
pub(crate) use consensus::Consensus;
pub(crate) use plan::forecast::MemoryCategory;
pub(crate) use plan::part_costs::{Boundary, PartCost, PartCosts, PassCost, Weights};
pub(crate) use plan::traced_rank::TracedRank;
pub(crate) use profile::PROFILE_FILE;
pub(crate) use shares::Shares;

//! Device meshes, distributed tensors, and the layouts that spread a model over ranks.
//!
//! ```
//! use gradmesh::nn::{Linear, Sequential};
//! use gradmesh::optim::AdamW;
//! use gradmesh::parallel::{DeviceMesh, Fsdp};
//! use gradmesh::{Result, Tensor, accel::Cpu, comms::run_local};
//!
//! let losses = run_local(2, |world| -> Result<f32> {
//!     let mesh = DeviceMesh::new(Cpu::shared_by(2)?, world, [("dp", 2)])?;
//!     let model = Sequential::new((0..3).map(|_| Linear::new(mesh.device(), 8, 8)));
//!     Fsdp::new(mesh.axis("dp")?).unit("*").apply(&model)?;
//!     let mut optimizer = AdamW::new(model.parameters(), 0.01);
//!
//!     let input = Tensor::randn(mesh.device(), mesh.rank() as u64, &[4, 8])?;
//!     for _ in 0..50 {
//!         model.forward(&input)?.square()?.mean()?.backward()?;
//!         optimizer.step()?;
//!         optimizer.zero_grad();
//!     }
//!     model.forward(&input)?.square()?.mean()?.item()
//! })?;
//! for loss in losses {
//!     assert!(loss? < 0.01);
//! }
//! # Ok::<(), gradmesh::Error>(())
//! ```

mod agreement;
mod axis;
mod clip;
mod data_parallel;
mod distribution;
mod dtensor;
mod fake_group;
mod gathered;
mod group;
mod mesh;
mod observed;
mod pipeline;
mod precision;
mod recompute;
mod redistribute;
mod replicas;
mod schedule;
mod selection;
mod tensor_parallel;
mod units;
mod waits;

pub(crate) use agreement::{check_same, first_failure};
pub use axis::Axis;
pub use clip::clip_grad_norm;
pub use data_parallel::{DataParallel, Ddp, Fsdp};
pub use distribution::Placement;
pub use dtensor::DTensor;
pub use gathered::with_full_parameters;
pub use mesh::DeviceMesh;
pub use pipeline::Pipeline;
pub(crate) use pipeline::{Pass, micro_batches_in_flight, pipeline_blocks, pipeline_schedule};
pub use precision::MixedPrecision;
pub use recompute::Recompute;
pub(crate) use selection::check_names_a_layer;
pub use tensor_parallel::{Layout, Style, parallelize};

//! Parameters, buffers, modules and the usual layers.
//!
//! A model is a tree of [`Layer`]s, each holding a [`Module`]:
//!
//! ```
//! use gradmesh::nn::{Layer, Linear, Module};
//! use gradmesh::{Device, Result, Tensor, accel::Cpu};
//!
//! struct Mlp {
//!     up: Layer<Linear>,
//!     down: Layer<Linear>,
//! }
//!
//! impl Module for Mlp {
//!     gradmesh::parts!(up, down);
//!
//!     fn forward(&self, x: &Tensor) -> Result<Tensor> {
//!         self.down.forward(&self.up.forward(x)?.relu()?)
//!     }
//! }
//!
//! let device = Device::new(Cpu::new()?);
//! let model = Layer::new(Mlp { up: Linear::new(&device, 4, 8), down: Linear::new(&device, 8, 2) });
//! assert_eq!(model.forward(&Tensor::randn(&device, 0, &[3, 4])?)?.shape(), [3, 2]);
//! assert_eq!(model.named_parameters()[2].0, "down.weight");
//! # Ok::<(), gradmesh::Error>(())
//! ```

mod adapter;
mod batch_norm;
mod buffer;
mod conv1d;
mod group_norm;
mod image;
mod init;
mod layer;
mod layers;
mod module;
mod param;
mod printing;
mod residual;
mod seams;
mod storage;
mod token_rows;

pub(crate) use adapter::Adapter;
pub use batch_norm::BatchNorm;
pub(crate) use buffer::Assigned;
pub use buffer::Buffer;
pub use conv1d::Conv1d;
pub use group_norm::GroupNorm;
pub use image::{AvgPool2d, Conv2d, MaxPool2d};
pub use init::Init;
pub(crate) use init::{Recipe, Region};
pub use layer::Layer;
pub use layers::{Activation, Dropout, Embedding, LayerNorm, Linear, RmsNorm, Sequential};
pub(crate) use module::Entry;
pub use module::{Module, Part, Parts};
pub use param::Param;
pub(crate) use residual::{AddNorm, add_and_norm};
pub(crate) use seams::{
    CallHook, InputKeeper, ParamHandle, Precision, Reader, Replicas, ShardedParam, by_replicas,
    sync_replicas,
};
pub(crate) use storage::Storage;
pub(crate) use token_rows::{TokenAdapter, TokenRows};

pub use crate::accel::{Convolution, PerAxis, Pooling, SampleBounds};
pub use crate::tensor::{AttentionConfig, Context};

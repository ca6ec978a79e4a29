//! Optimizers, parameter groups and learning-rate schedules.
//!
//! An optimizer updates the part of each parameter that its rank stores, so it is the same under
//! every layout. The built-in ones have PyTorch's defaults and arithmetic. To write another,
//! implement [`UpdateRule`].

mod adam;
mod custom;
mod fused;
mod optimizer;
mod rule;
mod schedule;
mod sgd;

pub use adam::{Adam, AdamW};
pub use custom::{ParamUpdate, UpdateRule};
pub use optimizer::{Optimizer, ParamGroup};
pub(crate) use rule::ParamState;
pub use rule::Rule;
pub use schedule::Schedule;
pub use sgd::Sgd;

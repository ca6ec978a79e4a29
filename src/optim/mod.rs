//! Optimizers, parameter groups and learning-rate schedules.
//!
//! An optimizer updates the part of each parameter that its rank stores, so it is the same under
//! every layout. Its defaults and arithmetic are PyTorch's.

mod adam;
mod optimizer;
mod schedule;
mod sgd;

pub use adam::{Adam, AdamW};
pub(crate) use optimizer::History;
pub use optimizer::{Optimizer, ParamGroup, Rule};
pub use schedule::Schedule;
pub use sgd::Sgd;

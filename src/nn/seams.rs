//! The places where a parallel layout takes over part of a model's work. Nothing here knows ranks.

use std::any::Any;
use std::rc::Rc;

use crate::tensor::BackwardObserver;
use crate::{Result, Tensor};

/// Surrounds each call of a layer.
pub(crate) trait CallHook {
    fn before(self: Rc<Self>, input: Tensor) -> Result<Tensor>;

    /// Follows every successful [`before`](Self::before), whatever the call's result.
    fn after(self: Rc<Self>, output: Result<Tensor>) -> Result<Tensor>;
}

/// Serves the reads of a set of parameters, and collects their new gradients. It knows each by a
/// slot number.
pub(crate) trait Steward {
    /// The value to compute with, or `None` if that is the stored one.
    fn read(&self, slot: usize) -> Result<Option<Tensor>>;

    fn take_gradient(&self, slot: usize) -> Option<Tensor>;

    fn put_gradient(&self, slot: usize, gradient: Tensor);

    fn expect_gradient(self: Rc<Self>, slot: usize) -> Rc<dyn BackwardObserver>;

    fn gradient_complete(&self, slot: usize) -> Result<()>;
}

/// Knows where the rest of a parameter is.
pub(crate) trait Scattered: Any {
    /// The whole of a tensor that is laid out like the parameter, from this process's box.
    fn gather(&self, own: Tensor) -> Result<Tensor>;
}

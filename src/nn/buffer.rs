//! A module's state that is not trained.

use std::cell::RefCell;
use std::fmt;
use std::panic::Location;
use std::rc::Rc;

use crate::accel::tap::Event;
use crate::error::ensure;
use crate::tensor::{is_recomputing, reused_in_recomputation};
use crate::{Result, Tensor};

/// A tensor that belongs to a module's state but is no parameter, such as a running mean.
///
/// It is listed with [`parts!`](crate::parts), and is saved and loaded with the model. It has no
/// gradient, and keeps its dtype under mixed precision. A clone is the same buffer.
///
/// Every layout replicates it, starting from rank 0's value. Nothing synchronises it after that, so
/// all ranks must assign equal values: a checkpoint stores only one copy. A captured
/// [`Graph`](crate::graph::Graph) keeps the value that it read.
#[derive(Clone)]
pub struct Buffer(Rc<RefCell<Tensor>>);

impl Buffer {
    /// A buffer that starts as `value`, and keeps that shape, dtype and device.
    pub fn new(value: &Tensor) -> Self {
        Self(Rc::new(RefCell::new(value.detach().with_piece(None))))
    }

    /// The current value. Later assignments do not change the result.
    ///
    /// When [`Recompute`](crate::parallel::Recompute) runs a layer again, this gives what it gave
    /// in the first run.
    pub fn value(&self) -> Result<Tensor> {
        reused_in_recomputation(self.id(), || Ok(self.stored()))
    }

    /// Replaces the value with a copy of `value`. Floats are converted to the buffer's dtype.
    ///
    /// When [`Recompute`](crate::parallel::Recompute) runs a layer again, this does nothing, so an
    /// update in `forward` happens once.
    #[track_caller]
    pub fn assign(&self, value: &Tensor) -> Result<()> {
        let stored = self.stored();
        let fits = value.shape() == stored.shape()
            && value.device() == stored.device()
            && value.dtype().is_float() == stored.dtype().is_float();
        ensure!(fits, "assign", "{value:?} does not have the shape, dtype and device of {self:?}");
        if is_recomputing() {
            return Ok(());
        }
        if stored.device().is_recorded_for_replay() {
            stored.device().note(Event::Break("a buffer is assigned", Location::caller()));
        }
        self.replace(value.copied_as(stored.dtype())?);
        Ok(())
    }

    /// The latest value, also during recomputation.
    pub(crate) fn stored(&self) -> Tensor {
        self.0.borrow().clone()
    }

    /// `value` has the buffer's shape, dtype and device, and no gradient.
    pub(crate) fn replace(&self, value: Tensor) {
        self.0.replace(value);
    }

    /// An id that all clones share, and no other living buffer has.
    pub(super) fn id(&self) -> *const () {
        Rc::as_ptr(&self.0).cast()
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stored = self.stored();
        write!(f, "Buffer({}, {:?})", stored.dtype(), stored.shape())
    }
}

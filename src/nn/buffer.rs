//! A module's state that is not trained.

use std::cell::{Cell, RefCell};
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
/// Every layout replicates it, starting from rank 0's value. A pipeline passes on what one stage
/// assigns. Nothing else synchronises it, so all other ranks must assign equal values: a checkpoint
/// stores only one copy. A captured
/// [`Graph`](crate::graph::Graph) keeps the value that it read.
#[derive(Clone)]
pub struct Buffer(Rc<Inner>);

struct Inner {
    value: RefCell<Tensor>,
    /// The value at the last call of [`Buffer::set_baseline`].
    baseline: RefCell<Option<Tensor>>,
    assigned: Cell<Option<Assigned>>,
}

/// Where a buffer's latest value was computed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Assigned {
    Here,
    InAnotherStage,
}

impl Buffer {
    /// A buffer that starts as `value`, and keeps that shape, dtype and device.
    pub fn new(value: &Tensor) -> Self {
        let value = RefCell::new(value.detach().with_piece(None));
        Self(Rc::new(Inner { value, baseline: RefCell::default(), assigned: Cell::default() }))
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
        if stored.device().is_skipping() {
            self.0.assigned.set(Some(Assigned::InAnotherStage));
            return Ok(());
        }
        self.0.assigned.set(Some(Assigned::Here));
        if stored.device().is_recorded_for_replay() {
            stored.device().note(Event::Break("a buffer is assigned", Location::caller()));
        }
        self.replace(value.copied_as(stored.dtype())?);
        Ok(())
    }

    /// The latest value, also during recomputation.
    pub(crate) fn stored(&self) -> Tensor {
        self.0.value.borrow().clone()
    }

    /// `value` has the buffer's shape, dtype and device, and no gradient.
    pub(crate) fn replace(&self, value: Tensor) {
        self.0.value.replace(value);
    }

    /// `None` if it has not been assigned since the last call.
    pub(crate) fn take_assigned(&self) -> Option<Assigned> {
        self.0.assigned.take()
    }

    /// Remembers the current value, for [`has_left_baseline`](Self::has_left_baseline).
    pub(crate) fn set_baseline(&self) {
        self.0.baseline.replace(Some(self.stored()));
    }

    /// Whether it has a baseline, and any bit of its value differs from that.
    pub(crate) fn has_left_baseline(&self) -> Result<bool> {
        let Some(baseline) = self.0.baseline.borrow().clone() else { return Ok(false) };
        let bits = |value: Tensor| {
            if value.dtype().is_float() {
                Ok(value.to_vec()?.into_iter().map(f32::to_bits).collect())
            } else {
                value.to_ids()
            }
        };
        Ok(bits(baseline)? != bits(self.stored())?)
    }

    /// An id that all clones share, and no other living buffer has.
    pub(crate) fn id(&self) -> *const () {
        Rc::as_ptr(&self.0).cast()
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stored = self.stored();
        write!(f, "Buffer({}, {:?})", stored.dtype(), stored.shape())
    }
}

//! Tells a schedule when backward has gone through the whole of one call of its model.
//!
//! A rank that skipped layers must issue their collectives by then. Any later, they would come after
//! those of what backward reaches next, such as another wrapped model, and before them elsewhere.

use std::rc::{Rc, Weak};

use super::Schedule;
use crate::tensor::BackwardObserver;
use crate::{Result, Tensor};

/// An empty tensor that is older than all of a call's operations, so backward reaches it just after
/// them. The call's input would not do, since it often has no gradient.
pub(super) struct CallStart(Tensor);

/// Weak, since the schedule holds the [`CallStart`] during the call.
struct Observer(Weak<Schedule>);

impl CallStart {
    pub fn new(schedule: &Rc<Schedule>) -> Result<Self> {
        let empty = Tensor::zeros(schedule.plan.axes[0].device(), &[0])?;
        Ok(Self(empty.marked(Rc::new(Observer(Rc::downgrade(schedule))))))
    }

    /// The call's `output`, from which backward will come to its start.
    pub fn joined_to(self, output: &Tensor) -> Tensor {
        let empty = self.0.detach();
        output.detach().with_gradient("call", &[output, &self.0], move |dy, inputs| {
            inputs.add(0, || Ok(dy))?;
            inputs.add(1, || Ok(empty))
        })
    }
}

impl BackwardObserver for Observer {
    fn begin(&self, _marks: usize) -> Result<()> {
        Ok(())
    }

    fn cross_mark(&self) -> Result<()> {
        self.0.upgrade().map_or(Ok(()), |schedule| schedule.leave_call())
    }

    fn finish(&self) -> Result<()> {
        Ok(())
    }

    fn abandon(&self) {}
}

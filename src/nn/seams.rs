//! The places where a parallel layout takes over part of a model's work. Nothing here knows ranks.

use std::any::Any;
use std::ops::Range;
use std::rc::Rc;

use super::Param;
use crate::tensor::{BackwardObserver, KeptInput};
use crate::{DType, Result, Tensor};

/// Keeps the input of a recomputed layer until backward.
pub(crate) type InputKeeper = dyn Fn(&Tensor) -> Result<KeptInput>;

/// Turns a parameter's value into what its module is to compute with.
pub(crate) type Reader = dyn Fn(Tensor) -> Result<Tensor>;

/// The dtypes in which a parameter is read, and in which its gradient travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Precision {
    pub read: DType,
    pub reduced: DType,
}

/// Surrounds each call of a layer.
pub(crate) trait CallHook {
    fn before(self: Rc<Self>, input: Tensor) -> Result<Tensor>;

    /// Follows every successful [`before`](Self::before), whatever the call's result.
    fn after(self: Rc<Self>, output: Result<Tensor>) -> Result<Tensor>;

    /// [`after`](Self::after), for losses that are already summed over the layer's outputs.
    fn after_loss(self: Rc<Self>, losses: Result<Tensor>) -> Result<Tensor> {
        self.after(losses)
    }
}

/// Serves the reads of a set of parameters, and collects their new gradients. It knows each by a
/// slot number.
pub(crate) trait ParamHandle {
    /// The gathered value, as [`Param::value_to_send`] gave its pieces, or `None` if it is all here.
    fn read(&self, slot: usize) -> Result<Option<Tensor>>;

    fn take_gradient(&self, slot: usize) -> Option<Tensor>;

    fn put_gradient(&self, slot: usize, gradient: Tensor);

    fn expect_gradient(self: Rc<Self>, slot: usize) -> Rc<dyn BackwardObserver>;

    fn gradient_complete(&self, slot: usize) -> Result<()>;
}

/// Knows where the rest of a parameter is.
pub(crate) trait ShardedParam: Any {
    /// The whole of a tensor that is laid out like the parameter, from this process's box.
    fn all_gather(&self, local: Tensor) -> Result<Tensor>;

    /// [`all_gather`](Self::all_gather), which then waits until it is known to have succeeded.
    fn gather(&self, local: Tensor) -> Result<Tensor>;

    /// Only `rows` of that whole, from what this process's box has of them. They may be left out
    /// unless the process says that they are wanted.
    fn gather_rows(
        &self,
        local: Tensor,
        rows: Range<usize>,
        are_wanted: bool,
    ) -> Result<Option<Tensor>>;
}

/// The ranks that hold copies of a parameter, on devices that round differently.
pub(crate) trait Replicas {
    /// An id that is equal for equal sets of ranks.
    fn identity(&self) -> *const ();

    /// Overwrites contiguous tensors, which differ only by rounding, with the same bits on all.
    fn sync_replicas(&self, copies: &[Tensor]) -> Result<()>;

    fn mean(&self, local: &Tensor) -> Result<Tensor>;
}

/// Each set of replicas that any of the parameters has, with their items. The order is every rank's.
pub(crate) fn by_replicas<'a, T: Clone>(
    items: impl IntoIterator<Item = (&'a Param, T)>,
) -> Vec<(Rc<dyn Replicas>, Vec<T>)> {
    let mut groups: Vec<(Rc<dyn Replicas>, Vec<T>)> = Vec::new();
    for (param, item) in items {
        for replicas in param.unlike_replicas() {
            match groups.iter_mut().find(|(known, _)| known.identity() == replicas.identity()) {
                Some((_, items)) => items.push(item.clone()),
                None => groups.push((replicas, vec![item.clone()])),
            }
        }
    }
    groups
}

/// Makes each tensor, which is laid out like its parameter, the same on that one's replicas.
pub(crate) fn sync_replicas<'a>(
    tensors: impl IntoIterator<Item = (&'a Param, Tensor)>,
) -> Result<()> {
    by_replicas(tensors).iter().try_for_each(|(replicas, copies)| replicas.sync_replicas(copies))
}

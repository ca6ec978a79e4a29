//! How an operation's backward function hands over its results.

use std::collections::HashMap;

use smallvec::SmallVec;

use super::graph::{Edge, Input};
use crate::accel::{Binary, Device};
use crate::error::ensure;
use crate::tensor::Tensor;
use crate::{Error, Result};

/// The gradients so far of the nodes that backward has yet to run, by sequence number.
pub(super) type Waiting = HashMap<u64, Tensor>;

/// The gradients of an operation's inputs, numbered as they were given to
/// [`Tensor::with_gradient`].
pub struct Gradients<'a> {
    operation: &'static str,
    device: &'a Device,
    inputs: &'a [Input],
    given: SmallVec<[bool; 4]>,
    waiting: &'a mut Waiting,
}

impl<'a> Gradients<'a> {
    pub(super) fn new(
        operation: &'static str,
        device: &'a Device,
        inputs: &'a [Input],
        waiting: &'a mut Waiting,
    ) -> Self {
        Self { operation, device, inputs, given: smallvec::smallvec![false; inputs.len()], waiting }
    }

    /// Whether input `index` needs a gradient.
    pub fn wants(&self, index: usize) -> bool {
        self.inputs.get(index).is_some_and(|input| input.edge.is_some())
    }

    /// Adds the result of `gradient` to input `index`'s gradient. It is not called if that input
    /// needs none.
    pub fn add(&mut self, index: usize, gradient: impl FnOnce() -> Result<Tensor>) -> Result<()> {
        let Some(input) = self.wanted(index)? else { return Ok(()) };
        let gradient = gradient()?;
        ensure!(
            gradient.shape() == &input.shape[..] && gradient.device() == self.device,
            self.operation,
            "its gradient for input {index} is {gradient:?}, but must have shape {:?} and be on \
             the input's device",
            input.shape
        );
        let total = match self.take(input)? {
            Some(earlier) => sum_gradients(earlier, gradient)?,
            None => gradient.to_dtype(input.dtype)?,
        };
        self.put(input, total)
    }

    /// Like [`add`](Self::add), for a kernel that can add in place. It gets the contiguous
    /// gradient, and whether that already holds values.
    pub(crate) fn accumulate(
        &mut self,
        index: usize,
        kernel: impl FnOnce(&Tensor, bool) -> Result<()>,
    ) -> Result<()> {
        let Some(input) = self.wanted(index)? else { return Ok(()) };
        let (total, accumulate) = match self.take(input)? {
            Some(earlier) => (earlier.into_exclusive()?, true),
            None => (Tensor::uninitialized(self.device, input.dtype, &input.shape)?, false),
        };
        kernel(&total, accumulate)?;
        self.put(input, total)
    }

    pub(super) fn check_all_given(&self) -> Result<()> {
        match (0..self.inputs.len()).find(|&index| self.wants(index) && !self.given[index]) {
            Some(index) => Err(Error::invalid(
                self.operation,
                format!("it gave no gradient for input {index}"),
            )),
            None => Ok(()),
        }
    }

    fn wanted(&mut self, index: usize) -> Result<Option<&'a Input>> {
        ensure!(index < self.inputs.len(), self.operation, "it has no input {index}");
        self.given[index] = true;
        Ok(self.wants(index).then_some(&self.inputs[index]))
    }

    fn take(&mut self, input: &Input) -> Result<Option<Tensor>> {
        match &input.edge {
            Some(Edge::Node(node)) => Ok(self.waiting.remove(&node.sequence)),
            Some(Edge::Leaf(leaf)) => leaf.take_gradient(),
            None => Ok(None),
        }
    }

    fn put(&mut self, input: &Input, total: Tensor) -> Result<()> {
        match &input.edge {
            Some(Edge::Node(node)) => drop(self.waiting.insert(node.sequence, total.detach())),
            Some(Edge::Leaf(leaf)) => leaf.put_gradient(total.detach().contiguous()?)?,
            None => {}
        }
        Ok(())
    }
}

/// `earlier + new` in the dtype of `earlier`, in the memory of either if nothing else uses it.
pub(crate) fn sum_gradients(earlier: Tensor, new: Tensor) -> Result<Tensor> {
    let swap = !earlier.is_exclusive() && new.dtype() == earlier.dtype();
    let (total, term) = if swap { (new, earlier) } else { (earlier, new) };
    let total = total.into_exclusive()?;
    total.update(Binary::Add, &term)?;
    Ok(total)
}

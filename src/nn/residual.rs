//! A residual connection and the norm that follows it, in one pass over memory.

use super::{Layer, Module};
use crate::{Result, Tensor};

/// A module that is a norm.
pub(crate) trait AddNorm: Module {
    /// `x + term`, and the module's output for that.
    fn add_norm(&self, x: &Tensor, term: &Tensor) -> Result<[Tensor; 2]>;
}

/// `x + term`, and what `norm` gives for that.
pub(crate) fn add_and_norm<M: AddNorm>(
    x: &Tensor,
    term: Tensor,
    norm: &Layer<M>,
) -> Result<[Tensor; 2]> {
    // A layout's hooks, and recomputation, take the layer's one input.
    if norm.has_hooks() || norm.is_recomputed() {
        let sum = x.add(&term)?;
        drop(term);
        return norm.forward(&sum).map(|normed| [sum, normed]);
    }
    let _scope = norm.scope().enter();
    norm.add_norm(x, &term).inspect(|[_, normed]| normed.note_cut())
}

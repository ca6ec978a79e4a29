//! Tensors kept for backward.

use std::rc::Rc;

use super::recompute::{Slot, intercept};
use crate::Result;
use crate::tensor::layout::Layout;
use crate::tensor::{Origin, Tensor};

/// Something that can give a tensor's whole buffer again.
pub(crate) trait Source {
    fn reload(&self) -> Result<Tensor>;
}

/// A tensor that an operation needs for its gradient.
///
/// Of a parameter it keeps only the handle, so that FSDP can free the value until backward.
#[derive(Clone)]
pub struct Saved(Kept);

#[derive(Clone)]
enum Kept {
    Value(Tensor),
    View(Rc<dyn Source>, Layout),
    Recomputed(Rc<Slot>),
}

impl Saved {
    /// The tensor, with no gradient. It is an error if it was a parameter that has since changed.
    pub fn get(&self) -> Result<Tensor> {
        match &self.0 {
            Kept::Value(tensor) => Ok(tensor.clone()),
            Kept::View(source, layout) => Ok(source.reload()?.with_layout(layout.clone())),
            Kept::Recomputed(slot) => slot.get(),
        }
    }
}

impl Tensor {
    /// Keeps it for the backward function given to [`with_gradient`](Self::with_gradient).
    pub fn save(&self) -> Saved {
        Saved(match &self.origin {
            Origin::Source(source) => Kept::View(Rc::clone(source), self.layout.clone()),
            _ => intercept(self).map_or_else(|| Kept::Value(self.detach()), Kept::Recomputed),
        })
    }

    /// The same tensor with its gradient, to be saved by its value.
    pub(super) fn without_source(&self) -> Self {
        Self { edge: self.edge.clone(), ..self.detach() }
    }

    /// The same tensor, known to be what `source` reloads.
    pub(crate) fn with_source(self, source: Rc<dyn Source>) -> Self {
        Self { origin: Origin::Source(source), ..self }
    }
}

//! The parts of a fused projection's output.

use std::cell::Cell;
use std::rc::Rc;

use crate::tensor::Tensor;
use crate::{Result, no_grad};

/// Where a part lies, and whether backward has written its gradient.
struct Part {
    start: usize,
    width: usize,
    is_written: Cell<bool>,
}

impl Part {
    fn of(&self, whole: &Tensor) -> Result<Tensor> {
        whole.narrow(-1, self.start, self.width)
    }
}

impl Tensor {
    /// [`split`](Self::split) of the last dimension, for parts that one backward pass reaches.
    /// Each part's gradient is copied to its place in one buffer, with no zeroing and no sum.
    pub(crate) fn split_last(&self, widths: &[usize]) -> Result<Vec<Self>> {
        const NAME: &str = "split_last";
        let views = no_grad(|| self.split(widths, -1))?;
        let mut end = 0;
        let part = |&width: &usize| {
            end += width;
            Part { start: end - width, width, is_written: Cell::new(false) }
        };
        let parts: Rc<[Part]> = widths.iter().map(part).collect();
        // Backward reaches `whole` after all its parts, and so knows which of them went unused.
        let all_parts = Rc::clone(&parts);
        let whole = self.detach().with_gradient(NAME, &[self], move |dy, inputs| {
            for unused in all_parts.iter().filter(|part| !part.is_written.get()) {
                unused.of(&dy)?.write_constant(0.0)?;
            }
            inputs.add(0, || Ok(dy))
        });
        let with_gradient = |(index, view): (usize, Self)| {
            let parts = Rc::clone(&parts);
            view.with_gradient(NAME, &[&whole], move |dy, inputs| {
                parts[index].is_written.set(true);
                inputs.accumulate(0, |dwhole, _| parts[index].of(dwhole)?.write_from(&dy))
            })
        };
        Ok(views.into_iter().enumerate().map(with_gradient).collect())
    }
}

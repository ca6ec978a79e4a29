//! Softmax.

use super::check_floats;
use crate::Result;
use crate::error::ensure;
use crate::tensor::Tensor;

impl Tensor {
    /// `eˣ` divided by its sum over dimension `dim`.
    pub fn softmax(&self, dim: isize) -> Result<Self> {
        self.normalised_exponent("softmax", false, dim)
    }

    /// The logarithm of [`softmax`](Self::softmax), computed without its underflow.
    pub fn log_softmax(&self, dim: isize) -> Result<Self> {
        self.normalised_exponent("log_softmax", true, dim)
    }

    fn normalised_exponent(&self, name: &'static str, log: bool, dim: isize) -> Result<Self> {
        check_floats(name, &[self])?;
        let index = self.layout.resolve(name, dim)?;
        let whole = self.piece_along(index).is_none();
        ensure!(
            whole,
            name,
            "dimension {dim} of {self:?} is sharded; ask its style for a replicated output"
        );
        if index != self.ndim() - 1 {
            return self.transpose(dim, -1)?.normalised_exponent(name, log, -1)?.transpose(dim, -1);
        }
        let out = self.sibling(self.shape())?.cut_like(self);
        let rows = out.as_rows()?;
        self.kernels().softmax(log, self.as_dense_rows()?.view(), rows.view())?;
        let y = rows.save();
        Ok(out.with_gradient(name, &[self], move |dy, inputs| {
            inputs.add(0, || {
                let (y, dx) = (y.get()?, dy.sibling(dy.shape())?);
                let (dy, rows) = (dy.as_dense_rows()?, dx.as_rows()?);
                y.kernels().softmax_backward(log, y.view(), dy.view(), rows.view())?;
                Ok(dx)
            })
        }))
    }
}

//! Sums, means and extremes.

use super::check_floats;
use crate::Result;
use crate::accel::{Binary, Reduction};
use crate::error::ensure;
use crate::tensor::{Dims, Tensor};

impl Tensor {
    /// Reduces `dims` to size 1 each, with no gradient.
    fn reduced(&self, op: Reduction, dims: std::ops::Range<usize>) -> Result<Self> {
        let mut shape = Dims::from(self.shape());
        let folded = [&shape[..dims.start], &shape[dims.clone()], &shape[dims.end..]];
        let [outer, length, inner] = folded.map(|sizes| sizes.iter().product());
        let x = self.detach().contiguous()?.reshape(&[outer, length, inner])?;
        let out = self.sibling(&[outer, inner])?;
        self.kernels().reduce(op, x.view(), out.view())?;
        shape[dims].fill(1);
        out.reshape(&shape)
    }

    /// Sums over the dimensions that broadcasting `shape` to this one repeats, with no gradient.
    pub(super) fn sum_to(&self, shape: &[usize]) -> Result<Self> {
        let added = self.ndim() - shape.len();
        let repeated = |dim: usize| dim < added || shape[dim - added] == 1;
        let dims: Dims = (0..self.ndim()).collect();
        let mut total = self.detach();
        for run in dims.chunk_by(|&a, &b| repeated(a) == repeated(b)) {
            if repeated(run[0]) && run.iter().any(|&dim| self.shape()[dim] != 1) {
                total = total.reduced(Reduction::Sum, run[0]..run[0] + run.len())?;
            }
        }
        total.reshape(shape)
    }

    fn summed(&self, name: &'static str, dims: std::ops::Range<usize>) -> Result<Self> {
        check_floats(name, &[self])?;
        let shape = Dims::from(self.shape());
        let out = self.reduced(Reduction::Sum, dims)?;
        Ok(out.with_gradient(name, &[self], move |dy, inputs| {
            inputs.add(0, || dy.broadcast_to(&shape))
        }))
    }

    /// The sum of all elements, as a scalar.
    pub fn sum(&self) -> Result<Self> {
        self.summed("sum", 0..self.ndim())?.reshape(&[])
    }

    /// The mean of all elements, as a scalar.
    pub fn mean(&self) -> Result<Self> {
        self.summed("mean", 0..self.ndim())?.reshape(&[])?.scale(1.0 / self.numel() as f32)
    }

    /// The sum over dimension `dim`, which is kept with size 1.
    pub fn sum_dim(&self, dim: isize) -> Result<Self> {
        let index = self.layout.resolve("sum_dim", dim)?;
        self.summed("sum_dim", index..index + 1)
    }

    /// The mean over dimension `dim`, which is kept with size 1.
    pub fn mean_dim(&self, dim: isize) -> Result<Self> {
        let index = self.layout.resolve("mean_dim", dim)?;
        self.summed("mean_dim", index..index + 1)?.scale(1.0 / self.shape()[index] as f32)
    }

    /// The largest over dimension `dim`, which is kept with size 1. Ties share the gradient.
    pub fn max_dim(&self, dim: isize) -> Result<Self> {
        self.extreme_dim("max_dim", Reduction::Max, dim)
    }

    /// The smallest over dimension `dim`, which is kept with size 1. Ties share the gradient.
    pub fn min_dim(&self, dim: isize) -> Result<Self> {
        self.extreme_dim("min_dim", Reduction::Min, dim)
    }

    fn extreme_dim(&self, name: &'static str, op: Reduction, dim: isize) -> Result<Self> {
        check_floats(name, &[self])?;
        let index = self.layout.resolve(name, dim)?;
        ensure!(self.shape()[index] > 0, name, "dimension {dim} of {self:?} is empty");
        let out = self.reduced(op, index..index + 1)?;
        let (x, extreme) = (self.save(), out.save());
        Ok(out.with_gradient(name, &[self], move |dy, inputs| {
            inputs.add(0, || {
                let ties = x.get()?.equal(&extreme.get()?)?;
                dy.div(&ties.sum_dim(dim)?)?.combined(name, Binary::Mask, &ties)
            })
        }))
    }
}

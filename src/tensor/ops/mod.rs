//! The operations on tensors, each beside its gradient.

mod attention;
mod binary;
mod blocks;
mod convolution;
mod dropout;
mod embedding;
mod loss;
mod matmul;
mod norm;
mod pooling;
mod reduce;
mod shape;
mod softmax;
mod unary;

pub(crate) use blocks::{BlockColumns, BlockMatrix};
pub use loss::IGNORED_TARGET;
pub(crate) use matmul::LinearTerm;

use super::Tensor;
use crate::Result;
use crate::accel::{AnyBuffer, Target};
use crate::error::ensure;

/// Checks that `operands` are floats on one device.
fn check_floats(operation: &'static str, operands: &[&Tensor]) -> Result<()> {
    for operand in operands {
        ensure!(operand.dtype.is_float(), operation, "{operand:?} holds ids; use to_dtype first");
    }
    check_devices(operation, operands)
}

fn check_devices(operation: &'static str, operands: &[&Tensor]) -> Result<()> {
    for pair in operands.windows(2) {
        let (a, b) = (pair[0], pair[1]);
        ensure!(a.device == b.device, operation, "{a:?} and {b:?} are on different devices");
    }
    Ok(())
}

impl Tensor {
    /// As `[rows, width]`, where `width` is its last dimension, with no gradient.
    fn as_rows(&self) -> Result<Self> {
        let (&width, leading) = self.shape().split_last().unwrap_or((&1, &[]));
        crate::no_grad(|| self.reshape(&[leading.iter().product(), width]))
    }

    /// Contiguous [`as_rows`](Self::as_rows).
    fn as_dense_rows(&self) -> Result<Self> {
        self.as_rows()?.contiguous()
    }

    fn target(&self, accumulate: bool) -> Target<'_, AnyBuffer> {
        Target { view: self.view(), accumulate }
    }
}

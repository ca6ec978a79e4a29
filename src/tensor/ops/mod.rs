//! The operations on tensors, each beside its gradient.

mod adaptive_pooling;
mod attention;
mod batch_norm;
mod binary;
mod blocks;
mod checksum;
mod conv1d;
mod convolution;
mod cumsum;
mod delta;
mod dropout;
mod embedding;
mod gated;
mod indexing;
mod logistic;
mod loss;
mod matmul;
mod norm;
mod padding;
mod pooling;
mod ranking;
mod reduce;
mod replaced_rows;
mod rotary;
mod sample_sums;
mod shape;
mod softmax;
mod split_last;
#[cfg(test)]
mod tests;
mod unary;
mod weight;

pub use attention::AttentionConfig;
pub(crate) use batch_norm::ChannelStatistics;
pub(crate) use blocks::{BlockColumns, BlockMatrix};
pub use loss::IGNORED_TARGET;
pub(crate) use loss::OutputWeight;
pub(crate) use matmul::LinearTerm;
pub use ranking::TopK;
pub(crate) use replaced_rows::ReplacedRows;
pub(crate) use weight::Weight;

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

    /// The [rows](Self::as_rows) that `indices` name, or zeros for an index past the last.
    /// It has no gradient and saves nothing, so a recomputed layer may cache the result.
    pub(crate) fn gather_rows(&self, indices: &[u32]) -> Result<Self> {
        let table = self.detach().as_dense_rows()?;
        let ids = Self::from_ids(&self.device, indices, &[indices.len()])?;
        let out = self.sibling(&[indices.len(), table.shape()[1]])?;
        self.kernels().gather_rows(table.view(), ids.view(), 0, out.view())?;
        Ok(out)
    }

    fn target(&self, accumulate: bool) -> Target<'_, AnyBuffer> {
        Target { view: self.view(), accumulate }
    }
}

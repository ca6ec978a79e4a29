//! A layer's matrix in the form in which it is stored, with the operations that take either form.

use super::BlockMatrix;
use crate::{DType, Result, Tensor};

/// A matrix as products and lookups take it, with no conversion of a frozen one.
#[derive(Clone)]
pub(crate) enum Weight {
    Dense(Tensor),
    Blocks(BlockMatrix),
}

impl Weight {
    /// A tensor with a row for each of its rows, and with any mark of the piece that it is.
    pub(super) fn stored(&self) -> &Tensor {
        match self {
            Self::Dense(weight) => weight,
            Self::Blocks(weight) => &weight.words,
        }
    }

    /// The matrix of the same form and columns whose rows `stored` holds.
    pub(super) fn with_stored(&self, stored: Tensor) -> Self {
        match self {
            Self::Dense(_) => Self::Dense(stored),
            Self::Blocks(weight) => Self::Blocks(weight.with_words(stored)),
        }
    }

    /// `None` if it is no matrix.
    pub(super) fn width(&self) -> Option<usize> {
        match self {
            Self::Dense(weight) => (weight.ndim() == 2).then(|| weight.shape()[1]),
            Self::Blocks(weight) => Some(weight.columns.wanted.len()),
        }
    }

    /// See [`Tensor::linear`].
    pub fn linear(&self, input: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        match self {
            Self::Dense(weight) => input.linear(weight, bias),
            Self::Blocks(weight) => input.quantized_linear(weight, bias),
        }
    }

    /// Overwrites the matrix `out` with the product of `a` and this one.
    pub(super) fn write_product(&self, a: &Tensor, out: &Tensor) -> Result<()> {
        match self {
            Self::Dense(weight) => out.write_product(a, weight, false),
            Self::Blocks(weight) => weight.multiply(false, a, out, false),
        }
    }

    /// See [`Tensor::embed_with_padding`].
    pub fn embed(&self, ids: &Tensor, padding: Option<u32>, dtype: DType) -> Result<Tensor> {
        match self {
            Self::Dense(table) => table.embed_with_padding(ids, padding, dtype),
            Self::Blocks(table) => table.embed(ids, dtype),
        }
    }
}

//! How a kernel sees its operands.

use std::fmt;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// 32-bit floats.
    F32,
    /// bfloat16. It is a storage type: kernels compute in f32 and round their results.
    BF16,
    /// 32-bit unsigned integers, for token ids and class labels.
    U32,
}

impl DType {
    /// The bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::F32 | Self::U32 => 4,
            Self::BF16 => 2,
        }
    }

    pub(crate) fn is_float(self) -> bool {
        self != Self::U32
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::BF16 => "bf16",
            Self::U32 => "u32",
        })
    }
}

/// A strided window on a buffer: element `[i, j, …]` is at `offset + i·strides[0] + j·strides[1] + …`.
#[derive(Debug)]
pub struct View<'a, B> {
    /// The buffer.
    pub buffer: &'a B,
    /// The type of its elements.
    pub dtype: DType,
    /// The index of the first element.
    pub offset: usize,
    /// The size of each dimension. Any may be zero.
    pub shape: &'a [usize],
    /// The step of each dimension, in elements. A broadcast dimension has step 0.
    pub strides: &'a [usize],
}

impl<B> Clone for View<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B> Copy for View<'_, B> {}

impl<'a, B> View<'a, B> {
    /// The count of elements.
    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether the elements lie in row-major order with no gaps.
    pub fn is_contiguous(&self) -> bool {
        is_contiguous(self.shape, self.strides)
    }

    /// The same window on another buffer.
    pub(crate) fn on<C>(self, buffer: &'a C) -> View<'a, C> {
        let Self { dtype, offset, shape, strides, .. } = self;
        View { buffer, dtype, offset, shape, strides }
    }
}

pub(crate) fn is_contiguous(shape: &[usize], strides: &[usize]) -> bool {
    if shape.contains(&0) {
        return true;
    }
    let mut expected = 1;
    shape.iter().zip(strides).rev().all(|(&size, &stride)| {
        let fits = size == 1 || stride == expected;
        expected *= size;
        fits
    })
}

pub(crate) fn row_major_strides(shape: &[usize]) -> smallvec::SmallVec<[usize; 4]> {
    let mut strides = smallvec::smallvec![1usize; shape.len()];
    for dim in (1..shape.len()).rev() {
        strides[dim - 1] = usize::saturating_mul(strides[dim], shape[dim].max(1));
    }
    strides
}

//! How a kernel sees its operands.

use std::fmt;
use std::ops::Range;

type Dims = smallvec::SmallVec<[usize; 4]>;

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

    /// The bytes from its first element to its last, or `None` if it is malformed.
    pub(crate) fn byte_range(&self) -> Option<Range<usize>> {
        if self.shape.len() != self.strides.len() {
            return None;
        } else if self.shape.contains(&0) {
            return Some(0..0);
        }
        let mut dims = self.shape.iter().zip(self.strides);
        let last = dims.try_fold(self.offset, |last, (&size, &stride)| {
            last.checked_add((size - 1).checked_mul(stride)?)
        })?;
        let end = last.checked_add(1)?.checked_mul(self.dtype.size())?;
        Some(self.offset * self.dtype.size()..end)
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

pub(crate) fn row_major_strides(shape: &[usize]) -> Dims {
    let mut strides = smallvec::smallvec![1usize; shape.len()];
    for dim in (1..shape.len()).rev() {
        strides[dim - 1] = usize::saturating_mul(strides[dim], shape[dim].max(1));
    }
    strides
}

/// Merges the dimensions that every view steps through evenly. At least one remains.
pub(crate) fn merge_dims<B>(shape: &[usize], views: &[View<B>]) -> (Dims, Vec<Dims>) {
    let mut merged = Dims::new();
    let mut strides = vec![Dims::new(); views.len()];
    for (dim, &size) in shape.iter().enumerate().filter(|&(_, &size)| size > 1) {
        let continues = |(merged_strides, view): (&Dims, &View<B>)| {
            merged_strides.last() == Some(&(view.strides[dim] * size))
        };
        let joins = strides.iter().zip(views).all(continues);
        let outer = if joins { merged.pop().unwrap_or(1) } else { 1 };
        merged.push(outer * size);
        for (merged_strides, view) in strides.iter_mut().zip(views) {
            merged_strides.truncate(merged.len() - 1);
            merged_strides.push(view.strides[dim]);
        }
    }
    if merged.is_empty() {
        merged.push(1);
        strides.iter_mut().for_each(|merged_strides| merged_strides.push(1));
    }
    (merged, strides)
}

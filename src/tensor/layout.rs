//! Shapes and strides: the arithmetic of views, with no data.

use smallvec::SmallVec;

use crate::accel::{is_contiguous, row_major_strides};
use crate::{Error, Result};

pub(crate) type Dims = SmallVec<[usize; 4]>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Layout {
    pub offset: usize,
    pub shape: Dims,
    pub strides: Dims,
}

impl Layout {
    pub fn contiguous(shape: &[usize]) -> Self {
        Self { offset: 0, shape: shape.into(), strides: row_major_strides(shape) }
    }

    pub fn is_contiguous(&self) -> bool {
        is_contiguous(&self.shape, &self.strides)
    }

    /// The index of dimension `dim`, which may count from the end.
    pub fn resolve(&self, operation: &'static str, dim: isize) -> Result<usize> {
        let rank = self.shape.len();
        let index = if dim < 0 { rank.checked_add_signed(dim) } else { Some(dim.unsigned_abs()) };
        index.filter(|&index| index < rank).ok_or_else(|| {
            Error::invalid(operation, format!("shape {:?} has no dimension {dim}", self.shape))
        })
    }

    pub fn narrowed(&self, dim: usize, start: usize, len: usize) -> Self {
        let mut narrowed = self.clone();
        narrowed.offset += start * self.strides[dim];
        narrowed.shape[dim] = len;
        narrowed
    }

    pub fn permuted(&self, order: &[usize]) -> Self {
        let pick = |of: &Dims| order.iter().map(|&dim| of[dim]).collect();
        Self { offset: self.offset, shape: pick(&self.shape), strides: pick(&self.strides) }
    }

    /// Repeats dimensions of size 1, and adds leading ones, to reach `shape`.
    pub fn broadcast(&self, shape: &[usize]) -> Option<Self> {
        let added = shape.len().checked_sub(self.shape.len())?;
        let mut strides: Dims = smallvec::smallvec![0; added];
        for ((&size, &stride), &wanted) in self.shape.iter().zip(&self.strides).zip(&shape[added..])
        {
            strides.push(if size == wanted { stride } else { (size == 1).then_some(0)? });
        }
        Some(Self { offset: self.offset, shape: shape.into(), strides })
    }

    /// The same elements in the same order as `shape`, if strides can express that.
    pub fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        if self.is_contiguous() {
            return Some(Self { offset: self.offset, ..Self::contiguous(shape) });
        }
        // Each new dimension must lie within one evenly stepped run of old ones.
        let mut runs: SmallVec<[(usize, usize); 4]> = SmallVec::new();
        for (&size, &stride) in self.shape.iter().zip(&self.strides).filter(|(size, _)| **size > 1)
        {
            match runs.last_mut() {
                Some(run) if run.1 == stride * size => *run = (run.0 * size, stride),
                _ => runs.push((size, stride)),
            }
        }
        let mut strides: Dims = smallvec::smallvec![1; shape.len()];
        for (stride, &size) in strides.iter_mut().zip(shape).rev().filter(|(_, size)| **size > 1) {
            let (left, step) = runs.pop().filter(|(left, _)| left % size == 0)?;
            *stride = step;
            if left > size {
                runs.push((left / size, step * size));
            }
        }
        Some(Self { offset: self.offset, shape: shape.into(), strides })
    }
}

/// The count of elements in `shape`, unless a product of its sizes overflows.
pub(super) fn checked_numel(operation: &'static str, shape: &[usize]) -> Result<usize> {
    let bound = shape.iter().try_fold(8usize, |bound, &size| bound.checked_mul(size.max(1)));
    let too_large = || Error::invalid(operation, format!("shape {shape:?} is larger than memory"));
    bound.map(|_| shape.iter().product()).ok_or_else(too_large)
}

/// The shape that `a` and `b` broadcast to.
pub(super) fn broadcast_shapes(a: &[usize], b: &[usize]) -> Option<Dims> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = Dims::from(long);
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        match (*size, other) {
            (1, _) => *size = other,
            (_, 1) => {}
            (current, _) if current == other => {}
            _ => return None,
        }
    }
    Some(shape)
}

/// The sizes of `count` pieces of `len`: all as large as the first, until nothing is left.
pub(crate) fn chunk_sizes(len: usize, count: usize) -> Vec<usize> {
    let size = len.div_ceil(count);
    (0..count).map(|piece| size.min(len.saturating_sub(piece * size))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reshape_is_a_view_only_within_evenly_stepped_runs() {
        let narrowed = Layout::contiguous(&[4, 3, 10]).narrowed(2, 2, 6);
        assert_eq!(narrowed.reshaped(&[12, 2, 3]).unwrap().strides[..], [10, 3, 1]);
        assert_eq!(narrowed.reshaped(&[2, 1, 6, 6]).unwrap().strides[..], [60, 1, 10, 1]);
        assert_eq!(narrowed.reshaped(&[4, 18]), None);
        assert_eq!(Layout::contiguous(&[2, 3]).permuted(&[1, 0]).reshaped(&[6]), None);
    }

    #[test]
    fn chunks_fill_from_the_front_and_may_be_empty() {
        assert_eq!(chunk_sizes(5, 4), [2, 2, 1, 0]);
        assert_eq!(chunk_sizes(0, 2), [0, 0]);
    }
}

//! A view that a kernel can cut into windows.

use std::ops::Range;

use smallvec::SmallVec;

use super::{Wgpu, WgpuBuffer, WgpuView};
use crate::accel::{Accelerator, DType, View, is_contiguous, row_major_strides};
use crate::error::ensure;
use crate::{Error, Result};

pub(super) type Dims = SmallVec<[usize; 4]>;

/// A [`View`] that lies within its buffer, and owns its shape.
#[derive(Clone, Debug)]
pub(super) struct Operand {
    pub buffer: WgpuBuffer,
    pub dtype: DType,
    pub offset: usize,
    pub shape: Dims,
    pub strides: Dims,
}

impl Operand {
    /// A view with any strides.
    pub fn strided(view: WgpuView) -> Result<Self> {
        let View { buffer, dtype, offset, shape, strides } = view;
        let within = view.byte_range().is_some_and(|bytes| bytes.end <= buffer.len());
        ensure!(within, "wgpu", "shape {shape:?} with strides {strides:?} is outside {buffer:?}");
        Ok(Self {
            buffer: buffer.clone(),
            dtype,
            offset,
            shape: shape.into(),
            strides: strides.into(),
        })
    }

    /// A contiguous view, taken as `shape`.
    pub fn dense(view: WgpuView, shape: &[usize]) -> Result<Self> {
        let fits = view.is_contiguous() && view.numel() == shape.iter().product::<usize>();
        ensure!(fits, "wgpu", "shape {:?} is not a contiguous {shape:?}", view.shape);
        Ok(Self::strided(view)?.reshaped(shape))
    }

    /// `count` contiguous u32s.
    pub fn ids(view: WgpuView, count: usize) -> Result<Self> {
        ensure!(view.dtype == DType::U32, "wgpu", "ids are u32, not {}", view.dtype);
        Self::dense(view, &[count])
    }

    /// The same elements of a contiguous operand, with another shape.
    pub fn reshaped(&self, shape: &[usize]) -> Self {
        debug_assert!(is_contiguous(&self.shape, &self.strides));
        debug_assert_eq!(self.numel(), shape.iter().product::<usize>());
        Self { shape: shape.into(), strides: row_major_strides(shape), ..self.clone() }
    }

    pub fn view(&self) -> WgpuView<'_> {
        let Self { buffer, dtype, offset, shape, strides } = self;
        View { buffer, dtype: *dtype, offset: *offset, shape, strides }
    }

    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn narrow(&self, dim: usize, range: &Range<usize>) -> Self {
        let mut narrowed = self.clone();
        narrowed.offset += range.start * self.strides[dim];
        narrowed.shape[dim] = range.len();
        narrowed
    }

    /// Narrows the first dimensions, each to its range.
    pub fn part(&self, ranges: &[Range<usize>]) -> Self {
        ranges.iter().enumerate().fold(self.clone(), |part, (dim, range)| part.narrow(dim, range))
    }

    /// From its first element to its last.
    pub fn bytes(&self) -> Range<usize> {
        self.view().byte_range().unwrap_or_default()
    }

    /// Whether its last dimension can be read as aligned vectors of 4.
    pub fn is_vectorizable(&self) -> bool {
        let mut dims = self.shape.iter().zip(&self.strides).rev();
        dims.next().is_some_and(|(size, &stride)| size % 4 == 0 && stride == 1)
            && self.offset.is_multiple_of(4)
            && dims.all(|(&size, stride)| size == 1 || stride % 4 == 0)
    }
}

/// 4 if all `operands` are [vectorizable](Operand::is_vectorizable), else 1.
pub(super) fn lanes_for<'a>(operands: impl IntoIterator<Item = &'a Operand>) -> usize {
    if operands.into_iter().all(Operand::is_vectorizable) { 4 } else { 1 }
}

pub(super) fn dims<const RANK: usize>(view: WgpuView) -> Result<[usize; RANK]> {
    let problem =
        |_| Error::invalid("wgpu", format!("shape {:?} is not of rank {RANK}", view.shape));
    view.shape.try_into().map_err(problem)
}

impl Wgpu {
    /// Room from the pool for a kernel's own use, with unspecified contents.
    pub(super) fn scratch(&self, dtype: DType, shape: &[usize]) -> Result<Operand> {
        let bytes = shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size));
        let (buffer, strides) = (self.allocate(bytes)?, row_major_strides(shape));
        Ok(Operand { buffer, dtype, offset: 0, shape: shape.into(), strides })
    }

    /// Lets `update` write `out` in several passes, with a bf16 result still rounded only once.
    /// It gets a contiguous f32 operand, which has the values of `out` if `keep`.
    pub(super) fn update_in_f32(
        &self,
        out: &Operand,
        keep: bool,
        update: impl FnOnce(&Operand) -> Result<()>,
    ) -> Result<()> {
        if out.dtype == DType::F32 {
            return update(out);
        }
        let wide = self.scratch(DType::F32, &out.shape)?;
        if keep {
            self.copy(out.view(), wide.view())?;
        }
        update(&wide)?;
        self.copy(wide.view(), out.view())
    }
}

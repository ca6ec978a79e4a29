//! A view that a kernel can cut into parts.

use std::fmt::Debug;
use std::ops::Range;

use smallvec::SmallVec;

use crate::Result;
use crate::accel::{Accelerator, DType, View, is_contiguous, row_major_strides};
use crate::error::ensure;

pub(crate) type Dims = SmallVec<[usize; 4]>;

/// A buffer that knows its size.
pub(crate) trait GpuBuffer: Clone + Debug {
    fn bytes(&self) -> usize;
}

/// A [`View`] that lies within its buffer, and owns its shape.
#[derive(Clone, Debug)]
pub(crate) struct Operand<B> {
    pub buffer: B,
    pub dtype: DType,
    pub offset: usize,
    pub shape: Dims,
    pub strides: Dims,
}

impl<B: GpuBuffer> Operand<B> {
    /// A view with any strides.
    pub fn strided(view: View<B>) -> Result<Self> {
        let View { buffer, dtype, offset, shape, strides } = view;
        let within = view.byte_range().is_some_and(|bytes| bytes.end <= buffer.bytes());
        ensure!(within, "kernel", "shape {shape:?} with strides {strides:?} is outside {buffer:?}");
        Ok(Self {
            buffer: buffer.clone(),
            dtype,
            offset,
            shape: shape.into(),
            strides: strides.into(),
        })
    }

    /// A contiguous view, taken as `shape`.
    pub fn dense(view: View<B>, shape: &[usize]) -> Result<Self> {
        let fits = view.is_contiguous() && view.numel() == shape.iter().product::<usize>();
        ensure!(fits, "kernel", "shape {:?} is not a contiguous {shape:?}", view.shape);
        Ok(Self::strided(view)?.reshaped(shape))
    }

    /// `count` contiguous u32s.
    #[cfg(feature = "wgpu")]
    pub fn ids(view: View<B>, count: usize) -> Result<Self> {
        ensure!(view.dtype == DType::U32, "kernel", "ids are u32, not {}", view.dtype);
        Self::dense(view, &[count])
    }

    /// The same elements of a contiguous operand, with another shape.
    pub fn reshaped(&self, shape: &[usize]) -> Self {
        debug_assert!(is_contiguous(&self.shape, &self.strides));
        debug_assert_eq!(self.numel(), shape.iter().product::<usize>());
        Self { shape: shape.into(), strides: row_major_strides(shape), ..self.clone() }
    }

    pub fn view(&self) -> View<'_, B> {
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

    pub fn swapped(mut self, a: usize, b: usize) -> Self {
        self.shape.swap(a, b);
        self.strides.swap(a, b);
        self
    }

    /// Room from the pool for a kernel's own use, with unspecified contents.
    pub fn scratch(
        gpu: &impl Accelerator<Buffer = B>,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        let bytes = shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size));
        let (buffer, strides) = (gpu.allocate(bytes)?, row_major_strides(shape));
        Ok(Self { buffer, dtype, offset: 0, shape: shape.into(), strides })
    }

    /// Lets `update` write it in several passes, with a bf16 result still rounded only once.
    /// That gets a contiguous f32 operand, which has its values if `keep`.
    pub fn update_in_f32(
        &self,
        gpu: &impl Accelerator<Buffer = B>,
        keep: bool,
        update: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        if self.dtype == DType::F32 {
            return update(self);
        }
        let wide = Self::scratch(gpu, DType::F32, &self.shape)?;
        if keep {
            gpu.copy(self.view(), wide.view())?;
        }
        update(&wide)?;
        gpu.copy(wide.view(), self.view())
    }
}

//! What a kernel is given. Each struct has a twin in `common.cuh`.

use std::sync::Arc;

use super::{Cuda, CudaBuffer, CudaView};
use crate::accel::{Accelerator, DType, DropoutMask};
use crate::error::ensure;
use crate::{Error, Result};

/// A value laid out as a kernel's parameter is: a number, or a `repr(C)` struct of numbers. A
/// `usize` is an `i64` there.
pub(super) trait Argument {}

impl Argument for bool {}
impl Argument for i32 {}
impl Argument for u32 {}
impl Argument for f32 {}
impl Argument for i64 {}
impl Argument for u64 {}
#[cfg(target_pointer_width = "64")]
impl Argument for usize {}
impl<const N: usize> Argument for [f32; N] {}
impl Argument for Array {}
impl Argument for Mask {}

/// The elements that a thread takes at once, where all operands allow it.
pub(super) const WIDE: usize = 8;

/// The first element of an operand.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub(super) struct Array {
    pub address: u64,
    /// A [`DType`]'s place in its list.
    dtype: u32,
}

impl Array {
    /// An operand that is absent.
    pub const NONE: Self = Self { address: 0, dtype: 0 };

    pub fn dtype(self) -> DType {
        [DType::F32, DType::BF16, DType::U32][self.dtype as usize]
    }

    /// The array that starts `count` elements on.
    pub fn skip(self, count: usize) -> Self {
        Self { address: self.address + (count * self.dtype().size()) as u64, ..self }
    }

    /// Whether it holds floats from a multiple of 16 bytes on.
    pub fn is_aligned(self) -> bool {
        self.dtype().is_float() && self.address.is_multiple_of(16)
    }
}

/// [`WIDE`] if rows of `width` elements allow it in all `arrays`, and else 1.
pub(super) fn lanes(width: usize, arrays: &[Array]) -> usize {
    let aligned = arrays.iter().all(|array| array.is_aligned());
    if aligned && width.is_multiple_of(WIDE) { WIDE } else { 1 }
}

/// A [`DropoutMask`].
#[repr(C)]
pub(super) struct Mask([u32; 7]);

impl From<DropoutMask> for Mask {
    fn from(mask: DropoutMask) -> Self {
        let DropoutMask { key, threshold, scale, first_sample, first_column, row_pitch } = mask;
        Self([key[0], key[1], threshold, scale.to_bits(), first_sample, first_column, row_pitch])
    }
}

/// Memory for the kernels of one call. It may be dropped as soon as they are queued.
pub(super) struct Scratch {
    _buffer: CudaBuffer,
    pub array: Array,
}

impl Cuda {
    /// A view with any strides, checked to lie within a buffer of this device.
    pub(super) fn strided(&self, view: CudaView) -> Result<Array> {
        let CudaView { buffer, shape, strides, .. } = view;
        let is_on_this_device = Arc::ptr_eq(buffer.memory(), &self.runtime.memory);
        ensure!(is_on_this_device, "cuda", "a tensor is on another device");
        let address =
            view.byte_range().and_then(|bytes| buffer.locate(bytes.start, bytes.len()).ok());
        let outside = || format!("shape {shape:?} with strides {strides:?} is outside {buffer:?}");
        let address = address.ok_or_else(|| Error::invalid("cuda", outside()))?;
        Ok(Array { address, dtype: view.dtype as u32 })
    }

    /// A contiguous view of `count` elements.
    pub(super) fn dense(&self, view: CudaView, count: usize) -> Result<Array> {
        let (array, shape) = (self.strided(view)?, view.shape);
        let fits = view.is_contiguous() && view.numel() == count;
        ensure!(fits, "cuda", "shape {shape:?} is not {count} contiguous elements");
        Ok(array)
    }

    /// Contiguous views of `count` elements each.
    pub(super) fn all_dense<const N: usize>(
        &self,
        views: [CudaView; N],
        count: usize,
    ) -> Result<[Array; N]> {
        let mut arrays = [Array::NONE; N];
        for (array, view) in arrays.iter_mut().zip(views) {
            *array = self.dense(view, count)?;
        }
        Ok(arrays)
    }

    /// The address of `count` contiguous u32s.
    pub(super) fn ids(&self, view: CudaView, count: usize) -> Result<u64> {
        ensure!(view.dtype == DType::U32, "cuda", "ids are u32, not {}", view.dtype);
        Ok(self.dense(view, count)?.address)
    }

    pub(super) fn scratch(&self, dtype: DType, count: usize) -> Result<Scratch> {
        let buffer = self.allocate(count.saturating_mul(dtype.size()))?;
        Ok(Scratch {
            array: Array { address: buffer.address(), dtype: dtype as u32 },
            _buffer: buffer,
        })
    }
}

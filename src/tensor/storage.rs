//! Allocation, and the few in-place writes that the library makes to tensors that it alone holds.

use std::rc::Rc;

use super::layout::{Layout, checked_numel};
use super::{Origin, Tensor};
use crate::Result;
use crate::accel::{Accelerator, AnyBuffer, Binary, DType, Device};

impl Tensor {
    /// A contiguous tensor with unspecified values, for a kernel to write.
    pub(crate) fn uninitialized(device: &Device, dtype: DType, shape: &[usize]) -> Result<Self> {
        let buffer = device.kernels().allocate(checked_numel("tensor", shape)? * dtype.size())?;
        let (device, layout) = (device.clone(), Layout::contiguous(shape));
        Ok(Self {
            buffer,
            device,
            dtype,
            layout,
            origin: Origin::Computed,
            piece: None,
            edge: None,
        })
    }

    /// An uninitialised tensor on this one's device, of its dtype.
    pub(crate) fn sibling(&self, shape: &[usize]) -> Result<Self> {
        Self::uninitialized(&self.device, self.dtype, shape)
    }

    pub(crate) fn kernels(&self) -> &dyn Accelerator<Buffer = AnyBuffer> {
        self.device.kernels()
    }

    /// A contiguous copy, with no gradient.
    pub(crate) fn copied(&self) -> Result<Self> {
        self.copied_as(self.dtype)
    }

    /// A [copy](Self::copied) that keeps what is known of its ids and of its cut.
    pub(crate) fn twin(&self) -> Result<Self> {
        let Self { origin, piece, .. } = self.detach();
        Ok(Self { origin, piece: piece.or(self.piece.clone()), ..self.copied()? })
    }

    /// A contiguous copy in `dtype`, with no gradient.
    pub(crate) fn copied_as(&self, dtype: DType) -> Result<Self> {
        let copy = Self::uninitialized(&self.device, dtype, self.shape())?;
        copy.write_from(self)?;
        Ok(copy)
    }

    /// Whether it can be written in place with no other tensor changing.
    pub(crate) fn is_exclusive(&self) -> bool {
        Rc::strong_count(&self.buffer) == 1
            && self.layout.offset == 0
            && self.layout.is_contiguous()
    }

    /// Itself if it [is exclusive](Self::is_exclusive), or else a copy that is. It has no gradient.
    pub(crate) fn into_exclusive(self) -> Result<Self> {
        if self.is_exclusive() {
            return Ok(Self { origin: Origin::Computed, piece: None, edge: None, ..self });
        }
        self.copied()
    }

    /// Overwrites its elements with those of `values`, which has its shape.
    pub(crate) fn write_from(&self, values: &Self) -> Result<()> {
        self.kernels().copy(values.view(), self.view())
    }

    pub(crate) fn write_constant(&self, value: f32) -> Result<()> {
        self.kernels().fill(value, self.view())
    }

    /// Overwrites each element with `op` of it and `other`, which broadcasts to its shape.
    pub(crate) fn update(&self, op: Binary, other: &Self) -> Result<()> {
        let other = other.detach().broadcast_to(self.shape())?;
        self.kernels().binary(op, self.view(), other.view(), self.view())
    }
}

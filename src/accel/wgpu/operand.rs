//! A view that a kernel can cut into windows.

use std::ops::Range;

use super::{Wgpu, WgpuBuffer};
use crate::Result;
use crate::accel::DType;
pub(super) use crate::accel::gpu::operand::Dims;
use crate::accel::gpu::operand::{self, GpuBuffer};

pub(super) type Operand = operand::Operand<WgpuBuffer>;

impl GpuBuffer for WgpuBuffer {
    fn bytes(&self) -> usize {
        self.len()
    }
}

impl Operand {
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

impl Wgpu {
    /// See [`Operand::scratch`].
    pub(super) fn scratch(&self, dtype: DType, shape: &[usize]) -> Result<Operand> {
        Operand::scratch(self, dtype, shape)
    }

    /// See [`Operand::update_in_f32`].
    pub(super) fn update_in_f32(
        &self,
        out: &Operand,
        keep: bool,
        update: impl FnOnce(&Operand) -> Result<()>,
    ) -> Result<()> {
        out.update_in_f32(self, keep, update)
    }
}

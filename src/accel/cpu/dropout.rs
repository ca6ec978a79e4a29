//! Dropout.

use super::math::simd;
use super::rows::Rows;
use super::{Cpu, CpuView};
use crate::Result;
use crate::accel::DropoutMask;
use crate::accel::shapes::dims;

/// Applies `mask` to one row.
#[inline(always)]
pub(super) fn drop_in_row(mask: DropoutMask, [sample, row]: [usize; 2], values: &mut [f32]) {
    for (column, value) in values.iter_mut().enumerate() {
        let kept = mask.keeps(sample as u32, row as u32, column as u32);
        *value = if kept { *value * mask.scale } else { 0.0 };
    }
}

pub(super) fn dropout(cpu: &Cpu, mask: DropoutMask, x: CpuView, out: CpuView) -> Result<()> {
    let (arch, len, [_, rows, width]) = (cpu.arch, x.numel(), dims(x)?);
    let (x, mut out) = (cpu.floats(x, len)?, cpu.floats_mut(out, len)?);
    Rows::new([x.floats()], out.floats_mut(), width).each(cpu, |index, [x], out| {
        out.copy_from_slice(x);
        simd!(arch, drop_in_row(mask, [index / rows, index % rows], out));
    })
}

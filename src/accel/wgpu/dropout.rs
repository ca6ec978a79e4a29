//! Dropout.

use super::kernel::Kernel;
use super::operand::{Operand, lanes_for};
use super::source::shader;
use super::{Wgpu, WgpuView};
use crate::Result;
use crate::accel::DropoutMask;
use crate::accel::shapes::dims;

impl Kernel<'_> {
    /// Gives `include/mask.wgsl` its parameters, for a window that starts at `corner` of the mask.
    pub(super) fn mask(self, mask: DropoutMask, corner: [usize; 3]) -> Self {
        let [sample, row, column] = corner.map(|start| start as u32);
        let first_place = row.wrapping_mul(mask.row_pitch).wrapping_add(column);
        let first_place = first_place.wrapping_add(mask.first_column).wrapping_add(mask.key[1]);
        let words =
            [mask.key[0], mask.first_sample.wrapping_add(sample), first_place, mask.row_pitch];
        (self.uints("mask", &words.map(|word| word as usize), 0))
            .uint("mask_threshold", mask.threshold as usize)
            .float("mask_scale", mask.scale)
    }
}

pub(super) fn dropout(gpu: &Wgpu, mask: DropoutMask, x: WgpuView, out: WgpuView) -> Result<()> {
    let shape: [usize; 3] = dims(x)?;
    let operands = [Operand::dense(x, &shape)?, Operand::dense(out, &shape)?];
    gpu.each_window(
        shape,
        |window| operands.each_ref().map(|operand| operand.part(window)),
        |window, [x, out]| {
            let lanes = lanes_for([&x, &out]);
            (gpu.kernel(shader!("dropout"), "dropout", lanes).constant("RANK", 3))
                .input("x", &x)
                .with_strides()
                .output("out", &out)
                .mask(mask, window.clone().map(|range| range.start))
                .uints("shape", &[x.shape[0], x.shape[1], x.shape[2] / lanes], 1)
                .uint("count", x.numel() / lanes)
                .run_threads(x.numel() / lanes)
        },
    )
}

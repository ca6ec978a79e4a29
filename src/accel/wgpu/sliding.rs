//! Cuts the work of convolution and pooling into boxes that can be bound. See `sliding.wgsl`.

use super::Wgpu;
use super::kernel::Kernel;
use super::operand::Operand;
use super::source::Shader;
use crate::Result;
use crate::accel::gpu::frame::{Frame, Region, confined, extent, shape_of};

/// `inner`, counted from the first corner of `outer`.
pub(super) fn within(inner: &Region, outer: &Region) -> Region {
    std::array::from_fn(|dim| {
        inner[dim].start - outer[dim].start..inner[dim].end - outer[dim].start
    })
}

/// Undoes [`within`].
fn placed(inner: &Region, outer: &Region) -> Region {
    std::array::from_fn(|dim| {
        inner[dim].start + outer[dim].start..inner[dim].end + outer[dim].start
    })
}

impl Frame {
    /// `places`, with the windows of this frame that read them.
    fn read_at(&self, places: Region) -> Self {
        let mut windows = places.clone();
        for (dim, axis) in (2..).zip(self.axes) {
            let start = (places[dim].start + axis.padding).saturating_sub(extent(axis));
            let [start, end] =
                [start, places[dim].end + axis.padding].map(|padded| padded.div_ceil(axis.stride));
            windows[dim] = confined(start..end, &self.windows[dim]);
        }
        Self { axes: self.axes, places, windows }
    }

    /// Calls `run` on frames that share out its windows, with the operands that `cut` gives.
    pub(super) fn share_windows<const N: usize>(
        &self,
        gpu: &Wgpu,
        cut: impl Fn(&Self) -> [Operand; N],
        run: impl Fn(&Self, [Operand; N]) -> Result<()>,
    ) -> Result<()> {
        let frame = |part: &Region| self.reading(placed(part, &self.windows));
        let shape = shape_of(&self.windows);
        gpu.each_window(
            shape,
            |part| cut(&frame(part)),
            |part, operands| run(&frame(part), operands),
        )
    }

    /// Calls `run` on frames that share out its places, with the operands that `cut` gives.
    pub(super) fn share_places<const N: usize>(
        &self,
        gpu: &Wgpu,
        cut: impl Fn(&Self) -> [Operand; N],
        run: impl Fn(&Self, [Operand; N]) -> Result<()>,
    ) -> Result<()> {
        let frame = |part: &Region| self.read_at(placed(part, &self.places));
        let shape = shape_of(&self.places);
        gpu.each_window(
            shape,
            |part| cut(&frame(part)),
            |part, operands| run(&frame(part), operands),
        )
    }

    /// A kernel that spreads its work over `shape`.
    pub(super) fn kernel<'a>(
        &self,
        gpu: &'a Wgpu,
        shader: Shader,
        name: &'static str,
        shape: &[usize],
    ) -> Kernel<'a> {
        let [down, across] = self.axes;
        let corners =
            |[_, _, rows, columns]: &Region| [rows.start, columns.start, rows.end, columns.end];
        (gpu.kernel(shader, name, 1).uints("shape", shape, 1))
            .uints("places", &corners(&self.places), 0)
            .uints("windows", &corners(&self.windows), 0)
            .uints(
                "kernel_and_stride",
                &[down.kernel, across.kernel, down.stride, across.stride],
                0,
            )
            .uints(
                "padding_and_dilation",
                &[down.padding, across.padding, down.dilation, across.dilation],
                0,
            )
            .uints("period", &[down.period(), across.period()], 0)
    }
}

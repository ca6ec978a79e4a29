//! Cuts the work of convolution and pooling into boxes that can be bound. See `sliding.wgsl`.

use std::ops::Range;

use super::Wgpu;
use super::kernel::Kernel;
use super::operand::Operand;
use super::source::Shader;
use crate::Result;
use crate::accel::Axis;

/// A box of images, channels, rows and columns.
pub(super) type Region = [Range<usize>; 4];

/// A box of an input, and a box of the result over the same images and channels.
pub(super) struct Frame {
    pub axes: [Axis; 2],
    pub places: Region,
    pub windows: Region,
}

/// `range` within `limits`, but never empty, so that it can be bound.
fn confined(range: Range<usize>, limits: &Range<usize>) -> Range<usize> {
    let start = range.start.clamp(limits.start, limits.end - 1);
    start..range.end.clamp(start + 1, limits.end)
}

/// From a window's first tap to its last.
fn extent(axis: Axis) -> usize {
    (axis.kernel - 1) * axis.dilation
}

pub(super) fn shape_of(region: &Region) -> [usize; 4] {
    region.each_ref().map(Range::len)
}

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
    /// The whole of an input and its result.
    pub fn whole(axes: [Axis; 2], batch: usize, channels: usize) -> Self {
        let places = [batch, channels, axes[0].size, axes[1].size].map(|size| 0..size);
        let windows = [batch, channels, axes[0].windows, axes[1].windows].map(|size| 0..size);
        Self { axes, places, windows }
    }

    /// `windows`, with the places of this frame that they read.
    pub fn reading(&self, windows: Region) -> Self {
        let mut places = windows.clone();
        for (dim, axis) in (2..).zip(self.axes) {
            let last = (windows[dim].end - 1) * axis.stride + extent(axis);
            let [start, end] = [windows[dim].start * axis.stride, last + 1]
                .map(|padded| padded.saturating_sub(axis.padding));
            places[dim] = confined(start..end, &self.places[dim]);
        }
        Self { axes: self.axes, places, windows }
    }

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
    pub fn share_windows<const N: usize>(
        &self,
        gpu: &Wgpu,
        cut: impl Fn(&Self) -> [Operand; N],
        run: impl Fn(&Self, [Operand; N]) -> Result<()>,
    ) -> Result<()> {
        let frame = |part: &Region| self.reading(placed(part, &self.windows));
        let shape = shape_of(&self.windows);
        gpu.each_window(shape, |part| cut(&frame(part)), |part, own| run(&frame(part), own))
    }

    /// Calls `run` on frames that share out its places, with the operands that `cut` gives.
    pub fn share_places<const N: usize>(
        &self,
        gpu: &Wgpu,
        cut: impl Fn(&Self) -> [Operand; N],
        run: impl Fn(&Self, [Operand; N]) -> Result<()>,
    ) -> Result<()> {
        let frame = |part: &Region| self.read_at(placed(part, &self.places));
        let shape = shape_of(&self.places);
        gpu.each_window(shape, |part| cut(&frame(part)), |part, own| run(&frame(part), own))
    }

    /// A kernel that spreads its work over `shape`.
    pub fn kernel<'a>(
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

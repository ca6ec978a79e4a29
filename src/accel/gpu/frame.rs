//! Boxes of the input and the result of a convolution or a pooling.

use std::ops::Range;

use crate::accel::Axis;

/// A box of images, channels, rows and columns.
pub(crate) type Region = [Range<usize>; 4];

/// A box of an input, and a box of the result over the same images and channels.
pub(crate) struct Frame {
    pub axes: [Axis; 2],
    pub places: Region,
    pub windows: Region,
}

/// `range` within `limits`, but never empty, so that it can be bound.
pub(crate) fn confined(range: Range<usize>, limits: &Range<usize>) -> Range<usize> {
    let start = range.start.clamp(limits.start, limits.end - 1);
    start..range.end.clamp(start + 1, limits.end)
}

/// From a window's first tap to its last.
pub(crate) fn extent(axis: Axis) -> usize {
    (axis.kernel - 1) * axis.dilation
}

pub(crate) fn shape_of(region: &Region) -> [usize; 4] {
    region.each_ref().map(Range::len)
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
}

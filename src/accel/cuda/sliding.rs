//! What convolution and pooling give their kernels. See `sliding.cuh`.

use super::operand::Argument;
use super::runtime::{BLOCK, Grid, WARP};
use crate::accel::Geometry;
use crate::accel::gpu::frame::Frame;

/// The kernels' `Frame`. A [`Geometry`] keeps every number below 2³¹.
#[repr(C)]
pub(super) struct Axes([[u32; 10]; 2]);

impl Argument for Axes {}

impl Axes {
    pub fn of(frame: &Frame) -> Self {
        Self([0, 1].map(|dim| {
            let (axis, windows, places) =
                (frame.axes[dim], &frame.windows[2 + dim], &frame.places[2 + dim]);
            [
                axis.size,
                axis.kernel,
                axis.stride,
                axis.padding,
                axis.dilation,
                axis.period(),
                windows.start,
                windows.len(),
                places.start,
                places.len(),
            ]
            .map(|number| number as u32)
        }))
    }

    pub fn whole(geometry: Geometry) -> Self {
        Self::of(&Frame::whole(geometry.axes, geometry.batch, geometry.groups))
    }
}

/// For `EACH_ROW`, over `count` rows of `length`. A team is one thread, or one warp for long rows.
pub(super) fn teams(count: usize, length: usize) -> Grid {
    if length > WARP {
        return Grid::rows(count, WARP);
    }
    Grid { threads: [1, count.min(BLOCK), 1], ..Grid::items(count) }
}

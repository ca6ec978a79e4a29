//! Where the windows of a convolution or a pooling lie on an image.

use std::ops::Range;

use crate::Result;
use crate::error::ensure;

/// Kernels may hold a place on a padded axis, or in one image plane, in 32 bits with a sign.
const MOST_PLACES: usize = i32::MAX as usize;

/// How windows lie along one axis. Element `tap` of window `i` is at
/// `i·stride + tap·dilation − padding`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Axis {
    pub size: usize,
    pub kernel: usize,
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
    /// The count of windows, and so the size of the result.
    pub windows: usize,
}

impl Axis {
    /// The least count of taps that is a whole count of strides. Only taps this far apart can meet
    /// the same place.
    pub fn period(&self) -> usize {
        let (mut divisor, mut rest) = (self.stride, self.dilation);
        while rest > 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        self.stride / divisor
    }

    /// The places in window `index` that are not padding, where there is no dilation.
    pub fn span(&self, index: usize) -> Range<usize> {
        let start = index * self.stride;
        start.saturating_sub(self.padding)..self.size.min(start + self.kernel - self.padding)
    }
}

pub(super) fn axes(
    size: [usize; 2],
    kernel: [usize; 2],
    stride: [usize; 2],
    padding: [usize; 2],
    dilation: [usize; 2],
) -> std::result::Result<[Axis; 2], &'static str> {
    const TOO_LARGE: &str = "a step, a padded axis and an image's area must each be below 2³¹";
    let [down, across] = [0, 1].map(|axis| {
        let [size, kernel, stride, padding, dilation] =
            [size, kernel, stride, padding, dilation].map(|pair| pair[axis]);
        if [size, kernel, stride, dilation].contains(&0) {
            return Err("the image, the kernel and each step must be 1 or more on both axes");
        }
        let padded = padding.saturating_mul(2).saturating_add(size);
        if padded.max(stride).max(dilation) > MOST_PLACES {
            return Err(TOO_LARGE);
        }
        let room = (padded - 1).checked_sub((kernel - 1).saturating_mul(dilation));
        let room = room.ok_or("the kernel reaches past the padded input")?;
        Ok(Axis { size, kernel, stride, padding, dilation, windows: room / stride + 1 })
    });
    let (down, across) = (down?, across?);
    let areas = [[down.windows, across.windows], size, kernel].map(|[a, b]| a.saturating_mul(b));
    if areas.iter().any(|&area| area > MOST_PLACES) { Err(TOO_LARGE) } else { Ok([down, across]) }
}

/// The checked sizes of one convolution or pooling.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Geometry {
    pub batch: usize,
    pub groups: usize,
    /// The input channels of one group.
    pub inputs: usize,
    /// The output channels of one group.
    pub outputs: usize,
    /// The height, then the width.
    pub axes: [Axis; 2],
}

impl Geometry {
    /// The elements in one channel of one input image.
    pub fn input_area(&self) -> usize {
        self.axes[0].size * self.axes[1].size
    }

    /// The elements in one channel of one output image.
    pub fn output_area(&self) -> usize {
        self.axes[0].windows * self.axes[1].windows
    }

    /// The elements in one window.
    pub fn taps(&self) -> usize {
        self.axes[0].kernel * self.axes[1].kernel
    }

    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub fn is_depthwise(&self) -> bool {
        (self.inputs, self.outputs) == (1, 1)
    }

    pub fn output_shape(&self) -> [usize; 4] {
        [self.batch, self.groups * self.outputs, self.axes[0].windows, self.axes[1].windows]
    }

    /// Itself, if its result has this shape.
    pub fn giving(self, shape: &[usize]) -> Result<Self> {
        let expected = self.output_shape();
        ensure!(shape == expected, "kernel", "the windows give shape {expected:?}, not {shape:?}");
        Ok(self)
    }
}

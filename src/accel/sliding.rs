//! Windows that slide over images: the options of convolution and pooling, and their shapes.

use std::fmt;
use std::ops::Range;

use crate::error::ensure;
use crate::{Error, Result};

/// Kernels may hold a place on a padded axis, or in one image plane, in 32 bits with a sign.
const MOST_PLACES: usize = i32::MAX as usize;

/// A size for both axes of an image, such as `3`, or a height and a width, such as `[3, 1]`.
pub trait PerAxis {
    /// The height and the width.
    fn per_axis(self) -> [usize; 2];
}

impl PerAxis for usize {
    fn per_axis(self) -> [usize; 2] {
        [self; 2]
    }
}

impl PerAxis for [usize; 2] {
    fn per_axis(self) -> [usize; 2] {
        self
    }
}

/// The options of a 2-D convolution, such as `Convolution::new().stride(2).padding([1, 0])`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct Convolution {
    /// The step from one window to the next.
    pub stride: [usize; 2],
    /// The zeros on each side of the input.
    pub padding: [usize; 2],
    /// The step between the elements of one window.
    pub dilation: [usize; 2],
    /// The count of equal runs of channels. Each run of outputs sees only its own run of inputs.
    pub groups: usize,
}

impl Default for Convolution {
    fn default() -> Self {
        Self::new()
    }
}

impl Convolution {
    /// With no padding, and a stride, dilation and count of groups of 1.
    pub fn new() -> Self {
        Self { stride: [1; 2], padding: [0; 2], dilation: [1; 2], groups: 1 }
    }

    /// Sets the step from one window to the next.
    pub fn stride(self, stride: impl PerAxis) -> Self {
        Self { stride: stride.per_axis(), ..self }
    }

    /// Sets the zeros on each side of the input.
    pub fn padding(self, padding: impl PerAxis) -> Self {
        Self { padding: padding.per_axis(), ..self }
    }

    /// Sets the step between the elements of one window.
    pub fn dilation(self, dilation: impl PerAxis) -> Self {
        Self { dilation: dilation.per_axis(), ..self }
    }

    /// Sets the count of groups. With one for each input channel, the convolution is depthwise.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Checks the shapes of an input and a weight against it.
    pub(crate) fn geometry(self, x: &[usize], weight: &[usize]) -> Result<Geometry> {
        let Self { stride, padding, dilation, groups } = self;
        let mismatch = |why: &str| {
            Error::invalid("conv2d", format!("input {x:?}, weight {weight:?}, {self}: {why}"))
        };
        let (&[batch, channels, height, width], &[filters, inputs, rows, columns]) = (x, weight)
        else {
            return Err(mismatch(
                "the input must be [batch, channels, height, width], and the weight \
                 [outputs, channels/groups, height, width]",
            ));
        };
        if groups == 0 || !filters.is_multiple_of(groups) {
            return Err(mismatch("the groups must be 1 or more, and divide the output channels"));
        } else if inputs.checked_mul(groups) != Some(channels) {
            let problem = format!("the input has {channels} channels, not {groups} × {inputs}");
            return Err(mismatch(&problem));
        }
        let axes = axes([height, width], [rows, columns], stride, padding, dilation);
        let axes = axes.map_err(mismatch)?;
        Ok(Geometry { batch, groups, inputs, outputs: filters / groups, axes })
    }
}

impl fmt::Display for Convolution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { stride, padding, dilation, groups } = self;
        write!(f, "stride={stride:?}, padding={padding:?}, dilation={dilation:?}, groups={groups}")
    }
}

/// The options of 2-D pooling, such as `Pooling::new(3).stride(2).padding(1)`. A size alone, such
/// as `2`, converts to one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct Pooling {
    /// The size of a window.
    pub kernel: [usize; 2],
    /// The step from one window to the next.
    pub stride: [usize; 2],
    /// The margin on each side of the input. It is at most half the kernel.
    pub padding: [usize; 2],
}

impl<T: PerAxis> From<T> for Pooling {
    fn from(kernel: T) -> Self {
        Self::new(kernel)
    }
}

impl Pooling {
    /// Windows of this size that lie side by side, with no padding.
    pub fn new(kernel: impl PerAxis) -> Self {
        let kernel = kernel.per_axis();
        Self { kernel, stride: kernel, padding: [0; 2] }
    }

    /// Sets the step from one window to the next.
    pub fn stride(self, stride: impl PerAxis) -> Self {
        Self { stride: stride.per_axis(), ..self }
    }

    /// Sets the margin on each side of the input. A maximum ignores it, and an average counts it
    /// as zeros.
    pub fn padding(self, padding: impl PerAxis) -> Self {
        Self { padding: padding.per_axis(), ..self }
    }

    /// Checks the shape of an input against it. Each channel is a group.
    pub(crate) fn geometry(self, operation: &'static str, x: &[usize]) -> Result<Geometry> {
        let Self { kernel, stride, padding } = self;
        let mismatch = |why: &str| Error::invalid(operation, format!("input {x:?}, {self}: {why}"));
        let &[batch, groups, height, width] = x else {
            return Err(mismatch("the input must be [batch, channels, height, width]"));
        };
        if (0..2).any(|axis| padding[axis] > kernel[axis] / 2) {
            return Err(mismatch("the padding must be at most half the kernel"));
        }
        let axes = axes([height, width], kernel, stride, padding, [1; 2]).map_err(mismatch)?;
        Ok(Geometry { batch, groups, inputs: 1, outputs: 1, axes })
    }
}

impl fmt::Display for Pooling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kernel, stride, padding } = self;
        write!(f, "kernel={kernel:?}, stride={stride:?}, padding={padding:?}")
    }
}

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

fn axes(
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

    pub fn output_shape(&self) -> [usize; 4] {
        [self.batch, self.groups * self.outputs, self.axes[0].windows, self.axes[1].windows]
    }

    /// Itself, if its result has this shape.
    pub fn giving(self, shape: &[usize]) -> Result<Self> {
        let own = self.output_shape();
        ensure!(shape == own, "kernel", "the windows give shape {own:?}, not {shape:?}");
        Ok(self)
    }
}

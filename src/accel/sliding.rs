//! The options of convolution and pooling, whose windows slide over images.

use std::fmt;

use super::geometry::{Geometry, axes};
use crate::{Error, Result};

/// A size for both axes of an image, such as `3`, or a height and a width, such as `[3, 1]`.
/// No other crate can implement it.
pub trait PerAxis: Sealed {
    /// The height and the width.
    fn per_axis(self) -> [usize; 2];
}

pub trait Sealed {}
impl Sealed for usize {}
impl Sealed for [usize; 2] {}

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

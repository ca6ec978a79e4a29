//! Layers for images, `[batch, channels, height, width]`.

use super::{Convolution, Init, Layer, Module, Param, PerAxis, Pooling};
use crate::error::ensure;
use crate::{Device, Result, Tensor, parts};

/// [`Tensor::conv2d`], initialised as PyTorch's is.
///
/// ```
/// use gradmesh::nn::{Conv2d, Convolution, MaxPool2d};
/// use gradmesh::{Device, Tensor, accel::Cpu};
///
/// let device = Device::new(Cpu::new()?);
/// let conv = Conv2d::new(&device, 3, 16, 3, Convolution::new().stride(2).padding(1))?;
/// let features = conv.forward(&Tensor::randn(&device, 0, &[8, 3, 32, 32])?)?;
/// assert_eq!(MaxPool2d::new(2).forward(&features)?.shape(), [8, 16, 8, 8]);
/// # Ok::<(), gradmesh::Error>(())
/// ```
pub struct Conv2d {
    /// `[outputs, inputs/groups, rows, columns]`
    pub weight: Param,
    /// `[outputs]`
    pub bias: Option<Param>,
    options: Convolution,
}

impl Conv2d {
    /// From `inputs` channels to `outputs`, with a bias. Both parameters are uniform within `1/√n`,
    /// where each result sums `n` inputs. It is an error unless the groups divide both counts.
    pub fn new(
        device: &Device,
        inputs: usize,
        outputs: usize,
        kernel: impl PerAxis,
        options: Convolution,
    ) -> Result<Layer<Self>> {
        let (weight, init) = Self::weight(device, inputs, outputs, kernel.per_axis(), options)?;
        Ok(Self::from_params(weight, Some(Param::new(device, &[outputs], init)), options))
    }

    /// With no bias.
    pub fn without_bias(
        device: &Device,
        inputs: usize,
        outputs: usize,
        kernel: impl PerAxis,
        options: Convolution,
    ) -> Result<Layer<Self>> {
        let (weight, _) = Self::weight(device, inputs, outputs, kernel.per_axis(), options)?;
        Ok(Self::from_params(weight, None, options))
    }

    /// With the given parameters.
    pub fn from_params(weight: Param, bias: Option<Param>, options: Convolution) -> Layer<Self> {
        Layer::new(Self { weight, bias, options })
    }

    fn weight(
        device: &Device,
        inputs: usize,
        outputs: usize,
        [rows, columns]: [usize; 2],
        Convolution { groups, .. }: Convolution,
    ) -> Result<(Param, Init)> {
        ensure!(
            groups > 0 && inputs.is_multiple_of(groups) && outputs.is_multiple_of(groups),
            "Conv2d",
            "{groups} groups do not divide both {inputs} input and {outputs} output channels"
        );
        let terms = (inputs / groups).saturating_mul(rows).saturating_mul(columns);
        let init = Init::Uniform((terms.max(1) as f32).sqrt().recip());
        Ok((Param::new(device, &[outputs, inputs / groups, rows, columns], init), init))
    }
}

impl Module for Conv2d {
    parts!(weight, bias);

    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let weight = self.weight.value()?;
        let bias = self.bias.as_ref().map(Param::value).transpose()?;
        input.conv2d(&weight, bias.as_ref(), self.options)
    }

    fn settings(&self) -> String {
        let sizes = match self.weight.shape() {
            [outputs, inputs, kernel @ ..] => {
                let inputs = inputs.saturating_mul(self.options.groups);
                format!("in={inputs}, out={outputs}, kernel={kernel:?}")
            }
            shape => format!("weight={shape:?}"),
        };
        format!("{sizes}, {}, bias={}", self.options, self.bias.is_some())
    }
}

/// [`Tensor::max_pool2d`].
pub struct MaxPool2d(Pooling);

impl MaxPool2d {
    /// Takes a kernel size, such as `2`, or a [`Pooling`].
    pub fn new(options: impl Into<Pooling>) -> Layer<Self> {
        Layer::new(Self(options.into()))
    }
}

impl Module for MaxPool2d {
    parts!();

    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        input.max_pool2d(self.0)
    }

    fn settings(&self) -> String {
        self.0.to_string()
    }
}

/// [`Tensor::avg_pool2d`].
pub struct AvgPool2d(Pooling);

impl AvgPool2d {
    /// Takes a kernel size, such as `2`, or a [`Pooling`].
    pub fn new(options: impl Into<Pooling>) -> Layer<Self> {
        Layer::new(Self(options.into()))
    }
}

impl Module for AvgPool2d {
    parts!();

    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        input.avg_pool2d(self.0)
    }

    fn settings(&self) -> String {
        self.0.to_string()
    }
}

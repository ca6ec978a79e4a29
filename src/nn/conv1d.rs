//! The convolution of sequences, `[batch, channels, length]`.

use super::{Convolution, Init, Layer, Module, Param};
use crate::error::ensure;
use crate::{Device, Error, Result, Tensor, parts};

/// [`Tensor::conv1d`], initialised as PyTorch's is.
#[non_exhaustive]
pub struct Conv1d {
    /// `[outputs, inputs/groups, kernel]`
    pub weight: Param,
    /// `[outputs]`
    pub bias: Option<Param>,
    options: Convolution,
}

impl Conv1d {
    /// From `inputs` channels to `outputs`, with a bias. Both parameters are uniform within `1/√n`,
    /// where each result sums `n` inputs. It is an error unless the groups divide both counts, and
    /// each option is one number.
    pub fn new(
        device: &Device,
        inputs: usize,
        outputs: usize,
        kernel: usize,
        options: Convolution,
    ) -> Result<Layer<Self>> {
        let (weight, init) = Self::weight(device, inputs, outputs, kernel, options)?;
        let bias = Some(Param::new(device, &[outputs], init));
        Ok(Layer::new(Self { weight, bias, options }))
    }

    /// With no bias.
    pub fn without_bias(
        device: &Device,
        inputs: usize,
        outputs: usize,
        kernel: usize,
        options: Convolution,
    ) -> Result<Layer<Self>> {
        let (weight, _) = Self::weight(device, inputs, outputs, kernel, options)?;
        Ok(Layer::new(Self { weight, bias: None, options }))
    }

    fn weight(
        device: &Device,
        inputs: usize,
        outputs: usize,
        kernel: usize,
        options: Convolution,
    ) -> Result<(Param, Init)> {
        let groups = options.for_one_row().map_err(|why| Error::invalid("Conv1d", why))?.groups;
        ensure!(
            groups > 0 && inputs.is_multiple_of(groups) && outputs.is_multiple_of(groups),
            "Conv1d",
            "{groups} groups do not divide both {inputs} input and {outputs} output channels"
        );
        let terms = (inputs / groups).saturating_mul(kernel);
        let init = Init::Uniform((terms.max(1) as f32).sqrt().recip());
        Ok((Param::new(device, &[outputs, inputs / groups, kernel], init), init))
    }
}

impl Module for Conv1d {
    parts!(weight, bias);

    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let weight = self.weight.value()?;
        let bias = self.bias.as_ref().map(Param::value).transpose()?;
        input.conv1d(&weight, bias.as_ref(), self.options)
    }

    fn settings(&self) -> String {
        let Convolution { stride, padding, dilation, groups, .. } = self.options;
        let sizes = match self.weight.shape() {
            [outputs, inputs, kernel] => {
                format!("in={}, out={outputs}, kernel={kernel}", inputs.saturating_mul(groups))
            }
            shape => format!("weight={shape:?}"),
        };
        let steps =
            format!("stride={}, padding={}, dilation={}", stride[1], padding[1], dilation[1]);
        format!("{sizes}, {steps}, groups={groups}, bias={}", self.bias.is_some())
    }
}

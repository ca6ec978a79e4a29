//! 1-D convolution, as a 2-D one of images with one row.

use super::check_floats;
use crate::accel::Convolution;
use crate::error::ensure;
use crate::{Error, Result, Tensor};

const NAME: &str = "conv1d";

impl Convolution {
    /// The same options for images of one row. It is an error if they differ between the axes.
    pub(crate) fn for_one_row(self) -> std::result::Result<Self, String> {
        let Self { stride, padding, dilation, .. } = self;
        if [stride, padding, dilation].iter().any(|pair| pair[0] != pair[1]) {
            return Err(format!("there is one axis, so each option takes one number, not {self}"));
        }
        Ok(self.stride([1, stride[1]]).padding([0, padding[1]]).dilation([1, dilation[1]]))
    }
}

impl Tensor {
    /// PyTorch's `conv1d` of these sequences, `[batch, channels, length]`, or of one with no batch.
    /// `weight` is `[outputs, channels/groups, kernel]`, and `bias` is `[outputs]`. Each option is
    /// one number, as in `Convolution::new().stride(2).padding(1)`.
    pub fn conv1d(&self, weight: &Self, bias: Option<&Self>, options: Convolution) -> Result<Self> {
        let operands: Vec<&Self> = [self, weight].into_iter().chain(bias).collect();
        check_floats(NAME, &operands)?;
        let mismatch =
            |why: &str| Error::invalid(NAME, format!("input {self:?}, weight {weight:?}: {why}"));
        let (batch, channels, length) = match *self.shape() {
            [batch, channels, length] => (batch, channels, length),
            [channels, length] => (1, channels, length),
            _ => return Err(mismatch("the input must be [batch, channels, length]")),
        };
        let &[outputs, inputs, kernel] = weight.shape() else {
            return Err(mismatch("the weight must be [outputs, channels/groups, kernel]"));
        };
        if let Some(bias) = bias {
            ensure!(bias.shape() == [outputs], NAME, "the bias {bias:?} does not fit {weight:?}");
        }
        let options = options.for_one_row().map_err(|why| mismatch(&why))?;
        let filter_shape = [outputs, inputs, 1, kernel];
        // Checked here too, so that the error names the shapes that the caller gave.
        if let Err(error) = options.geometry(&[batch, channels, 1, length], &filter_shape) {
            return Err(mismatch(&format!("as images of one row, {error}")));
        }
        let filters = weight.reshape(&filter_shape)?;
        self.unsqueeze(-2)?.conv2d(&filters, bias, options)?.squeeze(-2)
    }
}

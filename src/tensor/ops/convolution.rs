//! 2-D convolution.

use super::check_floats;
use crate::Result;
use crate::accel::Convolution;
use crate::error::ensure;
use crate::tensor::Tensor;

impl Tensor {
    /// PyTorch's `conv2d` of these images, `[batch, channels, height, width]`, or of one with no
    /// batch. `weight` is `[outputs, channels/groups, rows, columns]`, and `bias` is `[outputs]`.
    pub fn conv2d(&self, weight: &Self, bias: Option<&Self>, options: Convolution) -> Result<Self> {
        if self.ndim() == 3 {
            return self.unsqueeze(0)?.conv2d(weight, bias, options)?.squeeze(0);
        }
        let operands: Vec<&Self> = [self, weight].into_iter().chain(bias).collect();
        check_floats("conv2d", &operands)?;
        let shape = options.geometry(self.shape(), weight.shape())?.output_shape();
        let [batch, outputs, ..] = shape;
        if let Some(bias) = bias {
            let fits = bias.shape() == [outputs];
            ensure!(fits, "conv2d", "the bias {bias:?} does not fit {weight:?}");
        }
        let (x, dense_weight) = (self.contiguous()?, weight.contiguous()?);
        let (bias, out) = (bias.map(Self::contiguous).transpose()?, self.sibling(&shape)?);
        let bias_view = bias.as_ref().map(Self::view);
        self.kernels().convolution(
            options,
            x.view(),
            dense_weight.view(),
            bias_view,
            out.view(),
        )?;

        // Each is needed only for the other's gradient.
        let x = weight.requires_grad().then(|| x.save());
        let (weight, has_bias) = (weight.save(), bias.is_some());
        Ok(out.with_gradient("conv2d", &operands, move |dy, inputs| {
            let dy = dy.contiguous()?;
            let kernels = dy.kernels();
            inputs.accumulate(0, |dx, add| {
                let weight = weight.get()?.contiguous()?;
                kernels.convolution_input_gradient(
                    options,
                    weight.view(),
                    dy.view(),
                    dx.target(add),
                )
            })?;
            if let Some(x) = x {
                inputs.accumulate(1, |dw, add| {
                    let x = x.get()?;
                    kernels.convolution_weight_gradient(
                        options,
                        x.view(),
                        dy.view(),
                        dw.target(add),
                    )
                })?;
            }
            if has_bias {
                // Each image first, which reads `dy` in order and gives every thread a part.
                inputs.add(2, || {
                    let each = dy.sum_to(&[batch, outputs, 1, 1])?;
                    each.reshape(&[batch, outputs])?.sum_to(&[outputs])
                })?;
            }
            Ok(())
        }))
    }
}

//! Normalisation over the last dimension.

use super::check_floats;
use crate::Result;
use crate::accel::{DType, Norm};
use crate::error::ensure;
use crate::tensor::Tensor;

impl Tensor {
    /// `x / √(mean(x²) + eps)·weight`, over the last dimension.
    pub fn rms_norm(&self, weight: &Self, eps: f32) -> Result<Self> {
        self.norm("rms_norm", Norm { centered: false, eps }, weight, None)
    }

    /// `(x − mean(x)) / √(variance(x) + eps)·weight + bias`, over the last dimension.
    pub fn layer_norm(&self, weight: &Self, bias: Option<&Self>, eps: f32) -> Result<Self> {
        self.norm("layer_norm", Norm { centered: true, eps }, weight, bias)
    }

    fn norm(
        &self,
        name: &'static str,
        norm: Norm,
        weight: &Self,
        bias: Option<&Self>,
    ) -> Result<Self> {
        let operands: Vec<&Self> = [self, weight].into_iter().chain(bias).collect();
        check_floats(name, &operands)?;
        ensure!(norm.eps >= 0.0, name, "eps is {}, and must be 0 or more", norm.eps);
        for vector in &operands[1..] {
            let fits = vector.ndim() == 1 && self.shape().last() == vector.shape().last();
            ensure!(fits, name, "{vector:?} is not as wide as the last dimension of {self:?}");
        }
        let (x, weight) = (self.as_dense_rows()?, weight.contiguous()?);
        let bias = bias.map(Self::contiguous).transpose()?;
        let out = self.sibling(self.shape())?.cut_like(self);
        let bias_view = bias.as_ref().map(Self::view);
        self.kernels().norm(norm, x.view(), weight.view(), bias_view, out.as_rows()?.view())?;

        let (x, weight, has_bias) = (x.save(), weight.save(), bias.is_some());
        Ok(out.with_gradient(name, &operands, move |dy, inputs| {
            let (x, weight, dy) = (x.get()?, weight.get()?, dy.as_dense_rows()?);
            let dweight = Self::uninitialized(&x.device, DType::F32, weight.shape())?;
            let both = |dx: &Self, accumulate: bool| {
                let (dx, kernels) = (dx.as_rows()?, x.kernels());
                let dx = dx.target(accumulate);
                kernels.norm_backward(norm, x.view(), weight.view(), dy.view(), dx, dweight.view())
            };
            if inputs.wants(0) {
                inputs.accumulate(0, both)?;
            } else {
                both(&x.sibling(x.shape())?, false)?;
            }
            inputs.add(1, || Ok(dweight))?;
            if has_bias {
                inputs.add(2, || dy.sum_to(weight.shape()))?;
            }
            Ok(())
        }))
    }
}

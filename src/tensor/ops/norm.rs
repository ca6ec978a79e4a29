//! Normalisation over the last dimension.

use super::check_floats;
use crate::Result;
use crate::accel::{DType, Norm, Residual};
use crate::error::ensure;
use crate::tensor::Tensor;

impl Tensor {
    /// `x / √(mean(x²) + eps)·weight`, over the last dimension.
    pub fn rms_norm(&self, weight: &Self, eps: f32) -> Result<Self> {
        self.norm(Norm { centered: false, eps }, weight, None)
    }

    /// `(x − mean(x)) / √(variance(x) + eps)·weight + bias`, over the last dimension.
    pub fn layer_norm(&self, weight: &Self, bias: Option<&Self>, eps: f32) -> Result<Self> {
        self.norm(Norm { centered: true, eps }, weight, bias)
    }

    /// `self + term`, and the norm of that.
    pub(crate) fn add_norm(
        &self,
        term: &Self,
        norm: Norm,
        weight: &Self,
        bias: Option<&Self>,
    ) -> Result<[Self; 2]> {
        if (self.shape(), self.dtype) != (term.shape(), term.dtype) {
            let sum = self.add(term)?;
            return sum.norm(norm, weight, bias).map(|normed| [sum, normed]);
        }
        check_floats("add", &[self, term])?;
        let sum = self.sibling(self.shape())?.cut_like(self).cut_like(term);
        let sum = sum.with_gradient("add", &[self, term], |dy, inputs| {
            inputs.add(0, || Ok(dy.clone()))?;
            inputs.add(1, || Ok(dy))
        });
        let (x, term) = (self.as_dense_rows()?, term.as_dense_rows()?);
        let normed = sum.norm_by(norm, weight, bias, |sum, weight, bias, out| {
            let residual = Residual::new(x.view(), term.view(), sum.view());
            x.kernels().add_norm(norm, residual, weight.view(), bias.map(Self::view), out.view())
        })?;
        Ok([sum, normed])
    }

    fn norm(&self, norm: Norm, weight: &Self, bias: Option<&Self>) -> Result<Self> {
        self.norm_by(norm, weight, bias, |x, weight, bias, out| {
            x.kernels().norm(norm, x.view(), weight.view(), bias.map(Self::view), out.view())
        })
    }

    /// `kernel` gets its rows, the weight, the bias and the rows of the result, all contiguous.
    fn norm_by(
        &self,
        norm: Norm,
        weight: &Self,
        bias: Option<&Self>,
        kernel: impl FnOnce(&Self, &Self, Option<&Self>, &Self) -> Result<()>,
    ) -> Result<Self> {
        let name = if norm.centered { "layer_norm" } else { "rms_norm" };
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
        kernel(&x, &weight, bias.as_ref(), &out.as_rows()?)?;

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

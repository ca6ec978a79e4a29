//! The logarithm of the sigmoid, and the loss that is built on it.
//!
//! Their stable forms have kinks at 0 that cancel, so each states its gradient directly.

use super::check_floats;
use crate::error::ensure;
use crate::{DType, Result, Tensor, no_grad};

/// `ln(1 + exp(−|x|))`, which never overflows.
fn softplus_tail(x: &Tensor) -> Result<Tensor> {
    let small = x.abs()?.neg()?.exp()?;
    let sum = small.affine(1.0, 1.0)?;
    // Adding 1 rounds away the low bits of `small`, or all of it. This puts them back.
    let lost = small.sub(&sum.affine(1.0, -1.0)?)?;
    sum.log()?.add(&lost.div(&sum)?)
}

impl Tensor {
    /// The logarithm of [`sigmoid`](Self::sigmoid), computed without its underflow.
    pub fn log_sigmoid(&self) -> Result<Self> {
        const NAME: &str = "log_sigmoid";
        check_floats(NAME, &[self])?;
        let out = no_grad(|| {
            let x = self.to_dtype(DType::F32)?;
            let softplus = x.neg()?.relu()?.add(&softplus_tail(&x)?)?;
            softplus.neg()?.to_dtype(self.dtype)
        })?;
        let saved = self.save();
        Ok(out.with_gradient(NAME, &[self], move |dy, inputs| {
            inputs.add(0, || {
                let x = saved.get()?.to_dtype(DType::F32)?;
                dy.mul(&x.neg()?.sigmoid()?)
            })
        }))
    }

    /// The mean binary cross-entropy of these logits, as an f32 scalar. `target` has this shape,
    /// and holds probabilities from 0 to 1. The mean of no elements is NaN, as in PyTorch.
    pub fn binary_cross_entropy_with_logits(&self, target: &Self) -> Result<Self> {
        const NAME: &str = "binary_cross_entropy_with_logits";
        check_floats(NAME, &[self, target])?;
        ensure!(self.shape() == target.shape(), NAME, "{self:?} and {target:?} differ in shape");
        let losses = no_grad(|| {
            let logits = self.to_dtype(DType::F32)?;
            let linear_part = logits.relu()?.sub(&logits.mul(target)?)?;
            linear_part.add(&softplus_tail(&logits)?)
        })?;
        let (saved_logits, saved_target) = (self.save(), target.save());
        let losses = losses.with_gradient(NAME, &[self, target], move |dy, inputs| {
            let logits = saved_logits.get()?.to_dtype(DType::F32)?;
            inputs.add(0, || dy.mul(&logits.sigmoid()?.sub(&saved_target.get()?)?))?;
            inputs.add(1, || dy.mul(&logits)?.neg())
        });
        losses.mean()
    }
}

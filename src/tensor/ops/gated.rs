//! Gated activations: a function of one tensor, times another.

use super::check_floats;
use crate::Result;
use crate::accel::{Binary, Unary};
use crate::error::ensure;
use crate::tensor::Tensor;

impl Tensor {
    /// `silu(self)·up` in one pass, for tensors of one shape.
    pub fn swiglu(&self, up: &Self) -> Result<Self> {
        self.gated(Unary::Silu, up)
    }

    /// `activation(self)·up` in one pass, for tensors of one shape.
    pub(crate) fn gated(&self, activation: Unary, up: &Self) -> Result<Self> {
        let name = if activation == Unary::Silu { "swiglu" } else { "gated" };
        check_floats(name, &[self, up])?;
        ensure!(self.shape() == up.shape(), name, "{self:?} and {up:?} differ in shape");
        let (gate, up) = (self.contiguous()?, up.contiguous()?);
        let out = gate.sibling(gate.shape())?.cut_like(self);
        out.kernels().gated(activation, gate.view(), up.view(), out.view())?;
        let saved = [gate.save(), up.save()];
        Ok(out.with_gradient(name, &[&gate, &up], move |dy, inputs| {
            let (gate, up, dy) = (saved[0].get()?, saved[1].get()?, dy.contiguous()?);
            let (dgate, dup) = (gate.sibling(dy.shape())?, up.sibling(dy.shape())?);
            let (gate, up, kernels) = (gate.view(), up.view(), dy.kernels());
            kernels.gated_backward(activation, gate, up, dy.view(), dgate.view(), dup.view())?;
            inputs.add(0, || Ok(dgate))?;
            inputs.add(1, || Ok(dup))
        }))
    }

    /// [`gated`](Self::gated) of the halves of the last dimension, of which the gate is the first.
    ///
    /// The fused kernel takes no strided views, so this composes ones that do, and copies nothing.
    pub(crate) fn gated_halves(&self, activation: Unary) -> Result<Self> {
        const NAME: &str = "gated_halves";
        check_floats(NAME, &[self])?;
        let is_even = self.shape().last().is_some_and(|width| width.is_multiple_of(2));
        ensure!(is_even, NAME, "the last dimension of {self:?} has no two halves");
        let [gate, up] = halves(self)?;
        let out = gate.sibling(gate.shape())?.cut_like(&gate);
        out.kernels().unary(activation, gate.view(), out.view())?;
        out.update(Binary::Mul, &up)?;
        let saved = self.save();
        Ok(out.with_gradient(NAME, &[self], move |dy, inputs| {
            inputs.add(0, || {
                let x = saved.get()?;
                let dx = x.sibling(x.shape())?;
                let ([gate, up], [dgate, dup]) = (halves(&x)?, halves(&dx)?);
                dx.kernels().unary_backward(activation, gate.view(), dy.view(), dgate.view())?;
                dgate.update(Binary::Mul, &up)?;
                dx.kernels().unary(activation, gate.view(), dup.view())?;
                dup.update(Binary::Mul, &dy)?;
                Ok(dx)
            })
        }))
    }
}

/// Views of the two halves of the last dimension, with no gradient.
fn halves(x: &Tensor) -> Result<[Tensor; 2]> {
    let (x, half) = (x.detach(), x.shape()[x.ndim() - 1] / 2);
    Ok([x.narrow(-1, 0, half)?, x.narrow(-1, half, half)?])
}

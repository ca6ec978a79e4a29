//! Functions of one element.

use super::check_floats;
use crate::Result;
use crate::accel::Unary;
use crate::error::ensure;
use crate::tensor::Tensor;

macro_rules! functions {
    ($($(#[$doc:meta])+ $name:ident => $op:ident;)+) => {$(
        $(#[$doc])+
        pub fn $name(&self) -> Result<Self> {
            self.unary(stringify!($name), Unary::$op)
        }
    )+};
}

impl Tensor {
    fn mapped(&self, name: &'static str, op: Unary) -> Result<Self> {
        check_floats(name, &[self])?;
        let out = self.sibling(self.shape())?;
        self.kernels().unary(op, self.view(), out.view())?;
        Ok(out.cut_like(self))
    }

    fn unary(&self, name: &'static str, op: Unary) -> Result<Self> {
        let x = self.save();
        Ok(self.mapped(name, op)?.with_gradient(name, &[self], move |dy, inputs| {
            inputs.add(0, || {
                let dx = dy.sibling(dy.shape())?;
                dy.kernels().unary_backward(op, x.get()?.view(), dy.view(), dx.view())?;
                Ok(dx)
            })
        }))
    }

    pub(super) fn scaled(&self, name: &'static str, scale: f32, shift: f32) -> Result<Self> {
        let out = self.mapped(name, Unary::Affine { scale, shift })?;
        Ok(out.with_gradient(name, &[self], move |dy, inputs| inputs.add(0, || dy.scale(scale))))
    }

    /// `x·scale + shift`.
    pub fn affine(&self, scale: f32, shift: f32) -> Result<Self> {
        self.scaled("affine", scale, shift)
    }

    /// `x·factor`.
    pub fn scale(&self, factor: f32) -> Result<Self> {
        self.scaled("scale", factor, 0.0)
    }

    /// `−x`.
    pub fn neg(&self) -> Result<Self> {
        self.scaled("neg", -1.0, 0.0)
    }

    /// Each element to the power `exponent`.
    pub fn powf(&self, exponent: f32) -> Result<Self> {
        self.unary("powf", Unary::Pow(exponent))
    }

    /// Each element limited to the range from `min` to `max`.
    pub fn clamp(&self, min: f32, max: f32) -> Result<Self> {
        ensure!(min <= max, "clamp", "{min} to {max} is not a range");
        self.unary("clamp", Unary::Clamp { min, max })
    }

    functions! {
        /// `|x|`.
        abs => Abs;
        /// `x²`.
        square => Square;
        /// `√x`.
        sqrt => Sqrt;
        /// `1 / x`.
        recip => Recip;
        /// `eˣ`.
        exp => Exp;
        /// The natural logarithm.
        log => Log;
        /// The sine.
        sin => Sin;
        /// The cosine.
        cos => Cos;
        /// `max(x, 0)`.
        relu => Relu;
        /// `1 / (1 + e⁻ˣ)`.
        sigmoid => Sigmoid;
        /// The hyperbolic tangent.
        tanh => Tanh;
        /// `x·sigmoid(x)`.
        silu => Silu;
        /// The Gaussian error linear unit.
        gelu => Gelu;
        /// GELU in the `tanh` approximation that GPT-2 uses.
        gelu_tanh => GeluTanh;
    }

    /// `cap·tanh(x / cap)`, which keeps each element between `−cap` and `cap`.
    pub(crate) fn soft_cap(&self, cap: f32) -> Result<Self> {
        check_soft_cap("soft_cap", cap)?;
        self.scale(cap.recip())?.tanh()?.scale(cap)
    }
}

pub(super) fn check_soft_cap(name: &'static str, cap: f32) -> Result<()> {
    ensure!(cap.is_normal() && cap > 0.0, name, "the soft cap {cap} is not a positive number");
    Ok(())
}

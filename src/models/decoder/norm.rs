//! A norm of any kind.

use crate::nn::{
    AddNorm, Init, Layer, LayerNorm, Module, Param, Part, Parts, RmsNorm, add_and_norm,
};
use crate::{DType, Device, Result, Tensor, accel, parts};

/// Not a layer itself, so the model's structure shows only the norm inside.
pub(super) enum Norm {
    Rms(Layer<RmsNorm>),
    ZeroCentered(Layer<ZeroCenteredRmsNorm>),
    Layer(Layer<LayerNorm>),
}

impl Norm {
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Rms(norm) => norm.forward(x),
            Self::ZeroCentered(norm) => norm.forward(x),
            Self::Layer(norm) => norm.forward(x),
        }
    }

    /// `x + term` and the norm of that sum, in one pass over memory.
    pub fn add_and_norm(&self, x: &Tensor, term: Tensor) -> Result<[Tensor; 2]> {
        match self {
            Self::Rms(norm) => add_and_norm(x, term, norm),
            Self::ZeroCentered(norm) => add_and_norm(x, term, norm),
            Self::Layer(norm) => add_and_norm(x, term, norm),
        }
    }
}

impl Part for Norm {
    fn add_to(&self, parts: &mut Parts, name: &str) {
        match self {
            Self::Rms(norm) => parts.add(name, norm),
            Self::ZeroCentered(norm) => parts.add(name, norm),
            Self::Layer(norm) => parts.add(name, norm),
        }
    }
}

/// An RMS norm that multiplies by `1 + weight`, with a weight that starts at 0.
pub(super) struct ZeroCenteredRmsNorm {
    weight: Param,
    eps: f32,
}

impl ZeroCenteredRmsNorm {
    pub fn new(device: &Device, width: usize, eps: f32) -> Layer<Self> {
        Layer::new(Self { weight: Param::new(device, &[width], Init::Constant(0.0)), eps })
    }

    /// In f32, since adding 1 in bf16 would round most of a small weight away.
    fn factors(&self) -> Result<Tensor> {
        self.weight.value()?.to_dtype(DType::F32)?.affine(1.0, 1.0)
    }
}

impl Module for ZeroCenteredRmsNorm {
    parts!(weight);

    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        input.rms_norm(&self.factors()?, self.eps)
    }

    fn settings(&self) -> String {
        format!("{}, eps={:e}", self.weight.numel(), self.eps)
    }
}

impl AddNorm for ZeroCenteredRmsNorm {
    fn add_norm(&self, x: &Tensor, term: &Tensor) -> Result<[Tensor; 2]> {
        x.add_norm(term, accel::Norm { centered: false, eps: self.eps }, &self.factors()?, None)
    }
}

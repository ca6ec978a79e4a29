//! A norm of either kind.

use crate::nn::{Layer, LayerNorm, Part, Parts, RmsNorm, add_and_norm};
use crate::{Result, Tensor};

/// Not a layer itself, so the model's structure shows only the norm inside.
pub(super) enum Norm {
    Rms(Layer<RmsNorm>),
    Layer(Layer<LayerNorm>),
}

impl Norm {
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Rms(norm) => norm.forward(x),
            Self::Layer(norm) => norm.forward(x),
        }
    }

    /// `x + term` and the norm of that sum, in one pass over memory.
    pub fn add_and_norm(&self, x: &Tensor, term: Tensor) -> Result<[Tensor; 2]> {
        match self {
            Self::Rms(norm) => add_and_norm(x, term, norm),
            Self::Layer(norm) => add_and_norm(x, term, norm),
        }
    }
}

impl Part for Norm {
    fn add_to(&self, parts: &mut Parts, name: &str) {
        match self {
            Self::Rms(norm) => parts.add(name, norm),
            Self::Layer(norm) => parts.add(name, norm),
        }
    }
}

//! Makes a decoder's layers, initialised as transformers initialises them.

use super::norm::Norm;
use super::{DecoderSpec, NormKind};
use crate::Device;
use crate::nn::{Init, Layer, LayerNorm, Linear, Param, RmsNorm};

#[derive(Clone, Copy)]
pub(super) struct Builder<'a> {
    pub spec: &'a DecoderSpec,
    pub device: &'a Device,
}

impl Builder<'_> {
    /// An embedding's or the output layer's weight, `[rows, hidden_size]`.
    pub fn table(self, rows: usize) -> Param {
        Param::new(self.device, &[rows, self.spec.hidden_size], Init::Normal(self.spec.init_std))
    }

    pub fn norm(self, width: usize) -> Norm {
        let eps = self.spec.norm_eps;
        match self.spec.norm {
            NormKind::RmsNorm => Norm::Rms(RmsNorm::new(self.device, width, eps)),
            NormKind::LayerNorm => Norm::Layer(LayerNorm::new(self.device, width, eps)),
        }
    }

    /// A projection that reads the residual stream.
    pub fn input_projection(self, outputs: usize, has_bias: bool) -> Layer<Linear> {
        self.linear(self.spec.hidden_size, outputs, self.spec.init_std, has_bias)
    }

    /// A projection that adds to the residual stream.
    pub fn output_projection(self, inputs: usize, has_bias: bool) -> Layer<Linear> {
        self.linear(inputs, self.spec.hidden_size, self.spec.residual_init_std, has_bias)
    }

    fn linear(self, inputs: usize, outputs: usize, std: f32, has_bias: bool) -> Layer<Linear> {
        let weight = Param::new(self.device, &[outputs, inputs], Init::Normal(std));
        let bias = has_bias.then(|| Param::new(self.device, &[outputs], Init::Constant(0.0)));
        Linear::from_params(weight, bias)
    }
}

//! Makes a decoder's layers, initialised as transformers initialises them.

use std::cell::RefCell;
use std::rc::Rc;

use super::norm::{Norm, ZeroCenteredRmsNorm};
use super::rotary_embedding::RotaryEmbedding;
use super::{AttentionSpec, DecoderSpec, NormKind};
use crate::Device;
use crate::nn::{Init, Layer, LayerNorm, Linear, Param, RmsNorm};

#[derive(Clone, Copy)]
pub(super) struct Builder<'a> {
    pub spec: &'a DecoderSpec,
    pub device: &'a Device,
    /// Those made so far, which layers with the same rotation share.
    pub rotary_embeddings: &'a RefCell<Vec<Rc<RotaryEmbedding>>>,
}

impl Builder<'_> {
    /// An embedding's or the output layer's weight, `[rows, hidden_size]`.
    pub fn table(self, rows: usize) -> Param {
        self.random(&[rows, self.spec.hidden_size])
    }

    pub fn random(self, shape: &[usize]) -> Param {
        Param::new(self.device, shape, Init::Normal(self.spec.init_std))
    }

    /// `None` if `attention` does not rotate.
    pub fn rotary_embedding(self, attention: &AttentionSpec) -> Option<Rc<RotaryEmbedding>> {
        let (rotation, head_dim) = (attention.rotation.as_ref()?, attention.head_dim);
        let mut made = self.rotary_embeddings.borrow_mut();
        if let Some(same) = made.iter().find(|rotary| rotary.serves(rotation, head_dim)) {
            return Some(Rc::clone(same));
        }
        made.push(Rc::new(RotaryEmbedding::new(rotation.clone(), head_dim)));
        made.last().cloned()
    }

    pub fn norm(self, width: usize) -> Norm {
        let eps = self.spec.norm_eps;
        match self.spec.norm {
            NormKind::Rms => Norm::Rms(RmsNorm::new(self.device, width, eps)),
            NormKind::ZeroCenteredRms => {
                Norm::ZeroCentered(ZeroCenteredRmsNorm::new(self.device, width, eps))
            }
            NormKind::Layer => Norm::Layer(LayerNorm::new(self.device, width, eps)),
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

//! One decoder layer: attention and an MLP, each after a norm and added to the residual stream.

use std::rc::Rc;

use super::LayerNames;
use super::attention::Attention;
use super::builder::Builder;
use super::cache::LayerCache;
use super::mlp::Mlp;
use super::norm::Norm;
use super::rotary_embedding::RotaryEmbedding;
use crate::nn::{Dropout, Layer, Module, Parts};
use crate::{Result, Tensor};

pub(super) struct Block {
    names: &'static LayerNames,
    attention_norm: Norm,
    attention: Layer<Attention>,
    mlp_norm: Norm,
    mlp: Layer<Mlp>,
    dropout: Option<Layer<Dropout>>,
}

impl Block {
    pub fn new(builder: Builder, rotary: Option<Rc<RotaryEmbedding>>, layer: usize) -> Layer<Self> {
        let spec = builder.spec;
        Layer::pure(Self {
            names: spec.names,
            attention_norm: builder.norm(spec.hidden_size),
            attention: Attention::new(builder, rotary, layer),
            mlp_norm: builder.norm(spec.hidden_size),
            mlp: Mlp::new(builder),
            dropout: spec.residual_dropout.map(Dropout::new),
        })
    }

    /// With a cache, `x` continues the cached positions, and there is no dropout.
    pub fn decode(&self, x: &Tensor, cache: Option<&mut LayerCache>) -> Result<Tensor> {
        let dropout = self.dropout.as_ref().filter(|_| cache.is_none());
        let with_dropout = |branch: Tensor| match dropout {
            Some(dropout) => dropout.forward(&branch),
            None => Ok(branch),
        };
        let normed = self.attention_norm.forward(x)?;
        let attended = match cache {
            Some(cache) => {
                self.attention.call(&normed, |attention, x| attention.attend(x, Some(cache)))?
            }
            None => self.attention.forward(&normed)?,
        };
        let attended = with_dropout(attended)?;
        drop(normed);
        let [x, normed] = self.mlp_norm.add_and_norm(x, attended)?;
        x.add(&with_dropout(self.mlp.forward(&normed)?)?)
    }
}

impl Module for Block {
    fn parts(&self, parts: &mut Parts) {
        parts.add(self.names.attention_norm, &self.attention_norm);
        parts.add(self.names.attention, &self.attention);
        parts.add(self.names.mlp_norm, &self.mlp_norm);
        parts.add("mlp", &self.mlp);
        parts.add("dropout", &self.dropout);
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.decode(x, None)
    }
}

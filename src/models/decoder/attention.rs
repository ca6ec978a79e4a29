//! Causal self-attention, with grouped key-value heads.

use std::cell::Cell;
use std::rc::Rc;

use super::LayerNames;
use super::builder::Builder;
use super::cache::LayerCache;
use super::norm::Norm;
use super::rotary_embedding::RotaryEmbedding;
use crate::nn::{AttentionConfig, Context, Layer, Linear, Module, Parts};
use crate::{Error, Result, Tensor};

pub(super) struct Attention {
    names: &'static LayerNames,
    q_proj: Layer<Linear>,
    k_proj: Layer<Linear>,
    v_proj: Layer<Linear>,
    o_proj: Layer<Linear>,
    q_norm: Option<Norm>,
    k_norm: Option<Norm>,
    rotary: Option<Rc<RotaryEmbedding>>,
    head_dim: usize,
    window: Option<usize>,
    dropout: f32,
    training: Cell<bool>,
}

impl Attention {
    pub fn new(builder: Builder, rotary: Option<Rc<RotaryEmbedding>>, layer: usize) -> Layer<Self> {
        let spec = &builder.spec.attention;
        let query_width = spec.query_heads * spec.head_dim;
        let key_value_width = spec.key_value_heads * spec.head_dim;
        Layer::new(Self {
            names: builder.spec.names,
            q_proj: builder.input_projection(query_width, spec.qkv_bias),
            k_proj: builder.input_projection(key_value_width, spec.qkv_bias),
            v_proj: builder.input_projection(key_value_width, spec.qkv_bias),
            o_proj: builder.output_projection(query_width, spec.output_bias),
            q_norm: spec.qk_norm.then(|| builder.norm(spec.head_dim)),
            k_norm: spec.qk_norm.then(|| builder.norm(spec.head_dim)),
            rotary,
            head_dim: spec.head_dim,
            window: spec.window.as_ref().and_then(|window| window.size_in_layer(layer)),
            dropout: spec.dropout,
            training: Cell::new(true),
        })
    }

    /// Attends within each sample of the current context. With a cache, `x` continues the cached
    /// positions, and there is no dropout.
    pub fn attend(&self, x: &Tensor, cache: Option<&mut LayerCache>) -> Result<Tensor> {
        let dropout = if self.training.get() && cache.is_none() { self.dropout } else { 0.0 };
        let query = self.heads(x, &self.q_proj, self.q_norm.as_ref())?;
        let first = cache.as_ref().map_or(0, |cache| cache.positions());
        let cos_sin = match &self.rotary {
            Some(rotary) => Some(rotary.cos_sin(x.device(), first..first + query.shape()[1])?),
            None => None,
        };
        let rotated = |heads: &Tensor| match &cos_sin {
            Some(cos_sin) => heads.rotary(cos_sin),
            None => Ok(heads.clone()),
        };
        let query = rotated(&query)?;
        let key = rotated(&self.heads(x, &self.k_proj, self.k_norm.as_ref())?)?;
        let value = self.heads(x, &self.v_proj, None)?;
        let [key, value] = match cache {
            Some(cache) => cache.append([key, value])?,
            None => [key, value],
        };
        let config = AttentionConfig::new(true)
            .samples(Context::current().samples())
            .dropout(dropout)
            .window(self.window);
        let attended = query.attention_with(&key, &value, &config)?;
        self.o_proj.forward(&attended.flatten(2)?)
    }

    /// The projection of `x` as `[batch, positions, heads, head_dim]`. The number of heads comes
    /// from the projection's width, since tensor parallelism may give this rank only some.
    fn heads(&self, x: &Tensor, projection: &Layer<Linear>, norm: Option<&Norm>) -> Result<Tensor> {
        let flat = projection.forward(x)?;
        let &[batch, positions, width] = flat.shape() else {
            return Err(Error::invalid("attention", format!("{x:?} is not a batch of sequences")));
        };
        let heads = flat.reshape(&[batch, positions, width / self.head_dim, self.head_dim])?;
        drop(flat);
        match norm {
            Some(norm) => norm.forward(&heads),
            None => Ok(heads),
        }
    }
}

impl Module for Attention {
    fn parts(&self, parts: &mut Parts) {
        parts.add("q_proj", &self.q_proj);
        parts.add("q_norm", &self.q_norm);
        parts.add("k_proj", &self.k_proj);
        parts.add("k_norm", &self.k_norm);
        parts.add("v_proj", &self.v_proj);
        parts.add(self.names.attention_output, &self.o_proj);
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.attend(x, None)
    }

    fn set_training(&self, training: bool) {
        self.training.set(training);
    }
}

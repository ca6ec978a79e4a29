//! One block: attention and an MLP, each behind a norm and beside a residual.

use std::cell::Cell;

use super::config::{Activation, Gpt2Config};
use crate::models::cache::LayerCache;
use crate::models::heads::{causal_attention, heads};
use crate::nn::{Dropout, Init, Layer, LayerNorm, Linear, Module, Param, add_and_norm};
use crate::{Device, Result, Tensor, parts};

/// Its weight is normal with deviation `spread`, and its bias is 0.
fn linear(device: &Device, inputs: usize, outputs: usize, spread: f32) -> Layer<Linear> {
    let weight = Param::new(device, &[outputs, inputs], Init::Normal(spread));
    Linear::from_params(weight, Some(Param::new(device, &[outputs], Init::Constant(0.0))))
}

struct Attention {
    q_proj: Layer<Linear>,
    k_proj: Layer<Linear>,
    v_proj: Layer<Linear>,
    c_proj: Layer<Linear>,
    head_width: usize,
    dropout: f32,
    training: Cell<bool>,
}

impl Attention {
    fn attend(&self, x: &Tensor, cache: Option<&mut LayerCache>) -> Result<Tensor> {
        let dropout = if self.training.get() && cache.is_none() { self.dropout } else { 0.0 };
        let project = |projection| heads(projection, x, self.head_width);
        let (query, new) =
            (project(&self.q_proj)?, [project(&self.k_proj)?, project(&self.v_proj)?]);
        let [key, value] = LayerCache::with_earlier(cache, new)?;
        self.c_proj
            .forward(&query.attention_with(&key, &value, &causal_attention(dropout))?.flatten(2)?)
    }
}

impl Module for Attention {
    parts!(q_proj, k_proj, v_proj, c_proj);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.attend(x, None)
    }

    fn set_training(&self, training: bool) {
        self.training.set(training);
    }
}

struct Mlp {
    c_fc: Layer<Linear>,
    c_proj: Layer<Linear>,
    activation: Activation,
}

impl Module for Mlp {
    parts!(c_fc, c_proj);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.c_proj.forward(&(self.activation)(&self.c_fc.forward(x)?)?)
    }
}

pub(super) struct Block {
    ln_1: Layer<LayerNorm>,
    attn: Layer<Attention>,
    ln_2: Layer<LayerNorm>,
    mlp: Layer<Mlp>,
    dropout: Layer<Dropout>,
}

impl Block {
    pub fn new(config: &Gpt2Config, device: &Device) -> Layer<Self> {
        let &Gpt2Config { n_embd: width, n_inner, initializer_range: spread, .. } = config;
        // Smaller, so that the stream's variance does not grow with the depth.
        let into_stream = spread / (2.0 * config.n_layer as f32).sqrt();
        let norm = || LayerNorm::new(device, width, config.layer_norm_epsilon);
        Layer::pure(Self {
            ln_1: norm(),
            attn: Layer::new(Attention {
                q_proj: linear(device, width, width, spread),
                k_proj: linear(device, width, width, spread),
                v_proj: linear(device, width, width, spread),
                c_proj: linear(device, width, width, into_stream),
                head_width: width / config.n_head,
                dropout: config.attn_pdrop,
                training: Cell::new(true),
            }),
            ln_2: norm(),
            mlp: Layer::new(Mlp {
                c_fc: linear(device, width, n_inner, spread),
                c_proj: linear(device, n_inner, width, into_stream),
                activation: config.activation(),
            }),
            dropout: Dropout::new(config.resid_pdrop),
        })
    }

    pub fn decode(&self, x: &Tensor, cache: Option<&mut LayerCache>) -> Result<Tensor> {
        let (normed, generates) = (self.ln_1.forward(x)?, cache.is_some());
        let dropped = |y: Tensor| if generates { Ok(y) } else { self.dropout.forward(&y) };
        let attended = dropped(match cache {
            Some(cache) => self.attn.call(&normed, |own, x| own.attend(x, Some(cache)))?,
            None => self.attn.forward(&normed)?,
        })?;
        drop(normed);
        let [x, normed] = add_and_norm(x, attended, &self.ln_2)?;
        x.add(&dropped(self.mlp.forward(&normed)?)?)
    }
}

impl Module for Block {
    parts!(ln_1, attn, ln_2, mlp, dropout);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.decode(x, None)
    }
}

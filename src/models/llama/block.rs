//! One decoder layer: attention and an MLP, each behind a norm and beside a residual.

use std::cell::Cell;
use std::rc::Rc;

use super::LlamaConfig;
use super::family::Family;
use super::rotary_embedding::RotaryEmbedding;
use crate::models::cache::LayerCache;
use crate::models::heads::{causal_attention, heads};
use crate::nn::{Init, Layer, Linear, Module, Param, RmsNorm, add_and_norm};
use crate::{Device, Result, Tensor, parts};

/// Makes layers as transformers initialises them.
#[derive(Clone, Copy)]
pub(super) struct Builder<'a> {
    pub config: &'a LlamaConfig,
    pub device: &'a Device,
}

impl Builder<'_> {
    pub fn matrix(self, rows: usize, columns: usize) -> Param {
        Param::new(self.device, &[rows, columns], Init::Normal(self.config.initializer_range))
    }

    pub fn norm(self) -> Layer<RmsNorm> {
        RmsNorm::new(self.device, self.config.hidden_size, self.config.rms_norm_eps)
    }

    fn linear(self, inputs: usize, outputs: usize, bias: bool) -> Layer<Linear> {
        let weight = self.matrix(outputs, inputs);
        let bias = bias.then(|| Param::new(self.device, &[outputs], Init::Constant(0.0)));
        Linear::from_params(weight, bias)
    }
}

struct Attention {
    q_proj: Layer<Linear>,
    k_proj: Layer<Linear>,
    v_proj: Layer<Linear>,
    o_proj: Layer<Linear>,
    q_norm: Option<Layer<RmsNorm>>,
    k_norm: Option<Layer<RmsNorm>>,
    head_width: usize,
    window: Option<usize>,
    rotary_emb: Rc<RotaryEmbedding>,
    dropout: f32,
    training: Cell<bool>,
}

impl Attention {
    fn new(builder: Builder, rotary_emb: &Rc<RotaryEmbedding>, layer: usize) -> Layer<Self> {
        let &LlamaConfig { hidden_size, head_dim, attention_bias: bias, family, .. } =
            builder.config;
        let head_norm = || RmsNorm::new(builder.device, head_dim, builder.config.rms_norm_eps);
        let queries = builder.config.num_attention_heads * head_dim;
        let keys = builder.config.num_key_value_heads * head_dim;
        Layer::new(Self {
            q_proj: builder.linear(hidden_size, queries, bias),
            k_proj: builder.linear(hidden_size, keys, bias),
            v_proj: builder.linear(hidden_size, keys, bias),
            o_proj: builder.linear(queries, hidden_size, bias && family != Family::Qwen2),
            q_norm: (family == Family::Qwen3).then(head_norm),
            k_norm: (family == Family::Qwen3).then(head_norm),
            head_width: head_dim,
            window: builder.config.window.as_ref().and_then(|own| own.of_layer(layer)),
            rotary_emb: Rc::clone(rotary_emb),
            dropout: builder.config.attention_dropout,
            training: Cell::new(true),
        })
    }

    fn heads(
        &self,
        x: &Tensor,
        by: &Layer<Linear>,
        norm: Option<&Layer<RmsNorm>>,
    ) -> Result<Tensor> {
        let heads = heads(by, x, self.head_width)?;
        norm.into_iter().try_fold(heads, |heads, norm| norm.forward(&heads))
    }

    fn attend(&self, x: &Tensor, cache: Option<&mut LayerCache>) -> Result<Tensor> {
        let dropout = if self.training.get() && cache.is_none() { self.dropout } else { 0.0 };
        let query = self.heads(x, &self.q_proj, self.q_norm.as_ref())?;
        let first = cache.as_ref().map_or(0, |cache| cache.positions());
        let cos_sin = self.rotary_emb.cos_sin(x.device(), first..first + query.shape()[1])?;
        let query = query.rotary(&cos_sin)?;
        let key = self.heads(x, &self.k_proj, self.k_norm.as_ref())?.rotary(&cos_sin)?;
        let [key, value] =
            LayerCache::with_earlier(cache, [key, self.heads(x, &self.v_proj, None)?])?;
        let mixed =
            query.attention_with(&key, &value, &causal_attention(dropout).window(self.window))?;
        self.o_proj.forward(&mixed.flatten(2)?)
    }
}

impl Module for Attention {
    parts!(q_proj, q_norm, k_proj, k_norm, v_proj, o_proj);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.attend(x, None)
    }

    fn set_training(&self, training: bool) {
        self.training.set(training);
    }
}

struct Mlp {
    gate_proj: Layer<Linear>,
    up_proj: Layer<Linear>,
    down_proj: Layer<Linear>,
}

impl Mlp {
    fn new(builder: Builder) -> Layer<Self> {
        let &LlamaConfig { hidden_size, intermediate_size, mlp_bias, .. } = builder.config;
        Layer::new(Self {
            gate_proj: builder.linear(hidden_size, intermediate_size, mlp_bias),
            up_proj: builder.linear(hidden_size, intermediate_size, mlp_bias),
            down_proj: builder.linear(intermediate_size, hidden_size, mlp_bias),
        })
    }
}

impl Module for Mlp {
    parts!(gate_proj, up_proj, down_proj);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.down_proj.forward(&self.gate_proj.forward(x)?.swiglu(&self.up_proj.forward(x)?)?)
    }
}

pub(super) struct Block {
    input_layernorm: Layer<RmsNorm>,
    self_attn: Layer<Attention>,
    post_attention_layernorm: Layer<RmsNorm>,
    mlp: Layer<Mlp>,
}

impl Block {
    pub fn new(builder: Builder, rotary_emb: &Rc<RotaryEmbedding>, layer: usize) -> Layer<Self> {
        Layer::pure(Self {
            input_layernorm: builder.norm(),
            self_attn: Attention::new(builder, rotary_emb, layer),
            post_attention_layernorm: builder.norm(),
            mlp: Mlp::new(builder),
        })
    }

    pub fn decode(&self, x: &Tensor, cache: Option<&mut LayerCache>) -> Result<Tensor> {
        let normed = self.input_layernorm.forward(x)?;
        let attended = match cache {
            Some(cache) => self.self_attn.call(&normed, |own, x| own.attend(x, Some(cache)))?,
            None => self.self_attn.forward(&normed)?,
        };
        drop(normed);
        let [x, normed] = add_and_norm(x, attended, &self.post_attention_layernorm)?;
        x.add(&self.mlp.forward(&normed)?)
    }
}

impl Module for Block {
    parts!(input_layernorm, self_attn, post_attention_layernorm, mlp);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.decode(x, None)
    }
}

//! Causal self-attention, with grouped key-value heads.

use std::cell::Cell;
use std::rc::Rc;

use super::builder::Builder;
use super::cache::LayerCache;
use super::norm::Norm;
use super::rotary_embedding::RotaryEmbedding;
use super::sections::Sections;
use super::shared_keys::{KeyValueOutlet, shared_keys_and_values};
use super::{AttentionSpec, LayerNames, Projections};
use crate::accel::Unary;
use crate::nn::{AttentionConfig, Context, Layer, Linear, Module, Parts};
use crate::{Error, Result, Tensor};

pub(super) struct Attention {
    names: &'static LayerNames,
    spec: AttentionSpec,
    inputs: InputLayers,
    o_proj: Layer<Linear>,
    q_norm: Option<Norm>,
    k_norm: Option<Norm>,
    norm_eps: f32,
    rotary: Option<Rc<RotaryEmbedding>>,
    pub outlet: KeyValueOutlet,
    training: Cell<bool>,
}

enum InputLayers {
    /// With no `v_proj`, the values are what `k_proj` gives.
    Separate {
        q_proj: Layer<Linear>,
        k_proj: Layer<Linear>,
        v_proj: Option<Layer<Linear>>,
    },
    Fused {
        qkv_proj: Layer<Linear>,
        sections: Sections<3>,
    },
    /// The keys and values are those of the layer `source`.
    QueriesOnly {
        q_proj: Layer<Linear>,
        source: usize,
    },
}

/// What attention works on, each `[batch, positions, heads, head_dim]`.
struct Heads {
    query: Tensor,
    gate: Option<Tensor>,
    key_value: [Tensor; 2],
}

impl InputLayers {
    fn new(builder: Builder, spec: &AttentionSpec) -> Self {
        let projection = |width| builder.input_projection(width, spec.qkv_bias);
        let q_proj = || projection(spec.query_heads * spec.head_dim * spec.query_outputs());
        let key_value_proj = || projection(spec.key_value_heads * spec.head_dim);
        match spec.projections {
            Projections::Separate | Projections::KeysAsValues => Self::Separate {
                q_proj: q_proj(),
                k_proj: key_value_proj(),
                v_proj: (spec.projections == Projections::Separate).then(key_value_proj),
            },
            Projections::Fused => {
                let widths = [spec.group_width(), spec.head_dim, spec.head_dim];
                let sections = Sections { groups: spec.key_value_heads, widths };
                Self::Fused { qkv_proj: projection(sections.total_width()), sections }
            }
            Projections::SharedFrom(source) => Self::QueriesOnly { q_proj: q_proj(), source },
        }
    }
}

impl Attention {
    pub fn new(builder: Builder, spec: &AttentionSpec) -> Layer<Self> {
        let has_keys = !matches!(spec.projections, Projections::SharedFrom(_));
        Layer::new(Self {
            names: builder.spec.names,
            spec: spec.clone(),
            inputs: InputLayers::new(builder, spec),
            o_proj: builder.output_projection(spec.query_heads * spec.head_dim, spec.output_bias),
            q_norm: spec.qk_norm.then(|| builder.norm(spec.head_dim)),
            k_norm: (spec.qk_norm && has_keys).then(|| builder.norm(spec.head_dim)),
            norm_eps: builder.spec.norm_eps,
            rotary: builder.rotary_embedding(spec),
            outlet: KeyValueOutlet::default(),
            training: Cell::new(true),
        })
    }

    /// Attends within each sample of the current context. With a cache, `x` continues the cached
    /// positions, and there is no dropout.
    pub fn attend(&self, x: &Tensor, cache: Option<&mut LayerCache>) -> Result<Tensor> {
        let spec = &self.spec;
        let dropout = if self.training.get() && cache.is_none() { spec.dropout } else { 0.0 };
        let first = cache.as_ref().map_or(0, |cache| cache.positions());
        let Heads { query, gate, mut key_value } = self.heads(x, first)?;
        match (cache, &self.inputs) {
            (Some(cache), InputLayers::QueriesOnly { .. }) => cache.advance(query.shape()[1]),
            (Some(cache), _) => key_value = cache.append(key_value)?,
            (None, _) => {}
        }
        self.outlet.offer(&key_value);
        let mut config = AttentionConfig::new(true)
            .samples(Context::current().samples())
            .dropout(dropout)
            .window(spec.window);
        if let Some(scale) = spec.scale {
            config = config.scale(scale);
        }
        let mut attended = query.attention_with(&key_value[0], &key_value[1], &config)?;
        if let Some(gate) = gate {
            attended = gate.gated(Unary::Sigmoid, &attended)?;
        }
        self.o_proj.forward(&attended.flatten(2)?)
    }

    /// The heads of `x`, which starts at position `first`, normalised and rotated.
    fn heads(&self, x: &Tensor, first: usize) -> Result<Heads> {
        let head_dim = self.spec.head_dim;
        match &self.inputs {
            InputLayers::Separate { q_proj, k_proj, v_proj } => {
                let (query, gate) = self.queries(q_proj.forward(x)?, first)?;
                let keys = in_heads(k_proj.forward(x)?, head_dim)?;
                let (key, value) = match v_proj {
                    Some(v_proj) => {
                        (self.keys(keys, first)?, in_heads(v_proj.forward(x)?, head_dim)?)
                    }
                    None => (self.keys(keys.clone(), first)?, keys),
                };
                Ok(Heads { query, gate, key_value: [key, self.values(value)?] })
            }
            InputLayers::Fused { qkv_proj, sections } => {
                let [queries, keys, values] =
                    sections.split(&sections.of_this_rank(qkv_proj.forward(x)?)?)?;
                let (query, gate) = self.queries(queries, first)?;
                let key = self.keys(in_heads(keys, head_dim)?, first)?;
                // A copy, so that attention does not keep all three sections for backward.
                let value = self.values(in_heads(values.contiguous()?, head_dim)?)?;
                Ok(Heads { query, gate, key_value: [key, value] })
            }
            InputLayers::QueriesOnly { q_proj, source } => {
                let (query, gate) = self.queries(q_proj.forward(x)?, first)?;
                Ok(Heads { query, gate, key_value: shared_keys_and_values(*source)? })
            }
        }
    }

    /// The queries in the output of their projection, and their gates.
    fn queries(&self, flat: Tensor, first: usize) -> Result<(Tensor, Option<Tensor>)> {
        let head_dim = self.spec.head_dim;
        let mut query = in_heads(flat, head_dim * self.spec.query_outputs())?;
        let mut gate = None;
        if self.spec.output_gate {
            let halves = query.split_last(&[head_dim; 2])?;
            (query, gate) = (halves[0].clone(), Some(halves[1].clone()));
        }
        Ok((self.positioned(query, self.q_norm.as_ref(), first)?, gate))
    }

    /// Queries or keys after their norm and their rotation.
    fn positioned(&self, mut heads: Tensor, norm: Option<&Norm>, first: usize) -> Result<Tensor> {
        if let Some(norm) = norm {
            heads = norm.forward(&heads)?;
        }
        let Some(rotary) = &self.rotary else { return Ok(heads) };
        heads.partial_rotary(&rotary.cos_sin(heads.device(), first..first + heads.shape()[1])?)
    }

    fn keys(&self, heads: Tensor, first: usize) -> Result<Tensor> {
        self.positioned(heads, self.k_norm.as_ref(), first)
    }

    fn values(&self, heads: Tensor) -> Result<Tensor> {
        if !self.spec.value_norm {
            return Ok(heads);
        }
        heads.rms_norm(&Tensor::full(heads.device(), 1.0, &[self.spec.head_dim])?, self.norm_eps)
    }
}

/// A projection's output as `[batch, positions, heads, head_width]`. The number of heads comes from
/// its width, since tensor parallelism may give this rank only some.
pub(super) fn in_heads(flat: Tensor, head_width: usize) -> Result<Tensor> {
    let &[batch, positions, width] = flat.shape() else {
        return Err(Error::invalid("attention", format!("{flat:?} is not a batch of sequences")));
    };
    flat.reshape(&[batch, positions, width / head_width, head_width])
}

impl Module for Attention {
    fn parts(&self, parts: &mut Parts) {
        match &self.inputs {
            InputLayers::Separate { q_proj, k_proj, v_proj } => {
                parts.add("q_proj", q_proj);
                parts.add("q_norm", &self.q_norm);
                parts.add("k_proj", k_proj);
                parts.add("k_norm", &self.k_norm);
                parts.add("v_proj", v_proj);
            }
            InputLayers::Fused { qkv_proj, .. } => {
                parts.add("qkv_proj", qkv_proj);
                parts.add("q_norm", &self.q_norm);
                parts.add("k_norm", &self.k_norm);
            }
            InputLayers::QueriesOnly { q_proj, .. } => {
                parts.add("q_proj", q_proj);
                parts.add("q_norm", &self.q_norm);
            }
        }
        parts.add(self.names.attention_output, &self.o_proj);
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.attend(x, None)
    }

    fn set_training(&self, training: bool) {
        self.training.set(training);
    }
}

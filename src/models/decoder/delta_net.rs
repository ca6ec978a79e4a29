//! Gated DeltaNet: linear attention whose state decays, and is updated by the delta rule.

use super::DeltaNetSpec;
use super::attention::in_heads;
use super::builder::Builder;
use super::cache::LayerCache;
use super::sections::Sections;
use crate::accel::{DType, Unary};
use crate::nn::{Context, Init, Layer, Linear, Module, Param, Parts, RmsNorm};
use crate::{Result, Tensor};

/// The layer's name in its block.
pub(super) const NAME: &str = "linear_attn";
/// The range from which each head's rate of decay is drawn.
const DECAY_RATES: [f32; 2] = [0.01, 16.0];

pub(super) struct GatedDeltaNet {
    spec: DeltaNetSpec,
    /// The queries, keys and values.
    sections: Sections<3>,
    in_proj_qkv: Layer<Linear>,
    /// `[channels, 1, taps]`
    convolution_weight: Param,
    /// Gives the strength of each update, before a sigmoid.
    in_proj_b: Layer<Linear>,
    /// Gives each token's time step, before `dt_bias` and a softplus.
    in_proj_a: Layer<Linear>,
    dt_bias: Param,
    log_decay_rate: Param,
    /// Gives the gate on the output.
    in_proj_z: Layer<Linear>,
    norm: Layer<RmsNorm>,
    out_proj: Layer<Linear>,
}

impl GatedDeltaNet {
    pub fn new(builder: Builder, spec: DeltaNetSpec) -> Layer<Self> {
        let sections = Sections { groups: spec.key_heads, widths: spec.group_widths() };
        let (heads, device) = (spec.value_heads, builder.device);
        let value_width = heads * spec.value_head_dim;
        let [least, most] = DECAY_RATES;
        let log_of_rate = move |draw: f32| (least + (most - least) * (draw + 0.5)).ln();
        Layer::new(Self {
            spec,
            sections,
            in_proj_qkv: builder.input_projection(sections.total_width(), false),
            convolution_weight: builder.random(&[sections.total_width(), 1, spec.convolution_taps]),
            in_proj_b: builder.input_projection(heads, false),
            in_proj_a: builder.input_projection(heads, false),
            dt_bias: Param::new(device, &[heads], Init::Constant(1.0)),
            log_decay_rate: Param::mapped(device, &[heads], Init::Uniform(0.5), log_of_rate),
            in_proj_z: builder.input_projection(value_width, false),
            norm: RmsNorm::new(device, spec.value_head_dim, builder.spec.norm_eps),
            out_proj: builder.output_projection(value_width, false),
        })
    }

    /// Mixes within each sample of the current context. With a cache, `x` continues the cached
    /// positions.
    pub fn mix(&self, x: &Tensor, mut cache: Option<&mut LayerCache>) -> Result<Tensor> {
        let convolved = self.convolved(self.in_proj_qkv.forward(x)?, cache.as_deref_mut())?;
        let packed = self.sections.of_this_rank(convolved)?;
        let heads = self.spec.heads(self.sections.groups_in(&packed));
        let beta = self.in_proj_b.forward(x)?.to_dtype(DType::F32)?.sigmoid()?;
        let log_decay = self.log_decay(x)?;
        let (context, state) = (Context::current(), cache.map(LayerCache::recurrent_state));
        let mixed = packed.gated_delta_rule(heads, &log_decay, &beta, context.samples(), state)?;
        drop(packed);
        let gate = in_heads(self.in_proj_z.forward(x)?, self.spec.value_head_dim)?;
        let gated = gate.gated(Unary::Silu, &self.norm.forward(&mixed)?)?;
        self.out_proj.forward(&gated.flatten(2)?)
    }

    /// Each channel is convolved alone, so a rank does its own part of the `projected` channels.
    fn convolved(&self, projected: Tensor, cache: Option<&mut LayerCache>) -> Result<Tensor> {
        let (weight, mark) = (self.convolution_weight.value()?, projected.piece().cloned());
        let convolved = match cache {
            Some(cache) => {
                let added = projected.shape()[1];
                let inputs = cache.append_recent(&projected, self.spec.convolution_taps - 1)?;
                let all = inputs.causal_conv_silu(&weight, None)?;
                all.narrow(1, all.shape()[1] - added, added)?
            }
            None => projected.causal_conv_silu(&weight, Context::current().samples())?,
        };
        Ok(convolved.with_piece(mark))
    }

    /// `−exp(A_log)·softplus(a + dt_bias)` in f32, for each token and value head.
    fn log_decay(&self, x: &Tensor) -> Result<Tensor> {
        let in_f32 = |tensor: Tensor| tensor.to_dtype(DType::F32);
        let step = in_f32(self.in_proj_a.forward(x)?)?.add(&in_f32(self.dt_bias.value()?)?)?;
        step.neg()?.log_sigmoid()?.mul(&in_f32(self.log_decay_rate.value()?)?.exp()?)
    }
}

impl Module for GatedDeltaNet {
    fn parts(&self, parts: &mut Parts) {
        parts.add("in_proj_qkv", &self.in_proj_qkv);
        parts.add("conv1d.weight", &self.convolution_weight);
        parts.add("in_proj_b", &self.in_proj_b);
        parts.add("in_proj_a", &self.in_proj_a);
        parts.add("dt_bias", &self.dt_bias);
        parts.add("A_log", &self.log_decay_rate);
        parts.add("in_proj_z", &self.in_proj_z);
        parts.add("norm", &self.norm);
        parts.add("out_proj", &self.out_proj);
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.mix(x, None)
    }
}

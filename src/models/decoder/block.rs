//! One decoder layer: a mixer and an MLP, each after a norm and added to the residual stream.

use super::attention::Attention;
use super::builder::Builder;
use super::cache::LayerCache;
use super::delta_net::{self, GatedDeltaNet};
use super::mlp::Mlp;
use super::norm::Norm;
use super::per_layer_inputs::PerLayerBranch;
use super::shared_keys::KeyValueOutlet;
use super::{LayerNames, LayerSpec, MixerSpec};
use crate::nn::{Buffer, Dropout, Layer, Module, Parts};
use crate::{Result, Tensor, no_grad};

pub(super) struct Block {
    names: &'static LayerNames,
    mixer_norm: Norm,
    mixer: Mixer,
    norm_after_mixer: Option<Norm>,
    mlp_norm: Norm,
    mlp: Layer<Mlp>,
    norm_after_mlp: Option<Norm>,
    per_layer_branch: Option<PerLayerBranch>,
    layer_scalar: Option<Buffer>,
    dropout: Option<Layer<Dropout>>,
}

enum Mixer {
    Attention(Layer<Attention>),
    DeltaNet(Layer<GatedDeltaNet>),
}

impl Mixer {
    fn mix(&self, x: &Tensor, cache: Option<&mut LayerCache>) -> Result<Tensor> {
        match (self, cache) {
            (Self::Attention(layer), None) => layer.forward(x),
            (Self::Attention(layer), cache) => layer.call(x, |layer, x| layer.attend(x, cache)),
            (Self::DeltaNet(layer), None) => layer.forward(x),
            (Self::DeltaNet(layer), cache) => layer.call(x, |layer, x| layer.mix(x, cache)),
        }
    }
}

impl Block {
    pub fn new(builder: Builder, layer: &LayerSpec) -> Result<Layer<Self>> {
        let (spec, extras) = (builder.spec, builder.spec.extras);
        let norm = || builder.norm(spec.hidden_size);
        let one = || Tensor::full(builder.device, 1.0, &[1]).map(|one| Buffer::new(&one));
        Ok(Layer::pure(Self {
            names: spec.names,
            mixer_norm: norm(),
            mixer: match &layer.mixer {
                MixerSpec::Attention(spec) => Mixer::Attention(Attention::new(builder, spec)),
                MixerSpec::DeltaNet(spec) => Mixer::DeltaNet(GatedDeltaNet::new(builder, *spec)),
            },
            norm_after_mixer: extras.norms_after_branches.then(norm),
            mlp_norm: norm(),
            mlp: Mlp::new(builder, layer.mlp),
            norm_after_mlp: extras.norms_after_branches.then(norm),
            per_layer_branch: extras
                .per_layer_inputs
                .map(|spec| PerLayerBranch::new(builder, spec)),
            layer_scalar: extras.layer_scalars.then(one).transpose()?,
            dropout: spec.residual_dropout.map(Dropout::new),
        }))
    }

    /// With a cache, `x` continues the cached positions, and there is no dropout.
    pub fn decode(&self, x: &Tensor, cache: Option<&mut LayerCache>) -> Result<Tensor> {
        let dropout = self.dropout.as_ref().filter(|_| cache.is_none());
        let finished = |mut branch: Tensor, norm: &Option<Norm>| {
            if let Some(norm) = norm {
                branch = norm.forward(&branch)?;
            }
            match dropout {
                Some(dropout) => dropout.forward(&branch),
                None => Ok(branch),
            }
        };
        let normed = self.mixer_norm.forward(x)?;
        let mixed = finished(self.mixer.mix(&normed, cache)?, &self.norm_after_mixer)?;
        drop(normed);
        let [x, normed] = self.mlp_norm.add_and_norm(x, mixed)?;
        let mut x = x.add(&finished(self.mlp.forward(&normed)?, &self.norm_after_mlp)?)?;
        if let Some(branch) = &self.per_layer_branch {
            x = x.add(&branch.forward(&x)?)?;
        }
        match &self.layer_scalar {
            Some(scalar) => scaled(&x, scalar.value()?.to_dtype(x.dtype())?),
            None => Ok(x),
        }
    }

    /// `None` if the block has no keys and values.
    pub fn outlet(&self) -> Option<&KeyValueOutlet> {
        match &self.mixer {
            Mixer::Attention(attention) => Some(&attention.outlet),
            Mixer::DeltaNet(_) => None,
        }
    }
}

/// `x·factor`, for a constant `factor`. A plain product would keep `x` for backward.
fn scaled(x: &Tensor, factor: Tensor) -> Result<Tensor> {
    let product = no_grad(|| x.mul(&factor))?;
    Ok(product.with_gradient("scale", &[x], move |dy, inputs| inputs.add(0, || dy.mul(&factor))))
}

impl Module for Block {
    fn parts(&self, parts: &mut Parts) {
        parts.add(self.names.attention_norm, &self.mixer_norm);
        match &self.mixer {
            Mixer::Attention(layer) => parts.add(self.names.attention, layer),
            Mixer::DeltaNet(layer) => parts.add(delta_net::NAME, layer),
        }
        parts.add("post_attention_layernorm", &self.norm_after_mixer);
        parts.add(self.names.mlp_norm, &self.mlp_norm);
        parts.add("mlp", &self.mlp);
        parts.add("post_feedforward_layernorm", &self.norm_after_mlp);
        if let Some(branch) = &self.per_layer_branch {
            branch.add_to(parts);
        }
        parts.add("layer_scalar", &self.layer_scalar);
        parts.add("dropout", &self.dropout);
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.decode(x, None)
    }
}

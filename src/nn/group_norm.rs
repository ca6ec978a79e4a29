//! Normalisation over groups of channels.

use super::{Init, Layer, Module, Param};
use crate::error::ensure;
use crate::{DType, Device, Result, Tensor, parts};

const NAME: &str = "GroupNorm";

/// Normalises each group of channels of each sample of `[batch, channels, …]` to a mean of 0 and a
/// variance of 1. Then each channel has a weight that starts at 1 and a bias that starts at 0.
///
/// A rank must hold whole samples: an input that is sharded along any later dimension is an error.
#[non_exhaustive]
pub struct GroupNorm {
    /// `[channels]`
    pub weight: Param,
    /// `[channels]`
    pub bias: Param,
    groups: usize,
    eps: f32,
}

impl GroupNorm {
    /// It is an error unless `groups` divides `channels`. PyTorch's default `eps` is `1e-5`.
    pub fn new(device: &Device, groups: usize, channels: usize, eps: f32) -> Result<Layer<Self>> {
        ensure!(
            groups > 0 && channels.is_multiple_of(groups),
            NAME,
            "{groups} groups do not divide {channels} channels"
        );
        ensure!(eps >= 0.0, NAME, "eps is {eps}, and must be 0 or more");
        let weight = Param::new(device, &[channels], Init::Constant(1.0));
        let bias = Param::new(device, &[channels], Init::Constant(0.0));
        Ok(Layer::new(Self { weight, bias, groups, eps }))
    }

    /// `x` is f32, and keeps its shape.
    fn normalised(&self, x: &Tensor) -> Result<Tensor> {
        if x.numel() == 0 {
            return Ok(x.clone());
        }
        let rows = x.shape()[0] * self.groups;
        let width = x.numel() / rows;
        // A layer norm's weight is by place in the group, not by channel, so it is left at 1.
        let ones = Tensor::full(x.device(), 1.0, &[width])?;
        x.reshape(&[rows, width])?.layer_norm(&ones, None, self.eps)?.reshape(x.shape())
    }
}

impl Module for GroupNorm {
    parts!(weight, bias);

    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let channels = self.weight.numel();
        ensure!(input.dtype().is_float(), NAME, "{input:?} holds ids; use to_dtype first");
        ensure!(
            !(1..input.ndim()).any(|dim| input.is_sharded_along(dim)),
            NAME,
            "each sample of {input:?} is sharded; ask the style before it for a replicated output"
        );
        ensure!(
            input.shape().get(1) == Some(&channels),
            NAME,
            "{input:?} is not [batch, {channels}, …]"
        );
        let mut by_channel = vec![1; input.ndim() - 1];
        by_channel[0] = channels;
        let weight = self.weight.value()?.reshape(&by_channel)?;
        let bias = self.bias.value()?.reshape(&by_channel)?;
        // In f32, so that the three steps round once.
        let normalised = self.normalised(&input.to_dtype(DType::F32)?)?;
        normalised.mul(&weight)?.add(&bias)?.to_dtype(input.dtype())
    }

    fn settings(&self) -> String {
        format!("groups={}, channels={}, eps={:e}", self.groups, self.weight.numel(), self.eps)
    }
}

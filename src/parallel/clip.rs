//! Clipping gradients by their global norm.

use std::collections::HashSet;

use gradmesh_comms::ReduceOp;

use super::Axis;
use super::distribution::Distribution;
use crate::error::ensure;
use crate::nn::{Param, by_replicas};
use crate::tensor::{Phase, Scope};
use crate::{DType, Result, Tensor};

/// Scales the gradients of `params` so that their L2 norm, as one vector over all ranks, is at most
/// `limit`, and returns the norm that they had. An infinite `limit` only measures.
///
/// If the norm is NaN or infinite, it is so on every rank, and the gradients are cleared, so that
/// the optimizer's next step changes nothing. Every rank calls this with the same parameters.
#[track_caller]
pub fn clip_grad_norm(params: &[Param], limit: f32) -> Result<f32> {
    ensure!(limit > 0.0, "clip_grad_norm", "the limit is {limit}, and must be above 0");
    let _scope = Scope::outside_layers(Phase::Update).enter();
    let mut seen = HashSet::new();
    let params: Vec<&Param> = params.iter().filter(|param| seen.insert(param.id())).collect();
    let norm = sum_of_squares(&params)?.sqrt();
    let factor = limit / (norm + 1e-6);
    for param in params {
        if !norm.is_finite() {
            param.zero_grad();
        } else if factor < 1.0 {
            param.scale_grad(factor);
        }
    }
    Ok(norm)
}

#[track_caller]
fn sum_of_squares(params: &[&Param]) -> Result<f32> {
    let Some(device) = params.first().map(|param| param.device()) else { return Ok(0.0) };
    // A replicated gradient counts once, and a sharded one is summed over the axes that cut it.
    // In a pipeline, the first stage that holds it counts it.
    let mut by_axes: Vec<(Vec<Axis>, Vec<Tensor>)> = Vec::new();
    for param in params {
        ensure!(
            param.device() == device,
            "clip_grad_norm",
            "the parameters are on several devices"
        );
        let distribution = Distribution::of(param);
        let mut axes: Vec<Axis> = distribution.cuts().map(|(axis, _)| axis.clone()).collect();
        let mut gradient = param.local_grad()?;
        if let Some(holders) = &distribution.holders {
            axes.push(holders.axis.clone());
            gradient.take_if(|_| !holders.start_with_this_rank());
        }
        match by_axes.iter_mut().find(|(known, _)| *known == axes) {
            Some((_, gradients)) => gradients.extend(gradient),
            None => by_axes.push((axes, gradient.into_iter().collect())),
        }
    }
    let mut total = Tensor::zeros(device, &[])?;
    for (axes, gradients) in &by_axes {
        let local_sum = Tensor::uninitialized(device, DType::F32, &[])?;
        let views: Vec<_> = gradients.iter().map(Tensor::view).collect();
        device.kernels().sum_squares(&views, local_sum.view())?;
        total = total
            .add(&axes.iter().try_fold(local_sum, |x, axis| axis.all_reduce(&x, ReduceOp::Sum))?)?;
    }
    // Unlike devices must not differ on the factor, or on whether the norm is finite.
    let replicas = by_replicas(params.iter().map(|&param| (param, ())));
    replicas.iter().try_fold(total, |local, (replicas, _)| replicas.mean(&local))?.item()
}

//! The optimizers' updates, each in one launch.

use super::list::List;
use super::runtime::launch;
use super::{Cuda, CudaBuffer};
use crate::Result;
use crate::accel::{AdamStep, AdamTensors, SgdStep, SgdTensors};

pub(super) fn adam(gpu: &Cuda, step: AdamStep, all: &[AdamTensors<CudaBuffer>]) -> Result<()> {
    let groups = all.iter().map(|tensors| {
        (tensors.value, [tensors.gradient, tensors.mean, tensors.mean_square].map(Some))
    });
    let list = List::new(gpu, groups)?;
    let step = [
        step.gradient_scale,
        step.l2,
        step.one_minus_beta1,
        step.beta2,
        step.one_minus_beta2,
        step.decay,
        step.step_size,
        step.root_correction,
        step.eps,
    ];
    launch!(gpu, "optimizer", "adam", list.grid, list.entries, step)
}

pub(super) fn sgd(gpu: &Cuda, step: SgdStep, all: &[SgdTensors<CudaBuffer>]) -> Result<()> {
    let groups =
        all.iter().map(|tensors| (tensors.value, [Some(tensors.gradient), tensors.velocity, None]));
    let list = List::new(gpu, groups)?;
    let factors = [step.gradient_scale, step.l2, step.momentum, step.rate];
    launch!(gpu, "optimizer", "sgd", list.grid, list.entries, factors, step.nesterov)
}

//! The optimizers' updates, each one pass over a parameter.

use super::operand::{Operand, lanes_for};
use super::source::shader;
use super::{Wgpu, WgpuBuffer};
use crate::Result;
use crate::accel::{AdamStep, AdamTensors, SgdStep, SgdTensors};

pub(super) fn adam(gpu: &Wgpu, step: AdamStep, tensors: &AdamTensors<WgpuBuffer>) -> Result<()> {
    let &AdamTensors { value, gradient, mean, mean_square } = tensors;
    let flat = |view| Operand::dense(view, &[value.numel()]);
    let operands = [flat(value)?, flat(gradient)?, flat(mean)?, flat(mean_square)?];
    gpu.each_rows(&operands, |elements, parts| {
        let (lanes, [value, gradient, mean, mean_square]) = (lanes_for(&parts), &parts);
        (gpu.kernel(shader!("optimizer"), "adam", lanes).input("gradient", gradient))
            .output("value", value)
            .output("mean", mean)
            .output("mean_square", mean_square)
            .uint("count", elements.len() / lanes)
            .float("gradient_scale", step.gradient_scale)
            .float("l2", step.l2)
            .float("one_minus_beta1", step.one_minus_beta1)
            .float("beta2", step.beta2)
            .float("one_minus_beta2", step.one_minus_beta2)
            .float("decay", step.decay)
            .float("step_size", step.step_size)
            .float("root_correction", step.root_correction)
            .float("eps", step.eps)
            .run_threads(elements.len() / lanes)
    })
}

pub(super) fn sgd(gpu: &Wgpu, step: SgdStep, tensors: &SgdTensors<WgpuBuffer>) -> Result<()> {
    let &SgdTensors { value, gradient, velocity } = tensors;
    let flat = |view| Operand::dense(view, &[value.numel()]);
    let operands = [flat(value)?, flat(gradient)?, flat(velocity.unwrap_or(value))?];
    let has_velocity = velocity.is_some();
    gpu.each_rows(&operands, |elements, parts| {
        let (lanes, [value, gradient, velocity]) = (lanes_for(&parts), &parts);
        (gpu.kernel(shader!("optimizer"), "sgd", lanes).constant("HAS_VELOCITY", has_velocity))
            .input("gradient", gradient)
            .output("value", value)
            .output("velocity", velocity)
            .uint("count", elements.len() / lanes)
            .uint("nesterov", step.nesterov.into())
            .float("gradient_scale", step.gradient_scale)
            .float("l2", step.l2)
            .float("momentum", step.momentum)
            .float("rate", step.rate)
            .run_threads(elements.len() / lanes)
    })
}

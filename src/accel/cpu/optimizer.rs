//! The optimizers' updates, each one pass over a parameter.

use super::math::simd;
use super::{Cpu, CpuBuffer, TASK_ELEMENTS};
use crate::Result;
use crate::accel::{AdamStep, AdamTensors, SgdStep, SgdTensors};

/// A running average that gets no more gradient decays into the subnormal range and stays there,
/// where every later step would be many times slower. It is 0 well before that.
#[inline(always)]
fn flushed(average: f32) -> f32 {
    if average.abs() < 1e-32 { 0.0 } else { average }
}

#[inline(always)]
fn adam_piece(step: AdamStep, gradient: &[f32], [value, mean, mean_square]: [&mut [f32]; 3]) {
    let moments = mean.iter_mut().zip(mean_square);
    for ((value, &gradient), (m, v)) in value.iter_mut().zip(gradient).zip(moments) {
        let g = value.mul_add(step.l2, gradient * step.gradient_scale);
        *m = flushed((g - *m).mul_add(step.one_minus_beta1, *m));
        *v = flushed((g * step.one_minus_beta2).mul_add(g, *v * step.beta2));
        let denominator = v.sqrt().mul_add(step.root_correction, step.eps);
        *value = (*m / denominator).mul_add(-step.step_size, *value * step.decay);
    }
}

pub(super) fn adam(cpu: &Cpu, step: AdamStep, tensors: &AdamTensors<CpuBuffer>) -> Result<()> {
    let (arch, len) = (cpu.arch, tensors.value.numel());
    let gradient = cpu.input(tensors.gradient, len)?;
    let mut value = cpu.output(tensors.value, len, true)?;
    let mut mean = cpu.output(tensors.mean, len, true)?;
    let mut mean_square = cpu.output(tensors.mean_square, len, true)?;
    let moments = mean.chunks_mut(TASK_ELEMENTS).zip(mean_square.chunks_mut(TASK_ELEMENTS));
    let tasks = value.chunks_mut(TASK_ELEMENTS).zip(gradient.chunks(TASK_ELEMENTS)).zip(moments);
    cpu.threads.each(tasks, |((value, gradient), (mean, mean_square))| {
        simd!(arch, adam_piece(step, gradient, [value, mean, mean_square]));
    });
    value.finish()?;
    mean.finish()?;
    mean_square.finish()
}

#[inline(always)]
fn sgd_piece(step: SgdStep, gradient: &[f32], value: &mut [f32], velocity: Option<&mut [f32]>) {
    let Some(velocity) = velocity else {
        for (value, &gradient) in value.iter_mut().zip(gradient) {
            let g = value.mul_add(step.l2, gradient * step.gradient_scale);
            *value = g.mul_add(-step.rate, *value);
        }
        return;
    };
    for ((value, &gradient), velocity) in value.iter_mut().zip(gradient).zip(velocity) {
        let g = value.mul_add(step.l2, gradient * step.gradient_scale);
        *velocity = flushed(velocity.mul_add(step.momentum, g));
        let direction = if step.nesterov { velocity.mul_add(step.momentum, g) } else { *velocity };
        *value = direction.mul_add(-step.rate, *value);
    }
}

pub(super) fn sgd(cpu: &Cpu, step: SgdStep, tensors: &SgdTensors<CpuBuffer>) -> Result<()> {
    let (arch, len) = (cpu.arch, tensors.value.numel());
    let gradient = cpu.input(tensors.gradient, len)?;
    let mut value = cpu.output(tensors.value, len, true)?;
    let mut velocity = tensors.velocity.map(|view| cpu.output(view, len, true)).transpose()?;
    let mut velocities = velocity.as_mut().map(|velocity| velocity.chunks_mut(TASK_ELEMENTS));
    let tasks = (value.chunks_mut(TASK_ELEMENTS).zip(gradient.chunks(TASK_ELEMENTS)))
        .map(|piece| (piece, velocities.as_mut().and_then(Iterator::next)));
    cpu.threads.each(tasks, |((value, gradient), velocity)| {
        simd!(arch, sgd_piece(step, gradient, value, velocity));
    });
    value.finish()?;
    velocity.map_or(Ok(()), |velocity| velocity.finish())
}

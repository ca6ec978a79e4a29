//! The optimizers' updates, each one pass over a parameter.

use super::floats::carve;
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
    let gradient = cpu.floats(tensors.gradient, len)?;
    let mut value = cpu.floats_mut(tensors.value, len)?;
    let mut mean = cpu.floats_mut(tensors.mean, len)?;
    let mut mean_square = cpu.floats_mut(tensors.mean_square, len)?;
    let [values, means, mean_squares] = [&mut value, &mut mean, &mut mean_square]
        .map(|operand| operand.floats_mut().chunks(TASK_ELEMENTS));
    let gradients = gradient.floats().chunks(TASK_ELEMENTS);
    let tasks = values.zip(gradients).zip(means.zip(mean_squares));
    cpu.each_with_scratch(4 * TASK_ELEMENTS, tasks, |scratch, ((value, gradient), (m, v))| {
        let [gradient_room, value_room, m_room, v_room] = carve(scratch, [TASK_ELEMENTS; 4]);
        let gradient = gradient.read(arch, gradient_room);
        let [mut value, mut m, mut v] = [(value, value_room), (m, m_room), (v, v_room)]
            .map(|(chunk, room)| chunk.open(arch, room, true));
        simd!(arch, adam_piece(step, gradient, [&mut value, &mut m, &mut v]));
    })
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
    let gradient = cpu.floats(tensors.gradient, len)?;
    let mut value = cpu.floats_mut(tensors.value, len)?;
    let mut velocity = tensors.velocity.map(|view| cpu.floats_mut(view, len)).transpose()?;
    let mut velocities =
        velocity.as_mut().map(|velocity| velocity.floats_mut().chunks(TASK_ELEMENTS));
    let gradients = gradient.floats().chunks(TASK_ELEMENTS);
    let tasks = (value.floats_mut().chunks(TASK_ELEMENTS).zip(gradients))
        .map(|piece| (piece, velocities.as_mut().and_then(Iterator::next)));
    cpu.each_with_scratch(3 * TASK_ELEMENTS, tasks, |scratch, ((value, gradient), velocity)| {
        let [gradient_room, value_room, velocity_room] = carve(scratch, [TASK_ELEMENTS; 3]);
        let gradient = gradient.read(arch, gradient_room);
        let mut value = value.open(arch, value_room, true);
        let mut velocity = velocity.map(|chunk| chunk.open(arch, velocity_room, true));
        simd!(arch, sgd_piece(step, gradient, &mut value, velocity.as_deref_mut()));
    })
}

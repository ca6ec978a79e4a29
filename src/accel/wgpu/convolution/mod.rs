//! Convolution, as matrix products with bounded chunks of patches.

mod chunks;
mod depthwise;

use chunks::each_chunk;

use super::operand::Operand;
use super::{Wgpu, WgpuBuffer, WgpuView};
use crate::Result;
use crate::accel::{Accelerator, Binary, Convolution, Geometry, Target};

fn dense(view: WgpuView) -> Result<Operand> {
    Operand::dense(view, view.shape)
}

/// A weight or its gradient, as `[groups, outputs, depth]`.
fn by_group(weight: WgpuView, geometry: Geometry) -> Result<Operand> {
    Operand::dense(weight, &[geometry.groups, geometry.outputs, geometry.inputs * geometry.taps()])
}

fn transposed(mut matrices: Operand) -> Operand {
    matrices.shape.swap(1, 2);
    matrices.strides.swap(1, 2);
    matrices
}

fn multiply(gpu: &Wgpu, [a, b, out]: [&Operand; 3], accumulate: bool) -> Result<()> {
    gpu.matmul(a.view(), b.view(), Target { view: out.view(), accumulate })
}

pub(super) fn forward(
    gpu: &Wgpu,
    options: Convolution,
    [x, weight, out]: [WgpuView; 3],
    bias: Option<WgpuView>,
) -> Result<()> {
    let geometry = options.geometry(x.shape, weight.shape)?.giving(out.shape)?;
    let bias = bias.map(|bias| Operand::dense(bias, &weight.shape[..1])).transpose()?;
    let (x, weight, out) = (dense(x)?, by_group(weight, geometry)?, dense(out)?);
    if depthwise::suits(gpu, geometry) {
        return depthwise::forward(gpu, geometry, [&x, &weight, &out], bias.as_ref());
    }
    let bias =
        bias.map(|bias| Operand { shape: out.shape.clone(), strides: [0, 1, 0, 0].into(), ..bias });
    each_chunk(gpu, geometry, |chunk| {
        chunk.unfold(&x)?;
        multiply(gpu, [&weight.narrow(0, &chunk.groups), &chunk.patches, &chunk.results], false)?;
        let (sums, out) = (chunk.result_images(), out.part(&chunk.result_region()));
        match bias.as_ref().map(|bias| bias.part(&chunk.result_region())) {
            Some(bias) => gpu.binary(Binary::Add, sums.view(), bias.view(), out.view()),
            None => gpu.copy(sums.view(), out.view()),
        }
    })
}

pub(super) fn input_gradient(
    gpu: &Wgpu,
    options: Convolution,
    [weight, dy]: [WgpuView; 2],
    Target { view: dx, accumulate }: Target<WgpuBuffer>,
) -> Result<()> {
    let geometry = options.geometry(dx.shape, weight.shape)?.giving(dy.shape)?;
    let (weight, dy, dx) = (by_group(weight, geometry)?, dense(dy)?, dense(dx)?);
    if depthwise::suits(gpu, geometry) {
        return depthwise::input_gradient(gpu, geometry, [&weight, &dy, &dx], accumulate);
    }
    sum_into(gpu, &dx, accumulate, |dx| {
        each_chunk(gpu, geometry, |chunk| {
            gpu.copy(dy.part(&chunk.result_region()).view(), chunk.result_images().view())?;
            let weight = transposed(weight.narrow(0, &chunk.groups));
            multiply(gpu, [&weight, &chunk.results, &chunk.patches], false)?;
            chunk.fold(dx)
        })
    })
}

pub(super) fn weight_gradient(
    gpu: &Wgpu,
    options: Convolution,
    [x, dy]: [WgpuView; 2],
    Target { view: dweight, accumulate }: Target<WgpuBuffer>,
) -> Result<()> {
    let geometry = options.geometry(x.shape, dweight.shape)?.giving(dy.shape)?;
    let (x, dy, dweight) = (dense(x)?, dense(dy)?, by_group(dweight, geometry)?);
    if depthwise::suits(gpu, geometry) {
        return depthwise::weight_gradient(gpu, geometry, [&x, &dy, &dweight], accumulate);
    }
    sum_into(gpu, &dweight, accumulate, |dweight| {
        each_chunk(gpu, geometry, |chunk| {
            chunk.unfold(&x)?;
            gpu.copy(dy.part(&chunk.result_region()).view(), chunk.result_images().view())?;
            let patches = transposed(chunk.patches.clone());
            multiply(gpu, [&chunk.results, &patches, &dweight.narrow(0, &chunk.groups)], true)
        })
    })
}

/// Lets `add` add to `out` many times, from zeros unless `accumulate`.
fn sum_into(
    gpu: &Wgpu,
    out: &Operand,
    accumulate: bool,
    add: impl FnOnce(&Operand) -> Result<()>,
) -> Result<()> {
    gpu.update_in_f32(out, accumulate, |out| {
        if !accumulate {
            gpu.fill(0.0, out.view())?;
        }
        add(out)
    })
}

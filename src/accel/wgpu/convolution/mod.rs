//! Convolution, as matrix products with bounded chunks of patches.

mod depthwise;
mod patches;

use super::operand::Operand;
use super::{Wgpu, WgpuBuffer, WgpuView};
use crate::Result;
use crate::accel::gpu::convolution::{self, by_group, dense};
use crate::accel::{Convolution, Target};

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
    convolution::forward(gpu, geometry, [&x, &weight, &out], bias)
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
    convolution::input_gradient(gpu, geometry, [&weight, &dy, &dx], accumulate)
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
    convolution::weight_gradient(gpu, geometry, [&x, &dy, &dweight], accumulate)
}

//! Convolution: as products with patches, unless it is depthwise or has no patches to gather.

use super::matmul::{Operand, factor_dtype, multiply};
use super::operand::{Argument, Array};
use super::runtime::{Grid, launch};
use super::sliding::{Axes, teams};
use super::{Cuda, CudaBuffer, CudaView};
use crate::Result;
use crate::accel::gpu::convolution::{self, Chunk, Patcher, by_group, dense, sum_images};
use crate::accel::gpu::frame::shape_of;
use crate::accel::gpu_scratch::CUDA_PATCH_VALUES;
use crate::accel::{Accelerator, Convolution, DType, Geometry, Target};

/// The kernels' `Steps`.
#[repr(C)]
struct Steps([usize; 3]);

impl Argument for Steps {}

/// What `unfold` and `fold` both take: the boxes, the steps, and the chunk's first plane of
/// `input`.
fn arguments(
    gpu: &Cuda,
    chunk: &Chunk<CudaBuffer>,
    input: &Operand,
) -> Result<(Axes, Steps, Array)> {
    let Chunk { frame, patches, .. } = chunk;
    let steps = Steps([frame.places[1].len(), input.strides[0], patches.strides[1]]);
    Ok((Axes::of(frame), steps, gpu.strided(input.part(&frame.places[..2]).view())?))
}

impl Patcher for Cuda {
    /// Tensor cores load 16 bytes at once.
    const ALIGNMENT: usize = 8;

    fn most_values(&self) -> usize {
        CUDA_PATCH_VALUES
    }

    fn factor_dtype(a: DType, b: DType) -> DType {
        factor_dtype(&[a, b])
    }

    fn multiply(&self, operands: [&Operand; 3], accumulate: bool) -> Result<()> {
        multiply(self, operands, accumulate)
    }

    fn unfold(&self, chunk: &Chunk<CudaBuffer>, x: &Operand) -> Result<()> {
        let (axes, steps, x) = arguments(self, chunk, x)?;
        let count: usize = shape_of(&chunk.frame.windows).iter().product();
        let patches = self.strided(chunk.patches.view())?;
        launch!(self, "convolution", "unfold", Grid::items(count), axes, steps, count, x, patches)
    }

    fn fold(&self, chunk: &Chunk<CudaBuffer>, dx: &Operand) -> Result<()> {
        let (axes, steps, dx) = arguments(self, chunk, dx)?;
        let count: usize = shape_of(&chunk.frame.places).iter().product();
        let (patches, grid) = (self.strided(chunk.patches.view())?.address, Grid::items(count));
        launch!(self, "convolution", "fold", grid, axes, steps, count, patches, dx.address)
    }
}

/// Whether each image is its own matrix of patches, and is wide enough for a product of its own.
fn is_pointwise(geometry: Geometry) -> bool {
    let mut axes = geometry.axes.iter();
    axes.all(|axis| (axis.kernel, axis.stride, axis.padding) == (1, 1, 0))
        && geometry.groups == 1
        && geometry.input_area() >= 16
}

/// Multiplies each image of `x`, as `[channels, area]`, by the one matrix of `weight`.
fn pointwise(
    gpu: &Cuda,
    mut weight: Operand,
    images: [&Operand; 2],
    accumulate: bool,
) -> Result<()> {
    let [x, out] =
        images.map(|image| image.reshaped(&[image.shape[0], image.shape[1], image.strides[1]]));
    (weight.shape[0], weight.strides[0]) = (x.shape[0], 0);
    multiply(gpu, [&weight, &x, &out], accumulate)
}

fn arrays(gpu: &Cuda, [a, b, c]: [&Operand; 3]) -> Result<[Array; 3]> {
    Ok([gpu.strided(a.view())?, gpu.strided(b.view())?, gpu.strided(c.view())?])
}

pub(super) fn forward(
    gpu: &Cuda,
    options: Convolution,
    [x, weight, out]: [CudaView; 3],
    bias: Option<CudaView>,
) -> Result<()> {
    let geometry = options.geometry(x.shape, weight.shape)?.giving(out.shape)?;
    let bias = bias.map(|bias| Operand::dense(bias, &weight.shape[..1])).transpose()?;
    let (x, weight, out) = (dense(x)?, by_group(weight, geometry)?, dense(out)?);
    if geometry.is_depthwise() {
        let (axes, channels, count) = (Axes::whole(geometry), geometry.groups, out.numel());
        let ([x, weight, out], grid) = (arrays(gpu, [&x, &weight, &out])?, Grid::items(count));
        let bias = bias.map_or(Ok(Array::NONE), |bias| gpu.strided(bias.view()))?;
        return launch!(
            gpu,
            "convolution",
            "depthwise",
            grid,
            axes,
            channels,
            count,
            x,
            weight,
            bias,
            out
        );
    }
    // The product adds to the bias, unless to copy that would round it.
    let stays_exact = |bias: &Operand| [bias.dtype, DType::F32].contains(&out.dtype);
    if is_pointwise(geometry) && bias.as_ref().is_none_or(stays_exact) {
        if let Some(bias) = &bias {
            let everywhere = CudaView { shape: &out.shape, strides: &[0, 1, 0, 0], ..bias.view() };
            gpu.copy(everywhere, out.view())?;
        }
        return pointwise(gpu, weight, [&x, &out], bias.is_some());
    }
    convolution::forward(gpu, geometry, [&x, &weight, &out], bias)
}

pub(super) fn input_gradient(
    gpu: &Cuda,
    options: Convolution,
    [weight, dy]: [CudaView; 2],
    Target { view: dx, accumulate }: Target<CudaBuffer>,
) -> Result<()> {
    let geometry = options.geometry(dx.shape, weight.shape)?.giving(dy.shape)?;
    let (weight, dy, dx) = (by_group(weight, geometry)?, dense(dy)?, dense(dx)?);
    if geometry.is_depthwise() {
        let (axes, channels, count) = (Axes::whole(geometry), geometry.groups, dx.numel());
        let [weight, dy, dx] = arrays(gpu, [&weight, &dy, &dx])?;
        let (name, grid) = ("depthwise_input_gradient", Grid::items(count));
        launch!(gpu, "convolution", name, grid, axes, channels, count, weight, dy, accumulate, dx)
    } else if is_pointwise(geometry) {
        pointwise(gpu, weight.swapped(1, 2), [&dy, &dx], accumulate)
    } else {
        convolution::input_gradient(gpu, geometry, [&weight, &dy, &dx], accumulate)
    }
}

pub(super) fn weight_gradient(
    gpu: &Cuda,
    options: Convolution,
    [x, dy]: [CudaView; 2],
    Target { view: dweight, accumulate }: Target<CudaBuffer>,
) -> Result<()> {
    let geometry = options.geometry(x.shape, dweight.shape)?.giving(dy.shape)?;
    let (x, dy, dweight) = (dense(x)?, dense(dy)?, by_group(dweight, geometry)?);
    if !geometry.is_depthwise() {
        return convolution::weight_gradient(gpu, geometry, [&x, &dy, &dweight], accumulate);
    }
    let sums = Operand::scratch(gpu, DType::F32, &[geometry.batch, dweight.numel()])?;
    let (axes, count) = (Axes::whole(geometry), sums.numel());
    let [x, dy, room] = arrays(gpu, [&x, &dy, &sums])?;
    let (name, grid) = ("depthwise_weight_gradient", teams(count, geometry.output_area()));
    launch!(gpu, "convolution", name, grid, axes, count, x, dy, room.address)?;
    sum_images(gpu, &sums, &dweight, accumulate)
}

//! Convolution with one channel in each group. A patch would be used once, so none is made.

use crate::Result;
use crate::accel::gpu::convolution::sum_images;
use crate::accel::gpu::frame::Frame;
use crate::accel::wgpu::Wgpu;
use crate::accel::wgpu::operand::Operand;
use crate::accel::wgpu::source::shader;
use crate::accel::{DType, Geometry};

/// What one thread, and what one team, loops over.
const MOST_TAPS: usize = 1024;
const MOST_AREA: usize = 1 << 20;

pub(super) fn suits(gpu: &Wgpu, geometry: Geometry) -> bool {
    let area = geometry.input_area().max(geometry.output_area());
    geometry.is_depthwise()
        && geometry.taps() <= MOST_TAPS
        && area <= MOST_AREA.min(gpu.window_bytes() / size_of::<f32>())
}

fn whole(geometry: Geometry) -> Frame {
    Frame::whole(geometry.axes, geometry.batch, geometry.groups)
}

pub(super) fn forward(
    gpu: &Wgpu,
    geometry: Geometry,
    [x, weight, out]: [&Operand; 3],
    bias: Option<&Operand>,
) -> Result<()> {
    let cut = |Frame { places, windows, .. }: &Frame| {
        let [weight, bias] = [weight, bias.unwrap_or(weight)].map(|all| all.narrow(0, &places[1]));
        [x.part(places), weight, bias, out.part(windows)]
    };
    whole(geometry).share_windows(gpu, cut, |frame, [x, weight, bias_part, out]| {
        (frame.kernel(gpu, shader!("convolution"), "depthwise", &out.shape))
            .input("x", &x)
            .with_strides()
            .input("weight", &weight)
            .input("bias", &bias_part)
            .output("out", &out)
            .with_strides()
            .uint("has_bias", bias.is_some().into())
            .run_threads(out.numel())
    })
}

pub(super) fn input_gradient(
    gpu: &Wgpu,
    geometry: Geometry,
    [weight, dy, dx]: [&Operand; 3],
    accumulate: bool,
) -> Result<()> {
    let cut = |Frame { places, windows, .. }: &Frame| {
        [weight.narrow(0, &places[1]), dy.part(windows), dx.part(places)]
    };
    whole(geometry).share_places(gpu, cut, |frame, [weight, dy, dx]| {
        (frame.kernel(gpu, shader!("convolution"), "depthwise_input_gradient", &dx.shape))
            .input("weight", &weight)
            .input("dy", &dy)
            .with_strides()
            .output("dx", &dx)
            .with_strides()
            .uint("accumulate", accumulate.into())
            .run_threads(dx.numel())
    })
}

pub(super) fn weight_gradient(
    gpu: &Wgpu,
    geometry: Geometry,
    [x, dy, dweight]: [&Operand; 3],
    accumulate: bool,
) -> Result<()> {
    let Geometry { batch, groups, axes: [down, across], .. } = geometry;
    let sums = gpu.scratch(DType::F32, &[batch, groups, down.kernel, across.kernel])?;
    gpu.each_window(
        [batch, groups],
        |planes| [x, dy, &sums].map(|all| all.part(planes)),
        |_, [x, dy, sums]| {
            let name = "depthwise_weight_gradient";
            (whole(geometry).kernel(gpu, shader!("convolution"), name, &sums.shape))
                .teams(geometry.output_area())?
                .input("x", &x)
                .with_strides()
                .input("dy", &dy)
                .with_strides()
                .output("sums", &sums)
                .with_strides()
                .run_teams(sums.numel())
        },
    )?;
    sum_images(gpu, &sums, dweight, accumulate)
}

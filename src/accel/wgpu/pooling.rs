//! Max and average pooling.

use super::operand::Operand;
use super::source::{Form, shader};
use super::{Wgpu, WgpuBuffer, WgpuView};
use crate::Result;
use crate::accel::gpu::frame::Frame;
use crate::accel::{Geometry, Pooler, Pooling, Target};
use crate::error::ensure;

/// A larger window takes a team instead of one thread.
const MOST_TAPS_ALONE: usize = 64;
/// The windows over one element. A thread's loops over more could pass a software driver's limit.
const MOST_OVERLAP: usize = 1 << 14;

fn winners(op: Pooler<WgpuBuffer>, geometry: Geometry) -> Result<Option<Operand>> {
    let (Pooler::Max { winners }, shape) = (op, geometry.output_shape()) else { return Ok(None) };
    Ok(Some(Operand::ids(winners, shape.iter().product())?.reshaped(&shape)))
}

pub(super) fn pool(
    gpu: &Wgpu,
    op: Pooler<WgpuBuffer>,
    options: Pooling,
    [x, out]: [WgpuView; 2],
) -> Result<()> {
    let geometry = options.geometry("pool", x.shape)?.giving(out.shape)?;
    let (x, out) = (Operand::dense(x, x.shape)?, Operand::dense(out, out.shape)?);
    let winners = winners(op, geometry)?;
    let name = if winners.is_some() { "max_pool" } else { "average_pool" };
    let taps = geometry.axes.iter().map(|axis| axis.kernel.min(axis.size)).product();
    Frame::whole(geometry.axes, geometry.batch, geometry.groups).share_windows(
        gpu,
        |Frame { places, windows, .. }| {
            [x.part(places), out.part(windows), winners.as_ref().unwrap_or(&out).part(windows)]
        },
        |frame, [x, out, winners_part]| {
            let mut kernel = (frame.kernel(gpu, shader!("pooling"), name, &out.shape))
                .teams(if taps > MOST_TAPS_ALONE { taps } else { 1 })?
                .input("x", &x)
                .with_strides()
                .output("out", &out)
                .with_strides()
                .uint("width", geometry.axes[1].size);
            if winners.is_some() {
                kernel = kernel.bind("winners", &winners_part, Form::Ids, true);
            }
            kernel.run_teams(out.numel())
        },
    )
}

pub(super) fn pool_backward(
    gpu: &Wgpu,
    op: Pooler<WgpuBuffer>,
    options: Pooling,
    dy: WgpuView,
    Target { view: dx, accumulate }: Target<WgpuBuffer>,
) -> Result<()> {
    let geometry = options.geometry("pool", dx.shape)?.giving(dy.shape)?;
    let overlaps = geometry.axes.map(|axis| axis.kernel.div_ceil(axis.stride).min(axis.windows));
    ensure!(
        overlaps[0] * overlaps[1] <= MOST_OVERLAP,
        "pool",
        "with {options}, {overlaps:?} windows overlap, and wgpu's limit is {MOST_OVERLAP} in all; \
         use a longer stride"
    );
    let (dy, dx) = (Operand::dense(dy, dy.shape)?, Operand::dense(dx, dx.shape)?);
    let winners = winners(op, geometry)?;
    let name = if winners.is_some() { "max_pool_backward" } else { "average_pool_backward" };
    Frame::whole(geometry.axes, geometry.batch, geometry.groups).share_places(
        gpu,
        |Frame { places, windows, .. }| {
            [dx.part(places), dy.part(windows), winners.as_ref().unwrap_or(&dy).part(windows)]
        },
        |frame, [dx, dy, winners_part]| {
            let mut kernel = (frame.kernel(gpu, shader!("pooling"), name, &dx.shape))
                .input("dy", &dy)
                .with_strides()
                .output("dx", &dx)
                .with_strides()
                .uint("width", geometry.axes[1].size)
                .uint("accumulate", accumulate.into());
            if winners.is_some() {
                kernel = kernel.bind("winners", &winners_part, Form::Ids, false);
            }
            kernel.run_threads(dx.numel())
        },
    )
}

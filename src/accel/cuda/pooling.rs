//! Max and average pooling.

use super::runtime::{Grid, launch};
use super::sliding::{Axes, teams};
use super::{Cuda, CudaBuffer, CudaView};
use crate::Result;
use crate::accel::{Pooler, Pooling, Target};

pub(super) fn pool(
    gpu: &Cuda,
    op: Pooler<CudaBuffer>,
    options: Pooling,
    [x, out]: [CudaView; 2],
) -> Result<()> {
    let geometry = options.geometry("pool", x.shape)?.giving(out.shape)?;
    let (axes, count) = (Axes::whole(geometry), out.numel());
    let (x, out) = (gpu.dense(x, x.numel())?, gpu.dense(out, count)?);
    let grid = teams(count, geometry.axes.iter().map(|axis| axis.kernel.min(axis.size)).product());
    match op {
        Pooler::Max { winners } => {
            launch!(gpu, "pooling", "max_pool", grid, axes, count, x, out, gpu.ids(winners, count)?)
        }
        Pooler::Average => launch!(gpu, "pooling", "average_pool", grid, axes, count, x, out),
    }
}

pub(super) fn pool_backward(
    gpu: &Cuda,
    op: Pooler<CudaBuffer>,
    options: Pooling,
    dy: CudaView,
    Target { view: dx, accumulate }: Target<CudaBuffer>,
) -> Result<()> {
    let geometry = options.geometry("pool", dx.shape)?.giving(dy.shape)?;
    let winners = match op {
        Pooler::Max { winners } => gpu.ids(winners, dy.numel())?,
        Pooler::Average => 0,
    };
    let (axes, count) = (Axes::whole(geometry), dx.numel());
    let (dy, dx, grid) = (gpu.dense(dy, dy.numel())?, gpu.dense(dx, count)?, Grid::items(count));
    launch!(gpu, "pooling", "pool_backward", grid, axes, count, winners, dy, accumulate, dx)
}

//! Softmax and cross-entropy.

use super::operand::lanes;
use super::runtime::{Grid, launch};
use super::{Cuda, CudaView};
use crate::Result;
use crate::accel::shapes::dims;

pub(super) fn softmax(gpu: &Cuda, log: bool, x: CudaView, out: CudaView) -> Result<()> {
    let [rows, width] = dims(x)?;
    let [x, out] = gpu.all_dense([x, out], rows * width)?;
    let lanes = lanes(width, &[x, out]);
    let grid = Grid::rows(rows, width / lanes);
    launch!(gpu, "softmax", "softmax", grid, x, out, rows, width, log, lanes as u32)
}

pub(super) fn softmax_backward(gpu: &Cuda, log: bool, views: [CudaView; 3]) -> Result<()> {
    let [rows, width] = dims(views[0])?;
    let arrays @ [y, dy, dx] = gpu.all_dense(views, rows * width)?;
    let lanes = lanes(width, &arrays);
    let grid = Grid::rows(rows, width / lanes);
    launch!(gpu, "softmax", "softmax_backward", grid, y, dy, dx, rows, width, log, lanes as u32)
}

pub(super) fn cross_entropy_statistics(
    gpu: &Cuda,
    [logits, targets, statistics]: [CudaView; 3],
    first_class: u32,
) -> Result<()> {
    let [rows, width] = dims(logits)?;
    let (logits, targets) = (gpu.dense(logits, rows * width)?, gpu.ids(targets, rows)?);
    let (out, lanes) = (gpu.dense(statistics, 3 * rows)?, lanes(width, &[logits]));
    let (name, grid) = ("cross_entropy_statistics", Grid::rows(rows, width / lanes));
    launch!(
        gpu,
        "softmax",
        name,
        grid,
        logits,
        targets,
        out,
        rows,
        width,
        first_class,
        lanes as u32
    )
}

pub(super) fn cross_entropy_gradient(
    gpu: &Cuda,
    [logits, targets, log_sum_exp, weights]: [CudaView; 4],
    first_class: u32,
) -> Result<()> {
    let [rows, width] = dims(logits)?;
    let (x, targets) = (gpu.dense(logits, rows * width)?, gpu.ids(targets, rows)?);
    let ([shifts, weights], lanes) =
        (gpu.all_dense([log_sum_exp, weights], rows)?, lanes(width, &[x]));
    let (name, packs) = ("cross_entropy_gradient", width / lanes);
    let (grid, lanes) = (Grid::items(rows * packs), lanes as u32);
    launch!(
        gpu,
        "softmax",
        name,
        grid,
        x,
        targets,
        shifts,
        weights,
        rows,
        packs,
        first_class,
        lanes
    )
}

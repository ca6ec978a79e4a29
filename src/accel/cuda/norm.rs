//! RMS norm and layer norm.

use super::operand::{Argument, Array, lanes};
use super::reduce::{cut_columns, reduce_array};
use super::runtime::{Grid, launch};
use super::{Cuda, CudaBuffer, CudaView};
use crate::Result;
use crate::accel::shapes::dims;
use crate::accel::{DType, Norm, Reduction, Target};

/// `Norm` of `norm.cu`.
#[repr(C)]
struct Rows {
    rows: usize,
    width: usize,
    eps: f32,
    centered: u32,
    lanes: u32,
}

impl Argument for Rows {}

impl Rows {
    fn new(Norm { centered, eps }: Norm, [rows, width]: [usize; 2], arrays: &[Array]) -> Self {
        Self { rows, width, eps, centered: centered.into(), lanes: lanes(width, arrays) as u32 }
    }

    fn packs(&self) -> usize {
        self.width / self.lanes as usize
    }

    fn grid(&self) -> Grid {
        Grid::rows(self.rows, self.packs())
    }
}

pub(super) fn norm(
    gpu: &Cuda,
    norm: Norm,
    [x, weight, out]: [CudaView; 3],
    bias: Option<CudaView>,
) -> Result<()> {
    let shape @ [rows, width] = dims(x)?;
    let ([x, out], weight) = (gpu.all_dense([x, out], rows * width)?, gpu.dense(weight, width)?);
    let bias = bias.map_or(Ok(Array::NONE), |bias| gpu.dense(bias, width))?;
    let norm = Rows::new(norm, shape, &[x, weight, bias, out]);
    launch!(gpu, "norm", "norm_forward", norm.grid(), norm, x, weight, bias, out)
}

pub(super) fn norm_backward(
    gpu: &Cuda,
    norm: Norm,
    [x, weight, dy, dweight]: [CudaView; 4],
    Target { view: dx, accumulate }: Target<CudaBuffer>,
) -> Result<()> {
    let shape @ [rows, width] = dims(x)?;
    let [x, dy, dx] = gpu.all_dense([x, dy, dx], rows * width)?;
    let [weight, dweight] = gpu.all_dense([weight, dweight], width)?;
    let norm = Rows::new(norm, shape, &[x, weight, dy, dx]);
    let held = gpu.scratch(DType::F32, 2 * rows)?;
    let moments = held.array.address;
    launch!(
        gpu,
        "norm",
        "norm_backward",
        norm.grid(),
        norm,
        x,
        weight,
        dy,
        dx,
        moments,
        accumulate
    )?;

    let [pieces, piece] = cut_columns(rows, norm.packs());
    let sums = gpu.scratch(DType::F32, pieces * width)?;
    let (name, grid) = ("norm_weight_gradient", Grid::items(pieces * norm.packs()));
    launch!(gpu, "norm", name, grid, norm, x, dy, moments, sums.array, pieces, piece)?;
    reduce_array(gpu, Reduction::Sum, sums.array, [1, pieces, width], dweight)
}

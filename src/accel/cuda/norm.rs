//! RMS norm and layer norm.

use super::norm_bf16;
use super::operand::{Argument, Array, lanes};
use super::reduce::{cut_columns, reduce_array};
use super::runtime::{Grid, launch};
use super::{Cuda, CudaBuffer, CudaView};
use crate::Result;
use crate::accel::shapes::dims;
use crate::accel::{Accelerator, Binary, DType, Norm, Reduction, Residual, Target};

/// `Norm` of `norm.cu` and `norm_bf16.cu`.
#[repr(C)]
pub(super) struct Rows {
    pub rows: usize,
    pub width: usize,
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
    if norm_bf16::takes(width, &[x, weight, bias, out]) {
        return norm_bf16::forward(gpu, norm, [x, Array::NONE, Array::NONE, weight, bias, out]);
    }
    launch!(gpu, "norm", "norm_forward", norm.grid(), norm, x, weight, bias, out)
}

pub(super) fn add_norm(
    gpu: &Cuda,
    norm: Norm,
    residual: Residual<CudaBuffer>,
    [weight, out]: [CudaView; 2],
    bias: Option<CudaView>,
) -> Result<()> {
    let (Residual { x, term, sum }, shape @ [rows, width]) = (residual, dims(out)?);
    let matrices = gpu.all_dense([x, term, sum, out], rows * width)?;
    let shift = bias.map_or(Ok(Array::NONE), |bias| gpu.dense(bias, width))?;
    let arrays =
        [matrices[0], matrices[1], matrices[2], gpu.dense(weight, width)?, shift, matrices[3]];
    if norm_bf16::takes(width, &arrays) {
        return norm_bf16::forward(gpu, Rows::new(norm, shape, &arrays), arrays);
    }
    gpu.binary(Binary::Add, x, term, sum)?;
    gpu.norm(norm, sum, weight, bias, out)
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
    if norm_bf16::takes(width, &[x, weight, dy, dx]) {
        return norm_bf16::backward(gpu, norm, [x, weight, dy, dx, dweight], accumulate);
    }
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

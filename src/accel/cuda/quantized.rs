//! Quantised weights: a kernel widens them in slabs, and cuBLAS multiplies those.

use super::matmul::{Operand, multiply};
use super::operand::Argument;
use super::runtime::{Grid, launch};
use super::{Cuda, CudaBuffer, CudaView};
use crate::Result;
use crate::accel::gpu::quantized::{BlockMatrix, QuantizedProduct, shader_id};
use crate::accel::gpu::slabs::SLAB_VALUES;
use crate::accel::{Blocks, RUN_LEN, Target};

/// `Blocks` of `quantized.cu`.
#[repr(C)]
struct BlocksArgument {
    first: u64,
    rows: usize,
    count: usize,
    pitch: usize,
    format: u32,
}

impl Argument for BlocksArgument {}

pub(super) fn dequantize(gpu: &Cuda, blocks: Blocks<CudaBuffer>, out: CudaView) -> Result<()> {
    let blocks = BlockMatrix::new(&blocks)?;
    widen(gpu, &blocks, &Operand::dense(out, &blocks.shape())?)
}

pub(super) fn quantized_matmul(
    gpu: &Cuda,
    transposed: bool,
    a: CudaView,
    weight: Blocks<CudaBuffer>,
    out: Target<CudaBuffer>,
) -> Result<()> {
    let Some(product) = QuantizedProduct::new(gpu, transposed, a, &weight, out)? else {
        return Ok(());
    };
    product.in_slabs(
        gpu,
        SLAB_VALUES,
        |blocks, out| widen(gpu, blocks, out),
        |operands, accumulate| multiply(gpu, operands, accumulate),
    )
}

fn widen(gpu: &Cuda, blocks: &BlockMatrix<CudaBuffer>, out: &Operand) -> Result<()> {
    let [rows, columns] = blocks.shape();
    let argument = BlocksArgument {
        first: gpu.strided(blocks.words.view())?.address,
        rows,
        count: columns / RUN_LEN,
        pitch: 2 * blocks.words.strides[0],
        format: shader_id(blocks.format) as u32,
    };
    // Two threads share a run.
    let (grid, out) =
        (Grid::items(2 * rows * argument.count), gpu.dense(out.view(), rows * columns)?);
    launch!(gpu, "quantized", "dequantize", grid, argument, out, out.is_aligned())
}

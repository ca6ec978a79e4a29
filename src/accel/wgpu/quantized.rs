//! Quantised weights. A thin product decodes them as it reads them, and so does one of
//! Q8_0 or Q4_0 on cooperative matrices. Others widen them in slabs.

use std::ops::Range;

use super::cooperative::product::multiply_blocks;
use super::kernel::Kernel;
use super::matmul::{FEW_ROWS, multiply_operands};
use super::memory::lock;
use super::operand::Operand;
use super::source::{Form, shader};
use super::{Wgpu, WgpuBuffer, WgpuView};
use crate::Result;
use crate::accel::gpu::quantized::{BlockMatrix, QuantizedProduct, shader_id};
use crate::accel::gpu::slabs::SLAB_VALUES;
use crate::accel::{Blocks, Target};

/// The values that a thread decodes at once.
const QUAD: usize = 4;
/// The deepest product in which a team reads a whole row of the weight.
const MOST_TEAM_DEPTH: usize = 1 << 16;

pub(super) fn dequantize(gpu: &Wgpu, blocks: Blocks<WgpuBuffer>, out: WgpuView) -> Result<()> {
    let blocks = BlockMatrix::new(&blocks)?;
    widen(gpu, &blocks, &Operand::dense(out, &blocks.shape())?)
}

pub(super) fn quantized_matmul(
    gpu: &Wgpu,
    transposed: bool,
    a: WgpuView,
    weight: Blocks<WgpuBuffer>,
    out: Target<WgpuBuffer>,
) -> Result<()> {
    let Some(product) = QuantizedProduct::new(gpu, transposed, a, &weight, out)? else {
        return Ok(());
    };
    let window_values = gpu.window_bytes() / size_of::<f32>();
    let (rows, depth) = (product.a.shape[1], product.a.shape[2]);
    let is_thin = rows <= FEW_ROWS && depth <= MOST_TEAM_DEPTH.min(window_values);
    if transposed && is_thin && product.a.is_vectorizable() {
        return multiply_by_teams(gpu, &product);
    }
    if multiply_blocks(gpu, &product)? {
        return Ok(());
    }
    product.in_slabs(
        gpu,
        SLAB_VALUES.min(window_values),
        |blocks, out| widen(gpu, blocks, out),
        |operands, accumulate| multiply_operands(gpu, operands, accumulate),
    )
}

/// A kernel that decodes `words`, a window of `blocks`.
fn decoder<'a>(
    gpu: &'a Wgpu,
    name: &'static str,
    blocks: &BlockMatrix<WgpuBuffer>,
    words: &'a Operand,
) -> Kernel<'a> {
    (gpu.kernel(shader!("quantized"), name, QUAD).constant("FORMAT", shader_id(blocks.format)))
        .bind("words", words, Form::Ids, false)
        .with_strides()
}

fn widen(gpu: &Wgpu, blocks: &BlockMatrix<WgpuBuffer>, out: &Operand) -> Result<()> {
    let ([rows, columns], pair_len) = (blocks.shape(), blocks.pair_len());
    let cut = |[rows, pairs]: &[Range<usize>; 2]| {
        let columns = pairs.start * pair_len..columns.min(pairs.end * pair_len);
        [blocks.part(rows, &columns).words, out.part(&[rows.clone(), columns])]
    };
    gpu.each_window([rows, columns.div_ceil(pair_len)], cut, |_, [words, out]| {
        let (name, form) = match out.is_vectorizable() {
            true => ("dequantize", Form::Vectors),
            false => ("dequantize_unaligned", Form::Scalars),
        };
        (decoder(gpu, name, blocks, &words).bind("out", &out, form, true).with_strides())
            .uint("rows", out.shape[0])
            .uint("quads", out.shape[1] / QUAD)
            .run_threads(out.numel() / QUAD)
    })
}

/// Generation is bound by reading the weight, and a slab would be several times its bytes.
fn multiply_by_teams(gpu: &Wgpu, product: &QuantizedProduct<WgpuBuffer>) -> Result<()> {
    let QuantizedProduct { a, weight, out, accumulate, .. } = product;
    let depth = weight.columns;
    let cut = |[rows, columns]: &[Range<usize>; 2]| {
        let out = out.narrow(1, rows).narrow(2, columns);
        [a.narrow(1, rows), weight.words.narrow(0, columns), out]
    };
    gpu.each_window([out.shape[1], out.shape[2]], cut, |[rows, columns], [a, words, out]| {
        (decoder(gpu, "quantized_columns", weight, &words).input("a", &a).with_strides())
            .bind("out", &out, Form::Scalars, true)
            .with_strides()
            .uint("rows", rows.len())
            .uint("columns", columns.len())
            .uint("quads", depth / QUAD)
            .uint("accumulate", (*accumulate).into())
            .teams(depth)?
            .run_teams(columns.len())?;
        lock(&gpu.memory.batch).add_work(&gpu.memory.driver, out.numel().saturating_mul(depth))
    })
}

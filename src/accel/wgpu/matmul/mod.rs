//! Matrix products: cuts one into dispatches, and picks a kernel for each.

pub(super) mod product;
pub(super) mod tiles;
pub(super) mod tuning;

use product::Product;
pub(super) use tuning::Tuner;

use super::memory::lock;
use super::operand::{Operand, lanes_for};
use super::reduce::reduce_operand;
use super::source::{Form, shader};
use super::{Wgpu, WgpuBuffer, WgpuView, cooperative};
use crate::Result;
use crate::accel::shapes::matmul_sizes;
use crate::accel::{Accelerator, Binary, DType, Reduction, Target};

/// The most rows that `matmul_columns` takes, and the least depth that keeps its teams busy.
pub(super) const FEW_ROWS: usize = 4;
const TEAM_DEPTH: usize = 64;
/// Up to this many multiplications, tiles gain nothing.
const TINY_WORK: usize = 1 << 18;
/// A product with at most this many results leaves a GPU idle, unless its depth is shared out.
const FEW_RESULTS: usize = 1 << 16;
const MOST_PARTIAL_SUMS: usize = 1 << 20;

pub(super) fn matmul(
    gpu: &Wgpu,
    a: WgpuView,
    b: WgpuView,
    Target { view: out, accumulate }: Target<WgpuBuffer>,
) -> Result<()> {
    let [batch, rows, depth, columns] = matmul_sizes(a, b)?;
    let out = Operand::dense(out, &[batch, rows, columns])?;
    if out.numel() == 0 || depth == 0 {
        return if accumulate { Ok(()) } else { gpu.fill(0.0, out.view()) };
    }
    multiply_operands(gpu, [&Operand::strided(a)?, &Operand::strided(b)?, &out], accumulate)
}

/// Like [`matmul`], for shapes that fit and are not empty. `out` may have gaps between its rows.
pub(super) fn multiply_operands(
    gpu: &Wgpu,
    [a, b, out]: [&Operand; 3],
    accumulate: bool,
) -> Result<()> {
    let product = Product::new(a.clone(), b, out.clone(), accumulate);
    match piece_of_depth(&product) {
        Some(piece) => multiply_in_pieces(gpu, &product, piece),
        None => multiply(gpu, product),
    }
}

fn suits_teams(product: &Product) -> bool {
    let [_, rows, _, depth] = product.shape();
    rows <= FEW_ROWS && depth >= TEAM_DEPTH && product.b.strides[2] == 1
}

/// The depth of each piece, if the product is better shared out by depth.
fn piece_of_depth(product: &Product) -> Option<usize> {
    let [batch, rows, columns, depth] = product.shape();
    let (results, least) = (rows * columns, if rows.min(columns) <= FEW_ROWS { 64 } else { 256 });
    let pieces = (depth / least).min(MOST_PARTIAL_SUMS / results);
    let is_idle = batch == 1 && results <= FEW_RESULTS && !suits_teams(product);
    // The pieces are added up by a reduction, whose result has no gaps.
    let can_reduce = product.out.view().is_contiguous();
    (is_idle && can_reduce && pieces >= 4 && results * depth > TINY_WORK)
        .then(|| depth.div_ceil(pieces).next_multiple_of(16))
}

/// Multiplies the pieces as a batch, and adds them up.
fn multiply_in_pieces(gpu: &Wgpu, product: &Product, piece: usize) -> Result<()> {
    let [_, rows, columns, depth] = product.shape();
    let (whole, pieces) = (depth / piece, depth.div_ceil(piece));
    let sums = gpu.scratch(DType::F32, &[pieces, rows, columns])?;
    for (piece_range, length) in [(0..whole, piece), (whole..pieces, depth % piece)] {
        let [a, b] = [&product.a, &product.b].map(|operand| {
            let mut batched = operand.narrow(2, &(0..length));
            batched.strides[0] = piece * operand.strides[2];
            batched.narrow(0, &piece_range)
        });
        multiply(gpu, Product { a, b, out: sums.narrow(0, &piece_range), accumulate: false })?;
    }
    let (sums, out) = (sums.reshaped(&[1, pieces, rows * columns]), &product.out);
    if !product.accumulate {
        return reduce_operand(gpu, Reduction::Sum, &sums, out);
    }
    let total = gpu.scratch(DType::F32, &out.shape)?;
    reduce_operand(gpu, Reduction::Sum, &sums, &total)?;
    gpu.binary(Binary::Add, out.view(), total.view(), out.view())
}

fn multiply(gpu: &Wgpu, product: Product) -> Result<()> {
    let parts = product.parts(gpu)?;
    let takes_passes = parts.iter().any(|part| part.shape()[3] < product.shape()[3]);
    if takes_passes && product.out.dtype != DType::F32 {
        return gpu.update_in_f32(&product.out, product.accumulate, |out| {
            multiply(gpu, Product { out: out.clone(), ..product.clone() })
        });
    }
    for part in parts {
        let work = part.work();
        dispatch(gpu, part)?;
        lock(&gpu.memory.batch).add_work(&gpu.memory.driver, work)?;
    }
    Ok(())
}

fn dispatch(gpu: &Wgpu, mut product: Product) -> Result<()> {
    let [_, rows, columns, _] = product.shape();
    if columns <= FEW_ROWS && rows > FEW_ROWS {
        product = product.transposed();
    }
    let [batch, rows, columns, depth] = product.shape();
    let kernel = |name, lanes| product.bind(gpu.kernel(shader!("matmul"), name, lanes), FORMS);
    const FORMS: [Form; 3] = [Form::Vectors, Form::Vectors, Form::Scalars];

    if suits_teams(&product) {
        let lanes = lanes_for([&product.a, &product.b]);
        return kernel("matmul_columns", lanes).teams(depth)?.run_teams(batch * columns);
    }
    if let Some(tile) = cooperative::product::tile_for(gpu, &product)? {
        return tile.multiply(gpu, &product, None);
    }
    // A tile would be mostly padding, or there would be too few.
    let is_tiny = rows == 1 || rows * columns < 16 || product.work() <= TINY_WORK;
    match gpu.tuner.forced {
        Some(tile) => tile.multiply(gpu, &product),
        None if is_tiny => {
            kernel("matmul_elements", 1).threads(64).run_threads(product.out.numel())
        }
        None => gpu.tuner.tile_for(gpu, &product)?.multiply(gpu, &product),
    }
}

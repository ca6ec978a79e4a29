//! Tries a cooperative tile against the plain kernel: first its results, and then its speed.

use super::tile::CooperativeTile;
use crate::Result;
use crate::accel::wgpu::Wgpu;
use crate::accel::wgpu::cooperative::offer::Factor;
use crate::accel::wgpu::cooperative::verdict;
use crate::accel::wgpu::matmul::product::{Product, transposed};
use crate::accel::wgpu::matmul::tiles::TILES;
use crate::accel::wgpu::operand::Operand;
use crate::accel::{Accelerator, DType};
use crate::random::Stream;

/// The rows, columns and depth: more than one tile and one panel, and a whole number of neither.
const CHECKED_SHAPE: [usize; 3] = [132, 140, 76];
/// Whether the depth is the inner dimension of `a` and of `b`: a layer's forward, and its gradients.
const CHECKED_ORDERS: [[bool; 2]; 3] = [[true, true], [true, false], [false, false]];
/// The lines take these magnitudes in turn. f16 holds neither the first nor the last.
const LINE_EXPONENTS: [i32; 3] = [-27, 0, 17];

/// The rows, columns and depth to time on a GPU, and on a software driver.
const TIMED_SHAPES: [[usize; 3]; 2] = [[2048, 2048, 1024], [512, 256, 256]];

/// A product whose sums are exact in f32, in any order.
pub(in crate::accel::wgpu::cooperative) fn exact_product(
    gpu: &Wgpu,
    factor: Factor,
    [rows, columns, depth]: [usize; 3],
    depth_is_inner: [bool; 2],
) -> Result<Product> {
    let a = eighths(gpu, factor.dtype(), [rows, depth], depth_is_inner[0])?;
    let b = eighths(gpu, factor.dtype(), [columns, depth], depth_is_inner[1])?;
    Ok(Product { a, b, out: gpu.scratch(DType::F32, &[1, rows, columns])?, accumulate: false })
}

/// `[1, lines, depth]`, holding multiples of an eighth of each line's magnitude.
fn eighths(
    gpu: &Wgpu,
    dtype: DType,
    [lines, depth]: [usize; 2],
    depth_is_inner: bool,
) -> Result<Operand> {
    let stream = Stream::new(0, lines as u64);
    let value = |index: usize| {
        let line = if depth_is_inner { index / depth } else { index % lines };
        let eighths = (16.0 * stream.uniform(index as u64)).floor() - 8.0;
        eighths * 2f32.powi(LINE_EXPONENTS[line % LINE_EXPONENTS.len()] - 3)
    };
    let shape = if depth_is_inner { [1, lines, depth] } else { [1, depth, lines] };
    let (wide, stored) = (gpu.scratch(DType::F32, &shape)?, gpu.scratch(dtype, &shape)?);
    let values = Vec::from_iter((0..lines * depth).map(value));
    gpu.write(&wide.buffer, 0, bytemuck::cast_slice(&values))?;
    gpu.copy(wide.view(), stored.view())?;
    Ok(if depth_is_inner { stored } else { transposed(&stored) })
}

/// How `tile` differs from the plain kernel, in words.
pub(super) fn first_difference(gpu: &Wgpu, tile: CooperativeTile) -> Result<Option<String>> {
    for order in CHECKED_ORDERS {
        let product = exact_product(gpu, tile.matrices.factor, CHECKED_SHAPE, order)?;
        let results = |multiply: &dyn Fn() -> Result<()>| -> Result<Vec<f32>> {
            let mut values = vec![0.0; product.out.numel()];
            gpu.fill(f32::NAN, product.out.view())?;
            multiply()?;
            gpu.read(&product.out.buffer, 0, bytemuck::cast_slice_mut(&mut values))?;
            Ok(values)
        };
        let expected = results(&|| TILES[0].multiply(gpu, &product))?;
        let found = results(&|| tile.multiply(gpu, &product, None))?;
        if let Some((found, expected)) = found.iter().zip(&expected).find(|(x, y)| x != y) {
            return Ok(Some(format!(
                "it gives {found:e} where the plain kernel gives {expected:e}"
            )));
        }
    }
    Ok(None)
}

/// The fastest of `tiles`, which take one type of factor, if it clearly beats the best plain tile.
pub(super) fn race(gpu: &Wgpu, tiles: &[CooperativeTile]) -> Result<Option<CooperativeTile>> {
    let shape = TIMED_SHAPES[usize::from(gpu.adapter.is_software())];
    let product = exact_product(gpu, tiles[0].matrices.factor, shape, CHECKED_ORDERS[0])?;
    let (plain, parts) = (gpu.tuner.tile_for(gpu, &product)?, product.parts(gpu)?);
    verdict::race(gpu, tiles, |rival| {
        parts.iter().try_for_each(|part| match rival {
            Some(tile) => tile.multiply(gpu, part, None),
            None => plain.multiply(gpu, part),
        })
    })
}

//! Tries a cooperative tile against the plain kernel: first its results, and then its speed.

use super::tile::CooperativeTile;
use crate::Result;
use crate::accel::gpu::attention_trial::values;
use crate::accel::wgpu::Wgpu;
use crate::accel::wgpu::cooperative::offer::Factor;
use crate::accel::wgpu::cooperative::verdict;
use crate::accel::wgpu::matmul::product::{Product, transposed};
use crate::accel::wgpu::matmul::tiles::TILES;
use crate::accel::wgpu::operand::Operand;
use crate::accel::{Accelerator, DType};
use crate::random::Stream;

/// Whether the depth is the inner dimension of `a` and of `b`, and whether the result is f32 whatever
/// the factors are: a layer's forward, its input's gradient and its weight's.
const FORMS: [([bool; 2], bool); 3] =
    [([true, true], false), ([true, false], false), ([false, false], true)];
/// The rows, columns and depth: more than one tile and one panel, and a whole number of neither.
const CHECKED_SHAPE: [usize; 3] = [132, 140, 76];
/// As with an odd vocabulary.
const UNALIGNED_SHAPE: [usize; 3] = [131, 133, 75];
/// The lines take these magnitudes in turn. f16 holds neither the first nor the last.
const LINE_EXPONENTS: [i32; 3] = [-27, 0, 17];

/// The rows, columns and depth to time on a GPU, and on a software driver.
const TIMED_SHAPES: [[usize; 3]; 2] = [[2048, 2048, 1024], [512, 256, 256]];

/// A product whose sums f32 holds exactly.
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

fn magnitude(line: usize) -> f32 {
    2f32.powi(LINE_EXPONENTS[line % LINE_EXPONENTS.len()])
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
        eighths * magnitude(line) / 8.0
    };
    let shape = if depth_is_inner { [1, lines, depth] } else { [1, depth, lines] };
    let (wide, stored) = (gpu.scratch(DType::F32, &shape)?, gpu.scratch(dtype, &shape)?);
    let values = Vec::from_iter((0..lines * depth).map(value));
    gpu.write(&wide.buffer, 0, bytemuck::cast_slice(&values))?;
    gpu.copy(wide.view(), stored.view())?;
    Ok(if depth_is_inner { stored } else { transposed(&stored) })
}

fn in_form(
    gpu: &Wgpu,
    factor: Factor,
    shape: [usize; 3],
    (depth_is_inner, is_f32): ([bool; 2], bool),
) -> Result<Product> {
    let product = exact_product(gpu, factor, shape, depth_is_inner)?;
    let dtype = if is_f32 { DType::F32 } else { factor.dtype() };
    Ok(Product { out: gpu.scratch(dtype, &product.out.shape)?, ..product })
}

/// How `tile` differs from the plain kernel, in words.
pub(super) fn first_difference(gpu: &Wgpu, tile: CooperativeTile) -> Result<Option<String>> {
    let aligned = FORMS.map(|form| (CHECKED_SHAPE, form));
    for (shape, form) in aligned.into_iter().chain([(UNALIGNED_SHAPE, FORMS[0])]) {
        let product = in_form(gpu, tile.matrices.factor, shape, form)?;
        let results = |multiply: &dyn Fn() -> Result<()>| {
            gpu.fill(f32::NAN, product.out.view())?;
            multiply()?;
            values(gpu, &product.out)
        };
        let expected = results(&|| TILES[0].multiply(gpu, &product))?;
        let found = results(&|| tile.multiply(gpu, &product, None))?;
        let agrees = |index: usize| {
            // AMD's matrix units round even exact sums. A wrong term is off by four times this.
            let slack = magnitude(index / shape[1]) * magnitude(index % shape[1]) / 256.0;
            let rounding =
                if product.out.dtype == DType::BF16 { expected[index].abs() / 128.0 } else { 0.0 };
            (found[index] - expected[index]).abs() <= slack + rounding
        };
        if let Some(index) = (0..found.len()).find(|&index| !agrees(index)) {
            let (found, expected) = (found[index], expected[index]);
            return Ok(Some(format!(
                "it gives {found:e} where the plain kernel gives {expected:e}"
            )));
        }
    }
    Ok(None)
}

/// The fastest of `tiles`, which take one type of factor, if it clearly beats the best plain tile.
pub(super) fn race(gpu: &Wgpu, tiles: &[CooperativeTile]) -> Result<Option<CooperativeTile>> {
    let (shape, mut parts) = (TIMED_SHAPES[usize::from(gpu.adapter.is_software())], Vec::new());
    for form in FORMS {
        parts.extend(in_form(gpu, tiles[0].matrices.factor, shape, form)?.parts(gpu)?);
    }
    let plain = gpu.tuner.tile_for(gpu, &parts[0])?;
    verdict::race(gpu, tiles, |rival| {
        parts.iter().try_for_each(|part| match rival {
            Some(tile) => tile.multiply(gpu, part, None),
            None => plain.multiply(gpu, part),
        })
    })
}

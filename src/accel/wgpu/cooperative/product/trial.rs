//! Tries a cooperative product against the plain kernel: first its results, and then its speed.

use half::f16;

use super::tile::CooperativeTile;
use super::variant::{Decoding, Variant};
use crate::Result;
use crate::accel::gpu::attention_trial::values;
use crate::accel::wgpu::Wgpu;
use crate::accel::wgpu::cooperative::verdict;
use crate::accel::wgpu::matmul::product::{Product, transposed};
use crate::accel::wgpu::matmul::tiles::{Reads, TILES};
use crate::accel::wgpu::operand::Operand;
use crate::accel::{Accelerator, DType};
use crate::random::Stream;

const QUAD: usize = 4;
/// The rows, columns and depth: more than one tile and one panel, and a whole number of neither.
const CHECKED_SHAPE: [usize; 3] = [131, 137, 75];
/// The lines take these magnitudes in turn. f16 holds neither the first nor the last.
const LINE_EXPONENTS: [i32; 3] = [-27, 0, 17];
/// The same for a quantised weight, whose scales must be in the range of f16.
const BLOCK_EXPONENTS: [i32; 3] = [-14, 0, 17];

/// The rows, columns and depth to time on a GPU, and on a software driver.
const TIMED_SHAPES: [[usize; 3]; 2] = [[2048, 2048, 1024], [512, 256, 256]];

/// A product whose sums f32 holds exactly.
pub(in crate::accel::wgpu::cooperative) struct Trial {
    /// Its operands are stored as one variant takes them.
    pub product: Product,
    /// `a` and `b` in contiguous f32, so that a few plain kernels serve to check all variants.
    wide_factors: [Operand; 2],
}

impl Trial {
    /// Of [`CHECKED_SHAPE`], rounded up where `variant` needs whole vectors or blocks.
    pub fn small(gpu: &Wgpu, variant: Variant) -> Result<Self> {
        let [a, b] = variant.reads;
        let b_unit = variant.decoding.map_or(QUAD, |decoding| decoding.format().block_len());
        let unit = |is_needed: bool, size: usize| if is_needed { size } else { 1 };
        let [rows, columns, depth] = CHECKED_SHAPE;
        let units_of_columns =
            [unit(variant.is_aligned, QUAD), unit(b == Reads::AcrossLines, b_unit)];
        let units_of_depth =
            [unit(a == Reads::AlongDepth, QUAD), unit(b == Reads::AlongDepth, b_unit)];
        let shape = [
            rows.next_multiple_of(unit(a == Reads::AcrossLines, QUAD)),
            units_of_columns.into_iter().fold(columns, usize::next_multiple_of),
            units_of_depth.into_iter().fold(depth, usize::next_multiple_of),
        ];
        Self::new(gpu, variant, shape)
    }

    fn new(gpu: &Wgpu, variant: Variant, [rows, columns, depth]: [usize; 3]) -> Result<Self> {
        let Variant { tile, dtypes, reads, decoding, out_dtype, is_aligned } = variant;
        let [a, wide_a] = eighths(gpu, dtypes[0], reads[0], [rows, depth])?;
        let [b, wide_b] = match decoding {
            Some(decoding) => blocks(gpu, decoding, [columns, depth])?,
            None => eighths(gpu, dtypes[1], reads[1], [columns, depth])?,
        };
        let out = matrix(gpu, out_dtype, [rows, columns], is_aligned)?;
        let product = Product { a, b, out, accumulate: false };
        debug_assert!(Variant::of(tile, &product, decoding) == variant, "no trial of {variant}");
        Ok(Self { product, wide_factors: [wide_a, wide_b] })
    }
}

fn magnitude(line: usize) -> f32 {
    2f32.powi(LINE_EXPONENTS[line % LINE_EXPONENTS.len()])
}

/// A block's neighbouring lines share a magnitude, since they may share a scale.
fn block_magnitude(decoding: Decoding, line: usize) -> f32 {
    2f32.powi(BLOCK_EXPONENTS[line / decoding.format().block_len() % BLOCK_EXPONENTS.len()])
}

/// `[1, rows, columns]`. Unless `is_aligned`, it starts in the middle of a vector.
fn matrix(
    gpu: &Wgpu,
    dtype: DType,
    [rows, columns]: [usize; 2],
    is_aligned: bool,
) -> Result<Operand> {
    let start = usize::from(!is_aligned);
    let end = start + rows * columns;
    Ok(gpu.scratch(dtype, &[end])?.narrow(0, &(start..end)).reshaped(&[1, rows, columns]))
}

/// `[1, lines, depth]` in f32, holding the `value` of each line and step.
fn wide_factor(
    gpu: &Wgpu,
    [lines, depth]: [usize; 2],
    value: impl Fn(usize, usize) -> f32,
) -> Result<Operand> {
    let wide = gpu.scratch(DType::F32, &[1, lines, depth])?;
    let values =
        Vec::from_iter((0..lines * depth).map(|index| value(index / depth, index % depth)));
    gpu.write(&wide.buffer, 0, bytemuck::cast_slice(&values))?;
    Ok(wide)
}

/// A factor of multiples of an eighth of each line's magnitude: as it is stored, and in f32.
fn eighths(
    gpu: &Wgpu,
    dtype: DType,
    reads: Reads,
    [lines, depth]: [usize; 2],
) -> Result<[Operand; 2]> {
    let stream = Stream::new(0, lines as u64);
    let wide = wide_factor(gpu, [lines, depth], |line, step| {
        let eighths = (16.0 * stream.uniform((line * depth + step) as u64)).floor() - 8.0;
        eighths * magnitude(line) / 8.0
    })?;
    if reads == Reads::AcrossLines {
        let stored = matrix(gpu, dtype, [depth, lines], true)?;
        gpu.copy(transposed(&wide).view(), stored.view())?;
        return Ok([transposed(&stored), wide]);
    }
    let stored = matrix(gpu, dtype, [lines, depth], reads == Reads::AlongDepth)?;
    gpu.copy(wide.view(), stored.view())?;
    Ok([stored, wide])
}

/// A quantised weight with random codes: its words, and its values in f32. Its scales are powers of
/// two, so f16 holds each value exactly.
fn blocks(gpu: &Wgpu, decoding: Decoding, [lines, depth]: [usize; 2]) -> Result<[Operand; 2]> {
    let (format, stream) = (decoding.format(), Stream::new(1, lines as u64));
    let [rows, columns] = if decoding.transposed { [lines, depth] } else { [depth, lines] };
    let largest_code = if decoding.has_nibbles { 8.0 } else { 128.0 };
    let row_bytes = format.row_words(columns) * size_of::<u32>();
    let random_byte = |index: usize| (256.0 * stream.uniform(index as u64)) as u8;
    let mut bytes = Vec::from_iter((0..rows * row_bytes).map(random_byte));
    let mut weight = vec![0.0; rows * columns];
    for (row, stored) in bytes.chunks_exact_mut(row_bytes).enumerate() {
        for (index, block) in stored.chunks_exact_mut(format.block_bytes()).enumerate() {
            let line = if decoding.transposed { row } else { index * format.block_len() };
            // Neighbouring blocks differ in scale, so that reading the wrong one shows.
            let share = if (row + index).is_multiple_of(2) { 1.0 } else { 0.5 };
            let scale = f16::from_f32(share * block_magnitude(decoding, line) / largest_code);
            block[..size_of::<f16>()].copy_from_slice(&scale.to_le_bytes());
        }
        format.dequantize(stored, &mut weight[row * columns..][..columns]);
    }
    let words = gpu.scratch(DType::U32, &[rows, format.row_words(columns)])?;
    gpu.write(&words.buffer, 0, &bytes)?;
    let wide = wide_factor(gpu, [lines, depth], |line, step| {
        weight[if decoding.transposed { line * depth + step } else { step * lines + line }]
    })?;
    Ok([words, wide])
}

/// How `variant` differs from the plain kernel, in words.
pub(super) fn first_difference(gpu: &Wgpu, variant: Variant) -> Result<Option<String>> {
    let Trial { product, wide_factors: [a, b] } = Trial::small(gpu, variant)?;
    let out = gpu.scratch(DType::F32, &product.out.shape)?;
    let plain = Product { a, b, out, accumulate: false };
    TILES[0].multiply(gpu, &plain)?;
    gpu.fill(f32::NAN, product.out.view())?;
    variant.tile.multiply(gpu, &product, variant.decoding)?;
    let (found, expected) = (values(gpu, &product.out)?, values(gpu, &plain.out)?);

    let [_, _, columns, _] = product.shape();
    let agrees = |index: usize| {
        let (row, column) = (index / columns, index % columns);
        let of_column = variant
            .decoding
            .map_or(magnitude(column), |decoding| block_magnitude(decoding, column));
        // AMD's matrix units round even exact sums. A wrong term of eighths is off by four times this.
        let slack = magnitude(row) * of_column / 256.0;
        let rounding =
            if variant.out_dtype == DType::BF16 { expected[index].abs() / 128.0 } else { 0.0 };
        (found[index] - expected[index]).abs() <= slack + rounding
    };
    Ok((0..found.len()).find(|&index| !agrees(index)).map(|index| {
        format!("it gives {:e} where the plain kernel gives {:e}", found[index], expected[index])
    }))
}

/// The fastest of `tiles`, which take one type of factor, if it clearly beats the best plain tile.
pub(super) fn race(gpu: &Wgpu, tiles: &[CooperativeTile]) -> Result<Option<CooperativeTile>> {
    let (shape, mut parts) = (TIMED_SHAPES[usize::from(gpu.adapter.is_software())], Vec::new());
    for variant in Variant::of_layer(tiles[0]) {
        parts.extend(Trial::new(gpu, variant, shape)?.product.parts(gpu)?);
    }
    let plain = gpu.tuner.tile_for(gpu, &parts[0])?;
    verdict::race(gpu, tiles, verdict::LEAST_GAIN, |rival| {
        parts.iter().try_for_each(|part| match rival {
            Some(tile) => tile.multiply(gpu, part, None),
            None => plain.multiply(gpu, part),
        })
    })
}

//! Matrix products, of f32, bf16 and quantised factors. Factors are converted only as they are
//! packed, so none is ever copied whole.

mod blocked;
mod factor;
mod instruction;
mod matrix;
mod pack;
mod prefetch;
mod stage;
pub(super) mod thin;
mod tile;
#[cfg(target_arch = "x86_64")]
mod transpose;

pub(super) use blocked::SCRATCH_LEN;
use factor::BlockRows;
pub(super) use factor::{Factor, Product};
pub(super) use matrix::{Matrix, MatrixMut, pieces};
pub(super) use pack::Panels;
pub(super) use prefetch::prefetch;
pub(super) use stage::staged_len;
pub(super) use tile::{TILE_ROWS, Tiles};

use super::floats::FloatsMut;
use super::operands::claim;
use super::rows::Rows;
use super::{Cpu, CpuBuffer, CpuView};
use crate::Result;
use crate::accel::shapes::{matmul_sizes, quantized_matmul_sizes};
use crate::accel::{Blocks, DType, Target};

/// In words.
pub(super) const MOST_DEPTH: usize = 384;
/// Below this many multiplications, waking another thread costs more than it saves.
pub(super) const TASK_WORK: usize = 1 << 18;

/// The words in a packed block of the right operand. One that spills from the second-level cache
/// costs less than packing the left operand more often does.
pub(super) const BLOCK_LEN: usize = MOST_DEPTH * 384;

/// The values in about half a second-level cache.
pub(super) fn cached_len(tiles: Tiles) -> usize {
    if tiles.lanes >= 16 { BLOCK_LEN } else { BLOCK_LEN / 2 }
}

/// The size of the fewest equal pieces of `len` that are multiples of `unit` and at most `most`.
pub(super) fn even_size(len: usize, most: usize, unit: usize) -> usize {
    len.div_ceil(len.div_ceil(most / unit * unit)).next_multiple_of(unit)
}

/// The block size that gives each of `tasks` threads one block, and the least to read and pack.
fn task_block(tiles: Tiles, [rows, columns]: [usize; 2], tasks: usize) -> [usize; 2] {
    let grids = (1..=tasks).map(|across| {
        let block_rows = rows.div_ceil(tasks / across).next_multiple_of(TILE_ROWS);
        [block_rows, columns.div_ceil(across).next_multiple_of(tiles.width)]
    });
    // Packing a column of `b` takes about as long as multiplying it by 32 rows, and reading a row
    // of `a` as long as multiplying it by 16 columns.
    let time = |&[block_rows, block_columns]: &[usize; 2]| {
        (block_rows.min(rows) + 32) * (block_columns.min(columns) + 16)
    };
    grids.min_by_key(time).unwrap_or([rows, columns])
}

/// Writes or adds a batch of products of `sizes`: rows, depth and columns.
fn multiply_batch<'a>(
    cpu: &Cpu,
    tiles: Tiles,
    [rows, depth, columns]: [usize; 3],
    factors: impl Fn(usize) -> [Factor<'a>; 2],
    (out, accumulate): (FloatsMut, bool),
) -> Result<()> {
    if out.len() == 0 || depth == 0 {
        if !accumulate {
            out.fill_with_zeros();
        }
        return Ok(());
    }
    let batch = out.len() / (rows * columns);
    let worth = (rows.max(8) * columns * depth).div_ceil(TASK_WORK);
    let block = task_block(tiles, [rows, columns], cpu.threads.count().div_ceil(batch).min(worth));
    let grid = [(rows, block[0]), (columns, block[1])]
        .map(|(len, size)| Vec::from_iter(pieces(len, size)));
    let mut tasks = Vec::new();
    for (index, out) in out.chunks(rows * columns).enumerate() {
        let [a, b] = factors(index);
        for ([row, column], c) in Product::new(out, [rows, columns]).into_grid(&grid[0], &grid[1]) {
            let [rows, columns] = c.shape();
            tasks.push(([a.rows(row..row + rows), b.columns(column..column + columns)], c));
        }
    }
    let f32_tiles = cpu.tiles;
    cpu.each_with_scratch(SCRATCH_LEN, tasks.into_iter(), |scratch, (factors, c)| {
        if rows <= thin::MOST_ROWS {
            thin::multiply_factors(f32_tiles, factors, c, accumulate, scratch);
        } else {
            blocked::multiply(tiles, factors, c, accumulate, scratch);
        }
    })
}

pub(super) fn matmul(cpu: &Cpu, a: CpuView, b: CpuView, out: Target<CpuBuffer>) -> Result<()> {
    let [batch, rows, depth, columns] = matmul_sizes(a, b)?;
    let tiles = cpu.tiles_for(a.dtype == DType::BF16 && b.dtype == DType::BF16);
    let (left, right) = (cpu.strided_floats(a)?, cpu.strided_floats(b)?);
    let factors = |index: usize| {
        [(&left, a, [rows, depth]), (&right, b, [depth, columns])].map(|(values, view, shape)| {
            let strides = [view.strides[1], view.strides[2]];
            Factor::new(values.floats(), index * view.strides[0], shape, strides)
        })
    };
    let mut result = cpu.floats_mut(out.view, batch * rows * columns)?;
    multiply_batch(
        cpu,
        tiles,
        [rows, depth, columns],
        factors,
        (result.floats_mut(), out.accumulate),
    )
}

pub(super) fn quantized_matmul(
    cpu: &Cpu,
    transposed: bool,
    (a, weight): (CpuView, Blocks<CpuBuffer>),
    out: Target<CpuBuffer>,
) -> Result<()> {
    let sizes @ [rows, depth, columns] = quantized_matmul_sizes(transposed, a, &weight, out.view)?;
    let (left, words) = (cpu.floats(a, rows * depth)?, claim(weight.words, false)?);
    let left = Factor::new(left.floats(), 0, [rows, depth], [depth, 1]);
    let blocks =
        BlockRows { bytes: words.elements(), format: weight.format, columns: weight.columns };
    let right = Factor::of_blocks(blocks, weight.words.shape[0]);
    let factors = |_| [left, if transposed { right.transposed() } else { right }];
    let mut result = cpu.floats_mut(out.view, rows * columns)?;
    let tiles = cpu.tiles_for(left.is_bf16());
    multiply_batch(cpu, tiles, sizes, factors, (result.floats_mut(), out.accumulate))
}

pub(super) fn dequantize(cpu: &Cpu, blocks: Blocks<CpuBuffer>, out: CpuView) -> Result<()> {
    let (arch, [rows, columns]) = (cpu.arch, blocks.shape()?);
    let (words, mut out) = (claim(blocks.words, false)?, cpu.floats_mut(out, rows * columns)?);
    let blocks = BlockRows { bytes: words.elements(), format: blocks.format, columns };
    Rows::new([], out.floats_mut(), columns)
        .each(cpu, |row, [], out| blocks.read(arch, row * columns, out))
}

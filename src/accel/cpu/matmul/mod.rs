//! Matrix products.
//!
//! A block of the right operand is packed to stay in the caches, and the left operand
//! passes over it six rows at a time. Each sum is split by the depth alone, so the result does not
//! depend on the count of threads.

mod matrix;
mod pack;
pub(super) mod thin;
mod tile;

pub(super) use matrix::{Matrix, MatrixMut, pieces};
pub(super) use tile::{TILE_ROWS, Tiles, prefetch};

use super::{Cpu, CpuBuffer, CpuView};
use crate::Result;
use crate::accel::Target;
use crate::accel::shapes::matmul_sizes;

pub(super) const MOST_DEPTH: usize = 384;
/// The rows of the left operand that are packed at once, when it needs packing.
const LEFT_ROWS: usize = 16 * TILE_ROWS;
/// Below this many multiplications, waking another thread costs more than it saves.
pub(super) const TASK_WORK: usize = 1 << 18;

/// The values in a packed block of the right operand. One that spills from the second-level cache
/// costs less than packing the left operand more often does.
pub(super) const BLOCK_LEN: usize = MOST_DEPTH * 384;
/// The values that a thread needs for packing.
pub(super) const SCRATCH_LEN: usize = BLOCK_LEN + pack::left_len([LEFT_ROWS, MOST_DEPTH]);

/// The values in about half a second-level cache.
pub(super) fn cached_len(tiles: Tiles) -> usize {
    if tiles.lanes >= 16 { BLOCK_LEN } else { BLOCK_LEN / 2 }
}

/// The size of the fewest equal pieces of `len` that are multiples of `unit` and at most `most`.
pub(super) fn even_size(len: usize, most: usize, unit: usize) -> usize {
    len.div_ceil(len.div_ceil(most / unit * unit)).next_multiple_of(unit)
}

/// `c = a·b` or `c += a·b` on one thread.
fn multiply(tiles: Tiles, a: Matrix, b: Matrix, mut c: MatrixMut, add: bool, scratch: &mut [f32]) {
    let ([rows, depth], [_, columns]) = (a.shape(), b.shape());
    let block_depth = even_size(depth, MOST_DEPTH, 8);
    let block_columns = even_size(columns, BLOCK_LEN / block_depth, tiles.width);
    let (right_room, left_room) = scratch.split_at_mut(BLOCK_LEN);
    for own_columns in pieces(columns, block_columns) {
        for steps in pieces(depth, block_depth) {
            let panels = tiles.pack(b.rows(steps.clone()).columns(own_columns.clone()), right_room);
            let add = add || steps.start > 0;
            for own_rows in pieces(rows, LEFT_ROWS) {
                let left = a.rows(own_rows.clone()).columns(steps.clone());
                let mut c = c.block(own_rows.clone(), own_columns.clone());
                if !left.has_contiguous_rows() {
                    tiles.pack_left(left, left_room);
                }
                for group in pieces(own_rows.len(), TILE_ROWS) {
                    let left = if left.has_contiguous_rows() {
                        left.rows(group.clone())
                    } else {
                        pack::left_group(left_room, group.start, [group.len(), steps.len()])
                    };
                    panels.multiply(left, c.rows(group), add);
                }
            }
        }
    }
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

pub(super) fn matmul(cpu: &Cpu, a: CpuView, b: CpuView, out: Target<CpuBuffer>) -> Result<()> {
    let [batch, rows, depth, columns] = matmul_sizes(a, b)?;
    let accumulate = out.accumulate;
    let mut out = cpu.output(out.view, batch * rows * columns, accumulate)?;
    if out.is_empty() || depth == 0 {
        if !accumulate {
            out.fill(0.0);
        }
        return out.finish();
    }
    let (a, [a_step, a_strides @ ..]) = cpu.strided_input::<3>(a)?;
    let (b, [b_step, b_strides @ ..]) = cpu.strided_input::<3>(b)?;

    let tiles = cpu.tiles;
    let worth = (rows.max(8) * columns * depth).div_ceil(TASK_WORK);
    let block = task_block(tiles, [rows, columns], cpu.threads.count().div_ceil(batch).min(worth));
    let mut tasks = Vec::new();
    for (index, out) in out.chunks_exact_mut(rows * columns).enumerate() {
        let a = Matrix::new(&a[index * a_step..], [rows, depth], a_strides);
        let b = Matrix::new(&b[index * b_step..], [depth, columns], b_strides);
        let thin = thin::suits(a, b);
        for ([row, column], c) in MatrixMut::new(out, [rows, columns], columns).into_blocks(block) {
            let [rows, columns] = c.shape();
            tasks.push((a.rows(row..row + rows), b.columns(column..column + columns), c, thin));
        }
    }
    cpu.each_with_scratch(SCRATCH_LEN, tasks.into_iter(), |scratch, (a, b, c, thin)| {
        if thin {
            thin::multiply(tiles.arch, a, b, c, accumulate);
        } else {
            multiply(tiles, a, b, c, accumulate, scratch);
        }
    })?;
    out.finish()
}

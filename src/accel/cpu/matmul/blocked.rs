//! One thread's part of a product.
//!
//! A block of the right operand is packed to stay in the caches, and the left operand passes over
//! it six rows at a time. Each sum is split by the depth alone, so the result does not depend on
//! the count of threads. A bf16 result is rounded once, when its sums are complete.

use std::ops::Range;

use super::factor::{Factor, Product};
use super::matrix::{Matrix, MatrixMut, pieces};
use super::pack;
use super::prefetch::Upcoming;
use super::stage::staged_len;
use super::tile::{Destination, Rounded, TILE_ROWS, Tiles};
use super::{BLOCK_LEN, MOST_DEPTH, even_size};
use crate::accel::cpu::floats::carve;
use crate::accel::cpu::math::LANES;

/// The rows of the left operand that are packed at once, when it needs packing.
pub(super) const LEFT_ROWS: usize = 16 * TILE_ROWS;
/// The f32 sums of a bf16 result that are held at once. The right operand is packed again for each
/// such band of rows.
const SUMS_LEN: usize = 11 * LEFT_ROWS * 384;

/// The packed right operand, the left one packed and staged, and the sums.
const ROOMS: [usize; 4] = [
    BLOCK_LEN,
    pack::left_len([LEFT_ROWS, MOST_DEPTH]),
    staged_len([TILE_ROWS, MOST_DEPTH]),
    SUMS_LEN,
];
/// The values that a thread needs.
pub(in crate::accel::cpu) const SCRATCH_LEN: usize = ROOMS[0] + ROOMS[1] + ROOMS[2] + ROOMS[3];

/// What one block of the depth does to the result.
#[derive(Clone, Copy)]
struct Pass {
    is_first: bool,
    is_last: bool,
    /// Whether the product is added to the result's present values.
    accumulates: bool,
}

/// `c = a·b` or `c += a·b`.
pub(super) fn multiply(
    tiles: Tiles,
    [a, b]: [Factor; 2],
    mut c: Product,
    accumulates: bool,
    scratch: &mut [f32],
) {
    let ([rows, depth], [_, columns]) = (a.shape(), b.shape());
    let [right_room, left_room, staging_room, sums] = carve(scratch, ROOMS);
    // A multiple of 32, so that no run of a quantised block is cut.
    let block_steps = even_size(tiles.steps(depth), MOST_DEPTH, 32);
    let block_depth = block_steps * tiles.values_in_a_word();
    let block_columns = even_size(columns, BLOCK_LEN / block_steps, tiles.width);
    let holds_sums = matches!(c, Product::Bf16(_)) && block_depth < depth;
    let most_rows = SUMS_LEN / block_columns.next_multiple_of(LANES);
    let band_rows = if holds_sums { even_size(rows, most_rows, TILE_ROWS) } else { rows };

    for column_range in pieces(columns, block_columns) {
        for band in pieces(rows, band_rows) {
            let (a, mut c) = (a.rows(band.clone()), c.block(band.clone(), column_range.clone()));
            for depth_range in pieces(depth, block_depth) {
                let pass = Pass {
                    is_first: depth_range.start == 0,
                    is_last: depth_range.end == depth,
                    accumulates,
                };
                let right = b.rows(depth_range.clone()).columns(column_range.clone());
                let panels = tiles.pack(right, right_room);
                each_group(
                    tiles,
                    a.columns(depth_range),
                    [left_room, staging_room],
                    |group, left, next| {
                        panels.multiply_into(left, pass.destination(&mut c, group, sums), next);
                    },
                );
            }
        }
    }
}

/// Gives `work` each tile's worth of rows of `a`, as words that a tile reads at full speed, and
/// where the next rows are.
fn each_group(
    tiles: Tiles,
    a: Factor,
    [packed_room, staging_room]: [&mut [f32]; 2],
    mut work: impl FnMut(Range<usize>, Matrix, Upcoming),
) {
    let ([rows, _], steps) = (a.shape(), tiles.steps(a.shape()[1]));
    if a.is_row_major() {
        for group in pieces(rows, TILE_ROWS) {
            let next = a.rows_in_memory().after(group.end);
            work(group.clone(), tiles.stage(a.rows(group), staging_room), next);
        }
        return;
    }
    for packed_rows in pieces(rows, LEFT_ROWS) {
        tiles.pack_left(a.rows(packed_rows.clone()), packed_room);
        for group in pieces(packed_rows.len(), TILE_ROWS) {
            let left = pack::left_group(packed_room, group.start, [group.len(), steps]);
            work(
                packed_rows.start + group.start..packed_rows.start + group.end,
                left,
                Upcoming::NOTHING,
            );
        }
    }
}

impl Pass {
    /// Where it puts `rows` of the product: in `c`, or in the `sums` that a later pass rounds to `c`.
    fn destination<'a>(
        self,
        c: &'a mut Product,
        rows: Range<usize>,
        sums: &'a mut [f32],
    ) -> Destination<'a> {
        let Self { is_first, is_last, accumulates } = self;
        let c = match c {
            Product::F32(c) => return Destination::new(c.rows(rows), accumulates || !is_first),
            Product::Bf16(c) => c.rows(rows.clone()),
        };
        let pitch = c.shape()[1].next_multiple_of(LANES);
        // With one pass, the sums stay in registers.
        let first = if is_first && is_last { 0 } else { rows.start * pitch };
        let sums = MatrixMut::new(&mut sums[first..], c.shape(), pitch);
        Destination {
            sums,
            adds_sums: !is_first,
            rounded: is_last.then_some(Rounded { c, accumulates }),
        }
    }
}

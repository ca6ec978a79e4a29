//! Products with very few rows. Their time goes into reading `b` once, so nothing is packed.

use pulp::{Arch, Simd, WithSimd};

use super::factor::{Factor, Product};
use super::matrix::{Matrix, MatrixMut, pieces};
use super::tile::Tiles;
use crate::accel::cpu::floats::{Floats, FloatsMut, carve};
use crate::accel::cpu::math::simd;

pub(in crate::accel::cpu) const MOST_ROWS: usize = 4;
/// Several rows of `b` are read side by side, to keep more cache misses in flight.
const STREAMS: usize = 8;

fn suits_dots(a: Matrix, b: Matrix) -> bool {
    a.strides()[1] == 1 && b.strides()[0] == 1
}

fn suits(a: Matrix, b: Matrix) -> bool {
    a.shape()[0] <= MOST_ROWS && (suits_dots(a, b) || b.has_contiguous_rows())
}

/// `c = a·b` or `c += a·b` for at most [`MOST_ROWS`], with `tiles` of f32.
pub(super) fn multiply_factors(
    tiles: Tiles,
    [a, b]: [Factor; 2],
    mut c: Product,
    accumulate: bool,
    scratch: &mut [f32],
) {
    let (arch, [rows, depth], [_, columns]) = (tiles.arch, a.shape(), b.shape());
    if let (Some(a), Some(b), Product::F32(c)) = (a.as_f32(), b.as_f32(), &mut c)
        && suits(a, b)
    {
        return multiply(arch, a, b, c.rows(0..rows), accumulate);
    }
    // `b` is converted in slabs of a few of its stored lines.
    const LINE: usize = 1024;
    let by_column = b.transposed();
    let [slab_depth, slab_columns] =
        if by_column.is_row_major() { [LINE, STREAMS] } else { [STREAMS, LINE] };
    let [left_room, right_room, sums] =
        carve(scratch, [MOST_ROWS * LINE, STREAMS * LINE, MOST_ROWS * LINE]);
    for band in pieces(columns, LINE) {
        let (by_column, mut c) = (by_column.rows(band.clone()), c.block(0..rows, band.clone()));
        let mut sums = MatrixMut::new(sums, [rows, band.len()], LINE);
        for row in (0..rows).filter(|_| accumulate) {
            FloatsMut::F32(sums.row(row)).assign(arch, c.row(row).as_floats());
        }
        for steps in pieces(depth, slab_depth) {
            for (row, room) in (0..rows).zip(left_room.chunks_exact_mut(LINE)) {
                a.columns(steps.clone()).read_row(arch, row, &mut room[..steps.len()]);
            }
            let left = Matrix::new(left_room, [rows, steps.len()], [LINE, 1]);
            for slab_range in pieces(band.len(), slab_columns) {
                let slab = by_column.rows(slab_range.clone()).columns(steps.clone());
                let right = tiles.stage_copy(slab, right_room).transposed();
                multiply(
                    arch,
                    left,
                    right,
                    sums.block(0..rows, slab_range),
                    accumulate || steps.start > 0,
                );
            }
        }
        for row in 0..rows {
            c.row(row).assign(arch, Floats::F32(sums.row(row)));
        }
    }
}

/// `c = a·b` or `c += a·b`, for operands that [`suits`] accepts.
pub(in crate::accel::cpu) fn multiply(
    arch: Arch,
    a: Matrix,
    b: Matrix,
    mut c: MatrixMut,
    accumulate: bool,
) {
    if !accumulate {
        (0..c.shape()[0]).for_each(|row| c.row(row).fill(0.0));
    }
    if suits_dots(a, b) {
        arch.dispatch(AddDots { a, columns: b.transposed(), c });
    } else {
        simd!(arch, add_scaled_rows(a, b, c));
    }
}

#[inline(always)]
fn add_scaled_rows(a: Matrix, b: Matrix, mut c: MatrixMut) {
    let [rows, depth] = a.shape();
    for steps in pieces(depth, STREAMS) {
        for row in 0..rows {
            let sums = c.row(row);
            if steps.len() < STREAMS {
                for step in steps.clone() {
                    let factor = a.at(row, step);
                    for (sum, &b) in sums.iter_mut().zip(b.row(step)) {
                        *sum = factor.mul_add(b, *sum);
                    }
                }
                continue;
            }
            let mut terms = [(0.0f32, &[][..]); STREAMS];
            for (term, step) in terms.iter_mut().zip(steps.clone()) {
                *term = (a.at(row, step), &b.row(step)[..sums.len()]);
            }
            for (column, sum) in sums.iter_mut().enumerate() {
                let mut total = *sum;
                for (factor, b) in terms {
                    total = factor.mul_add(b[column], total);
                }
                *sum = total;
            }
        }
    }
}

struct AddDots<'a> {
    a: Matrix<'a>,
    columns: Matrix<'a>,
    c: MatrixMut<'a>,
}

impl WithSimd for AddDots<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { a, columns, mut c } = self;
        for group in pieces(columns.shape()[0], STREAMS) {
            for row in 0..a.shape()[0] {
                let (left, left_rest) = S::as_simd_f32s(a.row(row));
                // A short last group repeats its final column, and drops the extra sums.
                let mut rights = [(left, left_rest); STREAMS];
                for (right, column) in rights.iter_mut().zip(group.start..) {
                    let (vectors, rest) = S::as_simd_f32s(columns.row(column.min(group.end - 1)));
                    *right = (&vectors[..left.len()], rest);
                }
                let mut sums = [simd.splat_f32s(0.0); STREAMS];
                for (index, &left) in left.iter().enumerate() {
                    for (sum, (right, _)) in sums.iter_mut().zip(&rights) {
                        *sum = simd.mul_add_e_f32s(left, right[index], *sum);
                    }
                }
                for ((out, sum), (_, rest)) in
                    c.row(row)[group.clone()].iter_mut().zip(sums).zip(rights)
                {
                    let rest: f32 = left_rest.iter().zip(rest).map(|(a, b)| a * b).sum();
                    *out += simd.reduce_sum_f32s(sum) + rest;
                }
            }
        }
    }
}

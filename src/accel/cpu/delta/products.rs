//! Products and scalings of the small, dense f32 matrices of one chunk.

use pulp::Arch;

use crate::accel::cpu::math::simd;
use crate::accel::cpu::matmul::{Matrix, MatrixMut, Tiles, pieces};

/// No instruction set has a wider tile.
const WIDEST_TILE: usize = 64;

/// The first `rows` × `columns` of `values`.
pub(super) fn matrix(values: &[f32], rows: usize, columns: usize) -> Matrix<'_> {
    Matrix::new(values, [rows, columns], [columns, 1])
}

pub(super) struct Multiplier<'a> {
    pub tiles: Tiles,
    /// For a right factor that tiles cannot read in place.
    pub room: &'a mut [f32],
}

impl Multiplier<'_> {
    /// The room for right factors with no side longer than `side`.
    pub fn room_len(side: usize) -> usize {
        side * side.next_multiple_of(WIDEST_TILE)
    }

    /// Writes `a·b` to the start of `out`.
    pub fn write(&mut self, out: &mut [f32], a: Matrix, b: Matrix) {
        self.multiply(out, a, b, false);
    }

    /// Adds `a·b` to the start of `out`.
    pub fn add(&mut self, out: &mut [f32], a: Matrix, b: Matrix) {
        self.multiply(out, a, b, true);
    }

    fn multiply(&mut self, out: &mut [f32], a: Matrix, b: Matrix, accumulate: bool) {
        let (tiles, rows, columns) = (self.tiles, a.shape()[0], b.shape()[1]);
        let mut out = MatrixMut::new(out, [rows, columns], columns);
        if !b.has_contiguous_rows() || !columns.is_multiple_of(tiles.lanes) {
            return tiles.pack(b, self.room).multiply(a, out, accumulate);
        }
        for panel in pieces(columns, tiles.width) {
            let values = &b.values()[panel.start..];
            tiles.multiply(a, values, b.strides()[0], out.block(0..rows, panel), accumulate);
        }
    }
}

#[inline(always)]
pub(super) fn scale(values: &mut [f32], factor: f32) {
    for value in values {
        *value *= factor;
    }
}

#[inline(always)]
pub(super) fn write_scaled(out: &mut [f32], values: &[f32], factor: f32) {
    for (out, value) in out.iter_mut().zip(values) {
        *out = value * factor;
    }
}

/// Multiplies a row of `width` values by each of `factors`.
pub(super) fn scale_rows(arch: Arch, rows: &mut [f32], width: usize, factors: &[f32]) {
    simd!(arch, {
        for (row, &factor) in rows.chunks_exact_mut(width).zip(factors) {
            scale(row, factor);
        }
    });
}

/// Like [`scale_rows`], to `out`.
pub(super) fn write_scaled_rows(
    arch: Arch,
    out: &mut [f32],
    rows: &[f32],
    width: usize,
    factors: &[f32],
) {
    simd!(arch, {
        for ((out, row), &factor) in
            out.chunks_exact_mut(width).zip(rows.chunks_exact(width)).zip(factors)
        {
            write_scaled(out, row, factor);
        }
    });
}

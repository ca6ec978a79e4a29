//! Copies blocks of the operands into the order in which tiles read them.

use super::factor::Factor;
use super::matrix::{Matrix, MatrixMut, pieces};
use super::prefetch::{Upcoming, prefetch};
use super::stage::ROWS_AHEAD;
use super::tile::{Destination, TILE_ROWS, Tiles};
use crate::accel::cpu::math::simd;

/// A factor that needs converting passes through the first-level cache in slabs of so many lines,
/// each of so many words.
const SLAB: [usize; 2] = [8, 512];

/// A right operand as panels one tile wide, each with its rows one after another.
#[derive(Clone, Copy)]
pub(in crate::accel::cpu) struct Panels<'a> {
    tiles: Tiles,
    values: &'a [f32],
    /// In words.
    depth: usize,
}

impl Panels<'_> {
    /// Without its first `rows`, which are whole words, and `columns`, which are whole panels.
    pub fn skipping(self, [rows, columns]: [usize; 2]) -> Self {
        let first = columns * self.depth + self.tiles.steps(rows) * self.tiles.width;
        Self { values: &self.values[first..], ..self }
    }

    /// `c = a·self` or `c += a·self`, using as many rows and columns of `self` as `a` and `c` need.
    pub fn multiply(&self, a: Matrix, c: MatrixMut, accumulate: bool) {
        self.multiply_into(a, Destination::new(c, accumulate), Upcoming::NOTHING);
    }

    /// Like [`multiply`](Self::multiply). It asks for the `next` rows of `a` meanwhile.
    pub(super) fn multiply_into(&self, a: Matrix, mut c: Destination, next: Upcoming) {
        let (width, columns) = (self.tiles.width, c.sums.shape()[1]);
        let whole = columns / width * width;
        for span in [0..whole, whole..columns].into_iter().filter(|span| !span.is_empty()) {
            let (panels, steps) =
                (&self.values[span.start * self.depth..], [width, width * self.depth]);
            let next = if span.start == 0 { next } else { Upcoming::NOTHING };
            self.tiles.multiply_across((a, next), panels, steps, c.columns(span));
        }
    }
}

impl Tiles {
    /// The words that the panels of a matrix of this shape take.
    pub fn panels_len(&self, [depth, columns]: [usize; 2]) -> usize {
        self.steps(depth) * columns.next_multiple_of(self.width)
    }

    /// Copies `b` into the start of `room`, padding its last panel with zeros.
    pub fn pack<'a, 'b>(&self, b: impl Into<Factor<'b>>, room: &'a mut [f32]) -> Panels<'a> {
        let by_column = b.into().transposed();
        let (width, [columns, depth]) = (self.width, by_column.shape());
        let (values, steps) = (&mut room[..self.panels_len([depth, columns])], self.steps(depth));
        if columns % width != 0 {
            values[columns / width * width * steps..].fill(0.0);
        }
        #[cfg(target_arch = "x86_64")]
        if super::transpose::pack_columns(self, by_column, values) {
            return Panels { tiles: *self, values, depth: steps };
        }
        self.each_slab(by_column, |[column, step], words| {
            let first = (column / width * steps + step) * width + column % width;
            let (words, panels) = (words.transposed(), &mut values[first..]);
            if words.has_contiguous_rows() {
                return simd!(self.arch, copy_rows(words, [width, steps], panels));
            }
            for panel_columns in pieces(words.shape()[1], width) {
                self.transpose(
                    words.columns(panel_columns.clone()),
                    &mut panels[panel_columns.start * steps..],
                );
            }
        });
        Panels { tiles: *self, values, depth: steps }
    }

    /// Gives `work` the words of a factor `[outer, depth]`, with the place of each slab's first.
    /// A slab starts at a panel's edge, or lies within one panel.
    fn each_slab(&self, factor: Factor, mut work: impl FnMut([usize; 2], Matrix)) {
        if let Some(words) = self.in_place(factor) {
            return work([0, 0], words);
        }
        let ([outer, depth], [lines, line_len]) = (factor.shape(), SLAB);
        let (slab_outer, slab_steps) = match factor.is_row_major() {
            true => (lines.min(self.width), line_len),
            false => (line_len, lines),
        };
        let mut room = CacheLines([0.0; SLAB[0] * SLAB[1]]);
        for slab_rows in pieces(outer, slab_outer) {
            for values in pieces(depth, slab_steps * self.values_in_a_word()) {
                let first = [slab_rows.start, self.steps(values.start)];
                work(
                    first,
                    self.stage(factor.rows(slab_rows.clone()).columns(values), &mut room.0),
                );
            }
        }
    }

    /// Fills one panel from a matrix whose rows are not contiguous.
    fn transpose(&self, b: Matrix, panel: &mut [f32]) {
        let [depth, columns] = b.shape();
        let [done_depth, done_columns] = self.transpose_blocks(b, panel);
        for column in 0..columns {
            let first = if column < done_columns { done_depth } else { 0 };
            for row in first..depth {
                panel[row * self.width + column] = b.at(row, column);
            }
        }
    }

    /// Does what it can of [`transpose`](Self::transpose) with vectors, and returns how much.
    #[cfg(target_arch = "x86_64")]
    fn transpose_blocks(&self, b: Matrix, panel: &mut [f32]) -> [usize; 2] {
        if b.strides()[0] != 1 || !is_x86_feature_detected!("avx") {
            return [0, 0];
        }
        let done = b.shape().map(|size| size / 8 * 8);
        assert!(done.contains(&0) || (done[0] - 1) * self.width + done[1] <= panel.len());
        let (from, to) = (b.values().as_ptr(), panel.as_mut_ptr());
        // SAFETY: AVX is present, and `done` is within both `b` and the panel.
        unsafe { avx::transpose(from, b.strides()[1], to, self.width, done) };
        done
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn transpose_blocks(&self, _: Matrix, _: &mut [f32]) -> [usize; 2] {
        [0, 0]
    }

    /// Copies a left operand into groups of [`TILE_ROWS`] rows, each stored column by column.
    ///
    /// `room` holds [`left_len`] values. [`left_group`] reads it.
    pub fn pack_left(&self, a: Factor, room: &mut [f32]) {
        assert!(!a.is_row_major() && a.shape()[0] <= SLAB[1], "each slab holds all rows");
        let pitch = left_pitch(self.steps(a.shape()[1]));
        self.each_slab(a, |[_, step], words| {
            self.pack_left_words(words, pitch, &mut room[step * TILE_ROWS..]);
        });
    }

    fn pack_left_words(&self, a: Matrix, pitch: usize, room: &mut [f32]) {
        let ([rows, depth], columns) = (a.shape(), a.transposed());
        // Each copy moves a whole vector; the next column's overwrites what is too much.
        let wide =
            if columns.has_contiguous_rows() { rows.saturating_sub(2) / TILE_ROWS } else { 0 };
        simd!(self.arch, {
            for column in (0..depth).filter(|_| wide > 0) {
                prefetch_row(columns, column + ROWS_AHEAD);
                let from = columns.row(column);
                for group in 0..wide {
                    let to = &mut room[group * pitch + column * TILE_ROWS..][..8];
                    to.copy_from_slice(&from[group * TILE_ROWS..][..8]);
                }
            }
        });
        for row in wide * TILE_ROWS..rows {
            let to = &mut room[row / TILE_ROWS * pitch + row % TILE_ROWS..];
            for column in 0..depth {
                to[column * TILE_ROWS] = a.at(row, column);
            }
        }
    }
}

#[repr(align(64))]
struct CacheLines<T>(T);

/// Leaves room for the last wide copy, and keeps groups from sharing cache sets.
const fn left_pitch(depth: usize) -> usize {
    depth * TILE_ROWS + 16
}

pub(super) const fn left_len([rows, depth]: [usize; 2]) -> usize {
    rows.div_ceil(TILE_ROWS) * left_pitch(depth)
}

/// The group of `shape[0]` rows that starts at `first_row` of a packed left operand.
pub(super) fn left_group(room: &[f32], first_row: usize, shape: [usize; 2]) -> Matrix<'_> {
    Matrix::new(&room[first_row / TILE_ROWS * left_pitch(shape[1])..], shape, [1, TILE_ROWS])
}

#[inline(always)]
fn prefetch_row(matrix: Matrix, row: usize) {
    let start = matrix.values().as_ptr().wrapping_add(row * matrix.strides()[0]);
    (0..matrix.shape()[1]).step_by(16).for_each(|column| prefetch(start.wrapping_add(column)));
}

#[inline(always)]
fn copy_rows(b: Matrix, [width, depth]: [usize; 2], panels: &mut [f32]) {
    for row in 0..b.shape()[0] {
        prefetch_row(b, row + ROWS_AHEAD);
        for (panel, from) in b.row(row).chunks(width).enumerate() {
            let to = &mut panels[(panel * depth + row) * width..][..from.len()];
            // A length known to the compiler gives vector moves instead of a call.
            match from.len() {
                64 => to[..64].copy_from_slice(&from[..64]),
                16 => to[..16].copy_from_slice(&from[..16]),
                _ => to.copy_from_slice(from),
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod avx {
    use std::arch::x86_64::{
        __m256, _mm256_loadu2_m128, _mm256_shuffle_ps, _mm256_storeu_ps, _mm256_unpackhi_ps,
        _mm256_unpacklo_ps,
    };

    /// Transposes the 4 × 4 block in each half of four vectors.
    #[inline]
    #[target_feature(enable = "avx")]
    fn transpose_halves([a, b, c, d]: [__m256; 4]) -> [__m256; 4] {
        let (ab_low, cd_low) = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
        let (ab_high, cd_high) = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
        [
            _mm256_shuffle_ps::<0x44>(ab_low, cd_low),
            _mm256_shuffle_ps::<0xee>(ab_low, cd_low),
            _mm256_shuffle_ps::<0x44>(ab_high, cd_high),
            _mm256_shuffle_ps::<0xee>(ab_high, cd_high),
        ]
    }

    /// `to[row·to_pitch + column] = from[column·from_pitch + row]`.
    ///
    /// # Safety
    /// All those elements must be valid, and `rows` and `columns` be multiples of 8.
    #[target_feature(enable = "avx")]
    pub unsafe fn transpose(
        from: *const f32,
        from_pitch: usize,
        to: *mut f32,
        to_pitch: usize,
        [rows, columns]: [usize; 2],
    ) {
        for column in (0..columns).step_by(8) {
            for row in (0..rows).step_by(4) {
                // SAFETY: the block of 4 rows and 8 columns is among the caller's elements.
                unsafe {
                    let at = |index: usize| from.wrapping_add((column + index) * from_pitch + row);
                    // The next 8 columns, at the pace at which these are read.
                    (0..2).for_each(|half| {
                        super::prefetch(at(8 + row % 16 / 2 + half).wrapping_sub(row % 16))
                    });
                    let pair = |index: usize| _mm256_loadu2_m128(at(index + 4), at(index));
                    let turned = transpose_halves([pair(0), pair(1), pair(2), pair(3)]);
                    for (index, vector) in turned.into_iter().enumerate() {
                        _mm256_storeu_ps(to.add((row + index) * to_pitch + column), vector);
                    }
                }
            }
        }
    }
}

//! Turns factors into the 32-bit words that a tile multiplies: an f32, or two bf16 values that are
//! neighbours along the depth. Everything after this moves words, and does not care which.

use super::factor::Factor;
use super::matrix::Matrix;
use super::tile::Tiles;
use crate::accel::cpu::floats::Floats;
use crate::accel::cpu::math::{LANES, simd};

/// How many rows before its use a row is asked for.
pub(super) const ROWS_AHEAD: usize = 8;

/// The most words that staging a factor of this shape takes.
pub(in crate::accel::cpu) const fn staged_len([outer, depth]: [usize; 2]) -> usize {
    outer.next_multiple_of(LANES) * depth.next_multiple_of(LANES)
}

impl Tiles {
    /// The words of a factor `[outer, depth]`, if memory holds them already.
    pub(super) fn in_place<'a>(&self, factor: Factor<'a>) -> Option<Matrix<'a>> {
        if self.multiplies_pairs() { factor.as_pairs() } else { factor.as_f32() }
    }

    /// The words of a factor `[outer, depth]`: in place, or in `room`, in the order of its storage.
    /// An odd depth's last pair ends in 0.
    pub fn stage<'a>(&self, factor: Factor<'a>, room: &'a mut [f32]) -> Matrix<'a> {
        self.in_place(factor).unwrap_or_else(|| self.stage_copy(factor, room))
    }

    /// [`stage`](Self::stage), always in `room`, where either its rows or its columns are contiguous.
    pub(super) fn stage_copy<'a>(&self, factor: Factor, room: &'a mut [f32]) -> Matrix<'a> {
        let [outer, depth] = factor.shape();
        let steps = self.steps(depth);
        if factor.is_row_major() {
            let pitch = steps.next_multiple_of(LANES);
            for row in 0..outer {
                factor.prefetch_row(row + ROWS_AHEAD);
                self.stage_along_depth(factor, row, &mut room[row * pitch..][..steps]);
            }
            return Matrix::new(room, [outer, steps], [pitch, 1]);
        }
        let (by_depth, pitch) = (factor.transposed(), outer.next_multiple_of(LANES));
        for step in 0..steps {
            self.stage_across_depth(by_depth, step, &mut room[step * pitch..][..outer]);
        }
        Matrix::new(room, [outer, steps], [1, pitch])
    }

    fn stage_along_depth(&self, factor: Factor, row: usize, words: &mut [f32]) {
        if !self.multiplies_pairs() {
            return factor.read_row(self.arch, row, words);
        }
        let (values, padding) = bytemuck::cast_slice_mut(words).split_at_mut(factor.shape()[1]);
        factor.read_rounded_row(self.arch, row, values);
        padding.fill(0);
    }

    /// `by_depth` is `[depth, outer]`.
    fn stage_across_depth(&self, by_depth: Factor, step: usize, words: &mut [f32]) {
        if !self.multiplies_pairs() {
            by_depth.prefetch_row(step + ROWS_AHEAD);
            return by_depth.read_row(self.arch, step, words);
        }
        let rows = [2 * step, 2 * step + 1];
        rows.iter().for_each(|row| by_depth.prefetch_row(row + 2 * ROWS_AHEAD));
        if rows[1] < by_depth.shape()[0]
            && let [Some(Floats::Bf16(low)), Some(Floats::Bf16(high))] =
                rows.map(|row| by_depth.stored_row(row))
        {
            return self.interleave([low, high], words);
        }
        const RUN: usize = 256;
        for (index, words) in words.chunks_mut(RUN).enumerate() {
            let part = by_depth.columns(index * RUN..index * RUN + words.len());
            let mut rounded = [[0; RUN]; 2];
            for (row, rounded) in rows.into_iter().zip(&mut rounded) {
                if row < part.shape()[0] {
                    part.read_rounded_row(self.arch, row, &mut rounded[..words.len()]);
                }
            }
            self.interleave([&rounded[0], &rounded[1]], words);
        }
    }

    fn interleave(&self, [low, high]: [&[u16]; 2], words: &mut [f32]) {
        simd!(self.arch, {
            for ((word, &low), &high) in words.iter_mut().zip(low).zip(high) {
                *word = f32::from_bits(u32::from(low) | u32::from(high) << 16);
            }
        });
    }
}

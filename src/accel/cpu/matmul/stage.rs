//! Turns factors into the 32-bit words that a tile multiplies: an f32, or two bf16 values that are
//! neighbours along the depth. Everything after this moves words, and does not care which.

use super::factor::{Factor, SHORT_RUN};
use super::matrix::Matrix;
use super::tile::Tiles;
use crate::accel::cpu::floats::{Floats, to_bf16, widen_inline};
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
        let ([outer, depth], is_row_major) = (factor.shape(), factor.is_row_major());
        let (shape, stored) = match is_row_major {
            true => ([outer, self.steps(depth)], factor),
            false => ([self.steps(depth), outer], factor.transposed()),
        };
        let pitch = shape[1].next_multiple_of(LANES);
        let lines =
            room[..shape[0] * pitch].chunks_exact_mut(pitch).map(|line| &mut line[..shape[1]]);
        match (self.multiplies_pairs(), is_row_major) {
            (false, _) => self.widen_rows(stored, lines),
            (true, true) => self.pair_within_rows(stored, lines),
            (true, false) => self.pair_across_rows(stored, lines),
        }
        let words = Matrix::new(room, shape, [pitch, 1]);
        if is_row_major { words } else { words.transposed() }
    }

    fn widen_rows<'a>(&self, factor: Factor, lines: impl Iterator<Item = &'a mut [f32]>) {
        let upcoming = factor.rows_in_memory().after(ROWS_AHEAD);
        simd!(self.arch, {
            for (row, line) in lines.enumerate() {
                upcoming.prefetch_row(row);
                match factor.stored_row(row) {
                    Some(Floats::Bf16(bits)) => widen_inline(bits, line),
                    _ => factor.read_row(self.arch, row, line),
                }
            }
        });
    }

    fn pair_within_rows<'a>(&self, factor: Factor, lines: impl Iterator<Item = &'a mut [f32]>) {
        let upcoming = factor.rows_in_memory().after(ROWS_AHEAD);
        for (row, line) in lines.enumerate() {
            upcoming.prefetch_row(row);
            let (values, padding) = bytemuck::cast_slice_mut(line).split_at_mut(factor.shape()[1]);
            factor.read_rounded_row(self.arch, row, values);
            padding.fill(0);
        }
    }

    /// Each line takes the next two rows.
    fn pair_across_rows<'a>(&self, factor: Factor, lines: impl Iterator<Item = &'a mut [f32]>) {
        let upcoming = factor.rows_in_memory().after(2 * ROWS_AHEAD);
        simd!(self.arch, {
            for (low, line) in (0..).step_by(2).zip(lines) {
                upcoming.prefetch_row(low);
                upcoming.prefetch_row(low + 1);
                let high =
                    if low + 1 < factor.shape()[0] { factor.stored_row(low + 1) } else { None };
                match (factor.stored_row(low), high) {
                    (Some(Floats::Bf16(low)), Some(Floats::Bf16(high))) => {
                        interleave(low, high, line, |bits| bits)
                    }
                    (Some(Floats::F32(low)), Some(Floats::F32(high))) => {
                        interleave(low, high, line, to_bf16)
                    }
                    _ => self.pair_any_rows(factor, low, line),
                }
            }
        });
    }

    /// For blocks, strided rows, and a last row that has no partner.
    fn pair_any_rows(&self, factor: Factor, low: usize, line: &mut [f32]) {
        for (index, words) in line.chunks_mut(SHORT_RUN).enumerate() {
            let part = factor.columns(index * SHORT_RUN..index * SHORT_RUN + words.len());
            let mut values = [[0.0; SHORT_RUN]; 2];
            for (row, values) in (low..factor.shape()[0]).zip(&mut values) {
                part.read_row(self.arch, row, &mut values[..words.len()]);
            }
            simd!(self.arch, interleave(&values[0], &values[1], words, to_bf16));
        }
    }
}

#[inline(always)]
fn interleave<T: Copy>(low: &[T], high: &[T], words: &mut [f32], bf16: impl Fn(T) -> u16) {
    for ((word, &low), &high) in words.iter_mut().zip(low).zip(high) {
        *word = f32::from_bits(u32::from(bf16(low)) | u32::from(bf16(high)) << 16);
    }
}

//! A block of queries' scores, and what is done to each row of them.

use std::ops::Range;

use super::problem::{Problem, Sample};
use crate::accel::DropoutMask;
use crate::accel::cpu::dropout::drop_in_row;
use crate::accel::cpu::math::{LANES, tanh};
use crate::accel::cpu::matmul::{Factor, Matrix, MatrixMut};

/// Consecutive queries of one head, and the keys that any of them sees, counted in their sample.
pub(super) struct Block<'a> {
    problem: &'a Problem<'a>,
    sample: &'a Sample,
    head: usize,
    pub queries: Range<usize>,
    /// They start at the edge of a packed panel.
    pub keys: Range<usize>,
}

impl<'a> Block<'a> {
    pub fn new(
        problem: &'a Problem,
        sample: &'a Sample,
        head: usize,
        queries: Range<usize>,
    ) -> Self {
        let mut block = Self { problem, sample, head, queries, keys: 0..0 };
        let [first, last] =
            [block.queries.start, block.queries.end - 1].map(|query| block.visible_keys(query));
        block.keys = first.start / problem.tiles.width * problem.tiles.width..last.end;
        block
    }

    #[inline(always)]
    fn visible_keys(&self, query: usize) -> Range<usize> {
        let sizes = [self.sample.queries.len(), self.sample.keys.len()];
        self.problem.options.visible_keys(query, sizes, self.problem.causal)
    }

    /// Its rows in `scores`.
    pub fn scores<'s>(&self, scores: &'s [f32]) -> Factor<'s> {
        let shape = [self.queries.len(), self.keys.len()];
        Matrix::new(scores, shape, [self.problem.score_pitch(), 1]).into()
    }

    /// Like [`scores`](Self::scores), rounded up to whole vectors, as the panels are.
    pub fn scores_mut<'s>(&self, scores: &'s mut [f32]) -> MatrixMut<'s> {
        let columns = self.keys.len().next_multiple_of(self.problem.tiles.lanes);
        MatrixMut::new(scores, [self.queries.len(), columns], self.problem.score_pitch())
    }

    /// The whole vectors of `query`'s `row` that hold the keys that it sees. The rest become 0.
    #[inline(always)]
    pub fn visible_part<'r>(&self, query: usize, row: &'r mut [f32]) -> &'r mut [f32] {
        let end = self.visible_keys(query).end - self.keys.start;
        let (seen, unseen) = row.split_at_mut(end.next_multiple_of(LANES));
        let rest = self.keys.len().saturating_sub(seen.len()).next_multiple_of(LANES);
        unseen[..rest].as_chunks_mut().0.fill([0.0; LANES]);
        seen
    }

    /// Overwrites the scores in a [visible part](Self::visible_part) that `query` does not see.
    #[inline(always)]
    pub fn hide(&self, query: usize, part: &mut [f32], hidden: f32) {
        let Range { start, end } = self.visible_keys(query);
        if start > self.keys.start {
            part[..start - self.keys.start].fill(hidden);
        }
        let last = part.len() - LANES;
        let seen_lanes = (end - self.keys.start - last) as u32;
        for (lane, score) in (0..LANES as u32).zip(&mut part[last..last + LANES]) {
            *score = if lane < seen_lanes { *score } else { hidden };
        }
    }

    /// Applies dropout, if there is any, to `query`'s row of numbers for each key.
    #[inline(always)]
    pub fn drop_in(&self, query: usize, row: &mut [f32]) {
        let Some(mask) = self.problem.dropout else { return };
        let head_rows = match self.problem.options.samples {
            Some(_) => mask.row_pitch as usize,
            None => self.problem.queries,
        };
        let first_column = mask.first_column.wrapping_add(self.keys.start as u32);
        let place = [self.sample.index, self.head * head_rows + query];
        drop_in_row(DropoutMask { first_column, ..mask }, place, row);
    }
}

/// Turns dot products into capped scores, which need no further scaling.
#[inline(always)]
pub(super) fn apply_soft_cap(row: &mut [f32], scale: f32, cap: f32) {
    let factor = scale / cap;
    for score in row {
        *score = cap * tanh(*score * factor);
    }
}

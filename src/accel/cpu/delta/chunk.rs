//! The steps on one chunk that forward and backward share.

use std::ops::Range;

use pulp::Arch;

use super::products::{Multiplier, matrix, scale, write_scaled, write_scaled_rows};
use super::{CHUNK, Task, aligned};
use crate::accel::DeltaHeads;
use crate::accel::cpu::floats::carve;
use crate::accel::cpu::math::{self, simd};
use crate::accel::cpu::matmul::Tiles;

/// A smaller decay changes no sum, but its products would be subnormal, which is slow.
const LEAST_DECAY: f32 = 1e-20;

#[inline(always)]
fn flushed(decay: f32) -> f32 {
    if decay < LEAST_DECAY { 0.0 } else { decay }
}

/// Those of a [`Chunk`]'s fields, in order.
pub(super) fn rooms(heads: DeltaHeads) -> [usize; 6] {
    let DeltaHeads { key_width, value_width, .. } = heads;
    aligned([
        Multiplier::room_len(key_width.max(value_width).max(2 * CHUNK)),
        2 * CHUNK * key_width,
        2 * CHUNK * CHUNK,
        CHUNK * CHUNK,
        CHUNK * CHUNK,
        CHUNK * value_width,
    ])
}

/// A chunk's keys and queries, and the gates of one of their value heads. Each matrix is dense.
pub(super) struct Chunk<'a> {
    pub arch: Arch,
    pub task: &'a Task<'a>,
    /// Counted from the sample's start.
    pub tokens: Range<usize>,
    /// The rows of `keys_queries` that are loaded: the keys, and perhaps the queries.
    pub rows: usize,
    pub multiplier: Multiplier<'a>,
    /// `[rows, key_width]`, normalised.
    pub keys_queries: &'a mut [f32],
    /// `[rows, len]`: the dot product of each of those with each key.
    pub dots: &'a mut [f32],
    /// `[len, len]`: what is left at the row's token of the update of the column's. It is 0 above
    /// the diagonal.
    pub decays: &'a mut [f32],
    /// `[len, len]`: the weight of each update in each output.
    pub scores: &'a mut [f32],
    /// `[len, value_width]`, for passing values.
    pub spare: &'a mut [f32],
    /// What each of `keys_queries` was multiplied by.
    pub norm_factors: [f32; 2 * CHUNK],
    pub beta: [f32; CHUNK],
    /// What is left at each token of the state from before the chunk.
    pub from_start: [f32; CHUNK],
    /// What is left at the chunk's end of each token's update.
    pub to_end: [f32; CHUNK],
}

/// Where [`Chunk::solve`] puts its results.
pub(super) struct Solution<'a> {
    /// `[len, len]`: the inverse of the triangular system.
    pub inverse: &'a mut [f32],
    /// `[len, value_width]`: each value, less what the earlier state holds for its key. If the
    /// queries are loaded, what it holds for those follows.
    pub errors: &'a mut [f32],
    /// `[len, value_width]`: what each token writes to the state, along its key.
    pub updates: &'a mut [f32],
}

impl<'a> Chunk<'a> {
    /// Also returns the rest of `scratch`.
    pub fn new(tiles: Tiles, task: &'a Task, scratch: &'a mut [f32]) -> (Self, &'a mut [f32]) {
        let lens = rooms(task.heads);
        let (own, rest) = scratch.split_at_mut(lens.iter().sum());
        let [room, keys_queries, dots, decays, scores, spare] = carve(own, lens);
        let chunk = Self {
            arch: tiles.arch,
            task,
            tokens: 0..0,
            rows: 0,
            multiplier: Multiplier { tiles, room },
            keys_queries,
            dots,
            decays,
            scores,
            spare,
            norm_factors: [0.0; 2 * CHUNK],
            beta: [0.0; CHUNK],
            from_start: [0.0; CHUNK],
            to_end: [0.0; CHUNK],
        };
        (chunk, rest)
    }

    /// Moves on to `tokens`, and loads their keys and perhaps their queries.
    pub fn load(&mut self, tokens: Range<usize>, with_queries: bool) {
        let (arch, task, len, width) =
            (self.arch, self.task, tokens.len(), self.task.heads.key_width);
        let keys = tokens.clone().map(|token| (task.key(token), 1.0));
        let query_scale = task.heads.query_scale();
        let queries = tokens.clone().map(|token| (task.query(token), query_scale));
        (self.tokens, self.rows) = (tokens, if with_queries { 2 * len } else { len });
        let rows = self.keys_queries.chunks_exact_mut(width).zip(&mut self.norm_factors);
        for ((row, factor), (stored, length)) in rows.take(self.rows).zip(keys.chain(queries)) {
            let x = stored.read(arch, self.multiplier.room);
            simd!(arch, {
                *factor = length / (math::dot(x, x) + DeltaHeads::NORM_EPS).sqrt();
                write_scaled(row, x, *factor);
            });
        }
        let loaded = matrix(self.keys_queries, self.rows, width);
        self.multiplier.write(self.dots, loaded, loaded.rows(0..len).transposed());
    }

    /// Loads the gates of the task's value head number `member`.
    ///
    /// Decays are products of factors of at most 1, so none overflows, and a strong one costs the
    /// later ones no precision, as it would in a difference of running sums.
    pub fn load_gates(&mut self, member: usize) {
        let (task, len) = (self.task, self.tokens.len());
        simd!(self.arch, {
            let (mut from_start, mut row) = (1.0, [0.0; CHUNK]);
            for (index, token) in self.tokens.clone().enumerate() {
                let gate = task.gate_index(token, member);
                let decay = flushed(math::exp(task.log_decay[gate]));
                from_start = flushed(from_start * decay);
                for (column, left) in row.iter_mut().enumerate() {
                    *left = if column == index { 1.0 } else { flushed(*left * decay) };
                }
                self.decays[index * len..][..CHUNK].copy_from_slice(&row);
                (self.from_start[index], self.beta[index]) = (from_start, task.beta[gate]);
            }
            self.to_end = row;
            let query_dots = &self.dots[len * len..self.rows * len];
            for ((score, dot), decay) in self.scores.iter_mut().zip(query_dots).zip(&*self.decays) {
                *score = dot * decay;
            }
        });
    }

    /// What is left at the chunk's end of the state from before it.
    pub fn whole_decay(&self) -> f32 {
        self.from_start[self.tokens.len() - 1]
    }

    /// Inverts the triangular system by forward substitution. The decays factor out of it.
    fn invert(&self, inverse: &mut [f32]) {
        let len = self.tokens.len();
        simd!(self.arch, {
            let mut undecayed = [[0.0f32; CHUNK]; CHUNK];
            for index in 0..len {
                let mut row = [0.0f32; CHUNK];
                for (earlier, &dot) in undecayed[..index].iter().zip(&self.dots[index * len..]) {
                    for column in 0..CHUNK {
                        row[column] = earlier[column].mul_add(dot, row[column]);
                    }
                }
                write_scaled(&mut undecayed[index], &row, -self.beta[index]);
                undecayed[index][index] = 1.0;
            }
            let rows = inverse.chunks_exact_mut(len).zip(self.decays.chunks_exact(len));
            for ((out, decays), row) in rows.zip(&undecayed[..len]) {
                for ((out, decay), value) in out.iter_mut().zip(decays).zip(row) {
                    *out = value * decay;
                }
            }
        });
    }

    /// Finds the updates of the value head whose gates are loaded, from its `state`.
    pub fn solve(&mut self, member: usize, state: &[f32], solution: &mut Solution) {
        let DeltaHeads { key_width, value_width, .. } = self.task.heads;
        let (arch, len, Solution { inverse, errors, updates }) =
            (self.arch, self.tokens.len(), solution);
        let readers = matrix(self.keys_queries, self.rows, key_width);
        self.multiplier.write(errors, readers, matrix(state, key_width, value_width));
        let rows = errors.chunks_exact_mut(value_width).zip(&self.from_start);
        for (token, (errors, &decay)) in self.tokens.clone().zip(rows) {
            let values = self.task.value(token, member).read(arch, self.spare);
            simd!(arch, {
                for (error, &value) in errors.iter_mut().zip(values) {
                    *error = error.mul_add(-decay, value);
                }
            });
        }
        self.invert(inverse);
        write_scaled_rows(arch, self.spare, errors, value_width, &self.beta[..len]);
        self.multiplier.write(
            updates,
            matrix(inverse, len, len),
            matrix(self.spare, len, value_width),
        );
    }

    /// Multiplies a state, or its gradient, by the [whole decay](Self::whole_decay).
    pub fn decay(&self, state: &mut [f32]) {
        let factor = self.whole_decay();
        simd!(self.arch, scale(state, factor));
    }

    /// Adds `updates` to a `state` that has [decayed](Self::decay).
    pub fn add_updates(&mut self, state: &mut [f32], updates: &[f32]) {
        let (DeltaHeads { key_width, value_width, .. }, len) = (self.task.heads, self.tokens.len());
        write_scaled_rows(self.arch, self.spare, updates, value_width, &self.to_end[..len]);
        let keys = matrix(self.keys_queries, len, key_width);
        self.multiplier.add(state, keys.transposed(), matrix(self.spare, len, value_width));
    }
}

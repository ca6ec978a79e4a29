//! The backward pass through one chunk.

use super::CHUNK;
use super::chunk::{Chunk, Solution};
use super::products::{matrix, scale, scale_rows, write_scaled_rows};
use crate::accel::DeltaHeads;
use crate::accel::cpu::floats::{Floats, FloatsMut};
use crate::accel::cpu::math::{self, dot, simd};
use crate::accel::cpu::matmul::{MatrixMut, Product};

/// A task's blocks of the gradients.
pub(super) struct Outputs<'a> {
    pub query: Product<'a>,
    pub key: Product<'a>,
    pub value: Product<'a>,
    pub log_decay: MatrixMut<'a>,
    pub beta: MatrixMut<'a>,
}

/// The gradients within one chunk. A matrix of `2·len` rows has the keys' rows, then the queries'.
pub(super) struct Work<'a, 'o> {
    pub dy: Floats<'a>,
    pub out: Outputs<'o>,
    /// `[2·len, key_width]`, summed over the value heads.
    pub dkeys_queries: &'a mut [f32],
    /// `[2·len, len]`, summed over the value heads.
    pub ddots: &'a mut [f32],
    /// `[2·len, value_width]`: of what the keys and the queries read from the earlier state.
    pub dreads: &'a mut [f32],
    /// `[2·len, len]`: of the weights with which later updates and outputs take each update.
    pub dweights: &'a mut [f32],
    /// `[2·len, key_width]`: one value head's part of `dkeys_queries`, through the earlier state.
    pub through_state: &'a mut [f32],
}

/// The gradients of the logarithms of a chunk's decays, as far as they are outside `decays`.
struct DecayGradients {
    from_start: [f32; CHUNK],
    to_end: [f32; CHUNK],
}

impl Work<'_, '_> {
    /// Turns `dstate` from the gradient of the state after the chunk into that of `state`.
    pub fn value_head(
        &mut self,
        chunk: &mut Chunk,
        member: usize,
        (state, solution): (&[f32], &Solution),
        dstate: &mut [f32],
    ) {
        let DeltaHeads { key_width, value_width: width, .. } = chunk.task.heads;
        let (arch, len) = (chunk.arch, chunk.tokens.len());
        let mut dlogs = DecayGradients { from_start: [0.0; CHUNK], to_end: [0.0; CHUNK] };
        self.through_updates(chunk, member, solution, dstate, &mut dlogs.to_end);
        self.write_values(chunk, member, solution);

        let dreads = matrix(self.dreads, 2 * len, width);
        chunk.multiplier.write(
            self.through_state,
            dreads,
            matrix(state, key_width, width).transposed(),
        );
        simd!(arch, {
            let parts = self.through_state[..2 * len * key_width].chunks_exact(key_width);
            for (row, (part, x)) in
                parts.zip(chunk.keys_queries.chunks_exact(key_width)).enumerate()
            {
                dlogs.from_start[row % len] += dot(part, x);
            }
            math::add_to(&mut self.dkeys_queries[..2 * len * key_width], self.through_state);
            dlogs.from_start[len - 1] += chunk.whole_decay() * dot(dstate, state);
        });
        chunk.decay(dstate);
        let readers = matrix(chunk.keys_queries, 2 * len, key_width);
        chunk.multiplier.add(dstate, readers.transposed(), dreads);
        self.through_weights(chunk, member, dlogs);
    }

    /// Goes from the outputs and the next state back through the updates and the triangular system.
    /// It leaves in `dreads` the gradients of `beta ∘ errors` and of the outputs.
    fn through_updates(
        &mut self,
        chunk: &mut Chunk,
        member: usize,
        solution: &Solution,
        dstate: &[f32],
        dlog_to_end: &mut [f32],
    ) {
        let DeltaHeads { key_width, value_width: width, .. } = chunk.task.heads;
        let (arch, len) = (chunk.arch, chunk.tokens.len());
        let (dstate, updates) =
            (matrix(dstate, key_width, width), matrix(solution.updates, len, width));
        let (dtargets, douts) = self.dreads.split_at_mut(len * width);
        for (token, dout) in chunk.tokens.clone().zip(douts.chunks_exact_mut(width)) {
            let first = chunk.task.gate_index(token, member) * width;
            FloatsMut::F32(dout).assign(arch, self.dy.slice(first..first + width));
        }
        let Chunk { multiplier, spare, to_end, .. } = chunk;
        write_scaled_rows(arch, spare, solution.updates, width, &to_end[..len]);
        multiplier.add(self.dkeys_queries, matrix(spare, len, width), dstate.transposed());

        let dupdates = &mut spare[..len * width];
        multiplier.write(dupdates, matrix(chunk.keys_queries, len, key_width), dstate);
        simd!(arch, {
            for (row, dupdate) in dupdates.chunks_exact_mut(width).enumerate() {
                scale(dupdate, to_end[row]);
                dlog_to_end[row] = dot(dupdate, updates.row(row));
            }
        });
        multiplier.add(
            dupdates,
            matrix(chunk.scores, len, len).transposed(),
            matrix(douts, len, width),
        );
        let inverse = matrix(solution.inverse, len, len);
        multiplier.write(dtargets, inverse.transposed(), matrix(dupdates, len, width));
        multiplier.write(self.dweights, matrix(self.dreads, 2 * len, width), updates.transposed());
    }

    /// Writes the values' gradients and starts beta's, and scales `dreads` to what its name says.
    fn write_values(&mut self, chunk: &Chunk, member: usize, solution: &Solution) {
        let (arch, len, width) = (chunk.arch, chunk.tokens.len(), chunk.task.heads.value_width);
        let (dkey_reads, dquery_reads) = self.dreads.split_at_mut(len * width);
        let mut dvalues =
            self.out.value.block(chunk.tokens.clone(), member * width..(member + 1) * width);
        let rows = dkey_reads.chunks_exact_mut(width).zip(solution.errors.chunks_exact(width));
        for (row, (gradient, errors)) in rows.enumerate() {
            let dbeta = &mut self.out.beta.row(chunk.tokens.start + row)[member];
            simd!(arch, {
                *dbeta = dot(gradient, errors);
                scale(gradient, chunk.beta[row]);
            });
            dvalues.row(row).assign(arch, Floats::F32(gradient));
        }
        scale_rows(arch, dkey_reads, width, &chunk.from_start.map(|decay| -decay));
        scale_rows(arch, dquery_reads, width, &chunk.from_start[..len]);
    }

    /// Passes `dweights` on to the dot products and the gates.
    ///
    /// A token's log decay gets the terms of exactly those spans that hold it. A difference of
    /// running sums would bury the tiny gradient of a strong decay in rounding errors.
    fn through_weights(&mut self, chunk: &Chunk, member: usize, dlogs: DecayGradients) {
        let len = chunk.tokens.len();
        // Of the spans that end at the present row or later: by their first token, and from before
        // the chunk.
        let (mut by_first, mut from_start) = (dlogs.to_end, 0.0);
        let (dkey_dots, dquery_dots) = self.ddots.split_at_mut(len * len);
        simd!(chunk.arch, {
            for row in (0..len).rev() {
                let (of_key, of_query) =
                    (row * len..(row + 1) * len, (len + row) * len..(len + row + 1) * len);
                // No update takes itself.
                self.dweights[of_key.start + row] = 0.0;
                let (dkey_weights, dquery_weights) =
                    (&self.dweights[of_key.clone()], &self.dweights[of_query.clone()]);
                let (key_dots, query_dots) = (&chunk.dots[of_key.clone()], &chunk.dots[of_query]);
                let (decays, beta) = (&chunk.decays[of_key.clone()], chunk.beta[row]);
                let (dkey_dots, dquery_dots) =
                    (&mut dkey_dots[of_key.clone()], &mut dquery_dots[of_key]);
                for (column, total) in by_first[..len].iter_mut().enumerate() {
                    let dkey_dot = -beta * dkey_weights[column] * decays[column];
                    let dquery_dot = dquery_weights[column] * decays[column];
                    dkey_dots[column] += dkey_dot;
                    dquery_dots[column] += dquery_dot;
                    *total += dkey_dot * key_dots[column] + dquery_dot * query_dots[column];
                }
                from_start += dlogs.from_start[row];
                let token = chunk.tokens.start + row;
                self.out.log_decay.row(token)[member] = from_start + math::sum(&by_first[..row]);
                self.out.beta.row(token)[member] -=
                    math::sum_of([dkey_weights, decays, key_dots], |[a, b, c]| a * b * c);
            }
        });
    }

    /// Adds the gradients through the dot products, and goes back through the normalisation.
    pub fn write_keys_and_queries(&mut self, chunk: &mut Chunk) {
        let (arch, heads, len) = (chunk.arch, chunk.task.heads, chunk.tokens.len());
        let width = heads.key_width;
        let (ddots, both) =
            (matrix(self.ddots, 2 * len, len), matrix(chunk.keys_queries, 2 * len, width));
        chunk.multiplier.add(self.dkeys_queries, ddots, both.rows(0..len));
        chunk.multiplier.add(self.dkeys_queries, ddots.transposed(), both);
        for (row, gradient) in self.dkeys_queries.chunks_exact_mut(width).take(2 * len).enumerate()
        {
            let (out, squared_length) = match row < len {
                true => (&mut self.out.key, 1.0),
                false => (&mut self.out.query, 1.0 / width as f32),
            };
            let (x, factor) = (both.row(row), chunk.norm_factors[row]);
            simd!(arch, {
                let along = dot(gradient, x) / squared_length;
                for (gradient, &x) in gradient.iter_mut().zip(x) {
                    *gradient = factor * x.mul_add(-along, *gradient);
                }
            });
            out.row(chunk.tokens.start + row % len).assign(arch, Floats::F32(gradient));
        }
    }
}

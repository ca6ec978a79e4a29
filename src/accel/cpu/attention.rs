//! Scaled dot-product attention, one head at a time.
//!
//! Only the scores of [`QUERY_BLOCK`] queries exist at once, so memory is linear in the sequence.
//! Backward computes them again from the saved log-sum-exp.

use std::ops::Range;

use super::dropout::drop_in_row;
use super::math::{self, LANES, probability, simd};
use super::matmul::{Matrix, MatrixMut, TILE_ROWS, Tiles, pieces};
use super::operands::Input;
use super::{Cpu, CpuBuffer};
use crate::Result;
use crate::accel::shapes::{attention_sizes, check_attention_gradients, dims};
use crate::accel::{Attention, AttentionGradients, DropoutMask};

const QUERY_BLOCK: usize = 8 * TILE_ROWS;

#[derive(Clone, Copy)]
struct Problem {
    tiles: Tiles,
    batch: usize,
    queries: usize,
    keys: usize,
    heads: usize,
    kv_heads: usize,
    width: usize,
    scale: f32,
    causal: bool,
    dropout: Option<DropoutMask>,
}

impl Problem {
    fn new(cpu: &Cpu, operands: &Attention<CpuBuffer>) -> Result<(Self, [Input; 3])> {
        let &Attention { query, key, value, scale, causal, dropout, .. } = operands;
        let ([batch, queries, heads, width], [_, keys, kv_heads, _]) = (dims(query)?, dims(key)?);
        attention_sizes(operands)?;
        let tiles = cpu.tiles;
        let problem =
            Self { tiles, batch, queries, keys, heads, kv_heads, width, scale, causal, dropout };
        let kv_len = problem.kv_len();
        let query = cpu.input(query, query.numel())?;
        Ok((problem, [query, cpu.input(key, kv_len)?, cpu.input(value, kv_len)?]))
    }

    fn kv_len(&self) -> usize {
        self.batch * self.keys * self.kv_heads * self.width
    }

    /// Head `index`, counted over the batch, of a tensor shaped like the queries.
    fn query_head<'a>(&self, values: &'a [f32], index: usize) -> Matrix<'a> {
        let pitch = self.heads * self.width;
        let first = index / self.heads * self.queries * pitch + index % self.heads * self.width;
        Matrix::new(&values[first..], [self.queries, self.width], [pitch, 1])
    }

    /// The keys or values that serve query head `index`.
    fn kv_head<'a>(&self, values: &'a [f32], index: usize) -> Matrix<'a> {
        let pitch = self.kv_heads * self.width;
        let head = index % self.heads / (self.heads / self.kv_heads);
        let first = index / self.heads * self.keys * pitch + head * self.width;
        Matrix::new(&values[first..], [self.keys, self.width], [pitch, 1])
    }

    fn query_heads_mut<'a>(&self, values: &'a mut [f32]) -> Vec<MatrixMut<'a>> {
        let pitch = self.heads * self.width;
        let whole = MatrixMut::new(values, [self.batch * self.queries, pitch], pitch);
        whole.into_blocks([self.queries, self.width]).map(|(_, head)| head).collect()
    }

    /// Applies dropout, if there is any, to a row of numbers for each key.
    #[inline(always)]
    fn drop_in(&self, head: usize, query: usize, row: &mut [f32]) {
        if let Some(mask) = self.dropout {
            drop_in_row(mask, [head / self.heads, head % self.heads * self.queries + query], row);
        }
    }

    /// How many keys a query sees.
    fn visible(&self, query: usize) -> usize {
        if self.causal { query + 1 + self.keys - self.queries } else { self.keys }
    }

    /// The step between rows of scores: whole vectors, and no multiple of the cache's period.
    fn score_pitch(&self) -> usize {
        self.keys.next_multiple_of(2 * LANES) + LANES
    }

    /// The lengths of the packed `[width, keys]` and `[keys, width]`, and of a block of scores.
    fn room(&self) -> [usize; 3] {
        let wide = [self.width, self.keys.next_multiple_of(LANES)];
        let packed = [wide, [self.keys, self.width]].map(|shape| self.tiles.panels_len(shape));
        [packed[0], packed[1], QUERY_BLOCK * self.score_pitch()].map(|n| n.next_multiple_of(LANES))
    }

    /// A block's rows of `scores`, as far as its last query sees.
    fn scores<'a>(&self, scores: &'a [f32], block: &Range<usize>) -> Matrix<'a> {
        Matrix::new(scores, [block.len(), self.visible(block.end - 1)], [self.score_pitch(), 1])
    }

    /// Like [`scores`](Self::scores), rounded up to whole vectors where the panels allow.
    fn scores_mut<'a>(&self, scores: &'a mut [f32], block: &Range<usize>) -> MatrixMut<'a> {
        let columns = self.visible(block.end - 1).next_multiple_of(self.tiles.lanes);
        MatrixMut::new(scores, [block.len(), columns], self.score_pitch())
    }
}

fn carve<const N: usize>(mut scratch: &mut [f32], lens: [usize; N]) -> [&mut [f32]; N] {
    lens.map(|len| scratch.split_off_mut(..len).expect("the scratch is the sum of its parts"))
}

/// Hides the scores from `visible` on, and returns the whole vectors that hold the rest.
#[inline(always)]
fn mask(row: &mut [f32], visible: usize, block_visible: usize, hidden: f32) -> &mut [f32] {
    let (seen, unseen) = row.split_at_mut(visible.next_multiple_of(LANES));
    let last = seen.len() - LANES;
    for (column, score) in (last..).zip(&mut seen[last..last + LANES]) {
        *score = if column < visible { *score } else { hidden };
    }
    let rest = block_visible.saturating_sub(seen.len()).next_multiple_of(LANES);
    unseen[..rest].as_chunks_mut().0.fill([0.0; LANES]);
    seen
}

fn forward_head(
    problem: &Problem,
    head: usize,
    [query, key, value]: [Matrix; 3],
    mut out: MatrixMut,
    log_sum_exp: &mut [f32],
    scratch: &mut [f32],
) {
    let Problem { tiles, scale, .. } = *problem;
    let [keys_room, values_room, scores] = carve(scratch, problem.room());
    let (keys, values) = (tiles.pack(key.transposed(), keys_room), tiles.pack(value, values_room));
    for block in pieces(problem.queries, QUERY_BLOCK) {
        keys.multiply(query.rows(block.clone()), problem.scores_mut(scores, &block), false);
        let block_visible = problem.visible(block.end - 1);
        let mut totals = [0.0; QUERY_BLOCK];
        let rows = block.clone().zip(scores.chunks_exact_mut(problem.score_pitch()));
        simd!(tiles.arch, {
            for ((query, row), total) in rows.zip(&mut totals) {
                let row = mask(row, problem.visible(query), block_visible, f32::NEG_INFINITY);
                let largest = math::largest(row);
                for vector in row.as_chunks_mut::<LANES>().0 {
                    for score in vector {
                        *score = probability((*score - largest) * scale);
                    }
                }
                *total = math::sum(row);
                log_sum_exp[query] = largest.mul_add(scale, total.ln());
                problem.drop_in(head, query, row);
            }
        });
        values.multiply(problem.scores(scores, &block), out.rows(block.clone()), false);
        simd!(tiles.arch, {
            for (query, total) in block.zip(totals) {
                let share = 1.0 / total;
                out.row(query).iter_mut().for_each(|value| *value *= share);
            }
        });
    }
}

pub(super) fn attention(cpu: &Cpu, operands: Attention<CpuBuffer>) -> Result<()> {
    let (problem, [query, key, value]) = Problem::new(cpu, &operands)?;
    if query.is_empty() {
        return Ok(());
    }
    let mut out = cpu.output(operands.output, query.len(), false)?;
    let mut log_sum_exp = cpu.output(operands.log_sum_exp, query.len() / problem.width, false)?;
    let heads = problem.query_heads_mut(&mut out).into_iter();
    let tasks = heads.zip(log_sum_exp.chunks_exact_mut(problem.queries)).enumerate();
    let room = problem.room().iter().sum();
    cpu.each_with_scratch(room, tasks, |scratch, (head, (out, log_sum_exp))| {
        let (key, value) = (problem.kv_head(&key, head), problem.kv_head(&value, head));
        let inputs = [problem.query_head(&query, head), key, value];
        forward_head(&problem, head, inputs, out, log_sum_exp, scratch);
    })?;
    out.finish()?;
    log_sum_exp.finish()
}

fn backward_room(problem: &Problem) -> [usize; 6] {
    let [wide, tall, scores] = problem.room();
    let block = problem.tiles.panels_len([QUERY_BLOCK, problem.width]);
    [wide, wide, tall, scores, scores, block]
}

fn backward_head(
    problem: &Problem,
    head: usize,
    [query, key, value, out, dout]: [Matrix; 5],
    log_sum_exp: &[f32],
    [mut dquery, mut dkey, mut dvalue]: [MatrixMut; 3],
    scratch: &mut [f32],
) {
    let Problem { tiles, scale, .. } = *problem;
    let [keys_across, values_across, keys_down, scores, dscores, block_room] =
        carve(scratch, backward_room(problem));
    let keys_across = tiles.pack(key.transposed(), keys_across);
    let values_across = tiles.pack(value.transposed(), values_across);
    let keys_down = tiles.pack(key, keys_down);
    // The last block sees every key, so going backwards it can overwrite `dkey` and `dvalue`.
    for block in pieces(problem.queries, QUERY_BLOCK).rev() {
        let (add, block_visible) = (block.end < problem.queries, problem.visible(block.end - 1));
        let (own_query, own_dout) = (query.rows(block.clone()), dout.rows(block.clone()));
        keys_across.multiply(own_query, problem.scores_mut(scores, &block), false);
        values_across.multiply(own_dout, problem.scores_mut(dscores, &block), false);

        let pitch = problem.score_pitch();
        let rows = scores.chunks_exact_mut(pitch).zip(dscores.chunks_exact_mut(pitch));
        simd!(tiles.arch, {
            for (query, (row, drow)) in block.clone().zip(rows) {
                let visible = problem.visible(query);
                let row = mask(row, visible, block_visible, f32::NEG_INFINITY);
                let drow = mask(drow, visible, block_visible, 0.0);
                problem.drop_in(head, query, drow);
                let (shift, mean) =
                    (log_sum_exp[query], math::dot(out.row(query), dout.row(query)));
                let vectors = row.as_chunks_mut::<LANES>().0.iter_mut();
                for (vector, dvector) in vectors.zip(drow.as_chunks_mut::<LANES>().0) {
                    let (mut weights, mut dweights) = (*vector, *dvector);
                    for (weight, dweight) in weights.iter_mut().zip(&mut dweights) {
                        *weight = probability(weight.mul_add(scale, -shift));
                        *dweight = *weight * (*dweight - mean) * scale;
                    }
                    (*vector, *dvector) = (weights, dweights);
                }
                problem.drop_in(head, query, row);
            }
        });

        let (weights, dscores) = (problem.scores(scores, &block), problem.scores(dscores, &block));
        keys_down.multiply(dscores, dquery.rows(block), false);
        let seen = 0..block_visible;
        tiles.pack(own_dout, block_room).multiply(
            weights.transposed(),
            dvalue.rows(seen.clone()),
            add,
        );
        tiles.pack(own_query, block_room).multiply(dscores.transposed(), dkey.rows(seen), add);
    }
}

/// Adds up the `[batch, heads, keys, width]` gradients of the query heads that share a key head.
fn sum_groups(cpu: &Cpu, problem: &Problem, by_head: &[f32], out: &mut [f32]) {
    let Problem { tiles, keys, heads, kv_heads, width, .. } = *problem;
    let group = heads / kv_heads;
    cpu.each_row(out, kv_heads * width, |token, out| {
        let of_head = |head: usize| {
            &by_head[((token / keys * heads + head) * keys + token % keys) * width..][..width]
        };
        simd!(tiles.arch, {
            for (kv_head, out) in out.chunks_exact_mut(width).enumerate() {
                out.copy_from_slice(of_head(kv_head * group));
                for head in kv_head * group + 1..(kv_head + 1) * group {
                    math::add_to(out, of_head(head));
                }
            }
        });
    });
}

pub(super) fn attention_backward(
    cpu: &Cpu,
    operands: Attention<CpuBuffer>,
    gradients: AttentionGradients<CpuBuffer>,
) -> Result<()> {
    check_attention_gradients(&operands, &gradients)?;
    let (problem, [query, key, value]) = Problem::new(cpu, &operands)?;
    let Problem { batch, queries, keys, heads, width, .. } = problem;
    let mut dquery = cpu.output(gradients.query, query.len(), false)?;
    let mut dkey = cpu.output(gradients.key, key.len(), false)?;
    let mut dvalue = cpu.output(gradients.value, key.len(), false)?;
    if query.is_empty() {
        dkey.fill(0.0);
        dvalue.fill(0.0);
    } else {
        let out = cpu.input(operands.output, query.len())?;
        let dout = cpu.input(gradients.output, query.len())?;
        let log_sum_exp = cpu.input(operands.log_sum_exp, batch * heads * queries)?;
        let mut by_head = cpu.temporary(2 * batch * heads * keys * width)?;
        let (dkeys, dvalues) = by_head.split_at_mut(batch * heads * keys * width);
        let own = dkeys.chunks_exact_mut(keys * width).zip(dvalues.chunks_exact_mut(keys * width));
        let tasks = problem.query_heads_mut(&mut dquery).into_iter().zip(own).enumerate();
        let room = backward_room(&problem).iter().sum();
        cpu.each_with_scratch(room, tasks, |scratch, (head, (dquery, (dkey, dvalue)))| {
            let [query, out, dout] = [&query, &out, &dout].map(|x| problem.query_head(x, head));
            let [key, value] = [&key, &value].map(|x| problem.kv_head(x, head));
            let [dkey, dvalue] = [dkey, dvalue].map(|x| MatrixMut::new(x, [keys, width], width));
            let (inputs, outputs) = ([query, key, value, out, dout], [dquery, dkey, dvalue]);
            backward_head(&problem, head, inputs, &log_sum_exp[head * queries..], outputs, scratch);
        })?;
        sum_groups(cpu, &problem, dkeys, &mut dkey);
        sum_groups(cpu, &problem, dvalues, &mut dvalue);
    }
    dquery.finish()?;
    dkey.finish()?;
    dvalue.finish()
}

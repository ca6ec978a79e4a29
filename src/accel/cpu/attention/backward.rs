//! Attention's gradients.
//!
//! Each query head's gradients for the keys and values are summed alone, and the heads of a group
//! are then added in order. The bits are so the same however many heads a task takes.

use super::problem::{Problem, QUERY_BLOCK, Task};
use super::scores::{Block, apply_soft_cap};
use crate::Result;
use crate::accel::cpu::floats::{Floats, FloatsMut, carve};
use crate::accel::cpu::math::{self, LANES, probability, simd};
use crate::accel::cpu::matmul::{Factor, MatrixMut, Panels, Product, pieces};
use crate::accel::cpu::rows::Rows;
use crate::accel::cpu::{Cpu, CpuBuffer};
use crate::accel::shapes::check_attention_gradients;
use crate::accel::{Attention, AttentionGradients, AttentionOptions, DType};

/// What every task reads.
#[derive(Clone, Copy)]
struct Inputs<'a> {
    query: Floats<'a>,
    key: Floats<'a>,
    value: Floats<'a>,
    out: Floats<'a>,
    dout: Floats<'a>,
    log_sum_exp: &'a [f32],
}

pub(in crate::accel::cpu) fn backward(
    cpu: &Cpu,
    operands: Attention<CpuBuffer>,
    options: &AttentionOptions,
    gradients: AttentionGradients<CpuBuffer>,
) -> Result<()> {
    check_attention_gradients(&operands, &gradients)?;
    let problem = Problem::new(cpu, &operands, options, gradients.output.dtype == DType::BF16)?;
    let (len, kv_len) = (operands.query.numel(), operands.key.numel());
    let mut dkey = cpu.floats_mut(gradients.key, kv_len)?;
    let mut dvalue = cpu.floats_mut(gradients.value, kv_len)?;
    let Some(problem) = problem else {
        dkey.floats_mut().fill_with_zeros();
        dvalue.floats_mut().fill_with_zeros();
        return Ok(());
    };
    let Problem { heads, kv_heads, task_heads, width, .. } = problem;
    let (query, out) = (cpu.floats(operands.query, len)?, cpu.floats(operands.output, len)?);
    let (key, value) = (cpu.floats(operands.key, kv_len)?, cpu.floats(operands.value, kv_len)?);
    let (dout, mut dquery) =
        (cpu.floats(gradients.output, len)?, cpu.floats_mut(gradients.query, len)?);
    let log_sum_exp = cpu.input(operands.log_sum_exp, len / width)?;
    let [query, key, value, out, dout] =
        [&query, &key, &value, &out, &dout].map(|input| input.floats());
    let inputs = Inputs { query, key, value, out, dout, log_sum_exp: &log_sum_exp };

    let partials_len = kv_len / kv_heads * (heads / task_heads);
    let mut partials = cpu.temporary(2 * partials_len)?;
    let (dkeys, dvalues) = partials.split_at_mut(partials_len);
    let [rows, columns] = problem.task_grid();
    let shape = [len / (heads * width), heads * width];
    let dqueries = Product::new(dquery.floats_mut(), shape).into_grid(&rows, &columns);
    let task_partials =
        partials_of_tasks(&problem, dkeys).zip(partials_of_tasks(&problem, dvalues));
    let tasks = problem.schedule(dqueries.into_iter().zip(task_partials)).into_iter();
    let scratch_len = task_rooms(&problem).iter().sum();
    cpu.each_with_scratch(scratch_len, tasks, |scratch, (task, ((_, dquery), (dkey, dvalue)))| {
        run_task(&problem, &task, inputs, (dquery, [dkey, dvalue]), scratch);
    })?;
    sum_partials(cpu, &problem, dkeys, dkey.floats_mut())?;
    sum_partials(cpu, &problem, dvalues, dvalue.floats_mut())
}

/// Each task's `[keys, width]`, one after another.
fn partials_of_tasks<'a>(
    problem: &Problem,
    mut all: &'a mut [f32],
) -> impl Iterator<Item = &'a mut [f32]> {
    problem
        .tasks()
        .map_while(move |task| all.split_off_mut(..task.sample.keys.len() * problem.width))
}

/// Adds up the partial gradients of the tasks that share a key head.
fn sum_partials(cpu: &Cpu, problem: &Problem, partials: &[f32], out: FloatsMut) -> Result<()> {
    let Problem { tiles, heads, kv_heads, task_heads, width, .. } = *problem;
    let (tasks, sharers) = (heads / task_heads, heads / task_heads / kv_heads);
    Rows::new([], out, kv_heads * width).each(cpu, |token, [], out| {
        let sample = problem.samples.partition_point(|sample| sample.keys.end <= token);
        let keys = &problem.samples[sample].keys;
        let of_task = |task: usize| {
            let row = keys.start * tasks + task * keys.len() + token - keys.start;
            &partials[row * width..][..width]
        };
        simd!(tiles.arch, {
            for (kv_head, out) in out.chunks_exact_mut(width).enumerate() {
                out.copy_from_slice(of_task(kv_head * sharers));
                for task in kv_head * sharers + 1..(kv_head + 1) * sharers {
                    math::add_to(out, of_task(task));
                }
            }
        });
    })
}

/// The packed keys, values and keys again; a later head's two gradients; and [`block_rooms`].
fn task_rooms(problem: &Problem) -> [usize; 6] {
    let [across, down] = problem.packed_lens();
    let head = if problem.task_heads > 1 { problem.head_len() } else { 0 };
    [across, across, down, head, head, block_rooms(problem).iter().sum()]
}

/// The scores and their gradients, a staged left factor, a packed block of queries, and one in f32.
fn block_rooms(problem: &Problem) -> [usize; 5] {
    let (scores, shape) = (problem.scores_len(), [QUERY_BLOCK, problem.width]);
    let packed = problem.tiles.panels_len(shape);
    [scores, scores, problem.staging_len(), packed, shape[0] * shape[1]]
}

/// A key head's factors.
#[derive(Clone, Copy)]
struct Packed<'a> {
    /// `[width, keys]`
    keys_across: Panels<'a>,
    values_across: Panels<'a>,
    /// `[keys, width]`
    keys_down: Panels<'a>,
}

fn run_task(
    problem: &Problem,
    task: &Task,
    inputs: Inputs,
    (mut dquery, [dkey, dvalue]): (Product, [&mut [f32]; 2]),
    scratch: &mut [f32],
) {
    let Problem { tiles, width, .. } = *problem;
    let [keys_across, values_across, keys_down, later_dkey, later_dvalue, scratch] =
        carve(scratch, task_rooms(problem));
    let [key, value] = [inputs.key, inputs.value].map(|input| problem.kv_head(input, task));
    let packed = Packed {
        keys_across: tiles.pack(key.transposed(), keys_across),
        values_across: tiles.pack(value.transposed(), values_across),
        keys_down: tiles.pack(key, keys_down),
    };
    for (index, head) in task.heads.clone().enumerate() {
        let dquery = dquery.block(0..task.sample.queries.len(), index * width..(index + 1) * width);
        let head = Head { problem, task, head, inputs, packed };
        if index == 0 {
            head.run(dquery, [dkey, dvalue], scratch);
            continue;
        }
        head.run(dquery, [&mut later_dkey[..dkey.len()], &mut later_dvalue[..dkey.len()]], scratch);
        simd!(tiles.arch, {
            math::add_to(dkey, later_dkey);
            math::add_to(dvalue, later_dvalue);
        });
    }
}

/// One query head of a task.
struct Head<'a> {
    problem: &'a Problem<'a>,
    task: &'a Task<'a>,
    head: usize,
    inputs: Inputs<'a>,
    packed: Packed<'a>,
}

impl Head<'_> {
    fn run(&self, mut dquery: Product, kv_gradients: [&mut [f32]; 2], scratch: &mut [f32]) {
        let Self { problem, task: &Task { sample, .. }, head, inputs, packed } = *self;
        let Problem { tiles, width, .. } = *problem;
        let [scores, dscores, staging, packed_rows, rows] = carve(scratch, block_rooms(problem));
        let [mut dkey, mut dvalue] = kv_gradients.map(|gradient| {
            gradient.fill(0.0);
            MatrixMut::new(gradient, [sample.keys.len(), width], width)
        });
        for queries in pieces(sample.queries.len(), QUERY_BLOCK).rev() {
            let block = Block::new(problem, sample, head, queries.clone());
            let [query, out, dout] = [inputs.query, inputs.out, inputs.dout]
                .map(|input| problem.query_head(input, sample, head).rows(queries.clone()));
            let keys = packed.keys_across.skipping([0, block.keys.start]);
            keys.multiply(tiles.stage(query, staging), block.scores_mut(scores), false);
            let values = packed.values_across.skipping([0, block.keys.start]);
            values.multiply(tiles.stage(dout, staging), block.scores_mut(dscores), false);
            self.differentiate(&block, self.means([out, dout], rows), scores, dscores);

            let (weights, dscores) = (block.scores(scores), block.scores(dscores));
            let mut sums = MatrixMut::new(rows, [queries.len(), width], width);
            let keys = packed.keys_down.skipping([block.keys.start, 0]);
            keys.multiply(tiles.stage(dscores, staging), sums.rows(0..queries.len()), false);
            for (row, query) in queries.enumerate() {
                dquery.row(query).assign(tiles.arch, Floats::F32(sums.row(row)));
            }
            for (left, right, total) in [(weights, dout, &mut dvalue), (dscores, query, &mut dkey)]
            {
                let left = tiles.stage(left.transposed(), staging);
                tiles.pack(right, packed_rows).multiply(left, total.rows(block.keys.clone()), true);
            }
        }
    }

    /// For each query, the mean of its weights' gradients under the softmax.
    fn means(&self, [out, dout]: [Factor; 2], room: &mut [f32]) -> [f32; QUERY_BLOCK] {
        let (arch, [queries, width]) = (self.problem.tiles.arch, out.shape());
        let [out_row, dout_row] = carve(room, [width; 2]);
        let mut means = [0.0; QUERY_BLOCK];
        for (query, mean) in means[..queries].iter_mut().enumerate() {
            out.read_row(arch, query, out_row);
            dout.read_row(arch, query, dout_row);
            *mean = simd!(arch, math::dot(out_row, dout_row));
        }
        means
    }

    /// Turns dot products into weights, and the weights' gradients into the dot products'.
    fn differentiate(
        &self,
        block: &Block,
        means: [f32; QUERY_BLOCK],
        scores: &mut [f32],
        dscores: &mut [f32],
    ) {
        let Problem { tiles, scale, options, .. } = *self.problem;
        let first = self.problem.first_statistic(self.task.sample, self.head);
        let (log_sum_exp, pitch) = (&self.inputs.log_sum_exp[first..], self.problem.score_pitch());
        let score_scale = if options.soft_cap.is_some() { 1.0 } else { scale };
        let rows = scores.chunks_exact_mut(pitch).zip(dscores.chunks_exact_mut(pitch));
        simd!(tiles.arch, {
            for ((query, (row, drow)), mut mean) in block.queries.clone().zip(rows).zip(means) {
                let (row, drow) = (block.visible_part(query, row), block.visible_part(query, drow));
                block.drop_in(query, drow);
                if let Some(cap) = options.soft_cap {
                    apply_soft_cap(row, scale, cap);
                    for (dweight, score) in drow.iter_mut().zip(&*row) {
                        *dweight = (*dweight - mean) * (1.0 - (score / cap) * (score / cap));
                    }
                    mean = 0.0;
                }
                block.hide(query, row, f32::NEG_INFINITY);
                block.hide(query, drow, 0.0);
                let shift = log_sum_exp[query];
                let vectors = row.as_chunks_mut::<LANES>().0.iter_mut();
                for (vector, dvector) in vectors.zip(drow.as_chunks_mut::<LANES>().0) {
                    let (mut weights, mut dweights) = (*vector, *dvector);
                    for (weight, dweight) in weights.iter_mut().zip(&mut dweights) {
                        *weight = probability(weight.mul_add(score_scale, -shift));
                        *dweight = *weight * (*dweight - mean) * scale;
                    }
                    (*vector, *dvector) = (weights, dweights);
                }
                block.drop_in(query, row);
            }
        });
    }
}

//! Attention's result.

use super::problem::{Problem, QUERY_BLOCK, Task};
use super::scores::{Block, apply_soft_cap};
use crate::Result;
use crate::accel::cpu::floats::{Floats, carve};
use crate::accel::cpu::math::{self, LANES, probability, simd};
use crate::accel::cpu::matmul::{MatrixMut, Product, pieces};
use crate::accel::cpu::{Cpu, CpuBuffer};
use crate::accel::{Attention, AttentionOptions};

pub(in crate::accel::cpu) fn forward(
    cpu: &Cpu,
    operands: Attention<CpuBuffer>,
    options: &AttentionOptions,
) -> Result<()> {
    let Some(problem) = Problem::new(cpu, &operands, options, true)? else { return Ok(()) };
    let Problem { queries, heads, width, .. } = problem;
    let (len, kv_len) = (operands.query.numel(), operands.key.numel());
    let query = cpu.floats(operands.query, len)?;
    let (key, value) = (cpu.floats(operands.key, kv_len)?, cpu.floats(operands.value, kv_len)?);
    let mut out = cpu.floats_mut(operands.output, len)?;
    let mut log_sum_exp = cpu.output(operands.log_sum_exp, len / width, false)?;

    let [rows, columns] = problem.task_grid();
    let shape = [len / (heads * width), heads * width];
    let outs = Product::new(out.floats_mut(), shape).into_grid(&rows, &columns);
    let statistics = MatrixMut::new(&mut log_sum_exp, [len / (queries * width), queries], queries);
    let outputs = outs.into_iter().zip(statistics_of_tasks(&problem, statistics));
    let inputs = [&query, &key, &value].map(|input| input.floats());
    let tasks = problem.schedule(outputs).into_iter();
    cpu.each_with_scratch(
        rooms(&problem).iter().sum(),
        tasks,
        |scratch, (task, ((_, out), logs))| {
            run_task(&problem, &task, inputs, (out, logs), scratch);
        },
    )?;
    log_sum_exp.finish()
}

/// Cuts `statistics`, `[batch·heads, queries]`, into a block for each task, in the tasks' order.
fn statistics_of_tasks<'a>(problem: &Problem, statistics: MatrixMut<'a>) -> Vec<MatrixMut<'a>> {
    let heads = Vec::from_iter(pieces(statistics.shape()[0], problem.task_heads));
    let in_first_row =
        problem.samples.iter().take_while(|sample| sample.queries.end <= problem.queries);
    let queries = Vec::from_iter(in_first_row.map(|sample| sample.queries.clone()));
    let mut blocks = Vec::from_iter(statistics.into_grid(&heads, &queries));
    blocks.sort_by_key(|&([head, query], _)| (query, head));
    blocks.into_iter().map(|(_, block)| block).collect()
}

/// The packed keys and values, the scores, a staged left factor, and a block of the result.
fn rooms(problem: &Problem) -> [usize; 5] {
    let [keys, values] = problem.packed_lens();
    [keys, values, problem.scores_len(), problem.staging_len(), QUERY_BLOCK * problem.width]
}

fn run_task(
    problem: &Problem,
    task: &Task,
    [query, key, value]: [Floats; 3],
    (mut out, mut log_sum_exp): (Product, MatrixMut),
    scratch: &mut [f32],
) {
    let Problem { tiles, width, .. } = *problem;
    let [keys_room, values_room, scores, staging, mixed] = carve(scratch, rooms(problem));
    let keys = tiles.pack(problem.kv_head(key, task).transposed(), keys_room);
    let values = tiles.pack(problem.kv_head(value, task), values_room);
    for (index, head) in task.heads.clone().enumerate() {
        let query = problem.query_head(query, task.sample, head);
        for queries in pieces(task.sample.queries.len(), QUERY_BLOCK) {
            let block = Block::new(problem, task.sample, head, queries.clone());
            let staged_query = tiles.stage(query.rows(queries.clone()), staging);
            keys.skipping([0, block.keys.start]).multiply(
                staged_query,
                block.scores_mut(scores),
                false,
            );
            let totals = weigh(problem, &block, scores, log_sum_exp.row(index));

            let weights = tiles.stage(block.scores(scores), staging);
            let mut mixed = MatrixMut::new(mixed, [queries.len(), width], width);
            values.skipping([block.keys.start, 0]).multiply(
                weights,
                mixed.rows(0..queries.len()),
                false,
            );
            let mut out = out.block(queries.clone(), index * width..(index + 1) * width);
            for (row, total) in (0..queries.len()).zip(totals) {
                let (mixed, share) = (mixed.row(row), 1.0 / total);
                simd!(tiles.arch, mixed.iter_mut().for_each(|value| *value *= share));
                out.row(row).assign(tiles.arch, Floats::F32(mixed));
            }
        }
    }
}

/// Turns a block's dot products into weights, and returns the totals that they are to be divided by.
fn weigh(
    problem: &Problem,
    block: &Block,
    scores: &mut [f32],
    log_sum_exp: &mut [f32],
) -> [f32; QUERY_BLOCK] {
    let soft_cap = problem.options.soft_cap;
    let scale = if soft_cap.is_some() { 1.0 } else { problem.scale };
    let mut totals = [0.0; QUERY_BLOCK];
    let rows = block.queries.clone().zip(scores.chunks_exact_mut(problem.score_pitch()));
    simd!(problem.tiles.arch, {
        for ((query, row), total) in rows.zip(&mut totals) {
            let row = block.visible_part(query, row);
            if let Some(cap) = soft_cap {
                apply_soft_cap(row, problem.scale, cap);
            }
            block.hide(query, row, f32::NEG_INFINITY);
            let largest = math::largest(row);
            for vector in row.as_chunks_mut::<LANES>().0 {
                for score in vector {
                    *score = probability((*score - largest) * scale);
                }
            }
            *total = math::sum(row);
            log_sum_exp[query] = largest.mul_add(scale, total.ln());
            block.drop_in(query, row);
        }
    });
    totals
}
